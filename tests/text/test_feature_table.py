"""The text table stays on disk, is shared between model directories, and keeps its digest."""

import errno
import json
import shutil
import tracemalloc
import types
from pathlib import Path

import numpy as np
import pytest
from support import TINY, random_model, run, tiny_config

import incantation_jax
from incantation_jax import UserError, plan
from incantation_jax.core.config import settings_of
from incantation_jax.data.dataset import TRAIN, Dataset
from incantation_jax.data.loader import ShardExamples
from incantation_jax.method.context import ContextSpec
from incantation_jax.runtime import disk, sharding, tensor_files, tensor_reader
from incantation_jax.text import conditioner
from incantation_jax.text.conditioner import FILE, LanguageConditioner
from incantation_jax.text.encoder import TextEncoder
from incantation_jax.training import admission, pipeline
from incantation_jax.training.phases import phases
from incantation_jax.weights import build
from incantation_jax.weights.model_folder import SHIPPED

PROMPTS = [(("Player", action),) for action in ("Roll", "Move left", "Standing")]


def disable_hard_links(monkeypatch):
    def raise_unsupported(self, target):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(Path, "hardlink_to", raise_unsupported)


def test_no_operation_loads_the_table_into_memory(encoder, tmp_path, monkeypatch):
    config = tiny_config(encoder, text__standardize=True, model__text_dim=1024)
    prompts = [(("Player", f"Action {index}"),) for index in range(1000)]
    monkeypatch.setattr(TextEncoder, "spec", types.SimpleNamespace(width=1024))
    monkeypatch.setattr(TextEncoder, "tokenize", lambda self, text: [0] * 16)
    features = np.random.default_rng(0).standard_normal((16, 1024), np.float32)
    monkeypatch.setattr(TextEncoder, "encode", lambda _, texts, how: [+features for _ in texts])
    monkeypatch.setattr(conditioner, "TEXTS_PER_CHUNK", 16)
    monkeypatch.setattr(tensor_reader, "_BLOCK_BYTES", 2**20)
    disable_hard_links(monkeypatch)
    split = types.SimpleNamespace(episodes=[types.SimpleNamespace(length=2)])
    dataset = types.SimpleNamespace(splits={TRAIN: split}, prompts=prompts)
    tracemalloc.start()
    try:
        build.fit_conditioner(config, prompts, tmp_path)
        loaded = build.load_conditioner(config, tmp_path)
        ShardExamples(dataset, loaded, ContextSpec(1, 7, 16), 0.1)
        loaded.expect(prompts)
        conditioner.save_conditioner(loaded, tmp_path / "model")
        conditioner.digest_conditioner(loaded)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < (tmp_path / "model" / FILE).stat().st_size / 10


def test_streamed_normalization_standardizes_the_features(encoder):
    fitted = build.fit_conditioner(tiny_config(encoder, text__standardize=True), PROMPTS)
    tokens = np.concatenate([fitted(prompt) for prompt in PROMPTS])
    np.testing.assert_allclose(tokens.mean(axis=0), 0, atol=1e-5)
    assert tokens.std() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("name", ["arena", "duel"])
def test_digest_of_a_stored_table_is_that_of_its_tensors(config, name, monkeypatch):
    monkeypatch.setattr(tensor_reader, "_BLOCK_BYTES", 100_000)
    loaded = LanguageConditioner.load(config.text, SHIPPED / name)
    expected = tensor_files.digest_of_tree(tensor_files.load(SHIPPED / name / FILE))
    assert conditioner.digest_conditioner(loaded) == expected
    assert tensor_files.digest_of_tree(loaded.arrays()) == expected


@pytest.mark.parametrize("has_links", [True, False])
def test_saved_table_is_linked_if_possible_and_self_contained(
    config, tmp_path, monkeypatch, has_links
):
    if not has_links:
        disable_hard_links(monkeypatch)
    fitted = build.fit_conditioner(config, PROMPTS, tmp_path / "run")
    conditioner.save_conditioner(fitted, tmp_path / "model")
    assert (tmp_path / "model" / FILE).samefile(tmp_path / "run" / FILE) == has_links
    shutil.rmtree(tmp_path / "run")
    loaded = build.load_conditioner(config, tmp_path / "model")
    np.testing.assert_array_equal(loaded(PROMPTS[1]), fitted(PROMPTS[1]))


def test_replaced_file_is_not_linked_in_place_of_the_open_table(config, tmp_path):
    first = build.fit_conditioner(config, PROMPTS, tmp_path / "run")
    expected = (tmp_path / "run" / FILE).read_bytes()
    build.fit_conditioner(config, PROMPTS[:1], tmp_path / "run")
    conditioner.save_conditioner(first, tmp_path / "model")
    assert (tmp_path / "model" / FILE).read_bytes() == expected


def test_loaded_model_outlives_its_directory(config, tmp_path):
    (model := random_model(config)).save(tmp_path / "model")
    loaded = incantation_jax.load(tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    np.testing.assert_array_equal(loaded.embed(), model.embed())


def test_truncation_of_an_open_table_is_reported(config, tmp_path):
    fitted = build.fit_conditioner(config, PROMPTS, tmp_path)
    (tmp_path / FILE).write_bytes(b"")
    with pytest.raises(UserError, match=r"text.safetensors was truncated"):
        fitted(PROMPTS[0])


def test_plan_counts_the_bytes_that_fitting_writes(encoder, config, arena_data, tmp_path):
    def plan_table(*flags):
        output = tmp_path / "plan.json"
        run(plan, "--config", TINY, f"--config.text.encoder={encoder}", "--json", output, *flags)
        return json.loads(output.read_text())["text_table"]

    fitted = build.fit_conditioner(config, Dataset(arena_data, config).prompts)
    assert plan_table("--data", arena_data)["bytes"] == fitted.arrays()["features"].nbytes
    assert plan_table("--prompts", 50_000)["bytes"] == 50_000 * 17 * 16 * 4


@pytest.mark.parametrize(("has_links", "table_count"), [(True, 1), (False, 6)])
def test_disk_check_counts_each_copy(config, tmp_path, monkeypatch, has_links, table_count):
    if not has_links:
        disable_hard_links(monkeypatch)
    required = []
    monkeypatch.setattr(disk, "require_room", lambda _, needs, advice: required.append(needs[0][1]))
    for table_bytes in (0, 1000):
        stages = phases(settings_of(config))
        admission.require_disk(stages, sharding.make_mesh(0), tmp_path, table_bytes)
    assert required[1] - required[0] == 1000 * table_count


def test_table_larger_than_the_disk_is_refused_before_encoding(
    config, arena_data, tmp_path, monkeypatch
):
    monkeypatch.setattr(build, "count_text_table_bytes", lambda *_: 10**16)
    with pytest.raises(UserError, match=r"on the disk of .* The text table takes"):
        pipeline.train(config, tmp_path / "run", data=arena_data)
    assert not (tmp_path / "run" / FILE).exists()
