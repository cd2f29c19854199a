"""The benchmark's PyTorch baseline gives our frames, eager and compiled, with either decoder."""

import os

import pytest
from support import TINY, slow

from incantation_jax.benchmarking import baseline
from incantation_jax.benchmarking.random_model import random_model
from incantation_jax.core.config import load_config

pytestmark = pytest.mark.parity
SMALL_WAN = "model.width=24 model.ffn=32 model.heads=2 model.layers=1 data.height=32 data.width=64"


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (TINY, "model.guess_spread=0.25 model.patch_height=4 text.scope=bound"),
        slow("wan5b", SMALL_WAN),
    ],
)
def test_the_baseline_is_the_same_student(name, settings):
    config = load_config(name, [each.split("=") for each in settings.split()])
    model = random_model(config)
    results = baseline.compare(model, 2, 2, os.environ["PARITY_PYTHON"])
    print(results["baseline"]["relative_error"])
    assert results["baseline"]["relative_error"]["latents"] < 1e-4
    assert results["baseline"]["relative_error"]["pixels"] < 2e-3
    assert results["speedup_over_baseline"].keys() == {"eager", "compiled"}
