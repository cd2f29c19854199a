"""What every video codec offers: 1 + 4n frames to 1 + n latents and back, a latent at a time."""

import abc
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8

from incantation_jax.core.clock import FRAMES_PER_LATENT
from incantation_jax.media.timeline import Frame

Latent = Float[Array, "batch height width channels"]
Pixels = UInt8[Array, "batch time pixel_height pixel_width 3"]
State = Any
"""What a codec remembers of earlier frames. None before the first, which stands alone."""


class Codec(Protocol):
    """A causal codec with normalised latents. It is a pytree of its weights."""

    @property
    def params(self) -> dict[str, Any]: ...

    @property
    def lookahead(self) -> int:
        """How many frames past frame 4k the encoder reads for latent frame k."""

    def encode(self, state: State, pixels: Pixels) -> tuple[State, Latent]:
        """Takes 1 + `lookahead` frames or a still image if `state` is None, and four after that."""

    def decode_floats(self, state: State, latent: Latent) -> tuple[State, Array]:
        """Gives one frame if `state` is None and four after that, in about -1 to 1."""

    def decode(self, state: State, latent: Latent) -> tuple[State, Pixels]:
        """Gives the same frames as pixels."""


class RoundsToPixels(abc.ABC):
    lookahead: ClassVar[int] = 0

    @abc.abstractmethod
    def decode_floats(self, state: State, latent: Latent) -> tuple[State, Array]: ...

    def decode(self, state: State, latent: Latent) -> tuple[State, Pixels]:
        state, values = self.decode_floats(state, latent)
        return state, to_pixels(values)


class Memory:
    """Hands each causal layer its last frames, and collects what the next call will need."""

    def __init__(self, state: State) -> None:
        self.first = state is None
        self._before: dict[str, Array] = state or {}
        self.kept: dict[str, Array] = {}

    def extend(self, layer: str, x: Float[Array, "batch time *rest"], frames: int) -> Array:
        """`x` after the `frames` that came before it, which are zeros at the start."""
        zeros = jnp.zeros_like(x, shape=(len(x), frames, *x.shape[2:]))
        extended = jnp.concatenate([self._before.get(layer, zeros), x], axis=1)
        self.kept[layer] = extended[:, -frames:]
        return extended


def from_pixels(pixels: Array | np.ndarray) -> Array:
    return jnp.asarray(pixels, jnp.float32) / 127.5 - 1


def to_pixels(values: Array) -> Array:
    return jnp.round(jnp.clip(values.astype(jnp.float32) * 127.5 + 127.5, 0, 255)).astype(jnp.uint8)


@jax.jit
def encode_step(codec: Codec, state: State, pixels: Pixels) -> tuple[State, Latent]:
    return codec.encode(state, pixels)


@jax.jit
def decode_step(codec: Codec, state: State, latent: Latent) -> tuple[State, Pixels]:
    return codec.decode(state, latent)


def frame_groups(frames: Iterable[Frame], lookahead: int = 0) -> Iterator[np.ndarray]:
    """Yields the first 1 + `lookahead` frames, then complete groups of four.

    The last frame is repeated `lookahead` times, so the group count does not depend on that.
    """
    stream, size = _repeat_last_frame(frames, lookahead), 1 + lookahead
    while len(group := list(itertools.islice(stream, size))) == size:
        yield np.stack(group)
        size = FRAMES_PER_LATENT


def _repeat_last_frame(frames: Iterable[Frame], count: int) -> Iterator[Frame]:
    frame = None
    for frame in frames:
        yield frame
    if frame is not None:
        yield from itertools.repeat(frame, count)


def encode_stream(codec: Codec, frames: Iterable[Frame]) -> Iterator[np.ndarray]:
    """The latents of one video of any length, in flat memory."""
    state = None
    for group in frame_groups(frames, codec.lookahead):
        state, latent = encode_step(codec, state, group[None])
        yield np.asarray(latent)[0]


def round_trip(codec: Codec, frames: Iterable[Frame]) -> np.ndarray:
    """Returns a short clip as the codec gives it back, which is the best that a model can draw."""
    return np.asarray(decode_clips(codec, np.stack(list(encode_stream(codec, frames)))[None])[0])


def decode_clips(
    codec: Codec, latents: Float[Array | np.ndarray, "batch time h w c"]
) -> np.ndarray:
    """The 1 + 4n frames of each of a batch of short clips."""
    state, groups = None, []
    for latent in jnp.unstack(latents, axis=1):
        state, pixels = decode_step(codec, state, latent)
        groups.append(np.asarray(pixels))
    return np.concatenate(groups, axis=1)
