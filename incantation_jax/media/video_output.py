"""Writes MP4 and GIF files at 16 frames a second, a frame at a time."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange
from PIL import Image

from incantation_jax.core.clock import FPS
from incantation_jax.core.paths import as_path
from incantation_jax.media import display
from incantation_jax.media.timeline import Frame
from incantation_jax.runtime import files

SUFFIXES = (".mp4", ".gif")
_WATCHABLE_HEIGHT = 384
_PALETTE_SAMPLE = (128, 128)


def enlarged(frame: Frame, scale: int | None = None) -> Frame:
    """Each pixel as a sharp square. By default, large enough to watch."""
    scale = scale or max(1, _WATCHABLE_HEIGHT // len(frame))
    # Rows go last, since they are copied whole, and pixels one by one.
    return frame.repeat(scale, axis=1).repeat(scale, axis=0)


def _with_palette(frame: Frame) -> av.VideoFrame:
    """FFmpeg's own palette is fixed, and dithers."""
    image = Image.fromarray(frame)
    colours = image.resize(_PALETTE_SAMPLE, Image.Resampling.NEAREST).quantize(255)
    indexed = image.quantize(palette=colours, dither=Image.Dither.NONE)
    used, palette = (
        np.reshape(indexed.getpalette() or [], (-1, 3)),
        np.full((256, 4), 255, np.uint8),
    )
    palette[: len(used), 1:] = used
    pixels: Any = np.asarray(indexed), palette
    return av.VideoFrame.from_ndarray(pixels, format="pal8")


def _in_yuv(frame: Frame) -> av.VideoFrame:
    """Only 4:2:0 plays everywhere, but it needs even sizes."""
    layout = "yuv444p" if frame.shape[0] % 2 or frame.shape[1] % 2 else "yuv420p"
    return av.VideoFrame.from_ndarray(frame, "rgb24").reformat(
        format=layout, dst_colorspace="ITU709", dst_color_range=ColorRange.MPEG
    )


@contextlib.contextmanager
def writer(path: Path) -> Iterator[Callable[[Frame], None]]:
    """A function that adds a frame. The file takes its name when the block ends well."""
    gif = path.suffix.lower() == ".gif"
    with (
        files.staged(path) as draft,
        draft.open("wb") as file,
        av.open(file, "w", "gif" if gif else "mp4") as output,
    ):
        # This preset takes a quarter of the CPU time of "fast", which would limit `generate`.
        options = {} if gif else {"crf": "16", "preset": "superfast"}
        stream: Any = output.add_stream("gif" if gif else "libx264", rate=FPS, options=options)

        def add(frame: Frame) -> None:
            picture, codec = _with_palette(frame) if gif else _in_yuv(frame), stream.codec_context
            if not codec.is_open:
                codec.height, codec.width, codec.pix_fmt = *frame.shape[:2], picture.format.name
                if not gif:  # Untagged, each player would guess the colours from the size.
                    codec.colorspace = codec.color_primaries = display.BT709
                    codec.color_trc, codec.color_range = display.SRGB_CURVE, ColorRange.MPEG
            output.mux(stream.encode(picture))

        yield add
        output.mux(stream.encode())


def write_video(
    path: str | os.PathLike[str], frames: Iterable[Frame], scale: int | None = None
) -> None:
    """Writes uint8 frames to an MP4 or a GIF at 16 fps, with each pixel `scale` times as wide."""
    with writer(as_path(path)) as add:
        for frame in frames:
            add(enlarged(frame, scale))
