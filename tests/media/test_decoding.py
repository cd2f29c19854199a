"""The threaded, frame-skipping decode gives the frames of a plain one, in bounded memory."""

import contextlib
import fractions
import itertools
import threading

import av
import numpy as np
import pytest
from PIL import Image
from support import manifest_line, tiny_config, write_clip

from incantation_jax import UserError
from incantation_jax.core.prefetch import prefetch_map
from incantation_jax.data import preparation
from incantation_jax.data.sources import Footage
from incantation_jax.media import frame_skipping, timestamps, video

SIZE = (32, 64)


def create_texture(height, width):
    cells = np.random.default_rng(0).integers(256, size=(height // 16, width // 16), dtype=np.uint8)
    return np.asarray(Image.fromarray(cells).resize((width, height), Image.BICUBIC).convert("RGB"))


def write_h264(path, milliseconds, parameters="bframes=3", sample_aspect_ratio=1):
    """Writes a panning texture with one frame at each of `milliseconds`."""
    texture, time_base = create_texture(64, 128), fractions.Fraction(1, 1000)
    with av.open(str(path), "w") as output:
        options = {"x264-params": f"{parameters}:b-adapt=0:scenecut=0:threads=1"}
        stream = output.add_stream("libx264", rate=60, options=options)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt, codec.time_base = 64, 128, "yuv420p", time_base
        codec.sample_aspect_ratio = fractions.Fraction(sample_aspect_ratio)
        for index, pts in enumerate(milliseconds):
            frame = av.VideoFrame.from_ndarray(np.roll(texture, 3 * index, axis=1), "rgb24")
            frame.pts, frame.time_base = int(pts), time_base
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


def count_decoded_frames(path):
    with av.open(str(path)) as container:
        return len(list(timestamps.showings(path, container, container.streams.video[0])))


def assert_equal_to_full_decode(path, monkeypatch):
    actual = list(video.read_frames(path, SIZE))
    monkeypatch.setattr(frame_skipping, "supports_skipping", lambda _: False)
    np.testing.assert_array_equal(actual, list(video.read_frames(path, SIZE)))


@pytest.mark.parametrize(
    ("name", "parameters", "intervals"),
    [
        ("a.mp4", "bframes=3", [33, 33, 34]),
        ("a.mkv", "bframes=7:open-gop=1:keyint=24", [17, 16, 17]),
        ("a.mov", "bframes=2:b-pyramid=none", [7, 20, 7, 90, 7]),
    ],
)
def test_skipping_saves_frames_and_changes_no_pixel(
    tmp_path, monkeypatch, name, parameters, intervals
):
    path = write_h264(tmp_path / name, 510 + np.resize(intervals, 120).cumsum(), parameters)
    assert count_decoded_frames(path) < 105
    assert_equal_to_full_decode(path, monkeypatch)


def test_timestamps_in_decoding_order_disable_skipping(tmp_path):
    source_path = write_h264(tmp_path / "a.mp4", 20 * np.arange(120))
    with av.open(str(source_path)) as source, av.open(str(tmp_path / "b.mkv"), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(each for each in source.demux() if each.size):
            packet.time_base, packet.stream = fractions.Fraction(1, 1000), stream
            packet.pts = packet.dts = 20 * index
            packet.duration = 20
            output.mux(packet)
    assert count_decoded_frames(tmp_path / "b.mkv") == 120


def test_damaged_h264_reference_frame_is_refused(tmp_path):
    path = write_h264(tmp_path / "a.mp4", 20 * np.arange(120), "bframes=3:keyint=40")
    with av.open(str(path)) as container:
        keyframe = [packet for packet in container.demux() if packet.is_keyframe][1]
    data, start = bytearray(path.read_bytes()), keyframe.pos + keyframe.size // 4
    data[start : start + 64] = b"\xff" * 64
    path.write_bytes(data)
    with pytest.raises(UserError, match=r"a.mp4 is damaged at 0.80 s"):
        list(video.read_frames(path, SIZE))


@pytest.mark.parametrize("size", [(30, 52), (48, 32), (96, 208), (2, 200)])
@pytest.mark.parametrize("degrees", [0, 90])
def test_start_image_is_scaled_like_a_video_frame(tmp_path, size, degrees):
    image = create_texture(144, 250)
    data = bytearray(write_clip(tmp_path / "a.mp4", [np.rot90(image, degrees // 90)]).read_bytes())
    if degrees:
        offset = data.index(b"tkhd") + 44
        data[offset : offset + 20] = (np.array([0, 1, 0, -1, 0]) << 16).astype(">i4").tobytes()
    (tmp_path / "a.mp4").write_bytes(data)
    (expected,) = video.read_frames(tmp_path / "a.mp4", size)
    np.testing.assert_array_equal(video.fit_picture(tmp_path / "a.mp4", size), expected)
    assert np.abs(video.fit_picture(image, size).astype(int) - expected).mean() < 1


def test_non_square_pixels_are_stretched_before_cropping(tmp_path):
    path = write_h264(tmp_path / "a.mp4", [0], "qp=1", sample_aspect_ratio=2)
    expected = video.fit_picture(Image.fromarray(create_texture(64, 128)).resize((256, 64)), SIZE)
    assert np.abs(video.first_frame(path, SIZE).astype(int) - expected).mean() < 1


def test_prepare_decodes_once_for_all_sizes(encoder, tmp_path, monkeypatch):
    low_resolution = {"steps": 1, "height": 24, "width": 48}
    config = tiny_config(
        encoder, **{f"teacher__low_resolution__{name}": v for name, v in low_resolution.items()}
    )
    write_h264(tmp_path / "clip.mp4", 50 * np.arange(24))
    (tmp_path / "m.jsonl").write_text(manifest_line(person_1=[(0, 1, "Roll")]))
    read_frames, requested_sizes = video.read_frames_at_sizes, []

    def record_sizes(path, sizes):
        requested_sizes.append(set(sizes))
        return read_frames(path, sizes)

    monkeypatch.setattr(video, "read_frames_at_sizes", record_sizes)
    preparation.prepare(config, tmp_path / "data", Footage(tmp_path / "m.jsonl"))
    assert requested_sizes.count({(48, 96), (24, 48)}) == 1
    for frames, size in zip(
        zip(*read_frames(tmp_path / "clip.mp4", [SIZE, (16, 16)]), strict=True),
        [SIZE, (16, 16)],
        strict=True,
    ):
        np.testing.assert_array_equal(frames, list(video.read_frames(tmp_path / "clip.mp4", size)))


def test_prefetch_runs_ahead_by_its_buffer_and_stops_when_closed():
    produced, buffer_is_full, is_closed = [], threading.Event(), threading.Event()

    def generate_items():
        try:
            for index in range(1000):
                produced.append(index)
                if len(produced) == 5:
                    buffer_is_full.set()
                yield index
        finally:
            is_closed.set()

    threads_before, items = set(threading.enumerate()), generate_items()
    with contextlib.closing(prefetch_map(str, items, 2, buffer_size=4)) as results:
        assert next(results) == "0"
        assert buffer_is_full.wait(timeout=60)
    assert len(produced) == 5
    assert is_closed.is_set()
    assert set(threading.enumerate()) <= threads_before


def test_prefetch_keeps_the_order_of_parallel_results_and_errors():
    second_has_finished = threading.Event()

    def invert_number(number):
        if number == 2:
            assert second_has_finished.wait(timeout=60)
        second_has_finished.set()
        return 1 / number

    results = prefetch_map(invert_number, (number for number in (2, 1, 0, 4)), 2, buffer_size=4)
    assert list(itertools.islice(results, 2)) == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(results)
