"""A model of any config with random weights: true shapes, and nothing to download."""

import functools
import math
import zlib
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from incantation_jax.codecs import taehv
from incantation_jax.codecs.codec import Codec
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings
from incantation_jax.media.timeline import Prompt
from incantation_jax.runtime import memory, tensor_files
from incantation_jax.runtime import target as targets
from incantation_jax.runtime.target import Hardware, Target
from incantation_jax.streaming import decoders
from incantation_jax.streaming.engine import arrangement
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.text.cast import Cast
from incantation_jax.text.conditioner import Conditioner
from incantation_jax.weights import build

_ACTIONS = {"Player": ("Roll", "Jump", "Block"), "Boss": ("Slam", "Swipe")}
_PROMPT_TOKENS = 20


class _RandomText(Conditioner):
    """Stands for a table of prompts that are already encoded."""

    def __init__(self, tokens: int, text_dim: int) -> None:
        self._shape = min(tokens, _PROMPT_TOKENS), text_dim
        self._table: dict[Prompt, np.ndarray] = {}

    def __call__(self, prompt: Prompt) -> np.ndarray:
        self.expect([prompt])
        return self._table[prompt]

    def expect(self, prompts: Iterable[Prompt]) -> None:
        for prompt in set(prompts) - self._table.keys():
            rng = np.random.default_rng(zlib.crc32(repr(prompt).encode()))
            self._table[prompt] = rng.standard_normal(self._shape, np.float32)

    def arrays(self) -> dict[str, np.ndarray]:
        raise UserError("A model of random weights is for timing, and cannot be saved.")


@functools.partial(jax.jit, static_argnums=(0, 1))
def _uniform(shape: tuple[int, ...], dtype: np.dtype, seed: int, mean: float, reach: float) -> Any:
    key = jax.random.key(seed, impl="rbg")  # The quickest to draw from, and to compile.
    return (mean + reach * jax.random.uniform(key, shape, minval=-1)).astype(dtype)


def random_weight(name: str, array: jax.ShapeDtypeStruct, layer: int | None = None) -> Any:
    """Draws values of a trained network's size, so that every branch shows in the output."""
    shape = array.shape if layer is None else array.shape[1:]
    leaf, seed = name.rpartition("/")[2], zlib.crc32(f"{name}{layer}".encode()) // 2
    fan_in = shape[-2] if len(shape) == 3 else math.prod(shape[:-1])
    reach = (3 / fan_in) ** 0.5 if leaf == "kernel" else 0.2
    mean = float(leaf in ("scale", "gamma", "latents_std"))
    return _uniform(shape, jnp.dtype(array.dtype), seed, mean, reach)


def random_weights(abstract: dict[str, Any]) -> dict[str, Any]:
    arrays = tensor_files.flat(abstract)
    return tensor_files.nested({name: random_weight(name, each) for name, each in arrays.items()})


def _get_decoder_shapes(config: Settings) -> dict[str, Any]:
    """Returns the shapes of the TAEHV decoder that replaces the codec's own, if one does."""
    if (name := decoders.resolve_decoder_name(config)) == config.codec.kind:
        return {}
    return dict(taehv.get_param_shapes(config.codec, name == "taehv_super")["decoder"])


def _model(config: Settings, target: Target, abstract: bool) -> WorldModel:
    stored = tensor_files.flat(build.abstract_params(config))
    backbone = arrangement.fast_backbone(config, target, stored)

    def draw_codec() -> Codec:
        if not (decoder := _get_decoder_shapes(config)):
            weights = random_weights(build.abstract_codec_params(config))
            return build.build_codec(config, weights, target)
        unused_encoder = build.build_codec(config, {}, target)
        return taehv.WithTaehvDecoder(unused_encoder, random_weights(decoder), target.dtype)

    if abstract:
        params = arrangement.abstract_weights(backbone, target, stored)
    else:
        params = arrangement.arrange(
            backbone, target, stored, lambda name, layer: random_weight(name, stored[name], layer)
        )
    codec = jax.eval_shape(draw_codec) if abstract else draw_codec()
    opening = np.random.default_rng(0).standard_normal(build.latent_shape(config), np.float32)
    text = _RandomText(config.text.tokens, config.model.text_dim)
    cast = Cast("", _ACTIONS, tuple(_ACTIONS), None)
    return WorldModel(config, True, params, codec, text, cast, opening, target, backbone)


def _sizes(config: Settings) -> tuple[tensor_files.Listing, int]:
    """The transformer as it would be stored, and the decoder's bytes."""
    codec = _get_decoder_shapes(config) or build.abstract_codec_params(config)
    return tensor_files.flat(build.abstract_params(config)), memory.tree_bytes(codec)


def random_model(config: Settings) -> WorldModel:
    """A student on the devices at hand, with the decoder that `load` would select."""
    target = arrangement.choose_target(config, targets.here(), *_sizes(config))
    return _model(config, target, abstract=False)


def abstract_model(config: Settings, hardware: Hardware, target: Target) -> WorldModel:
    """A student of shapes alone, which can be compiled ahead of time for `hardware`."""
    arrangement.require_room(config, hardware, target, *_sizes(config))
    return _model(config, target, abstract=True)
