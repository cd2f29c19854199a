"""Fits the block codec to recordings: principal components first, and then its networks."""

import itertools
import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jaxtyping import Array, UInt8

from incantation_jax.codecs.block_codec import BlockCodec, surroundings, to_blocks
from incantation_jax.codecs.codec import frame_groups, from_pixels
from incantation_jax.core.clock import FRAMES_PER_LATENT
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings
from incantation_jax.data import codec_training
from incantation_jax.media.timeline import Recording, whole_latents
from incantation_jax.weights import build

Clip = UInt8[np.ndarray, "latents height width block"]

_CLIP_LATENTS = 8
_COVARIANCE_BLOCKS, _BLOCKS_AT_ONCE = 40_000, 2000


class _Spool:
    """Rows of one width in a temporary file, so that a larger sample takes no more memory."""

    def __init__(self, file: IO[bytes], width: int, dtype: type) -> None:
        self._file, self._row, self.count = file, np.dtype((dtype, (width,))), 0

    def add(self, rows: np.ndarray) -> None:
        self._file.write(rows.tobytes())
        self._file.flush()
        self.count += rows.nbytes // self._row.itemsize

    def rows(self, indices: Iterable[int]) -> np.ndarray:
        size, file = self._row.itemsize, self._file.fileno()
        return np.frombuffer(b"".join(os.pread(file, size, size * i) for i in indices), self._row)


def _clips(recording: Recording, size: tuple[int, int], stride: int) -> Iterator[Clip]:
    groups = (
        to_blocks(group.repeat(FRAMES_PER_LATENT // len(group), axis=0), stride)
        for group in frame_groups(recording.frames(size))
    )
    while clip := list(itertools.islice(groups, _CLIP_LATENTS)):
        yield np.stack(clip)


def _sample_clips(
    recordings: Sequence[Recording],
    size: tuple[int, int],
    stride: int,
    blocks: int,
    rng: np.random.Generator,
) -> Iterator[Clip]:
    """About `blocks` blocks, in clips spread over the recordings and along each."""
    taken = 0
    for done, index in enumerate(rng.permutation(len(recordings)).tolist()):
        recording, kept = recordings[index], 0
        length = math.ceil((1 + whole_latents(recording.timelines)) / _CLIP_LATENTS)
        for position, clip in enumerate(itertools.islice(_clips(recording, size, stride), length)):
            wanted = math.ceil(blocks / (_CLIP_LATENTS * clip[0, ..., 0].size)) - taken
            if wanted <= 0:
                return
            share = math.ceil((wanted + kept) / (len(recordings) - done))
            if rng.random() * (length - position) < share - kept:
                yield clip
                kept, taken = kept + 1, taken + 1


def _principal_projection(blocks: _Spool, sample: np.ndarray, channels: int) -> dict[str, Array]:
    def parts() -> Iterator[np.ndarray]:
        for start in range(0, len(sample), _BLOCKS_AT_ONCE):
            yield np.asarray(from_pixels(blocks.rows(sample[start : start + _BLOCKS_AT_ONCE])))

    mean = np.sum([values.sum(axis=0) for values in parts()], axis=0) / len(sample)
    size, centred = len(mean), (values - mean for values in parts())
    covariance = sum(values.T @ values for values in centred) / len(sample)
    variance, axes = scipy.linalg.eigh(covariance, subset_by_index=(size - channels, size - 1))
    # Half whitening: fine detail counts in the loss, but cannot drown out the shapes.
    variance = np.maximum(variance, 1e-4)
    gain = variance**-0.25
    gain /= np.sqrt(np.mean(variance * gain**2))
    return {"mean": jnp.asarray(mean), "projection": jnp.asarray(axes * gain)}


def _decoder_examples(codec: BlockCodec, clips: Iterable[Clip], inputs: _Spool) -> np.ndarray:
    """Adds each block's input to the decoder to `inputs`. Returns its chance of being drawn."""

    @jax.jit
    def examples(codec: BlockCodec, clip: Array) -> tuple[Array, Array]:
        values, projection = from_pixels(clip), codec.params["projection"]
        latents, inverse = codec.encoded(values), (projection / (projection**2).sum(axis=0)).T
        inputs = surroundings(jnp.concatenate([latents[:1], latents[:-1]]), latents)
        kept = codec.params["mean"] + codec.project(values) @ inverse
        return inputs.reshape(-1, inputs.shape[-1]), jnp.linalg.norm(values - kept, axis=-1).ravel()

    losses = []
    for clip in clips:
        read, loss = map(np.asarray, examples(codec, clip))
        inputs.add(read)
        losses.append(loss)
    lost = np.concatenate(losses)
    # Most blocks are plain backdrop, so draw them by how much the projection loses.
    weights = lost.astype(np.float64) + 0.1 * lost.mean() + 1e-6
    return np.asarray(weights / weights.sum())


def _with_surroundings(
    blocks: _Spool, clips: Sequence[tuple[int, tuple[int, ...]]], draws: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the blocks that the decoder reads for each drawn one, and which are in the picture."""

    def places(start: int, shape: tuple[int, ...]) -> np.ndarray:
        own = 1 + start + np.arange(math.prod(shape[:-1])).reshape(*shape[:-1], 1)  # 0 is outside.
        around = np.asarray(jax.jit(surroundings)(np.concatenate([own[:1], own[:-1]]), own))
        return around.reshape(own.size, -1) - 1

    table = np.concatenate([places(*clip) for clip in clips])
    for rows in map(table.__getitem__, draws):
        yield blocks.rows(rows.clip(0).ravel().tolist()).reshape(*rows.shape, -1), rows >= 0


def _fitted(
    codec: BlockCodec,
    config: Settings,
    recordings: Sequence[Recording],
    rng: np.random.Generator,
    is_fresh: bool,
) -> BlockCodec:
    """Fits every part of a fresh codec, or trains the decoder of another further."""
    settings, key = config.codec.block, jax.random.key(config.seed)
    steps, size = settings.steps if is_fresh else settings.decoder_steps, build.frame_size(config)
    with tempfile.TemporaryFile() as block_file, tempfile.TemporaryFile() as input_file:
        blocks, shapes = _Spool(block_file, len(codec.params["mean"]), np.uint8), []
        inputs = _Spool(input_file, len(codec.params["decoder"]["stem"]["kernel"]), np.float32)
        for clip in _sample_clips(recordings, size, codec.stride, settings.examples, rng):
            shapes.append((blocks.count, clip.shape))
            blocks.add(clip)
        if is_fresh:
            sample = rng.permutation(blocks.count)[:_COVARIANCE_BLOCKS]
            projection = _principal_projection(blocks, sample, config.codec.channels)
            codec = BlockCodec(codec.params | projection, codec.stride)
        again = (blocks.rows(range(at, at + math.prod(s[:-1]))).reshape(s) for at, s in shapes)
        chances = _decoder_examples(codec, again, inputs)
        draws = rng.choice(blocks.count, (steps, settings.batch), p=chances)
        if is_fresh and settings.encoder:
            batches = _with_surroundings(blocks, shapes, draws)
            return codec_training.fit_both(codec, batches, steps, settings.steadiness, key)
        pairs = ((inputs.rows(rows), blocks.rows(rows)) for rows in map(np.ndarray.tolist, draws))
        return codec_training.fit_decoder(codec, pairs, steps, settings.steadiness, key)


def fit_codec(config: Settings, recordings: Sequence[Recording]) -> BlockCodec:
    rng, key = np.random.default_rng(config.seed), jax.random.key(config.seed)
    stride, channels, settings = config.codec.stride, config.codec.channels, config.codec.block
    codec = BlockCodec.untrained(key, stride, channels, settings.hidden, settings.encoder)
    if channels > len(codec.params["mean"]):
        raise UserError(
            f"codec.channels exceeds the {len(codec.params['mean'])} values of a block."
        )
    # Random bodies teach the transformer, but only the cast's own are ever shown.
    shown = [each for each in recordings if not each.is_varied] or recordings
    codec = _fitted(codec, config, recordings, rng, is_fresh=True)
    return _fitted(codec, config, shown, rng, is_fresh=False) if settings.decoder_steps else codec
