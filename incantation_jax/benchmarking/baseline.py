"""Runs the same student in PyTorch, checks that both agree, and times them in turn.

PyTorch runs in a process of its own, which may be of another environment.
"""

import contextlib
import json
import logging
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from incantation_jax.benchmarking import latency
from incantation_jax.codecs.block_codec import BlockCodec
from incantation_jax.codecs.taehv import TaehvCodec, WithTaehvDecoder
from incantation_jax.core.errors import UserError
from incantation_jax.method.sampler import Student
from incantation_jax.runtime import tensor_files
from incantation_jax.streaming.world_model import WorldModel

_MODES = ("eager", "compiled")
_ROUNDS = 5
_TOLERANCE = {"float32": 1e-3, "bfloat16": 5e-2}
_SETTLING = 0.25  # Seconds, in which the other side's idle threads stop spinning.
_log = logging.getLogger(__name__)


def require_torch(python: str) -> None:
    probe = [python, "-c", "import torch, numpy, safetensors"]
    if subprocess.run(probe, capture_output=True).returncode:
        raise UserError(
            f"{python} cannot import torch, numpy and safetensors. Install them, or name the "
            "Python of an environment that has them with --torch-python."
        )


@contextlib.contextmanager
def _worker(python: str, folder: Path) -> Iterator[Callable[..., Any]]:
    """A function that sends one request to torch_student.py, and returns its answer."""
    line = [python, "-P", str(Path(__file__).with_name("torch_student.py")), str(folder)]
    pipes: Any = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(line, **pipes) as process:

        def ask(**request: Any) -> Any:
            assert process.stdin and process.stdout
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                raise UserError("The PyTorch baseline stopped; its own message is above.")
            return json.loads(answer)

        yield ask


def _write_inputs(model: WorldModel, batch: int, frames: int, folder: Path) -> None:
    """The weights, and the prompts and noise that a fresh `Player` will meet."""
    student, codec = model.sampler, model.codec
    assert isinstance(student, Student) and isinstance(
        codec, BlockCodec | TaehvCodec | WithTaehvDecoder
    )
    arrays = {
        "dit": model.params | {"blocks": {str(i): x for i, x in enumerate(model.params["blocks"])}},
        "decoder": codec.params if isinstance(codec, BlockCodec) else codec.decoder_params,
        "first": np.stack([model.opening] * batch),
        "conds": np.array(
            [[model.conditioner(prompt)] * batch for prompt in latency.all_prompts(model)]
        ),
        "noise": np.stack([latency.frame_noise(student, batch, 1 + i) for i in range(frames)]),
    }
    tensor_files.save(folder / "inputs.safetensors", arrays)
    device = "cuda" if model.target.platform == "gpu" else "cpu"
    settings = model.config.to_dict() | {"device": device, "dtype": model.target.dtype.name}
    (folder / "settings.json").write_text(json.dumps(settings))


def _error(ours: np.ndarray, theirs: np.ndarray) -> float:
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(ours - ours.mean()))


def compare(model: WorldModel, batch: int, frames: int, python: str) -> dict[str, Any]:
    # Eager until the ring is full and its shapes are fixed; then compiled, as it wraps.
    checked = ["eager"] * (model.sampler.backbone.context.slots + 1) + ["compiled"] * 2
    player, durations = latency.Player(model, batch), dict[str, list[float]]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_inputs(model, batch, len(checked), folder)
        with _worker(python, folder) as ask:
            _log.info("Checking the PyTorch baseline, and compiling it.")
            described = ask(check=checked)
            theirs = tensor_files.load(folder / "outputs.safetensors")
            steps = [player.step() for _ in checked]
            errors = {
                what: max(
                    _error(np.asarray(a[part]), b) for a, b in zip(steps, theirs[what], strict=True)
                )
                for what, part in (("latents", "denoise"), ("pixels", "copy"))
            }
            tolerance = _TOLERANCE[model.target.dtype.name]
            # Pixels are rounded, so the smallest change can move one by a whole level.
            if not (errors["latents"] < tolerance and errors["pixels"] < tolerance + 0.01):
                raise UserError(f"The baseline gives other frames, so it is not timed: {errors}.")
            rounds = min(_ROUNDS, max(1, frames // 2))
            for side in ("jax", *_MODES) * rounds:
                time.sleep(_SETTLING)
                count = frames // rounds
                taken = player.time_frames(count) if side == "jax" else ask(time=side, frames=count)
                durations.setdefault(side, []).extend(taken)
    times = {side: latency.percentiles(np.array(each)) for side, each in durations.items()}
    return {
        "speedup_over_baseline": {m: times[m]["p50"] / times["jax"]["p50"] for m in _MODES},
        "baseline": {"ms_per_latent": times, "relative_error": errors, **described},
    }
