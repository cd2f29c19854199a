"""Wan 2.2's transformer block, as pure functions of one layer's weights.

Axes: `frames` are latent frames, and `n` the tokens of one frame.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from incantation_jax.nn import linear
from incantation_jax.nn.attention import Attention
from incantation_jax.nn.linear import Linear, Weights
from incantation_jax.runtime.sharding import split

_EPSILON = 1e-6
FRAME_AXIS = -4  # Of KeysValues.
Stream = Float[Array, "batch frames n width"]
FrameHeads = Float[Array, "batch frames n heads head_dim"]

SHARED_INPUT = {"self_attention": ("query", "key", "value"), "cross_attention": ("key", "value")}
"""The projections that read one input."""
AXES = {
    **dict.fromkeys(("query", "key", "value"), ("width", "heads")),
    "out": ("heads", "width"),
    "up": ("width", "hidden"),
    "down": ("hidden", "width"),
}
"""The logical axes of each matrix."""


class KeysValues(NamedTuple):
    keys: FrameHeads
    values: FrameHeads


class View(Protocol):
    """Where the frames of a pass lie in time, and what each of them sees. It is a pytree."""

    def attend(
        self, attention: Attention, query: FrameHeads, own: KeysValues, memory: Any
    ) -> tuple[FrameHeads, Any]:
        """Rotates and attends, given a layer's `memory`. Also gives what the layer should keep.

        `query` may cover only the last of the frames.
        """


class Prompt(NamedTuple):
    """The part of a prompt's keys that is the same in every layer."""

    lengths: Int[Array, "batch 1"]
    bias: Float[Array, "batch text_tokens"]


def fresh_mlp(key: PRNGKeyArray, inputs: int, hidden: int, outputs: int) -> Weights:
    up, down = jax.random.split(key)
    return {"up": linear.fresh(up, inputs, hidden), "down": linear.fresh(down, hidden, outputs)}


def fresh_block(key: PRNGKeyArray, width: int, hidden: int) -> Weights:
    keys = iter(jax.random.split(key, 9))

    def attention(query_key_bias: float) -> Weights:
        biases = {"query": query_key_bias, "key": query_key_bias, "value": 0.0, "out": 0.0}
        norms = {f"{name}_norm": {"scale": jnp.ones(width)} for name in ("query", "key")}
        return {
            name: linear.fresh(next(keys), width, width, b) for name, b in biases.items()
        } | norms

    return {
        # Shifts and scales start at zero, and the two gates at one.
        "modulation": jnp.array([0.0, 0, 1, 0, 0, 1])[:, None].repeat(width, axis=1),
        # Equal biases make a fresh model look first at the same place in nearby frames.
        "self_attention": attention(1.0),
        "cross_attention": attention(0.0),
        "cross_norm": {"scale": jnp.ones(width), "bias": jnp.zeros(width)},
        "ffn": fresh_mlp(next(keys), width, hidden, width),
    }


def unit_rms(x: Array) -> Array:
    wide = x.astype(jnp.float32)
    mean_square = jnp.mean(wide**2, axis=-1, keepdims=True)
    return (wide * jax.lax.rsqrt(mean_square + _EPSILON)).astype(x.dtype)


def layer_norm(x: Stream, shift: Array, scale: Array) -> Stream:
    return unit_rms(x - x.mean(axis=-1, keepdims=True)) * scale + shift


def scaled(weights: Weights, x: Array) -> Array:
    return (x * weights["scale"]).astype(x.dtype)


def rms_norm(weights: Weights, x: Array) -> Array:
    """Wan normalises queries and keys over the whole width, and not head by head."""
    return scaled(weights, unit_rms(x))


def mlp(product: Linear, weights: Weights, x: Array) -> Array:
    hidden = split(product(weights["up"], split(x, "batch")), "batch", ..., "hidden")
    return split(product(weights["down"], jax.nn.gelu(hidden)), "batch")


@dataclasses.dataclass(frozen=True)
class Block:
    """One layer. The residual stream and the modulation stay in float32."""

    heads: int
    linear: Linear = Linear()
    attention: Attention = Attention()
    text_attention: Attention = Attention()

    def read_text(
        self, weights: Weights, text: Float[Array, "batch text_tokens width"], bound: bool
    ) -> KeysValues:
        """`bound` text comes in pairs: a name, which gives the key, and the action's value."""
        layer = weights["cross_attention"]
        keys, values = self.linear.several(layer, SHARED_INPUT["cross_attention"], text)
        if bound:
            keys, values = keys[:, ::2], values[:, 1::2]
        return KeysValues(self._heads(rms_norm(layer["key_norm"], keys)), self._heads(values))

    def __call__(
        self,
        weights: Weights,
        x: Stream,
        modulation: Float[Array, "batch frames 6 width"],
        past: tuple[View, Any],
        text: tuple[Prompt, KeysValues] | None,
        targets: int,
        outputs: int,
    ) -> tuple[Stream, Any]:
        """The last `targets` frames read the text.

        Only the last `outputs` frames are returned, and the others go no further than their keys.
        """
        modulation += weights["modulation"]
        shift, scale, *_ = jnp.split(modulation, 6, axis=2)
        _, _, gate, ffn_shift, ffn_scale, ffn_gate = jnp.split(modulation[:, -outputs:], 6, axis=2)

        y = layer_norm(x, shift, 1 + scale)
        y, kept = self._attend_to_frames(weights["self_attention"], y, *past, outputs)
        x = split(x[:, -outputs:] + gate * y, "batch")
        # Without text the layer is skipped: masking every key would still add its output bias.
        if text is not None:
            norm, is_target = weights["cross_norm"], jnp.arange(-outputs, 0) >= -targets
            y = layer_norm(x[:, -targets:], norm["bias"], norm["scale"])
            y = self._attend_to_text(weights["cross_attention"], y, *text)
            if targets > 1:  # One frame is broadcast, which costs a sampler no kernel.
                y = jnp.pad(y, ((0, 0), (outputs - targets, 0), (0, 0), (0, 0)))
            x = split(x + jnp.where(is_target[:, None, None], y, 0), "batch")
        y = layer_norm(x, ffn_shift, 1 + ffn_scale)
        return x + ffn_gate * mlp(self.linear, weights["ffn"], y), kept

    def project(self, layer: Weights, x: Stream) -> tuple[Stream, Stream, Stream]:
        """The queries, keys and values of self-attention, before they are rotated."""
        query, keys, values = self.linear.several(layer, SHARED_INPUT["self_attention"], x)
        return rms_norm(layer["query_norm"], query), rms_norm(layer["key_norm"], keys), values

    def _attend_to_frames(
        self, layer: Weights, x: Stream, view: View, memory: Any, outputs: int
    ) -> tuple[Stream, Any]:
        query, keys, values = map(self._heads, self.project(layer, split(x, "batch")))
        mixed, kept = view.attend(
            self.attention, query[:, -outputs:], KeysValues(keys, values), memory
        )
        return self.linear(layer["out"], mixed.reshape(*mixed.shape[:3], -1)), kept

    def _attend_to_text(
        self, layer: Weights, x: Stream, prompt: Prompt, text: KeysValues
    ) -> Stream:
        query = self.linear(layer["query"], x.reshape(len(x), -1, x.shape[-1]))
        query = self._heads(rms_norm(layer["query_norm"], query))
        with jax.named_scope("attention"):
            mixed = self.text_attention(query, *text, *prompt)
        return self.linear(layer["out"], mixed.reshape(x.shape))

    def _heads(self, x: Array) -> Array:
        return split(x.reshape(*x.shape[:-1], self.heads, -1), "batch", ..., "heads", "head_dim")
