"""A stage's loss on held-out recordings, with the same windows and the same noise each time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from incantation_jax.data.examples import Examples
from incantation_jax.data.loader import batches
from incantation_jax.method import randomness
from incantation_jax.nn.dit import Params
from incantation_jax.runtime import sharding
from incantation_jax.training.phases import Frozen, Phase
from incantation_jax.training.stage import HELD_OUT_LOSS


def held_out_loss(
    phase: Phase, mesh: Mesh, examples: Examples | None
) -> Callable[[Params, Frozen], float] | None:
    """Returns the measure, if the stage has one and there is anything to take it on.

    It does not depend on the run's seed, so runs on the same data compare.
    """
    stage, config = phase.build(), phase.config
    if examples is None or not config.log.held_out_windows or not hasattr(stage, HELD_OUT_LOSS):
        return None
    size = phase.settings.batch // phase.settings.microbatches
    draw, rows = functools.partial(stage.draw, examples), sharding.own_rows(mesh, size)

    def of_batch(params: Params, frozen: Frozen, batch: Any, first: jax.Array) -> Any:
        keys = randomness.for_each(jax.random.key(0), size, first)
        return getattr(phase.build(frozen.base), HELD_OUT_LOSS)(params, frozen.teacher, batch, keys)

    options = phase.get_compiler_options()
    program = jax.jit(sharding.on_mesh(mesh, of_batch), compiler_options=options)

    def measure(params: Params, frozen: Frozen) -> float:
        stream = batches(draw, size, rows, (), 0, config.loader.in_memory)
        losses = [
            float(program(params, frozen, sharding.from_hosts(mesh, next(stream)), size * index))
            for index in range(math.ceil(config.log.held_out_windows / size))
        ]
        return float(np.mean(losses))

    return measure
