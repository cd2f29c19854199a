"""Pictures between the page and the model: frames going out, and uploads coming in."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from incantation_jax.core.errors import UserError
from incantation_jax.media import images, video
from incantation_jax.media.timeline import Frame, Frames
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.weights import build

MAX_PIXELS = 40_000_000
_LOSSLESS_PIXELS = 2**15  # Larger frames are sent as JPEG.
_UPLOADS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_OFFERED, _THUMBNAIL = 4, (192, 192)


def read_upload(data: bytes, model: WorldModel) -> Frame:
    if (image := images.open_image(io.BytesIO(data), "The image", _UPLOADS)) is None:
        raise UserError(f"That is not a whole image in {', '.join(_UPLOADS)}.")
    if image.width * image.height > MAX_PIXELS:
        raise UserError(f"The image has more than {MAX_PIXELS:,} pixels.")
    return video.fit_picture(image, build.frame_size(model.config))


def as_png(frame: Frame) -> bytes:
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def as_strip(frames: Frames) -> bytes:
    """One picture of the frames, one above another."""
    if frames[0, ..., 0].size <= _LOSSLESS_PIXELS:
        return as_png(np.concatenate(frames))
    Image.fromarray(np.concatenate(frames)).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def from_strip(strip: bytes, height: int) -> Frames:
    pixels = np.asarray(Image.open(io.BytesIO(strip)))
    return pixels.reshape(-1, height, *pixels.shape[1:])


def offered(model: WorldModel) -> list[dict[str, Any]]:
    """Gives a few first frames that the model can go on from, each with the scene that it is."""
    cast, scenes = model.cast, []
    names = list(dict.fromkeys([*cast.leads, *cast.vocabulary]))
    for seed in range(_OFFERED if cast.world else 1):  # A model of recordings keeps one.
        entities = np.roll(names, -seed)[: len(cast.leads)].tolist()
        picture = Image.fromarray(model.start(seed, entities=entities).first_frame)
        picture.thumbnail(_THUMBNAIL)
        source = "data:image/png;base64," + base64.b64encode(as_png(np.asarray(picture))).decode()
        scenes.append({"seed": seed, "entities": entities, "picture": source})
    return scenes
