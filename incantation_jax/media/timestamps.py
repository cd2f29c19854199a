"""When each frame of a video is on screen, whatever its container makes of time."""

import collections
import heapq
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av

from incantation_jax.core.clock import FPS
from incantation_jax.core.errors import UserError
from incantation_jax.media import frame_skipping

_REORDERED = 16  # The most frames by which a codec stores one away from its place.
_AFTER_THE_LAST = 3  # Fewer frames than this are shown after the one that is stored last.
_JOINABLE = ("mpegts", "mpeg")  # Files of these may be laid end to end, each with its own clock.
_LONGEST_GAP = 10  # Seconds. FFmpeg takes a longer gap in those for a join.


def packets(path: Path, container: Any, stream: Any) -> Iterator[av.Packet]:
    """Yields the packets of every stream, with the video's on one clock that never restarts."""
    is_bare = container.format.flags & av.format.Flags.no_timestamps.value
    if is_bare and not (rate := stream.codec_context.framerate):
        raise UserError(
            f"{path} has neither timestamps nor a frame rate. Give it one with: "
            "ffmpeg -r RATE -i IN OUT.mp4"
        )
    count, offset, last, due = itertools.count(), 0, None, 0
    for packet in filter(lambda packet: packet.size, container.demux()):
        if packet.stream_index == stream.index and is_bare:
            packet.duration = round(1 / rate / stream.time_base)
            packet.pts = packet.dts = round(next(count) / rate / stream.time_base)
        elif packet.stream_index == stream.index and container.format.name in _JOINABLE:
            at = due if packet.dts is None else packet.dts + offset
            if last is not None and at < last:
                offset, at = offset + due - at, due
            if last is not None and (gap := float((at - due) * stream.time_base)) > _LONGEST_GAP:
                raise UserError(
                    f"{path} has no frame for {gap:.0f} s, which may be a pause or a join. "
                    "To close the gap: ffmpeg -i IN -c copy OUT.mp4"
                )
            last, due = at, at + (packet.duration or 0)
            packet.dts, packet.pts = at, None if packet.pts is None else packet.pts + offset
        yield packet


def _decode_frames(path: Path, container: Any, stream: Any) -> Iterator[av.VideoFrame]:
    own = (each for each in packets(path, container, stream) if each.stream_index == stream.index)
    codec = stream.codec_context
    # A transport stream's packets may be single fields, and its clock may restart.
    if frame_skipping.supports_skipping(codec) and container.format.name not in _JOINABLE:
        return frame_skipping.FrameSkipper(stream).decode_packets(own)
    return itertools.chain.from_iterable(map(codec.decode, itertools.chain(own, [None])))


def _stamped(path: Path, container: Any, stream: Any) -> Iterator[tuple[av.VideoFrame, float]]:
    """Frames in the order of showing. One without a timestamp follows the frame before it."""
    period, time = 1 / float(stream.guessed_rate or FPS), None
    for frame in _decode_frames(path, container, stream):
        following = 0.0 if time is None else time + period
        time = following if frame.pts is None else float(frame.pts * stream.time_base)
        yield frame, time


def _in_order(path: Path, container: Any, stream: Any) -> Iterator[tuple[av.VideoFrame, float]]:
    """AVI, and any copy of it, stamps frames in the order of storing. Sorting puts that right."""
    frames, times = collections.deque[av.VideoFrame](), list[float]()
    for frame, time in _stamped(path, container, stream):
        frames.append(frame)
        heapq.heappush(times, time)
        if len(frames) > _REORDERED * stream.codec_context.has_b_frames:
            yield frames.popleft(), heapq.heappop(times)
    yield from zip(frames, sorted(times), strict=True)


def showings(path: Path, container: Any, stream: Any) -> Iterator[tuple[av.VideoFrame, float]]:
    """Each frame with the time at which it leaves the screen, counted from the first frame.

    Frames that are on screen at none of the times 0, 1/16, ... s may be left out.
    """
    frames = _in_order(path, container, stream)
    if (first := next(frames, None)) is None:
        return
    (shown, since), origin, gap = first, first[1], 1 / FPS
    for following, time in frames:
        if time < since:
            raise UserError(f"{path}: its clock goes back at {since - origin:.2f} s.")
        if shown.is_corrupt:
            # A recording that was stopped often ends inside a frame, which a few may come after.
            if len(list(itertools.islice(frames, _AFTER_THE_LAST))) == _AFTER_THE_LAST:
                raise UserError(f"{path} is damaged at {since - origin:.2f} s.")
            return
        yield shown, time - origin
        shown, since, gap = following, time, time - since
    if not shown.is_corrupt:
        yield shown, since - origin + float((shown.duration or 0) * stream.time_base or gap)


def read_frame_times(path: Path, container: Any, stream: Any) -> list[float]:
    """Returns the start of each frame that decodes and the end of the last, from the first frame.

    A stream that was cut between key frames has packets that give no picture. A joined MPEG stream
    may have them at any join, so it is decoded whole. Any other is decoded only to its first frame.
    """
    if container.format.name in _JOINABLE:
        return [0.0, *(end for _, end in showings(path, container, stream))]
    spans, first_frame = [], None
    for packet in packets(path, container, stream):
        if packet.stream_index == stream.index:
            start = packet.dts if packet.pts is None else packet.pts
            if start is not None and not packet.is_discard:
                spans.append((start, packet.duration or 0))
            if first_frame is None:
                first_frame = next(iter(stream.codec_context.decode(packet)), None)
    if first_frame is not None and first_frame.pts is not None:
        spans = [span for span in spans if span[0] >= first_frame.pts]
    if len(spans := sorted(spans)) < 2:
        return []
    ticks = [start for start, _ in spans]
    ticks.append(ticks[-1] + (spans[-1][1] or ticks[-1] - ticks[-2]))
    return [float((tick - ticks[0]) * stream.time_base) for tick in ticks]
