"""Runs that start from a trained model."""

import dataclasses

import numpy as np
import pytest
from support import arena_model, assert_close, tiny_config

from incantation_jax import UserError
from incantation_jax.core.config import load_config
from incantation_jax.runtime import tensor_files
from incantation_jax.streaming import loading
from incantation_jax.training import pipeline
from incantation_jax.weights import build, model_folder

KNOWN = (("Player", "Roll"),)


@pytest.fixture(scope="module")
def start(encoder, tmp_path_factory):
    """Its text features are scaled on one prompt, and so unlike any fit to the arena's."""
    config, folder = tiny_config(encoder, text__standardize=True), tmp_path_factory.mktemp("start")
    conditioner = build.fit_conditioner(config, [KNOWN])
    dataclasses.replace(arena_model(config), conditioner=conditioner).save(folder / "model")
    return folder / "model"


def tuning(encoder, start, **changes):
    return tiny_config(encoder, text__standardize=True, pretrained__model=start, **changes)


def test_a_run_takes_the_weights_codec_and_text_scale_of_its_start(encoder, start, tmp_path):
    config = tuning(encoder, start, context__recent=1, teacher__optimizer__rate=1e-9)
    pipeline.train(config, tmp_path, ["teacher"])
    tuned = tmp_path / "teacher_model"
    for file in (model_folder.DIT, model_folder.CODEC):
        assert_close(tensor_files.load(tuned / file), tensor_files.load(start / file))
    np.testing.assert_allclose(
        loading.load(tuned).cond(KNOWN), loading.load(start).cond(KNOWN), atol=1e-4
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model__heads": 1}, "model.heads was 2 and is now 1"),
        ({"text__conditioner": "action_id"}, "needs the language conditioner"),
        ({}, "another codec than pretrained.model's"),
    ],
)
def test_a_start_that_does_not_fit_is_refused(
    encoder, start, arena_data, tmp_path, changes, message
):
    with pytest.raises(UserError, match=message):
        pipeline.train(tuning(encoder, start, **changes), tmp_path, data=arena_data)


def test_the_shipped_model_fits_its_config():
    config = load_config("arena_shipped", [("pretrained.model", "arena")])
    assert model_folder.to_fine_tune(config) == model_folder.find("arena")
