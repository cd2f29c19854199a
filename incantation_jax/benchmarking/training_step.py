"""Times a stage's training step on one device, with a batch that is already there."""

import collections
import time
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from incantation_jax.benchmarking import machine
from incantation_jax.benchmarking.random_model import random_weights
from incantation_jax.core.settings import Settings
from incantation_jax.method.window import Window
from incantation_jax.runtime import chips, sharding
from incantation_jax.runtime import target as targets
from incantation_jax.training import compiling
from incantation_jax.training.footprint import Footprint
from incantation_jax.training.phases import Frozen, Phase, phases
from incantation_jax.training.stage import update_at

_TIMED_STEPS = 3  # Of each of the stage's programs, after one to warm up.


def _create_random_batch(phase: Phase, shapes: Any) -> Any:
    rng = np.random.default_rng(0)
    batch = jax.tree.map(lambda array: rng.standard_normal(array.shape, np.float32), shapes)
    if isinstance(batch, Window):  # Its frame indices are those of a full context.
        context = phase.config.context
        frames = np.r_[: context.sink, context.cap - context.recent : context.cap]
        indices: Any = np.tile(frames, (len(batch.now), 1)), np.full(len(batch.now), context.cap)
        batch = batch._replace(frames=indices[0], now=indices[1])
    return jax.tree.map(
        lambda x, like: jax.device_put(x.astype(like.dtype), like.sharding), batch, shapes
    )


def compile_stage(config: Settings, stage: str) -> tuple[Phase, Mesh, dict[str, Any]]:
    """Compiles a stage's programs with the remat and microbatches that `train` would choose."""
    hardware, shape = targets.here(), sharding.abstract_mesh(0, 1)
    mesh = Mesh(np.reshape(hardware.devices[:1], (1, 1)), shape.axis_names, shape.axis_types)
    (phase,) = (
        p for p in phases(config, targets.for_training(config, hardware)) if p.name == stage
    )
    phase.check(mesh.size)
    phase = compiling.fitted(phase, mesh, hardware)
    traced = compiling.traced_steps(phase, mesh)
    return phase, mesh, {name: each.lower().compile() for name, each in traced.items()}


def time_training(config: Settings, stage_name: str, limits: machine.Limits) -> dict[str, Any]:
    phase, mesh, programs = compile_stage(config, stage_name)
    stage, (state, frozen, batch) = phase.build(), phase.arguments(mesh)
    placement, frozen_placement = jax.tree.map(lambda array: array.sharding, (state, frozen))
    frozen = Frozen(*(shapes and random_weights(shapes) for shapes in frozen))
    frozen, batch = jax.device_put(frozen, frozen_placement), _create_random_batch(phase, batch)
    state = jax.jit(stage.init, out_shardings=placement)(
        random_weights(phase.learnt()), frozen.teacher
    )
    stop_flags, durations = np.zeros(phase.settings.batch, bool), collections.defaultdict(list)
    for step in range(1 + _TIMED_STEPS):
        for name, program in programs.items():
            start, seed = time.perf_counter(), np.array([0, 0, step], np.uint32)
            state, metrics, _ = jax.block_until_ready(
                program(state, frozen, batch, stop_flags, seed)
            )
            durations[name].append(time.perf_counter() - start)
    samples = {f"seconds_per_{name}": each[1:] for name, each in durations.items()}
    # Self-Forcing alternates between two programs, so this is the mean over one cycle of them.
    cycle = range(1, 1 + getattr(phase.settings, "critic_steps", 1))
    medians = [np.median(samples[f"seconds_per_{update_at(stage, i).__name__}"]) for i in cycle]
    seconds, target = float(np.mean(medians)), phase.target
    _, planned = next(Footprint(phase).choices(mesh, target))
    return {
        "stage": stage_name,
        "seconds_per_step": seconds,
        "batch": phase.settings.batch,
        "remat": phase.config.model.remat,
        "microbatches": phase.settings.microbatches,
        "model_flops": stage.flops,
        "mfu": stage.flops / seconds / chips.peak_flops(target.dtype, target.platform),
        "model_flops_utilisation": stage.flops / seconds / limits.flops_per_second,
        "last_metrics": {name: float(value) for name, value in metrics.items()},
        # No codec is loaded here.
        "memory_bytes": {
            "peak": machine.peak_bytes(),
            "plan": sum(planned.values()) - planned["codec"],
        },
        "samples": samples,
    }
