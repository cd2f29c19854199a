"""Reads video and images, a frame at a time, at 16 frames a second."""

import collections
import contextlib
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import av
import numpy as np
from PIL import Image

from incantation_jax.core.clock import FRAMES_PER_LATENT
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import as_path, is_file
from incantation_jax.core.prefetch import prefetch_map
from incantation_jax.media import display, images, timestamps
from incantation_jax.media.frame_skipping import ROUNDING, count_samples_before
from incantation_jax.media.timeline import Frame

Picture = np.ndarray | Image.Image | str | os.PathLike[str]

Clip = Iterable[Any] | str | os.PathLike[str]  # Pictures at 16 fps, or a video file.

_PREFETCHED_FRAMES = 32
_TRUNCATED = 1.0  # Seconds by which a video may fall short of the length that it declares.


def _file(path: Path) -> IO[bytes]:
    if not is_file(path):
        raise UserError(f"The file {path} does not exist.")
    return path.open("rb")


def _still(path: Path, first_of_many: bool = False) -> Image.Image | None:
    """The image in a file, or None for a video. An animation is one, unless `first_of_many`."""
    with _file(path) as file:
        if (image := images.open_image(file, path, images.FORMATS)) is None:
            return None
        moves = image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
        return None if moves and not first_of_many else images.as_shown(image, path)


@contextlib.contextmanager
def _translate_ffmpeg_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise UserError(f"{path} cannot be read as a video or image: {error.strerror}.") from None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The container and its main video stream, which need not be its first: that may be a cover."""
    # An open file, so that FFmpeg reads no protocol or pattern into its name.
    with _translate_ffmpeg_errors(path), _file(path) as file, av.open(file, "r") as container:
        stream = container.streams.best("video")
        if stream is None or stream.codec_context is None:
            raise UserError(f"{path} has no video in it that FFmpeg can decode.")
        yield container, stream


def _cut_short(path: Path, found: float, declared: float) -> UserError:
    return UserError(f"{path} is cut short: it ends at {found:.1f} s of {declared:.1f} s.")


def _iter_sampled_frames(
    path: Path, is_threaded: bool = False
) -> Generator[tuple[display.DisplayFrame, int], None, None]:
    """Yields the frames on screen at 0, 1/16, ... s, each with how many such times it covers."""
    with _opened(path) as (container, stream):
        if is_threaded:
            stream.codec_context.thread_type = "AUTO"
        given, until = 0, 0.0
        for frame, until in timestamps.showings(path, container, stream):
            if (due := count_samples_before(until)) > given:
                yield display.DisplayFrame(path, stream, frame), due - given
                given = due
        declared = float((stream.duration or 0) * (stream.time_base or 0))
    if given == 0 or until < declared - _TRUNCATED:
        raise _cut_short(path, until, declared)


def read_frames_at_sizes(path: Path, sizes: Sequence[tuple[int, int]]) -> Iterator[list[Frame]]:
    """Yields each frame of `read_frames` in all of `sizes`, from one decode.

    Background threads decode and scale up to `_PREFETCHED_FRAMES` ahead of the caller.
    """
    if still := _still(path):
        yield [images.fit_image(still, size) for size in sizes]
        return
    scaler = display.RgbScaler()

    def scale_sample(sample: tuple[display.DisplayFrame, int]) -> Iterator[list[Frame]]:
        frame, repeat_count = sample
        return itertools.repeat([frame.fit_frame(scaler, size) for size in sizes], repeat_count)

    samples = _iter_sampled_frames(path, is_threaded=True)
    scaled = prefetch_map(scale_sample, samples, os.cpu_count() or 1, _PREFETCHED_FRAMES)
    with _translate_ffmpeg_errors(path), contextlib.closing(scaled):
        yield from itertools.chain.from_iterable(scaled)


def read_frames(path: Path, size: tuple[int, int]) -> Iterator[Frame]:
    """The frames on screen at 0, 1/16, 2/16, ... s. An image is a video of one frame."""
    return (frame for (frame,) in read_frames_at_sizes(path, [size]))


def _first_picture(path: Path) -> Image.Image:
    with _translate_ffmpeg_errors(path):
        still = _still(path, first_of_many=True)
        return still or next(_iter_sampled_frames(path))[0].render_image(display.RgbScaler())


def duration(path: Path) -> float:
    """The seconds that a video lasts, by its packets. One that is cut short is refused."""
    _first_picture(path)
    with _opened(path) as (container, stream):
        ends: dict[int, float] = {}
        for packet in timestamps.packets(path, container, stream):
            if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                end = float((start + (packet.duration or 0)) * packet.time_base)
                ends[packet.stream_index] = max(end, ends.get(packet.stream_index, end))
        # Of the whole file, since Matroska declares no length for a stream.
        declared = (container.duration or 0) / av.time_base
        if (found := max(ends.values(), default=0.0)) < declared - _TRUNCATED:
            raise _cut_short(path, found, declared)
        return ends.get(stream.index, 0.0) - float((stream.start_time or 0) * stream.time_base)


def frame_times(path: Path) -> list[float]:
    """Says when each frame that decodes appears, and when the last one leaves.

    Times are early by as much as `read_frames` allows.
    """
    with _opened(path) as (container, stream):
        times = timestamps.read_frame_times(path, container, stream)
    if len(times) < 3:
        raise UserError(f"{path} is shorter than one latent frame of 0.25 s.")
    return [max(0.0, time - ROUNDING) for time in times]


def aspect_ratio(path: Path) -> float:
    """Width over height, as a player shows it."""
    picture = _first_picture(path)
    return picture.width / picture.height


def first_frame(path: Path, size: tuple[int, int]) -> Frame:
    """Returns the first frame of `read_frames`, without decoding ahead."""
    if still := _still(path, first_of_many=True):
        return images.fit_image(still, size)
    with _translate_ffmpeg_errors(path):
        return next(_iter_sampled_frames(path))[0].fit_frame(display.RgbScaler(), size)


def fit_picture(picture: Picture, size: tuple[int, int]) -> Frame:
    """An array, a PIL image, an image file or a video's first frame, cropped to fill `size`."""
    if isinstance(picture, np.ndarray):
        shape = picture.shape
        if picture.dtype != np.uint8 or shape[2:] not in ((3,), (4,)) or not picture.size:
            raise UserError(
                f"An image must be uint8 [height, width, 3], not {picture.dtype} {shape}."
            )
        # The fourth channel of a screen's capture is often all zeros, and means nothing.
        return images.fit_image(Image.fromarray(picture[..., :3]), size)
    if isinstance(picture, Image.Image):
        return images.fit_image(images.as_shown(picture), size)
    return first_frame(as_path(picture), size)


def clip_ending(clip: Clip, size: tuple[int, int], latents: int) -> list[Frame]:
    """A clip's last 1 + 4n frames, for the largest n that it has up to `latents`."""
    if isinstance(clip, str | os.PathLike):
        frames = read_frames(as_path(clip), size)
    else:
        frames = (fit_picture(picture, size) for picture in clip)
    last = list(collections.deque(frames, 1 + FRAMES_PER_LATENT * latents))
    if not last:
        raise UserError("The clip has no frames.")
    return last[(len(last) - 1) % FRAMES_PER_LATENT :]
