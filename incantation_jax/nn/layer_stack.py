"""Ways to go through the layers. Whatever has a part for each layer takes its way's form."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

type ByLayer[Tree] = Tree | list[Tree]
Layer = Callable[[Any, tuple[Any, ...]], tuple[Any, Any]]
"""Takes what is carried and one layer's inputs, and gives what is carried and its outputs."""


def apart(stacked: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(stacked)
    return [
        jax.tree.unflatten(structure, each) for each in zip(*map(jnp.unstack, leaves), strict=True)
    ]


@dataclasses.dataclass(frozen=True)
class Scanned:
    """Parts are stacked along a leading axis, and one block is compiled however many there are."""

    def scan(
        self, layer: Layer, last: Layer, carry: Any, weights: Any, *inputs: Any
    ) -> tuple[Any, Any]:
        """`last` is `layer` less the work that only later layers need. A scan cannot use it."""
        return jax.lax.scan(layer, carry, (weights, *inputs))

    def each(self, function: Callable[..., Any], *inputs: Any) -> Any:
        return jax.vmap(function)(*inputs)

    def stacked(self, parts: Any) -> Any:
        return parts

    def from_stacked(self, stacked: Any) -> Any:
        return stacked


@dataclasses.dataclass(frozen=True)
class Apart(Scanned):
    """Parts lie in a list, so that no weight or key is copied out of a stack on every pass."""

    def scan(
        self, layer: Layer, last: Layer, carry: Any, weights: Any, *inputs: Any
    ) -> tuple[Any, Any]:
        # Each function is traced once for all the layers that it serves.
        layers, outputs = [jax.jit(layer)] * (len(weights) - 1) + [jax.jit(last)], []
        for index, function in enumerate(layers):
            row = (None if each is None else each[index] for each in (weights, *inputs))
            carry, output = function(carry, tuple(row))
            outputs.append(output)
        return carry, outputs

    def each(self, function: Callable[..., Any], *inputs: Any) -> Any:
        return [function(*row) for row in zip(*inputs, strict=True)]

    def stacked(self, parts: Any) -> Any:
        return jax.tree.map(lambda *each: jnp.stack(each), *parts)

    def from_stacked(self, stacked: Any) -> Any:
        return apart(stacked)


@dataclasses.dataclass(frozen=True)
class Unrolled(Apart):
    """Like `Apart`, for weights that are stacked, as training keeps them."""

    def scan(
        self, layer: Layer, last: Layer, carry: Any, weights: Any, *inputs: Any
    ) -> tuple[Any, Any]:
        return super().scan(layer, last, carry, apart(weights), *inputs)
