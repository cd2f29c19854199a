"""Finds the H.264 packets whose frames are never sampled, so that the decoder may skip them."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import Any

import av

from incantation_jax.core.clock import FPS

ROUNDING = 0.002  # Seconds. Matroska rounds timestamps to the millisecond.
_LOOKAHEAD_PACKETS = 16
_PROGRESSIVE = 1  # FFmpeg's AV_FIELD_PROGRESSIVE.


def count_samples_before(seconds: float) -> int:
    """Returns how many of the times 0, 1/16, ... s precede `seconds`, and at least 1."""
    return max(1, math.ceil((seconds - ROUNDING) * FPS))


def supports_skipping(codec: Any) -> bool:
    """Says whether a non-reference packet of this codec can affect only its own frame.

    In HEVC a higher temporal layer may refer to one, and an interlaced packet may be one field.
    """
    return bool(codec.name == "h264" and codec.field_order == _PROGRESSIVE)


class FrameSkipper:
    """Decodes packets, except the non-reference frames that are replaced before the next sample.

    The sampled frames are bit-identical to those of a full decode.
    """

    def __init__(self, stream: Any) -> None:
        self._codec, self._time_base = stream.codec_context, stream.time_base
        self._recent_pts = collections.deque[int](maxlen=_LOOKAHEAD_PACKETS)
        self._origin: float | None = None  # The time of the first decoded frame.
        self._previous_pts = -math.inf
        self._is_enabled = True

    def _count_samples(self, pts: int) -> int:
        assert self._origin is not None
        return count_samples_before(float(pts * self._time_base) - self._origin)

    def _is_unsampled(self, packet: av.Packet, lookahead: Iterable[av.Packet]) -> bool:
        if not self._is_enabled or self._origin is None or (pts := packet.pts) is None:
            return False
        # AVI stamps packets in decoding order. Only a reordered pts is surely a presentation time.
        if pts >= max(self._recent_pts, default=pts):
            return False
        others = [*self._recent_pts, *(each.pts for each in lookahead if not each.is_discard)]
        successor = min(other for other in others if other is not None and other > pts)
        return self._count_samples(successor) == self._count_samples(pts)

    def _decode_packet(self, packet: av.Packet | None, may_skip: bool) -> Iterator[av.VideoFrame]:
        self._codec.skip_frame = "NONREF" if may_skip else "DEFAULT"
        if packet is not None and packet.pts is not None and not packet.is_discard:
            self._recent_pts.append(packet.pts)
        for frame in self._codec.decode(packet):
            if frame.pts is None or frame.pts < self._previous_pts or frame.interlaced_frame:
                self._is_enabled = False
            else:
                self._previous_pts = frame.pts
                if self._origin is None:
                    self._origin = float(frame.pts * self._time_base)
            yield frame

    def decode_packets(self, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
        queue = collections.deque[av.Packet]()
        for packet in packets:
            queue.append(packet)
            if len(queue) > _LOOKAHEAD_PACKETS:
                oldest = queue.popleft()
                yield from self._decode_packet(oldest, self._is_unsampled(oldest, queue))
        # The last frames all count: they give the duration, and tell truncation from damage.
        for last in [*queue, None]:
            yield from self._decode_packet(last, may_skip=False)
