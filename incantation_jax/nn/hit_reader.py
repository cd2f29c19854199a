"""The learnt observer: a small convolutional network that says who is hit, and who is where."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from incantation_jax.core.clock import FRAMES_PER_LATENT

LEARNT = "learnt"  # Its name in `state.observer`.
_CELL = 8  # The pixels along the side of one place in its last layer.


class Seen(NamedTuple):
    hit: Float[Array, "batch entities"]  # A logit.
    x: Float[Array, "batch entities"]  # In pixels from the left edge.


class HitReader(nn.Module):
    """Each place has, for each of the cast, a logit of a hit and a vote for its x."""

    entities: int

    @nn.compact
    def __call__(self, frames: UInt8[Array, "batch time h w 3"]) -> Seen:
        x = einops.rearrange(frames / 127.5 - 1, "b t h w c -> b h w (t c)")
        for width, size, stride in ((32, 4, 4), (48, 3, 2), (48, 3, 1)):
            x = nn.relu(nn.Conv(width, (size, size), stride)(x))
        hit, vote, offset = jnp.split(nn.Dense(3 * self.entities)(x), 3, axis=-1)
        guesses = _CELL * (jnp.arange(x.shape[2])[:, None] + offset)
        return Seen(
            hit.max(axis=(1, 2)), (nn.softmax(vote, axis=(1, 2)) * guesses).sum(axis=(1, 2))
        )


def init(key: PRNGKeyArray, entities: int) -> dict[str, Any]:
    return dict(HitReader(entities).init(key, jnp.zeros((1, FRAMES_PER_LATENT, 8, 8, 3)))["params"])


@jax.jit
def read(params: dict[str, Any], frames: Array) -> Seen:
    return Seen(*HitReader(len(params["Dense_0"]["bias"]) // 3).apply({"params": params}, frames))


@dataclasses.dataclass(frozen=True, eq=False)
class LearntObserver:
    params: dict[str, Any]
    cast: Sequence[str]

    def __call__(self, frames: np.ndarray, entities: Sequence[str]) -> dict[str, bool]:
        (scores,) = np.asarray(read(self.params, frames[None]).hit)
        return {name: bool(scores[self.cast.index(name)] > 0) for name in entities}

    def places(self, frames: np.ndarray, entities: Sequence[str]) -> dict[str, float]:
        (xs,) = np.asarray(read(self.params, frames[None]).x)
        return {name: float(xs[self.cast.index(name)]) for name in entities}
