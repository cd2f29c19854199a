"""LoRA over a frozen base, in every stage."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    arena_model,
    assert_close,
    metric_rows,
    normal,
    random_params,
    randomised,
    relative_error,
    stored_weights,
    tiny_config,
)

import incantation_jax
from incantation_jax import UserError
from incantation_jax.core.config import STAGES, settings_of
from incantation_jax.method import randomness, window
from incantation_jax.nn import lora
from incantation_jax.runtime import tensor_files
from incantation_jax.runtime.target import PLAIN, Target
from incantation_jax.training import checkpoints, pipeline, workdir
from incantation_jax.training.metric_log import MetricLog
from incantation_jax.training.phases import phases
from incantation_jax.weights import build, model_folder


@pytest.fixture(scope="module")
def base(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base") / "model"
    arena_model(tiny_config(encoder)).save(folder)
    return folder


@pytest.fixture(scope="module")
def adapting(encoder, base):
    settings = dict(adapters__rank=3, pretrained__model=base, self_forcing__scored_frames=2)
    return lambda **changes: settings_of(tiny_config(encoder, **settings | changes))


@pytest.fixture(scope="module")
def unbroken(adapting, tmp_path_factory):
    pipeline.train(adapting(log__sample_every=9), folder := tmp_path_factory.mktemp("adapted"))
    return folder


def velocity(backbone, params):
    parts = normal(0, 2, 3, 4, 8, 4), np.array([0, 3, 4]), 5, normal(1, 2, 4, 8, 4)
    clean, keys = (
        window.Window(*parts, normal(2, 2, 5, 16)),
        randomness.for_each(jax.random.key(0), 2),
    )
    sample = window.noised(clean, jnp.full(2, 0.6), keys)
    return jax.jit(functools.partial(window.velocity, backbone, causal=True))(params, sample)


def test_merged_weights_equal_unmerged_ones_and_fresh_adapters_change_nothing(adapting):
    config = adapting()
    phase, weights = phases(config)[0], random_params(config)
    plain, adapted = build.build_backbone(config), phase.build(weights).backbone
    adapters, before = randomised(phase.learnt(), 1), velocity(plain, weights)
    assert relative_error(velocity(adapted, phase.fresh_adapters()), before) < 1e-6
    after = velocity(adapted, adapters)
    assert relative_error(velocity(plain, lora.merged(weights, adapters)), after) < 1e-5
    assert relative_error(after, before) > 0.1


def test_on_an_accelerator_there_is_one_base_and_its_matrices_are_bfloat16():
    config = settings_of(incantation_jax.load_config("wan5b_lora"))
    state, frozen, _ = phases(config, Target(dtype=jnp.dtype("bfloat16")))[-1].shapes()
    assert 10.0e9 < sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(frozen.base)) < 10.3e9
    assert all(x.ndim < 3 or 128 in x.shape for x in jax.tree.leaves((state, frozen.teacher)))


@pytest.mark.parametrize("stage", STAGES)
def test_each_stage_checkpoints_only_adapters_and_saves_them_merged(unbroken, base, stage):
    shapes = checkpoints.shapes_in(workdir.saved_steps(unbroken, stage)[0])
    assert all(name.endswith((".a.kernel", ".b.kernel")) for name, shape in shapes.items() if shape)
    folder, start = workdir.model_folder(unbroken, stage), stored_weights(base)
    adapters = tensor_files.load(folder / model_folder.ADAPTERS)
    assert all(x.any() for x in jax.tree.leaves(adapters))
    assert_close(stored_weights(folder), lora.merged(start, adapters), 1e-6)
    assert list(unbroken.glob(f"samples/{stage}_*.mp4"))
    assert incantation_jax.load(folder).start().step({"Player": "Roll"}).shape == (4, 48, 96, 3)


@pytest.mark.slow
def test_a_run_killed_in_every_stage_ends_bit_equal(unbroken, adapting, tmp_path, monkeypatch):
    write, stops = MetricLog.write, [5, 2, 5]

    def write_and_stop(log, step, metrics):
        write(log, step, metrics)
        if stops and (log._stage, step) == (STAGES[-len(stops)], stops[0]):
            stops.pop(0)
            raise KeyboardInterrupt

    monkeypatch.setattr(MetricLog, "write", write_and_stop)
    for _ in STAGES:
        with pytest.raises(KeyboardInterrupt):
            pipeline.train(adapting(), tmp_path, data=unbroken / "data")
    pipeline.train(adapting(), tmp_path)
    assert_close(*(stored_weights(each / "model") for each in (tmp_path, unbroken)), 0)
    assert len(metric_rows(tmp_path)) == len(metric_rows(unbroken))


def test_another_base_or_rank_is_refused_by_name_and_a_moved_base_is_not(
    unbroken, adapting, base, tmp_path
):
    run, moved = (shutil.copytree(old, tmp_path / old.name) for old in (unbroken, base))
    pipeline.train(adapting(pretrained__model=moved), run)
    (moved / model_folder.DIT).unlink()
    tensor_files.save(moved / model_folder.DIT, random_params(adapting(), seed=1))
    with pytest.raises(UserError, match=f"adapters in .* pretrained.model, {moved}, holds others"):
        pipeline.train(adapting(pretrained__model=moved), run)
    with pytest.raises(UserError, match=r"adapters\.rank was 3 and is now 0"):
        pipeline.train(adapting(adapters__rank=0), run)
    with pytest.raises(UserError, match=r"adapters\.rank needs a base"):
        adapting(pretrained__model="")


def test_mixed_products_give_plain_gradients_without_rounding_them(config):
    config, narrow = settings_of(config), Target(dtype=jnp.dtype("bfloat16"))
    params = random_params(config)

    def gradient(target):
        backbone = build.training_backbone(config, target)
        slopes = jax.grad(lambda p: jnp.mean(velocity(backbone, p) ** 2))(params)
        return slopes["blocks"]["ffn"]["up"]["kernel"]

    exact, mixed = gradient(PLAIN), gradient(narrow)
    assert relative_error(mixed, exact) < 0.05
    assert np.mean(mixed == mixed.astype(jnp.bfloat16)) < 0.1
