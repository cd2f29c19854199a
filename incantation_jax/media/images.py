"""Still pictures as a viewer shows them. Paths, PIL images and uploads all come this way."""

import contextlib
import io
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import Image, ImageCms, ImageOps

from incantation_jax.core.errors import UserError
from incantation_jax.media.timeline import Frame

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
_SRGB = ImageCms.createProfile("sRGB")


@contextlib.contextmanager
def _decoding(name: object) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError as error:
        raise UserError(f"{name} has too many pixels: {error}") from None
    except (OSError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        raise UserError(f"{name} is cut short or damaged: {error}.") from None


def open_image(file: IO[bytes], name: object, formats: tuple[str, ...]) -> Image.Image | None:
    """Reads the header alone. None if the file is in none of the `formats`."""
    with _decoding(name), contextlib.suppress(Image.UnidentifiedImageError):
        return Image.open(file, formats=formats)
    return None


def as_shown(image: Image.Image, name: object = "The image") -> Image.Image:
    """Returns the image upright, in 8-bit sRGB, and over black where it is transparent."""
    # Only these two formats say what the range of a 32-bit image is.
    is_deep = image.mode.startswith("I;16") or (
        image.mode == "I" and image.format in ("PNG", "PPM")
    )
    if image.mode in ("I", "F") and not is_deep:
        raise UserError(f"{name} has 32-bit values, whose white is unknown. Save it in 8 or 16.")
    with _decoding(name):
        image.load()
        profile, image = image.info.get("icc_profile"), ImageOps.exif_transpose(image)
        if is_deep:
            image = Image.fromarray(np.round(np.asarray(image) / 257).astype(np.uint8))
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        space = ImageCms.ImageCmsProfile(io.BytesIO(profile)) if profile else None
        # A profile outlives `convert`, so it may be of other channels than the image has now.
        mode = "CMYK" if image.mode == "CMYK" else "RGB"
        image = image.convert(mode)
        if space and space.profile.xcolor_space.strip() == mode:
            image = ImageCms.profileToProfile(image, space, _SRGB, outputMode="RGB") or image
    image = image.convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size), alpha) if alpha else image


def get_cover_size(source_size: tuple[int, int], size: tuple[int, int]) -> tuple[int, int]:
    """Returns the height and width to scale a source to, before it is cropped to `size`.

    Each margin is an integer, so that Pillow and FFmpeg sample the source at the same positions.
    """
    scale = max(size[0] / source_size[0], size[1] / source_size[1])
    height, width = (
        target + 2 * round((source * scale - target) / 2)
        for source, target in zip(source_size, size, strict=True)
    )
    return height, width


def fit_image(image: Image.Image, size: tuple[int, int]) -> Frame:
    """An RGB image, cropped about its centre to fill a height and a width."""
    cover_height, cover_width = get_cover_size((image.height, image.width), size)
    top = image.height * (1 - size[0] / cover_height) / 2
    left = image.width * (1 - size[1] / cover_width) / 2
    box = left, top, image.width - left, image.height - top
    return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC, box))
