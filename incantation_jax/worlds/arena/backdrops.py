"""The stages that a fight can take place on: every palette, skyline and place of the moon."""

import functools
import itertools

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw

HEIGHT, WIDTH = 48, 96
GROUND = 42  # The first row of the floor.

# High sky, low sky, skyline, floor, moon. All are dim, so that the fighters stand out.
_PALETTES = (
    ((44, 26, 78), (132, 62, 92), (50, 30, 66), (96, 66, 72), (255, 206, 150)),
    ((10, 16, 48), (40, 70, 124), (18, 28, 62), (62, 74, 104), (226, 236, 255)),
    ((10, 40, 48), (44, 104, 92), (14, 48, 50), (70, 82, 56), (226, 250, 200)),
    ((36, 12, 22), (128, 58, 30), (46, 20, 26), (88, 58, 46), (255, 170, 96)),
    ((34, 40, 60), (88, 100, 122), (44, 52, 74), (104, 116, 134), (250, 250, 240)),
)
_MOONS = (18, 42, 78)


def _mountains(draw: ImageDraw.ImageDraw, colour: tuple[int, ...]) -> None:
    for x, top in ((8, 20), (34, 13), (58, 22), (84, 16)):
        spread = GROUND - top
        draw.polygon([(x - spread, GROUND), (x, top), (x + spread, GROUND)], colour)


def _castle(draw: ImageDraw.ImageDraw, colour: tuple[int, ...]) -> None:
    for left, right, top in ((0, 95, 26), (3, 12, 15), (51, 66, 12), (87, 96, 18)):
        draw.rectangle((left, top, right, GROUND), colour)
        for x in range(left, right + 1, 4):
            draw.rectangle((x, top - 2, x + 1, top), colour)


def _pines(draw: ImageDraw.ImageDraw, colour: tuple[int, ...]) -> None:
    for x, top in ((4, 12), (17, 20), (30, 15), (47, 22), (62, 11), (76, 19), (90, 14)):
        for tier, y in enumerate(range(top, GROUND, 6)):
            spread = 4 + 2 * tier
            draw.polygon([(x - spread, y + 9), (x, y), (x + spread, y + 9)], colour)


def _paint(palette: tuple[tuple[int, int, int], ...], skyline: int, moon_x: int) -> Image.Image:
    high, low, distant, floor, moon = palette
    image = Image.new("RGB", (WIDTH, HEIGHT))
    draw = ImageDraw.Draw(image)
    for band, colour in enumerate(np.linspace(high, low, 6).astype(int).tolist()):
        draw.rectangle((0, 5 * band, WIDTH, GROUND), tuple(colour))
    draw.ellipse((moon_x - 4, 2, moon_x + 3, 9), moon)
    (_mountains, _castle, _pines)[skyline](draw, distant)
    draw.rectangle((0, GROUND, WIDTH, HEIGHT), floor)
    draw.line((0, GROUND, WIDTH, GROUND), tuple(value + 36 for value in floor))
    draw.line((0, GROUND + 3, WIDTH, GROUND + 3), distant)
    for x in range(0, WIDTH, 12):
        draw.line((x + 2, GROUND + 1, x + 2, GROUND + 3), distant)
        draw.line((x + 8, GROUND + 3, x + 8, HEIGHT), distant)
    return image


@functools.cache
def backdrops() -> UInt8[np.ndarray, "stage height width 3"]:
    choices = itertools.product(_PALETTES, range(3), _MOONS)
    return np.stack([np.asarray(_paint(*choice)) for choice in choices])
