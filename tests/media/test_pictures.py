"""Video and images are read as a player or a viewer shows them."""

import fractions
import io
import types

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps
from support import write_clip

from incantation_jax import UserError
from incantation_jax.media import video, video_output
from incantation_jax.server.pictures import read_upload

RED = (200, 30, 30)
SIZE = (32, 64)
CELLS = np.random.default_rng(0).integers(256, size=(2, 4, 3), dtype=np.uint8)
PICTURE = CELLS.repeat(16, 0).repeat(16, 1)


def numbered(count, first=0):
    """Each frame shows its number in binary."""
    bits = (first + np.arange(count))[:, None] >> np.arange(8) & 1
    return np.tile(255 * bits.repeat(8, 1)[:, None, :, None], (1, 32, 1, 3)).astype(np.uint8)


def numbers(path):
    shown = (frame[16, 4::8, 0] > 128 for frame in video.read_frames(path, SIZE))
    return [int(bits @ 2 ** np.arange(8)) for bits in shown]


def encode(path, frames, codec="libx264", rate=16, start=0, matrix=None, **tags):
    """With B-frames, where the codec has them. `matrix` is the one by which RGB becomes YUV."""
    with av.open(str(path), "w") as output:
        options = {"x264-params": "bframes=3:b-adapt=0:scenecut=0"} if codec == "libx264" else {}
        stream = output.add_stream(codec, rate=rate, options=options | {"bf": "2"})
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = "yuv420p"
        for name, value in tags.items():
            setattr(context, name, value)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
                format="yuv420p", dst_colorspace=matrix, dst_color_range=tags.get("color_range", 1)
            )
            frame.pts, frame.time_base = start + index, fractions.Fraction(1, rate)
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        *(
            (f"a.{suffix}", "libx264")
            for suffix in ("mp4", "mkv", "mov", "avi", "flv", "ts", "h264")
        ),
        ("a.avi", "mpeg4"),
        ("a.mpg", "mpeg2video"),
    ],
)
@pytest.mark.parametrize("rate", [16, 30])
def test_numbered_frames_come_back_in_order_from_every_common_container(
    tmp_path, name, codec, rate
):
    rate = 25 if (codec, rate) == ("mpeg2video", 16) else rate
    path = encode(tmp_path / name, numbered(65), codec, rate)
    expected = [int((j / 16 + 0.002) * rate) for j in range(int(np.ceil(65 * 16 / rate)))]
    assert numbers(path) == expected
    assert video.duration(path) == pytest.approx(65 / rate, abs=0.13)


def test_streams_laid_end_to_end_are_read_whole_unless_a_gap_parts_them(tmp_path):
    def joined(start):
        parts = [(numbered(8), 0), (numbered(56, 8), start)]
        data = [encode(tmp_path / "part.ts", each, start=at).read_bytes() for each, at in parts]
        (tmp_path / "a.ts").write_bytes(b"".join(data))
        return tmp_path / "a.ts"

    assert numbers(joined(0)) == list(range(64))
    assert video.duration(joined(0)) == pytest.approx(4, abs=0.01)
    with pytest.raises(UserError, match=r"a.ts has no frame for .* ffmpeg"):
        video.duration(joined(16 * 600))


@pytest.mark.parametrize(("curve", "name"), [(16, "PQ"), (18, "HLG")])
def test_hdr_is_refused_with_the_command_that_converts_it(tmp_path, curve, name):
    path = encode(tmp_path / "a.mp4", [PICTURE] * 2, color_trc=curve, color_primaries=9)
    with pytest.raises(UserError, match=rf"a.mp4 is HDR video \({name}\).* ffmpeg -i"):
        video.duration(path)


@pytest.mark.parametrize(
    ("height", "matrix", "tags"),
    [
        (720, "ITU709", {}),
        (480, "ITU601", {}),
        (720, "ITU601", {"colorspace": 6}),
        (480, "ITU709", {"colorspace": 1}),
        (480, "ITU709", {"colorspace": 1, "color_range": 2}),
    ],
)
def test_colours_follow_the_tags_or_else_the_size(tmp_path, height, matrix, tags):
    frame = np.full((height, 16 * height // 9 // 2 * 2, 3), RED, np.uint8)
    path = encode(tmp_path / "a.mp4", [frame], matrix=matrix, **tags)
    assert np.abs(video.first_frame(path, SIZE)[8, 8] - np.array(RED)).max() <= 4


def test_a_wide_gamut_is_brought_to_that_of_the_rest(tmp_path):
    frame = np.full((32, 64, 3), (170, 80, 70), np.uint8)
    tags = dict(matrix="ITU709", colorspace=1, color_trc=1)
    narrow, wide = (
        video.first_frame(encode(tmp_path / "a.mp4", [frame], color_primaries=p, **tags), SIZE)[
            8, 8
        ]
        for p in (1, 9)
    )
    # By the matrix of ITU-R BT.2087, in linear light.
    assert np.abs(narrow - frame[0, 0].astype(int)).max() <= 3
    assert np.abs(wide - np.array([205, 57, 63])).max() <= 8


@pytest.mark.parametrize("scale", [1, 30])
def test_written_video_says_what_its_colours_are(tmp_path, scale):
    video_output.write_video(tmp_path / "a.mp4", [np.full((*SIZE, 3), RED, np.uint8)], scale)
    with av.open(str(tmp_path / "a.mp4")) as container:
        frame, tags = next(container.decode(video=0)), container.streams.video[0].codec_context
        assert (tags.colorspace, tags.color_primaries, tags.color_trc, tags.color_range) == (
            1,
            1,
            13,
            1,
        )
        shown = frame.to_ndarray(format="rgb24", src_colorspace="ITU709")
    assert np.abs(shown[8, 8] - np.array(RED)).max() <= 3


def every_way_in(path):
    model = types.SimpleNamespace(config=types.SimpleNamespace(data=types.SimpleNamespace()))
    model.config.data.height, model.config.data.width = SIZE
    return [
        lambda: video.fit_picture(path, SIZE),
        lambda: video.fit_picture(Image.open(io.BytesIO(path.read_bytes())), SIZE),
        lambda: video.clip_ending(path, SIZE, 1)[0],
        lambda: read_upload(path.read_bytes(), model),
    ]


def assert_shown_as(path, expected):
    for read in every_way_in(path):
        assert np.abs(read().astype(int) - expected).mean() < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_is_turned_as_its_tag_says(tmp_path, suffix, orientation):
    def tagged(image, value):
        image.getexif()[0x0112] = value
        return image

    stored = ImageOps.exif_transpose(
        tagged(Image.fromarray(PICTURE), {6: 8, 8: 6}.get(orientation, orientation))
    )
    exif = tagged(Image.new("RGB", (1, 1)), orientation).getexif()
    stored.save(tmp_path / f"a.{suffix}", exif=exif, quality=100, subsampling=0, lossless=True)
    assert_shown_as(tmp_path / f"a.{suffix}", PICTURE)


@pytest.mark.parametrize(
    "matrix",
    [(a, 0, 0, d) for a in (1, -1) for d in (1, -1)]
    + [(0, b, c, 0) for b in (1, -1) for c in (1, -1)],
)
def test_video_is_turned_and_mirrored_as_its_matrix_says(tmp_path, matrix):
    a, b, c, d = matrix
    # MP4 shows the stored point (x, y) at (a x + c y, b x + d y).
    stored = PICTURE[::d, ::a] if a else PICTURE[::b, ::c].swapaxes(0, 1)
    data = bytearray(write_clip(tmp_path / "a.mp4", [stored.copy()]).read_bytes())
    at = data.index(b"tkhd") + 44
    data[at : at + 20] = (np.array([a, b, 0, c, d]) << 16).astype(">i4").tobytes()
    (tmp_path / "a.mp4").write_bytes(data)
    assert np.abs(video.first_frame(tmp_path / "a.mp4", SIZE).astype(int) - PICTURE).mean() < 3


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "bmp"])
def test_an_image_that_is_cut_short_is_refused(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(256, size=(*SIZE, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: 2 * path.stat().st_size // 3])
    ways = every_way_in(path)
    if suffix == "webp":
        del ways[1]  # Pillow makes no image of it to hand over.
    for read in ways:
        with pytest.raises(UserError, match="cut short"):
            read()


def test_sixteen_bits_transparency_and_a_profile_are_shown_as_a_viewer_does(tmp_path):
    Image.fromarray(PICTURE[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert_shown_as(tmp_path / "deep.png", PICTURE[..., :1])
    Image.fromarray(np.dstack([PICTURE, np.full(SIZE, 51, np.uint8)])).save(tmp_path / "faint.png")
    assert_shown_as(tmp_path / "faint.png", PICTURE / 5)
    # sRGB, with the names of its red and blue primaries exchanged.
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"_XYZ").replace(b"bXYZ", b"rXYZ").replace(b"_XYZ", b"bXYZ")
    Image.fromarray(PICTURE[..., ::-1]).save(tmp_path / "other.png", icc_profile=profile)
    assert_shown_as(tmp_path / "other.png", PICTURE)
    with pytest.raises(UserError, match="32-bit"):
        video.fit_picture(Image.fromarray(np.ones(SIZE, np.float32)), SIZE)


def test_a_damaged_frame_is_refused_unless_a_recording_stopped_inside_it(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(24, 64, 64, 3), dtype=np.uint8)
    data = encode(tmp_path / "a.ts", noise, "mpeg2video", 25).read_bytes()
    middle = len(data) // 2 // 188 * 188
    (tmp_path / "a.ts").write_bytes(data[:middle] + data[middle + 2 * 188 :])
    with pytest.raises(UserError, match="is damaged at"):
        numbers(tmp_path / "a.ts")
    (tmp_path / "a.ts").write_bytes(data[: -2 * 188])
    assert len(numbers(tmp_path / "a.ts")) >= 6


def test_an_animation_is_a_video(tmp_path):
    first, *rest = map(Image.fromarray, numbered(5))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest, duration=250)
    assert numbers(tmp_path / "a.gif") == np.arange(5).repeat(4).tolist()


def test_a_tag_that_is_not_utf_8_does_not_stop_a_video(tmp_path):
    data = write_clip(tmp_path / "a.mp4", numbered(5)).read_bytes()
    assert b"Lavf" in data and b"VideoHandler" in data
    latin = data.replace(b"Lavf", b"L\xe4vf").replace(b"VideoHandler", b"Vid\xe9oHandler")
    (tmp_path / "b.mp4").write_bytes(latin)
    assert numbers(tmp_path / "b.mp4") == list(range(5))
