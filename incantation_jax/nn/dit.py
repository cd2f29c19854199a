"""The diffusion transformer: Wan 2.2's, over a past that it is handed.

Axes: `frames` are latent frames, and `n` the tokens of one frame.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from incantation_jax.core.errors import UserError
from incantation_jax.nn import block, rope
from incantation_jax.nn.block import Block, KeysValues, Prompt, View
from incantation_jax.nn.guess import velocity_from_guess
from incantation_jax.nn.layer_stack import ByLayer, Layer, Scanned
from incantation_jax.nn.linear import Linear
from incantation_jax.nn.window_view import WindowView
from incantation_jax.runtime.sharding import split

Params = dict[str, Any]
Latents = Float[Array, "batch frames height width channels"]
Text = Float[Array, "batch text_tokens text_dim"]


@dataclasses.dataclass(frozen=True)
class DiTSpec:
    """The sizes of a transformer. docs/configuration.md explains each."""

    width: int
    ffn: int
    heads: int
    layers: int
    patch: int
    time_features: int
    text_length: int
    rope_theta: float
    guess_spread: float
    remat: str
    unroll: bool
    text_dim: int
    channels: int
    bound: bool = False  # Text tokens are pairs of a name and an action.
    patch_height: int = 0
    id_table: bool = False  # Text tokens are one-hot, and choose rows of a learned table.

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads) or self.head_dim < 6:
            raise UserError(
                f"model.width {self.width} must split into model.heads {self.heads} heads "
                "of an even size, 6 or more."
            )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def cell(self) -> tuple[int, int]:
        """The rows and columns of latents in a token."""
        return self.patch_height or self.patch, self.patch

    def grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tokens in a latent frame."""
        return height // self.cell[0], width // self.cell[1]

    def rotation(self, positions: Int[Array, "batch frames"], latents: Array) -> rope.Rotation:
        """The rotation of frames that have the height and width of `latents`."""
        return rope.rotation(
            positions, self.grid(*latents.shape[-3:-1]), self.head_dim, self.rope_theta
        )


class Time(NamedTuple):
    """Noise levels as the layers read them."""

    level: Float[Array, "#batch frames"]
    embedding: Float[Array, "#batch frames width"]
    modulation: Float[Array, "#batch frames 6 width"]


class TextKeys(NamedTuple):
    """A prompt as the layers read it."""

    prompt: Prompt
    memory: ByLayer[KeysValues]


class DiT(nn.Module):
    """Teacher, student and critic alike: they differ in their weights and in what frames see.

    The fields after `spec` say how it is computed. None of them changes the function.
    """

    spec: DiTSpec
    block: Block
    layers: Scanned = Scanned()
    tile: int = 1  # Tokens are padded to a multiple of this. No query sees the padding.

    def setup(self) -> None:
        spec, zeros, small = self.spec, nn.initializers.zeros, nn.initializers.normal(0.02)
        self.patch_in = nn.Dense(spec.width)
        self.text_in = self.param("text_in", block.fresh_mlp, spec.text_dim, *[spec.width] * 2)
        if spec.id_table:
            self.table = self.param("id_table", zeros, (spec.text_dim, spec.text_dim))
        self.time_in = nn.Dense(spec.width, kernel_init=small)
        self.time_out = nn.Dense(spec.width, kernel_init=small)
        self.modulation = nn.Dense(6 * spec.width, kernel_init=zeros)
        fresh = jax.vmap(functools.partial(block.fresh_block, width=spec.width, hidden=spec.ffn))
        # `param` would insist on the form in which the blocks are made.
        self.blocks = self.variable(
            "params",
            "blocks",
            lambda: fresh(jax.random.split(self.make_rng("params"), spec.layers)),
        )
        self.head_modulation = self.param("head_modulation", zeros, (2, spec.width))
        self.head = nn.Dense(math.prod(spec.cell) * spec.channels, kernel_init=zeros)

    def read_time(self, level: Float[Array, "batch frames"]) -> Time:
        """Computes in float32 throughout, since bf16 cannot tell time 936 from 937.5."""
        half = self.spec.time_features // 2
        rates = (10_000.0 ** -(np.arange(half) / half)).astype(np.float32)
        angles = 1000 * level[..., None] * rates
        waves = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1)
        # Left alone, an accelerator would round the operands of a float32 product.
        with jax.default_matmul_precision("float32"):
            embedding = split(self.time_out(nn.silu(self.time_in(waves))), "batch")
            modulation = split(self.modulation(nn.silu(embedding)), "batch")
        return Time(level, embedding, modulation.reshape(*level.shape, 6, -1))

    def read_text(self, cond: Text) -> TextKeys:
        """Wan pads a prompt with zeros to its text length, and attends to that padding too.

        All of it is alike, so its first key stands for the lot, and the keys end there. `cond`
        may therefore have any amount of padding.
        """
        spec, per_key = self.spec, 1 + self.spec.bound
        tokens = jnp.max(cond.any(axis=2) * (1 + jnp.arange(cond.shape[1])), axis=1, initial=0)
        spoken, whole = -(-tokens[:, None] // per_key), spec.text_length // per_key
        rows = min(cond.shape[1] + per_key, spec.text_length)
        rows += -rows % (per_key * self.tile)
        cond = jnp.pad(cond, ((0, 0), (0, rows - cond.shape[1]), (0, 0)))
        count = jnp.where(jnp.arange(rows // per_key) == spoken, jnp.maximum(whole - spoken, 1), 1)
        if spec.id_table:
            cond = cond @ self.table
        text = block.mlp(Linear(self.block.linear.dtype), self.text_in, cond)
        memory = self.each_layer(lambda weights: self.block.read_text(weights, text, spec.bound))
        return TextKeys(Prompt(jnp.minimum(spoken + 1, whole), jnp.log(count)), memory)

    def __call__(
        self,
        latents: Latents,
        time: Time,
        text: TextKeys | None,
        view: View,
        memory: ByLayer[Any] | None,
        history: int = 0,
    ) -> tuple[Latents, ByLayer[Any]]:
        """The velocity of `latents`, and what `view` has each layer keep.

        The first `history` frames are there for their keys: they read no text, and get no velocity.
        """
        spec, (p, q), frames = self.spec, self.spec.cell, latents.shape[1]
        x = einops.rearrange(latents, "b f (h p) (w q) c -> b f (h w) (p q c)", p=p, q=q)
        n, targets = x.shape[2], frames - history
        x = split(self.patch_in(rope.tiled(x, self.tile)), "batch")

        def layer(outputs: int, x: Array, inputs: tuple[Any, ...]) -> tuple[Array, Any]:
            weights, past, keys = inputs
            prompt = (text.prompt, keys) if text else None
            return self.block(weights, x, time.modulation, (view, past), prompt, targets, outputs)

        inner, last = (self._remat(functools.partial(layer, count)) for count in (frames, targets))
        x, kept = self.layers.scan(
            inner, last if history else inner, x, self.blocks.value, memory, text and text.memory
        )
        shift, scale = jnp.split(
            self.head_modulation + time.embedding[:, history:, None], 2, axis=2
        )
        x = self.head(block.layer_norm(x[:, -targets:, :n], shift, 1 + scale))
        grid = dict(h=latents.shape[2] // p, p=p, q=q)
        x = einops.rearrange(x, "b f (h w) (p q c) -> b f (h p) (w q) c", **grid)
        if spec.guess_spread:
            noisy, level = latents[:, history:], time.level[:, history:]
            x = velocity_from_guess(noisy, x, level, spec.guess_spread)
        return split(x, "batch"), kept

    def each_layer(self, function: Callable[[Params], Any]) -> ByLayer[Any]:
        layer = self._remat(lambda _, inputs: (None, function(*inputs)))
        return self.layers.scan(layer, layer, None, self.blocks.value)[1]

    @nn.nowrap
    def _remat(self, layer: Layer) -> Layer:
        if self.spec.remat == "none":
            return layer
        products = jax.checkpoint_policies.dots_with_no_batch_dims_saveable
        policy = products if self.spec.remat == "dots" else None
        return jax.checkpoint(layer, prevent_cse=self.spec.unroll, policy=policy)


def init_params(spec: DiTSpec, key: PRNGKeyArray) -> Params:
    """Fresh weights, whose shapes do not depend on the size of the video."""
    latents, one = jnp.zeros((1, 1, *spec.cell, spec.channels)), jnp.ones((1, 1), int)
    view = WindowView(spec.rotation(one, latents), None, one)

    def run(dit: DiT) -> Any:
        return dit(latents, dit.read_time(jnp.ones((1, 1))), None, view, None)

    return dict(DiT(spec, Block(spec.heads)).init(key, method=run)["params"])


def abstract_params(spec: DiTSpec) -> Params:
    # With `spec` static, JAX traces each size once, however often its shapes are asked for.
    return dict(jax.jit(init_params, static_argnums=0).eval_shape(spec, jax.random.key(0)))
