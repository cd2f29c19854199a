"""Bodies drawn at random, from which a model learns what an action does to any body."""

import colorsys
import dataclasses

import numpy as np
from PIL import Image, ImageDraw

from incantation_jax.worlds.arena.bodies import Body, Colour

_LETTERS = ".acefk"  # Nothing, trunk, head, two trims, and eyes.


def _colour(rng: np.random.Generator) -> Colour:
    """Brighter than any backdrop."""
    shade = colorsys.hsv_to_rgb(rng.random(), 0.8 * rng.random() ** 0.6, rng.uniform(0.7, 1))
    red, green, blue = (round(255 * value) for value in shade)
    return red, green, blue


def _art(rng: np.random.Generator) -> str:
    def between(low: int, high: int) -> int:
        return int(rng.integers(low, high + 1))

    width, height = between(10, 16), between(10, 16)
    image = Image.new("L", (width, height))
    draw = ImageDraw.Draw(image)
    shapes = draw.ellipse, draw.rectangle
    neck, middle = round(height * rng.uniform(0.35, 0.55)), width // 2
    girth, brow = between(3, middle), between(0, 2)
    shapes[between(0, 1)]((middle - girth, neck - 1, middle + girth - 1, height), 1)
    shapes[between(0, 1)]((middle - between(2, 4), brow, middle + 3, neck), 2)
    for _ in range(between(3, 6)):  # Hats, belts, capes and hands.
        x, y = between(1, width - 2), between(0, height - 1)
        across, down = between(0, 3), between(0, 1)
        draw.rectangle((x - across, y - down, x + across, y + 1), between(2, 4))
    draw.point((middle + 2, (brow + neck + 1) // 2), 5)
    return "\n".join("".join(_LETTERS[value] for value in row) for row in np.asarray(image))


def recolour(body: Body, rng: np.random.Generator) -> Body:
    """The same shape in other colours. Parts that matched still do, and dark ones stay dark."""
    new = {old: _colour(rng) if max(old) > 100 else old for old in body.palette.values()}
    return dataclasses.replace(body, palette={k: new[old] for k, old in body.palette.items()})


def stretch(body: Body, rng: np.random.Generator) -> Body:
    """The same picture at another width and height, on legs of another length."""
    letters = np.array([list(row) for row in body.art.split()])
    rows, columns = (
        ((np.arange(new) + rng.random()) * old / new).astype(int)
        for old, new in zip(letters.shape, rng.integers(10, 17, 2), strict=True)
    )
    art = "\n".join(map("".join, letters[np.ix_(rows, columns)]))
    return dataclasses.replace(body, art=art, leg_length=int(rng.integers(4, 8)))


def stranger(rng: np.random.Generator) -> Body:
    palette = {letter: _colour(rng) for letter in "aceflb"} | {"k": (40, 30, 50)}
    palette["t"] = palette["a"]
    if rng.random() < 0.5:
        palette["c"] = palette["l"] = palette["a"]
    return Body(_art(rng), palette, int(rng.integers(4, 8)), int(rng.integers(2, 4)), ())
