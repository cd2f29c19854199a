"""The one sharded loop. It knows no stage by name."""

import contextlib
import dataclasses
import functools
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from incantation_jax.core.errors import Stopped, UserError
from incantation_jax.data.examples import Examples
from incantation_jax.data.loader import batches
from incantation_jax.nn.dit import Params
from incantation_jax.runtime import chips, sharding
from incantation_jax.training.checkpoints import Checkpoints
from incantation_jax.training.held_out import held_out_loss
from incantation_jax.training.monitor import Monitor, not_finite
from incantation_jax.training.phases import Frozen, Phase
from incantation_jax.training.stage import HELD_OUT_LOSS, Update, update_at
from incantation_jax.training.train_step import jit_step
from incantation_jax.training.workdir import checkpoint_folder


@dataclasses.dataclass(frozen=True)
class Job:
    """A stage, with what it starts from and what becomes of it."""

    phase: Phase
    seed: tuple[int, ...]
    first_batch: int  # The batch that the stage began with, before any resuming.
    examples: Examples
    held_out: Examples | None
    start: Callable[[], Params]
    frozen: Frozen
    sample: Callable[[int, Params], Mapping[str, float]]  # Writes a video; returns its metrics.
    keep_best: Callable[[int, Params], None] | None  # Is given the best, unless that is the last.


def _all_finite(state: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(state)]).all()


@contextlib.contextmanager
def _sigterm() -> Iterator[threading.Event]:
    received = threading.Event()
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda *_: received.set())
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield received


def run(job: Job, mesh: Mesh, workdir: Path) -> Params:
    """Trains `job` to its last step, from its newest checkpoint if it has one."""
    phase, stage, config = job.phase, job.phase.build(), job.phase.config
    name, last, size, settings = phase.name, phase.settings.steps, phase.settings.batch, config.log
    abstract = phase.arguments(mesh).state
    placement = jax.tree.map(lambda array: array.sharding, abstract)
    rows, programs = sharding.own_rows(mesh, size), dict[Update, Any]()
    peak = chips.peak_flops(phase.target.dtype, phase.target.platform)
    held_out = held_out_loss(phase, mesh, job.held_out)
    jit = functools.partial(jax.jit, compiler_options=phase.get_compiler_options())
    all_finite = jit(_all_finite)

    with contextlib.ExitStack() as stack:
        folder, ranking = checkpoint_folder(workdir, name), HELD_OUT_LOSS if held_out else "score"
        checkpoints = Checkpoints(folder, settings.checkpoints_kept, ranking, jit)
        sigterm = stack.enter_context(_sigterm())  # Outermost, so that it covers the last save.
        stack.callback(checkpoints.close)
        done, state = checkpoints.resume(abstract)
        if done > last:
            raise UserError(f"{name}.steps is {last}, but this run is at step {done}.")
        if state is None:
            state = jit(stage.init, out_shardings=placement)(job.start(), job.frozen.teacher)
        steps = range(done + 1, last + 1)
        monitor = Monitor(name, steps, settings, workdir, stage.flops / mesh.size / peak)
        stack.callback(monitor.close)
        draw = functools.partial(stage.draw, job.examples)
        # Examples are numbered by step and batch, so a smaller batch would meet old numbers again.
        draws = job.seed if size == job.first_batch else (*job.seed, size)
        stream = batches(draw, size, rows, draws, done, config.loader.in_memory)
        asked: Any = False

        for step in steps:
            with monitor.waiting_for_data(step):
                batch = next(stream)
            inputs = sharding.from_hosts(mesh, (batch, np.full(len(rows), sigterm.is_set())))
            before, seed = asked, np.array([*job.seed, step], np.uint32)
            if (update := update_at(stage, step)) not in programs:
                programs[update] = jit_step(phase, mesh, placement, step)
            state, latest, asked = programs[update](state, job.frozen, *inputs, seed)
            # Waiting only for the step before keeps the device busy, and the host one step ahead.
            stops = bool(before)
            monitor.add(step, latest)
            logs, saves, samples = (
                every > 0 and (step % every == 0 or step == last)
                for every in (settings.every, settings.checkpoint_every, settings.sample_every)
            )
            if not (logs or saves or samples or stops):
                continue
            metrics = monitor.means(step)
            if held_out and (saves or samples):
                metrics[HELD_OUT_LOSS] = held_out(stage.weights(state), job.frozen)
            if samples:
                metrics |= job.sample(step, stage.weights(state))
            monitor.write(step, metrics)
            if saves or stops:
                # A loss is that of the weights before the update, which may itself overflow.
                if not all_finite(state):
                    raise not_finite(name, step, "weights")
                checkpoints.save(step, state, stage.score(metrics) if saves else None)
            if stops:
                break

        if steps and (stops or asked):
            raise Stopped(f"{name} stopped at step {step}. The same command resumes it.")
        best = checkpoints.best_step
        if job.keep_best and best not in (None, last):
            assert best is not None
            if (earlier := checkpoints.read(best, abstract)) is not None:
                job.keep_best(best, stage.weights(earlier))
    return stage.weights(state)
