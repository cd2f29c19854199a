"""What spares a training run its compile time."""

import subprocess
import sys

import pytest
from support import TINY

from incantation_jax.core.config import load_config, settings_of
from incantation_jax.runtime.target import PLAIN, Target
from incantation_jax.training.phases import phases


@pytest.mark.parametrize(
    ("name", "target", "is_optimized"),
    [("smoke", PLAIN, False), ("smoke", Target("gpu"), True), ("arena", PLAIN, True)],
)
def test_only_a_short_run_on_a_cpu_skips_llvm_optimization(name, target, is_optimized):
    for phase in phases(settings_of(load_config(name)), target):
        options = phase.get_compiler_options()
        assert ("xla_backend_optimization_level" not in options) == is_optimized


def test_a_repeated_fit_compiles_nothing_and_claims_the_planned_memory(
    encoder, arena_data, tmp_path, monkeypatch
):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.delenv("XLA_CLIENT_MEM_FRACTION", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    settings = {"text.encoder": str(encoder), "teacher.steps": 1}
    settings |= {"log.sample_every": 0, "log.held_out_windows": 0}
    options = dict(settings=settings, data=str(arena_data), stages=["teacher"])
    program = f"""
import os, sys, incantation_jax
incantation_jax.fit({TINY!r}, sys.argv[1], **{options})
assert os.environ["XLA_CLIENT_MEM_FRACTION"] == "0.9"
"""
    entries = []
    for workdir in ("first", "second"):
        subprocess.run([sys.executable, "-c", program, tmp_path / workdir], check=True)
        entries.append({path.name for path in (tmp_path / "cache").rglob("*-cache")})
    assert entries[0] == entries[1] and any(name.startswith("jit_step") for name in entries[0])
