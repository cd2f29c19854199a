"""Small models, files and commands that tests share."""

import dataclasses
import fractions
import io
import json
import os
import string
import subprocess
import sys
from pathlib import Path

import av
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import sentencepiece

from incantation_jax.core.config import load_config, settings_of
from incantation_jax.runtime import tensor_files
from incantation_jax.runtime.foreign import Source
from incantation_jax.runtime.target import PLAIN
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.text import t5
from incantation_jax.text.cast import Cast
from incantation_jax.text.conditioner import LanguageConditioner
from incantation_jax.training import compiling, phases, samples
from incantation_jax.weights import build
from incantation_jax.worlds import load_world

ROOT = Path(__file__).parents[1]
TINY = str(ROOT / "tests" / "tiny.py")
SAMPLES = ROOT.parent / "shared" / "samples"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the authors' clip is not here")


def slow(*values):
    """A case of a parametrised test that runs only with SLOW=1."""
    return pytest.param(*values, marks=pytest.mark.slow)


def tiny_config(encoder, **overrides):
    settings = {"text.encoder": encoder} | {k.replace("__", "."): v for k, v in overrides.items()}
    return load_config(TINY, [(name, str(value)) for name, value in settings.items()])


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32))


def randomised(abstract, seed=0):
    """Random values everywhere: gates and heads that start at zero would hide most faults."""
    rng = np.random.default_rng(seed)

    def draw(path, array):
        values = rng.standard_normal(array.shape, np.float32)
        if path[-1].key == "kernel":
            fan_in = array.shape[-2] if array.ndim < 4 else np.prod(array.shape[:-1])
            return jnp.asarray(values * np.float32(fan_in**-0.5))
        return jnp.asarray(0.2 * values + (path[-1].key in ("scale", "gamma", "latents_std")))

    return jax.tree.map_with_path(draw, abstract)


def random_params(config, seed=0):
    return randomised(build.abstract_params(config), seed)


def random_model(config, causal=True):
    config = settings_of(config)
    codec = build.build_codec(config, randomised(build.abstract_codec_params(config)))
    cast = Cast("", {"Player": ["Roll", "Jump"], "Ogre": ["Slam"]}, ["Player", "Ogre"], "Standing")
    known = [cast.prompt(cast.leads, {"Player": action}) for action in ("Roll", "Jump", "")]
    conditioner = LanguageConditioner.fit(config.text, known)
    opening = np.asarray(normal(1, *build.latent_shape(config)))
    return WorldModel(config, causal, random_params(config), codec, conditioner, cast, opening)


def arena_model(config):
    """Of random weights, with the arena's cast."""
    arena = load_world("arena")
    known = [((name, action),) for name, own in arena.repertoires.items() for action in own]
    return dataclasses.replace(
        random_model(config),
        conditioner=build.fit_conditioner(config, known),
        cast=Cast("arena", arena.repertoires, arena.leads, arena.neutral),
    )


def assert_close(actual, expected, tolerance=1e-4):
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def relative_error(actual, expected):
    actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def write_tokenizer(path):
    model = io.BytesIO()
    text = ["Player performs Roll. Ogre Knight Boss Standing Move slash", string.printable[:94]]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text * 4),
        model_writer=model,
        model_type="bpe",
        vocab_size=140,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.getvalue())


def write_tensors(path, shapes, seed=0):
    rng = np.random.default_rng(seed)
    tensors = {}
    for name, shape in shapes.items():
        scale = np.float32(np.prod(shape[1:]) ** -0.5)
        tensors[name] = rng.standard_normal(shape, np.float32) * scale
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, path)


def write_text_encoder(folder, seed=0, family="t5"):
    """A T5 of random weights, in the layout of transformers."""
    sizes = dict(vocab_size=140, d_model=16, d_ff=24, num_heads=2, d_kv=4, num_layers=2)
    write_tokenizer(folder / "spiece.model")
    config = dict(model_type=family, feed_forward_proj="gated-gelu", **sizes)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = t5.tensor_shapes(t5.T5Spec.read(Source(str(folder))))
    write_tensors(folder / "model.safetensors", shapes, seed)
    return folder


def write_clip(path, frames, times=None):
    """Writes `frames` at `times` in seconds, or at 16 fps."""
    times = np.arange(len(frames)) / 16 if times is None else times
    with av.open(str(path), "w") as output:
        webm = Path(path).suffix == ".webm"
        codec, options = ("libvpx-vp9", {"lossless": "1"}) if webm else ("libx264", {"qp": "0"})
        stream = output.add_stream(codec, options=options)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *frames[0].shape[:2], "yuv444p"
        stream.time_base = context.time_base = fractions.Fraction(1, 90_000)
        for pixels, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = round(time * 90_000), fractions.Fraction(1, 90_000)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def read_clip(path):
    with av.open(str(path)) as container:
        assert container.streams.video[0].average_rate == 16
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def manifest_line(video="clip.mp4", **participants):
    """Each participant is a list of (start, end, action)."""
    fields = ("start_time", "end_time", "short_caption")
    timelines = {
        name: {"timeline": [dict(zip(fields, event, strict=True)) for event in events]}
        for name, events in participants.items()
    }
    return json.dumps({"video": video, "prompt": {"participants": timelines}})


def command(verb, *args, cwd=ROOT, **env):
    line = [sys.executable, "-m", f"incantation_jax.{verb}", *map(str, args)]
    if "JAX_NUM_CPU_DEVICES" in env:
        # A collective holds a thread while it waits. With one thread a device, two can deadlock.
        env["PJRT_NPROC"] = "64"
    return subprocess.run(line, capture_output=True, text=True, cwd=cwd, env=os.environ | env)


def run(verb, *words):
    """A command's module, in this process."""
    verb.main(list(map(str, words)))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def succeed(verb, *args, **options):
    result = command(verb, *args, **options)
    assert result.returncode == 0, result.stderr
    return result


def pod_programs(config, mesh, target=PLAIN):
    """Each stage's step and the student's rollout, traced from shapes on `mesh`."""
    for phase in phases.phases(config, target)[-3:]:
        yield phase.name, compiling.traced_steps(phase, mesh)["update"]
    arguments = phase.arguments(mesh)
    student = build.build_student(config, build.build_backbone(config, target))
    yield (
        "rollout",
        samples.jit_rollout(student, target, mesh).trace(
            arguments.frozen.teacher, *arguments.batch
        ),
    )


def stored_weights(folder):
    return tensor_files.load(folder / "dit.safetensors")


def losses(workdir):
    rows = metric_rows(workdir)
    return {(r["stage"], r["step"]): [r["loss"], r.get("critic_loss", 0.0)] for r in rows}


def metric_rows(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]
