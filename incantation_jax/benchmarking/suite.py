"""One benchmark run: a sampler's latency beside the floor that its device sets."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax
import numpy as np

from incantation_jax.benchmarking import baseline, compilation, latency, machine, profile
from incantation_jax.benchmarking.random_model import random_model
from incantation_jax.core.settings import Settings
from incantation_jax.weights import cost

_SECONDS, _FRAMES = 10, (5, 2000)  # Unless told how many, it times the frames of about that long.
_TRACED_FRAMES, _PROFILED_FRAMES = 3, 20
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    teacher: bool = False
    batch: int = 1
    frames: int | None = None
    torch_python: str | None = None
    trace: Path | None = None
    hlo: Path | None = None
    profile: bool = False
    skip_start_up: bool = False


def time_sampler(config: Settings, options: Options, limits: machine.Limits) -> dict[str, Any]:
    model = random_model(config)
    model, batch = dataclasses.replace(model, causal=not options.teacher), options.batch
    _log.info("Compiling.")
    start_up = {}
    if not options.skip_start_up:
        start_up = compilation.time_start_up(lambda: latency.Player(model, batch).step())
    player = latency.Player(model, batch)
    # A teacher reads every slot whether it is filled or not, and its frames are slow.
    filling = player.time_frames(1 if options.teacher else model.sampler.backbone.context.slots)
    frames = options.frames or int(np.clip(1000 * _SECONDS / np.median(filling), *_FRAMES))
    _log.info("Timing.")
    timed, parts = latency.time_session(player, frames), model.engine.traced(batch)
    if options.profile:
        _log.info("The p50 is %.3g ms. Profiling.", timed["ms_per_latent"]["p50"])
        count = min(frames, _PROFILED_FRAMES)
        timed["profile"] = profile.profile_steps(player.step, count, model.target.platform, parts)
    if options.trace:
        with jax.profiler.trace(options.trace, create_perfetto_trace=True):
            player.time_frames(_TRACED_FRAMES)
    del player

    if options.hlo:
        for name, program in parts.items():
            compilation.write_hlo(name, program, program.lower().compile(), options.hlo)
    work = (cost.teacher_frame if options.teacher else cost.student_frame)(config, batch)
    decoding = parts["decode"].lower(lowering_platforms=("cpu",)).cost_analysis() or {}
    # These are one chip's. Every chip decodes, and FP8 or int8 is counted as if it were wide.
    flops = work.flops / model.target.chips + decoding.get("flops", 0.0)
    bytes_read = work.values_read * model.target.dtype.itemsize / model.target.chips
    floor = limits.floor_ms(flops, bytes_read)
    results = (
        timed
        | start_up
        | {
            "floor": {"ms": floor, "flops": flops, "bytes_read": bytes_read},
            "fraction_of_floor": floor / timed["ms_per_latent"]["p50"],
            "batch": batch,
            **compilation.how_it_runs(model, parts),
        }
    )
    if options.torch_python:
        results |= baseline.compare(model, batch, frames, options.torch_python)
    return results
