"""`convert` stores the text encoder in 16 bits."""

import json
import shutil
import types

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from small_wan import write_checkpoint
from support import relative_error

from incantation_jax import UserError
from incantation_jax.text import t5
from incantation_jax.text.encoder import TextEncoder
from incantation_jax.weights import pretrained

WEIGHTS = "text_encoder/model.safetensors"


@pytest.fixture
def source(tmp_path):
    return write_checkpoint(tmp_path / "source")


@pytest.mark.parametrize(
    ("source_dtype", "expected_dtype"),
    [(jnp.float32, jnp.bfloat16), (jnp.bfloat16, jnp.bfloat16), (jnp.float16, jnp.float16)],
)
def test_sharded_encoder_is_stored_in_16_bits(
    source, tmp_path, monkeypatch, source_dtype, expected_dtype
):
    monkeypatch.setattr(t5, "_EMBEDDING_CHUNK_ROWS", 64)  # The 140 rows end in a partial chunk.
    tensors = safetensors.numpy.load_file(source / WEIGHTS)
    (source / WEIGHTS).unlink()
    for name, tensor in tensors.items():
        shard_path = source / "text_encoder" / f"{name}.safetensors"
        safetensors.numpy.save_file({name: tensor.astype(source_dtype)}, shard_path)
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (source / f"{WEIGHTS}.index.json").write_text(json.dumps(index))

    pretrained.convert(str(source), tmp_path / "output")
    actual = safetensors.numpy.load_file(tmp_path / "output" / WEIGHTS)
    assert actual.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(actual[name], tensor.astype(expected_dtype), strict=True)


def test_rounded_encoder_stays_close_to_the_float32_one(source, tmp_path):
    pretrained.convert(str(source), tmp_path / "output")
    shutil.copy(source / "tokenizer" / "spiece.model", source / "text_encoder")
    actual, expected = (
        TextEncoder(str(directory / "text_encoder"), 20).encode(["Roll"])[0]
        for directory in (tmp_path / "output", source)
    )
    assert 0 < relative_error(actual, expected) < 2e-2


def test_disk_check_counts_the_encoder_in_16_bits(source, tmp_path, monkeypatch):
    source_bytes = sum(path.stat().st_size for path in source.rglob("*.safetensors"))
    encoder_bytes = (source / WEIGHTS).stat().st_size
    usage = types.SimpleNamespace(free=source_bytes - 0.75 * encoder_bytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="Converting needs about"):
        pretrained.convert(str(source), tmp_path / "output")
    usage.free = source_bytes - 0.5 * encoder_bytes
    pretrained.convert(str(source), tmp_path / "output")
