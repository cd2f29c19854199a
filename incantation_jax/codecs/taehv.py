"""TAEHV, Ollin Boer Bohan's small streaming autoencoder for Wan's latent spaces.

Layers are named by their indices in the published files. Pixels are RGB in [0, 1], and latents
are in Wan's normalised space.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import einops
import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from incantation_jax.codecs.codec import Codec, Latent, Memory, Pixels, RoundsToPixels, State
from incantation_jax.core.clock import FRAMES_PER_LATENT
from incantation_jax.core.settings import CodecSettings

type Params = dict[str, Any]
Video = Float[Array, "batch time height width channels"]

_NETWORK_STRIDE = 8  # The rest of `codec.stride` is a pixel shuffle.
_ENCODER_WIDTH = 64
_ENCODER_TIME_STRIDES = (2, 2, 1)
# For each level of a decoder: input width, output width and temporal upsampling factor.
_DECODER_LEVELS = ((256, 128, 1), (128, 64, 2), (64, 64, 2))
_SUPER_DECODER_LEVELS = ((512, 256, 1), (256, 128, 2), (128, 64, 2))


def _create_conv(
    name: object, features: int, dtype: DTypeLike, size: int = 3, **options: Any
) -> Any:
    padding = size // 2  # "SAME" would pad a strided convolution on one side only.
    return nn.Conv(features, (size, size), padding=padding, dtype=dtype, name=str(name), **options)


def _concatenate_previous_frame(cache: Memory, index: int, x: Video) -> Video:
    return jnp.concatenate([x, cache.extend(str(index), x, 1)[:, :-1]], axis=-1)


def _apply_memory_block(cache: Memory, index: int, x: Video) -> Video:
    conv = functools.partial(_create_conv, features=x.shape[-1], dtype=x.dtype)
    y = _concatenate_previous_frame(cache, index, x)
    for layer in (0, 2):
        y = nn.relu(conv(f"{index}.conv.{layer}")(y))
    return nn.relu(x + conv(f"{index}.conv.4")(y))


def _apply_super_memory_block(cache: Memory, index: int, x: Video) -> Video:
    """A depthwise 7x7 convolution, then an inverted bottleneck."""
    conv, width = functools.partial(_create_conv, dtype=x.dtype), x.shape[-1]
    y = _concatenate_previous_frame(cache, index, x)
    y = conv(f"{index}.conv.0", 2 * width, size=7, feature_group_count=2 * width, use_bias=False)(y)
    y = nn.relu(conv(f"{index}.conv.1", 4 * width, size=1)(y))
    return x + conv(f"{index}.conv.3", width, size=1, use_bias=False)(y)


def _upsample_time(index: int, x: Video, factor: int) -> Video:
    x = _create_conv(f"{index}.conv", factor * x.shape[-1], x.dtype, size=1, use_bias=False)(x)
    return einops.rearrange(x, "b t h w (r c) -> b (t r) h w c", r=factor)


def _shuffle_pixels(x: Video, factor: int) -> Video:
    return einops.rearrange(x, "b t h w (c p q) -> b t (h p) (w q) c", p=factor, q=factor)


class Encoder(nn.Module):
    """Maps 4n frames to n latent frames."""

    patch: int
    channels: int

    @nn.compact
    def __call__(self, state: State, video: Video) -> tuple[State, Video]:
        cache, patch = Memory(state), self.patch
        conv = functools.partial(_create_conv, features=_ENCODER_WIDTH, dtype=video.dtype)
        x = einops.rearrange(video, "b t (h p) (w q) c -> b t h w (c p q)", p=patch, q=patch)
        x = nn.relu(conv(0)(x))
        for level, time_stride in enumerate(_ENCODER_TIME_STRIDES):
            first = 2 + 5 * level
            x = einops.rearrange(x, "b (t r) h w c -> b t h w (r c)", r=time_stride)
            x = conv(f"{first}.conv", size=1, use_bias=False)(x)
            x = conv(first + 1, strides=2, use_bias=False)(x)
            for index in range(first + 2, first + 5):
                x = _apply_memory_block(cache, index, x)
        return cache.kept, conv(17, features=self.channels)(x)


class Decoder(nn.Module):
    """Maps n latent frames to 4n frames. If `state` is None, the first three are dropped."""

    patch: int
    is_super: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, state: State, latents: Video) -> tuple[State, Video]:
        cache = Memory(state)
        apply_levels = self._apply_super_levels if self.is_super else self._apply_levels
        x = apply_levels(cache, latents)
        x = _shuffle_pixels(_create_conv(22, 3 * self.patch**2, self.dtype)(x), self.patch)
        return cache.kept, x[:, FRAMES_PER_LATENT - 1 :] if cache.first else x

    def _apply_levels(self, cache: Memory, x: Video) -> Video:
        x = nn.relu(_create_conv(1, _DECODER_LEVELS[0][0], self.dtype)(3 * jnp.tanh(x / 3)))
        for level, (_, output_width, time_factor) in enumerate(_DECODER_LEVELS):
            first = 3 + 6 * level
            for index in range(first, first + 3):
                x = _apply_memory_block(cache, index, x)
            # This is pointwise, so it can precede spatial upsampling, at a quarter of the cost.
            x = _upsample_time(first + 4, x, time_factor)
            x = einops.repeat(x, "b t h w c -> b t (h 2) (w 2) c")
            x = _create_conv(first + 5, output_width, self.dtype, use_bias=False)(x)
        return nn.relu(x)

    def _apply_super_levels(self, cache: Memory, x: Video) -> Video:
        x = _create_conv(0, _SUPER_DECODER_LEVELS[0][0], self.dtype, size=1, use_bias=False)(x)
        for level, (_, output_width, time_factor) in enumerate(_SUPER_DECODER_LEVELS):
            first = 1 + 7 * level
            for index in range(first, first + 3):
                x = _apply_super_memory_block(cache, index, x)
            x = nn.relu(_create_conv(first + 3, 4 * output_width, self.dtype)(x))
            x = _upsample_time(first + 6, _shuffle_pixels(x, 2), time_factor)
        return x


def get_param_shapes(codec: CodecSettings, is_super: bool = False) -> Params:
    """Returns the shapes of the `encoder` and `decoder` parameters for `codec`'s latents."""
    return _get_param_shapes(codec.stride, codec.channels, is_super)


@functools.cache
def _get_param_shapes(stride: int, channels: int, is_super: bool) -> Params:
    patch = stride // _NETWORK_STRIDE

    def init_params() -> Params:
        key, video = jax.random.key(0), jnp.zeros((1, FRAMES_PER_LATENT, stride, stride, 3))
        (_, latent), encoder = Encoder(patch, channels).init_with_output(key, None, video)
        decoder = Decoder(patch, is_super).init(key, None, latent)
        return {"encoder": encoder["params"], "decoder": decoder["params"]}

    return dict(jax.eval_shape(init_params))


def is_super_decoder(decoder_params: Mapping[str, Any]) -> bool:
    return "0" in decoder_params


def _get_patch_size(decoder_params: Params) -> int:
    return math.isqrt(len(decoder_params["22"]["bias"]) // 3)


def _decode_floats(params: Params, dtype: DTypeLike, state: State, latent: Latent) -> Any:
    decoder = Decoder(_get_patch_size(params), is_super_decoder(params), dtype)
    result: Any = decoder.apply({"params": params}, state, latent[:, None])
    return result[0], 2 * result[1].astype(jnp.float32) - 1


@flax.struct.dataclass
class TaehvCodec(RoundsToPixels):
    """TAEHV's encoder and decoder. It encodes in float32, since latents are stored."""

    params: Params
    dtype: DTypeLike = flax.struct.field(pytree_node=False)
    # Latent frame k represents frames 4k - 3 to 4k, but is computed from frames up to 4k + 3.
    lookahead: ClassVar[int] = FRAMES_PER_LATENT - 1

    @property
    def decoder_params(self) -> Params:
        return dict(self.params["decoder"])

    def encode(self, state: State, pixels: Pixels) -> tuple[State, Latent]:
        params = self.params["encoder"]
        encoder = Encoder(_get_patch_size(self.decoder_params), len(params["17"]["bias"]))
        video = jnp.asarray(pixels, jnp.float32) / 255
        video = video.repeat(FRAMES_PER_LATENT // video.shape[1], axis=1)  # For a still image.
        result: Any = encoder.apply({"params": params}, state, video)
        return result[0], result[1][:, 0]

    def decode_floats(self, state: State, latent: Latent) -> tuple[State, Array]:
        state, video = _decode_floats(self.decoder_params, self.dtype, state, latent)
        return state, video


@flax.struct.dataclass
class WithTaehvDecoder(RoundsToPixels):
    """The encoder of the `base` codec, with a TAEHV decoder for the same latent space."""

    base: Codec
    decoder_params: Params
    dtype: DTypeLike = flax.struct.field(pytree_node=False)

    @property
    def params(self) -> Params:
        return self.base.params

    @property
    def lookahead(self) -> int:  # type: ignore[override]
        return self.base.lookahead

    def encode(self, state: State, pixels: Pixels) -> tuple[State, Latent]:
        return self.base.encode(state, pixels)

    def decode_floats(self, state: State, latent: Latent) -> tuple[State, Array]:
        state, video = _decode_floats(self.decoder_params, self.dtype, state, latent)
        return state, video
