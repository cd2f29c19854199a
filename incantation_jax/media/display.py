"""A decoded frame as a player shows it: its colours, the shape of its pixels, and its way up."""

import collections
import fractions
import functools
import math
import threading
from pathlib import Path
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from incantation_jax.core.errors import UserError
from incantation_jax.media import images
from incantation_jax.media.timeline import Frame

# The code points of ITU-T H.273.
BT709, SRGB_CURVE, _UNSPECIFIED = 1, 13, 2
_HDR_CURVES = {16: "PQ", 18: "HLG"}
_WIDE_PRIMARIES = {9: "bt2020", 11: "smpte431", 12: "smpte432"}
TONE_MAPPING = (
    "zscale=t=linear:npl=203,format=gbrpf32le,zscale=p=bt709,tonemap=mobius:desat=0,"
    "zscale=t=bt709:m=bt709:r=tv,format=yuv420p"
)
_SCALER_FLAGS = Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_MAX_COVER_RATIO = 16  # Bounds the pixels that are scaled, as a multiple of those that are kept.


def _in_bt709(frame: av.VideoFrame, primaries: str) -> av.VideoFrame:
    """FFmpeg's filter takes only even sizes."""
    even = frame.reformat(frame.width + frame.width % 2, frame.height + frame.height % 2)
    graph = av.filter.Graph()
    source = graph.add_buffer(
        width=even.width, height=even.height, format=even.format, time_base=fractions.Fraction(1)
    )
    matrix = "ispace=bt709:" * (frame.colorspace == _UNSPECIFIED)
    change = graph.add("colorspace", f"all=bt709:itrc=bt709:{matrix}iprimaries={primaries}")
    graph.link_nodes(source, change, graph.add("buffersink")).configure()
    graph.vpush(even)
    return graph.vpull()


def _read_orientation(frame: av.VideoFrame) -> tuple[bool, int]:
    """Returns whether to mirror the frame, and then its counterclockwise rotation in degrees."""
    if (data := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, 0
    (a, b), (c, d) = np.frombuffer(bytes(data), np.int32).reshape(3, 3)[:2, :2].tolist()
    if is_mirrored := a * d < b * c:
        a, b = -a, -b
    return is_mirrored, -round(math.degrees(math.atan2(b, a)))


class RgbScaler(threading.local):
    """Scales frames and converts them to RGB, with swscale contexts that each thread reuses."""

    def __init__(self) -> None:
        self._reformatters = collections.defaultdict[tuple[int, int, str], VideoReformatter](
            VideoReformatter
        )

    def scale_frame(self, frame: av.VideoFrame, height: int, width: int) -> Frame:
        # Without a tag, FFmpeg takes all video for standard definition, and players go by its size.
        is_hd = frame.width >= 1280 or frame.height > 576
        matrix = "ITU709" if is_hd and frame.colorspace == _UNSPECIFIED else None
        # BICUBLIN is bilinear in chroma alone. That is faster, and subsampled chroma is smooth.
        is_subsampled = frame.format.chroma_width(2) == 1
        kernel = Interpolation.BICUBLIN if is_subsampled else Interpolation.BICUBIC
        # With full-resolution chroma, scaling to planar RGB takes half the time of packed RGB.
        planar = self._reformatters[height, width, "gbrp"].reformat(
            frame, width, height, "gbrp", matrix, interpolation=kernel | _SCALER_FLAGS, threads=1
        )
        packer = self._reformatters[height, width, "rgb24"]
        return packer.reformat(planar, format="rgb24", threads=1).to_ndarray()


class DisplayFrame:
    """A decoded frame with its display metadata. It stays valid after its container is closed."""

    def __init__(self, path: Path, stream: Any, frame: av.VideoFrame) -> None:
        codec = stream.codec_context
        if curve := _HDR_CURVES.get(codec.color_trc):
            raise UserError(
                f"{path} is HDR video ({curve}), whose colours would be misread. Convert it with: "
                f"ffmpeg -i IN -vf {TONE_MAPPING} OUT.mp4"
            )
        self._frame, self._primaries = frame, _WIDE_PRIMARIES.get(codec.color_primaries)
        self._is_mirrored, self._degrees = _read_orientation(frame)
        width = max(1, round(frame.width * float(stream.sample_aspect_ratio or 1)))
        self._unrotated_size = frame.height, width  # In square pixels.

    @functools.cached_property
    def _bt709_frame(self) -> av.VideoFrame:
        return _in_bt709(self._frame, self._primaries) if self._primaries else self._frame

    def _orient_pixels(self, pixels: Frame) -> Frame:
        pixels = pixels[:, ::-1] if self._is_mirrored else pixels
        if self._degrees % 90:
            return np.asarray(Image.fromarray(pixels).rotate(self._degrees, expand=True))
        return np.rot90(pixels, self._degrees // 90)

    def render_image(self, scaler: RgbScaler) -> Image.Image:
        """Returns the frame at its full size."""
        pixels = scaler.scale_frame(self._bt709_frame, *self._unrotated_size)
        return Image.fromarray(self._orient_pixels(pixels))

    def fit_frame(self, scaler: RgbScaler, size: tuple[int, int]) -> Frame:
        """Returns what `images.fit_image` does, without converting the full frame to RGB."""
        height, width = unrotated = size[::-1] if self._degrees % 180 else size
        cover = images.get_cover_size(self._unrotated_size, unrotated)
        is_mostly_cropped = math.prod(cover) > _MAX_COVER_RATIO * height * width
        # swscale would scale the fields of an interlaced frame separately.
        if self._degrees % 90 or self._frame.interlaced_frame or is_mostly_cropped:
            return images.fit_image(self.render_image(scaler), size)
        top, left = (cover[0] - height) // 2, (cover[1] - width) // 2
        pixels = scaler.scale_frame(self._bt709_frame, *cover)
        return self._orient_pixels(pixels[top : top + height, left : left + width]).copy()
