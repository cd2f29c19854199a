"""The one linear layer. These kinds train, and the engine has faster ones."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

Weights = dict[str, Any]


def fresh(key: PRNGKeyArray, inputs: int, outputs: int, bias: float = 0.0) -> Weights:
    kernel = nn.initializers.lecun_normal()(key, (inputs, outputs))
    return {"kernel": kernel, "bias": jnp.full(outputs, bias, jnp.float32)}


@dataclasses.dataclass(frozen=True)
class Linear:
    """A kind of product: how it holds a `kernel` and a `bias`, and how it applies them."""

    dtype: DTypeLike = jnp.float32

    def hold(self, weights: Weights) -> Weights:
        """Turns stored weights into those that this kind is called with."""
        return weights

    def __call__(self, weights: Weights, x: Float[Array, "*rows inputs"]) -> Array:
        y = x.astype(self.dtype) @ weights["kernel"].astype(self.dtype)
        return y + weights["bias"].astype(self.dtype) if "bias" in weights else y

    def several(self, layer: Weights, names: Sequence[str], x: Array) -> list[Array]:
        """The products of one input with each of a layer's named weights."""
        return [self(layer[name], x) for name in names]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _narrow_product(dtype: DTypeLike, x: Array, kernel: Array) -> Array:
    return x @ kernel.astype(dtype)


def _forward(dtype: DTypeLike, x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return x @ kernel.astype(dtype), (x, kernel)


def _backward(dtype: DTypeLike, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    wide = jnp.einsum("...i,...o->io", x, dy, preferred_element_type=kernel.dtype)
    return dy @ kernel.astype(dtype).T, wide


_narrow_product.defvjp(_forward, _backward)


@dataclasses.dataclass(frozen=True)
class Mixed(Linear):
    """Multiplies in `dtype`, but gives gradients in the weights' own type.

    Chips sum a gradient in the type of the product that made it, and bfloat16 would lose the
    smaller parts of that sum.
    """

    def __call__(self, weights: Weights, x: Float[Array, "*rows inputs"]) -> Array:
        y = _narrow_product(self.dtype, x.astype(self.dtype), weights["kernel"])
        return (y + weights["bias"] if "bias" in weights else y).astype(self.dtype)


def _wide(subscripts: str, left: Array, right: Array) -> Array:
    return jnp.einsum(subscripts, left, right, preferred_element_type=jnp.float32)


def _cpu_forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    x, kernel = x.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16)
    return _wide("ri,io->ro", x, kernel), (x, kernel)


def _cpu_backward(saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    (x, kernel), dy = saved, dy.astype(jnp.bfloat16)
    # XLA goes back to float32 for a transposed operand, so this one is truly copied.
    columns = jax.lax.optimization_barrier(x.T.ravel()).reshape(x.T.shape)
    return _wide("ro,io->ri", dy, kernel), _wide("ir,ro->io", columns, dy)


_cpu_product = jax.custom_vjp(lambda x, kernel: _cpu_forward(x, kernel)[0])
_cpu_product.defvjp(_cpu_forward, _cpu_backward)


@dataclasses.dataclass(frozen=True)
class MixedOnCpu(Linear):
    """Rounds only the operands to bfloat16, since a CPU has no other arithmetic in that type."""

    def __call__(self, weights: Weights, x: Float[Array, "*rows inputs"]) -> Array:
        y = _cpu_product(x.reshape(-1, x.shape[-1]), weights["kernel"]).reshape(*x.shape[:-1], -1)
        return y + weights["bias"] if "bias" in weights else y
