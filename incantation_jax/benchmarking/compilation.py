"""What XLA compiles for a session: how long that takes, how often, and into what."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from incantation_jax.runtime import compilation_cache
from incantation_jax.streaming import decoders
from incantation_jax.streaming.world_model import WorldModel

_COMPILATION = "/jax/core/compile/backend_compile_duration"


@contextlib.contextmanager
def compilations() -> Iterator[list[float]]:
    """Collects the duration of each XLA compilation inside the block."""
    seconds: list[float] = []

    def listen(event: str, duration_secs: float, **_: str | int) -> None:
        if event == _COMPILATION:
            seconds.append(duration_secs)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seconds
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def time_start_up(first_frames: Callable[[], Any]) -> dict[str, dict[str, float]]:
    """Times a first frame with nothing compiled, with the cache on disk, and all in memory."""
    compiling, waiting = {}, {}
    with tempfile.TemporaryDirectory() as folder, compilation_cache.kept_in(folder):
        for state in ("cold", "cached", "warm"):
            if state != "warm":
                jax.clear_caches()
            with compilations() as seconds:
                began = time.perf_counter()
                first_frames()
                waiting[state] = time.perf_counter() - began
            compiling[state] = float(sum(seconds))
    return {"compile_seconds": compiling, "seconds_to_first_frame": waiting}


def attention_kernel(hlo: str) -> str:
    """The kernel that a program really calls, whatever was asked for."""
    calls = {"cudnn": "__cudnn$fmha", "splash": "@tpu_custom_call"}
    return next((kernel for kernel, call in calls.items() if call in hlo), "xla")


def how_it_runs(model: WorldModel, traced: dict[str, Any]) -> dict[str, Any]:
    return {
        "sampler": f"{type(model.sampler).__name__.lower()}, {model.sampler.steps} steps",
        "decoder": decoders.get_decoder_name(model.codec, model.config.codec),
        "attention": attention_kernel(traced["denoise"].lower().as_text()),
        "precision": model.target.precision,
        "dtype": model.target.dtype.name,
        "chips": model.target.chips,
    }


def write_hlo(name: str, traced: Any, compiled: Any, folder: Path) -> None:
    """The folder holds a steady step. A prompt's keys are remembered, so theirs lies below it."""
    folder = folder / "new_prompt" if name == "text" else folder
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.stablehlo.txt").write_text(traced.lower().as_text(), "utf-8")
    (folder / f"{name}.optimized.txt").write_text(compiled.as_text(), "utf-8")
