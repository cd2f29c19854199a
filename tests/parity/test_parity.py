"""Our networks against diffusers and transformers, run live on the same weights."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from small_wan import write_transformer
from support import random_params, relative_error, write_tokenizer

from incantation_jax.codecs import taehv, taehv_weights, wan_vae
from incantation_jax.core.config import changed, load_config
from incantation_jax.core.section import fields
from incantation_jax.nn import dit
from incantation_jax.nn.block import Block
from incantation_jax.nn.linear import Linear
from incantation_jax.nn.window_view import WindowView
from incantation_jax.runtime import tensor_files
from incantation_jax.runtime.foreign import Source
from incantation_jax.text import t5
from incantation_jax.text.encoder import TextEncoder
from incantation_jax.weights import build, pretrained, to_diffusers

pytestmark = pytest.mark.parity
SCRIPT = Path(__file__).with_name("reference.py")
SMALL = ["wan22_a", "wan22_b", "wan21_a", "wan21_b"]  # Those that end in b are stored in bf16.
precisions = pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("bfloat16", 2e-2)])


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    folder = tmp_path_factory.mktemp("references")
    subprocess.run([os.environ["PARITY_PYTHON"], SCRIPT, "cases", folder], check=True)
    yield folder
    shutil.rmtree(folder)


@functools.cache
def converted(source):
    write_tokenizer(source / "tokenizer" / "spiece.model")
    pretrained.convert(str(source), source / "ours")
    settings = json.loads((source / "ours" / "pretrained.json").read_text())["settings"]
    return source / "ours", settings, safetensors.numpy.load_file(source / "outputs.safetensors")


def check(ours, theirs, bound):
    error = relative_error(ours, theirs)
    print(f"relative error {error:.1e}")
    assert error < bound


def streamed(step, pieces):
    state, outputs = None, []
    for piece in pieces:
        state, output = step(state, piece)
        outputs.append(np.asarray(output, np.float32))
    return outputs


def velocity(params, settings, theirs, dtype):
    spec = dit.DiTSpec(
        **settings["model"], remat="full", unroll=False, channels=settings["codec"]["channels"]
    )
    network = dit.DiT(spec, Block(spec.heads, Linear(jnp.dtype(dtype))))
    rotation = spec.rotation(jnp.tile(jnp.arange(3), (2, 1)), theirs["latents"])

    def run(self):
        time, text = self.read_time(theirs["levels"]), self.read_text(theirs["encoded"])
        view = WindowView(rotation, None, jnp.full((2, 1), 3))
        return self(theirs["latents"], time, text, view, None)[0]

    return jax.jit(functools.partial(network.apply, method=run))({"params": params})


@precisions
@pytest.mark.parametrize("case", ["wan22_a", "wan22_b", "full_width"])
def test_dit(references, case, dtype, bound):
    folder, settings, theirs = converted(references / case)
    params = tensor_files.load(folder / "dit.safetensors")
    check(velocity(params, settings, theirs, dtype), theirs["velocity"], bound)


def test_diffusers_runs_weights_of_ours_as_we_do(references):
    _, settings, theirs = converted(case := references / "wan22_a")
    config = changed(load_config("wan5b"), dict(fields(settings)))
    write_transformer(case / "tuned", config, params := random_params(config))
    to_diffusers.convert(str(case / "tuned"), case / "back")
    subprocess.run([os.environ["PARITY_PYTHON"], SCRIPT, "again", case], check=True)
    again = safetensors.numpy.load_file(case / "again.safetensors")["velocity"]
    check(velocity(params, settings, theirs, "float32"), again, 1e-4)


@precisions
@pytest.mark.parametrize("case", SMALL)
@pytest.mark.parametrize("method", ["encode", "decode"])
def test_vae(references, case, method, dtype, bound):
    folder, settings, theirs = converted(references / case)
    vae = wan_vae.Vae(build.vae_spec(settings["codec"]), jnp.dtype(dtype))
    variables = {"params": tensor_files.load(folder / "vae.safetensors")}
    step = functools.partial(jax.jit(functools.partial(vae.apply, method=method)), variables)
    if method == "encode":
        latents = streamed(step, np.split(theirs["video"], [1, 5, 9, 13], axis=1))
        check(np.stack(latents, axis=1), theirs["encoded_video"], bound)
    else:
        frames = streamed(step, theirs["codes"].swapaxes(0, 1))
        check(np.concatenate(frames, axis=1).clip(-1, 1), theirs["decoded"], bound)


@pytest.mark.parametrize("case", ["wan22_a", "wan22_b"])
def test_umt5(references, case):
    converted_directory, _, theirs = converted(references / case)
    # Converting rounds float32 weights to bfloat16, so those are read from their source.
    directory = converted_directory if case.endswith("_b") else references / case
    encoder = t5.T5Encoder(*t5.open_files(Source(str(directory / "text_encoder"))))
    encoded = encoder(theirs["ids"][None], theirs["lengths"][None].astype(np.int32))[0]
    real = np.arange(160) < theirs["lengths"][:, None]
    check(encoded[real], theirs["encoded"][real], 1e-4)


@pytest.mark.parametrize("name", ["google/flan-t5-small", "sentence-transformers/sentence-t5-base"])
def test_trained_encoders_from_text(references, name):
    theirs = safetensors.numpy.load_file(references / f"{name.partition('/')[2]}.safetensors")
    ours = TextEncoder(name, 192).encode(list(theirs))
    for features, expected in zip(ours, theirs.values(), strict=True):
        check(features, expected, 1e-4)


@precisions
@pytest.mark.parametrize(("file", "config"), [("taew2_2", "wan5b"), ("taew2_1", "wan1_3b")])
def test_tiny_decoder_streamed_equals_whole(references, file, config, dtype, bound):
    codec = load_config(config).codec
    params = taehv_weights.read_params(references / f"{file}.safetensors", codec, ("decoder",))
    theirs = safetensors.numpy.load_file(references / f"{file}.outputs")
    decoder = taehv.Decoder(codec.stride // 8, dtype=jnp.dtype(dtype))
    step = functools.partial(jax.jit(decoder.apply), {"params": params["decoder"]})
    check(
        np.concatenate(streamed(step, theirs["codes"].swapaxes(0, 1)[:, :, None]), axis=1),
        theirs["decoded"],
        bound,
    )
