"""The jitted, sharded training step."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh

from incantation_jax.runtime import sharding
from incantation_jax.training.phases import Frozen, Phase
from incantation_jax.training.stage import update_at


def jit_step(phase: Phase, mesh: Mesh | AbstractMesh, placement: Any, number: int) -> Any:
    """Compiles the update of step `number`. It also tells every host if any was asked to stop."""

    def step(state: Any, frozen: Frozen, batch: Any, asked: jax.Array, seed: jax.Array) -> Any:
        key = functools.reduce(jax.random.fold_in, jnp.unstack(seed), jax.random.key(0))
        update = update_at(phase.build(frozen.base), number)
        return *update(state, frozen.teacher, batch, key), asked.any()

    outputs = placement, *[sharding.replicated(mesh)] * 2
    return jax.jit(
        sharding.on_mesh(mesh, step),
        out_shardings=outputs,
        donate_argnums=0,
        compiler_options=phase.get_compiler_options(),
    )
