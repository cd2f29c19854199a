"""Reads both boxers from pixels alone: where each head is, and whether an arm reaches from it."""

from collections.abc import Sequence

import numpy as np
import scipy.ndimage
from jaxtyping import Float

from incantation_jax.core.clock import FRAMES_PER_LATENT
from incantation_jax.media.timeline import Frames
from incantation_jax.worlds.boxing import moves

SIZE = (72, 60)
_SHRINK = 2  # Pixels of the console along one of the judge's.
_HEAD_ROWS = 2.0  # On each side of the middle of a head.
_REACH, _GLOVE = 5.0, 2.5  # An arm is out if this much ink lies this far beside the head.
_LEAST_INK, _MOST_INK = 40, 160  # A boxer has about 90.

Ink = Float[np.ndarray, "height width"]


def _ink(frames: Frames, fighter: str) -> np.ndarray:
    """How much of each pixel has the fighter's colour, by its green, which the ropes share."""
    green = frames[..., 1].astype(np.float32)
    if fighter == "Black":
        share = 1 - green / 150
    else:  # Blue parts white from both the canvas and the ropes.
        share = (frames[..., 2].astype(np.float32) - 64) / 150
    return np.where(share > 0.2, np.minimum(share, 1), 0)


def _between(length: int, low: float, high: float) -> np.ndarray:
    """How much of each pixel along an axis lies between two places."""
    edges = np.arange(length)
    return np.clip(np.minimum(edges + 1, high) - np.maximum(edges, low), 0, 1)


def _read(ink: Ink) -> tuple[np.ndarray, np.ndarray] | None:
    if not _LEAST_INK < ink.sum() < _MOST_INK:
        return None
    # The gloves mark a boxer's top and bottom, whatever the arms do.
    rows = np.minimum(ink.sum(axis=1), 2)
    down = float(np.average(np.arange(len(rows)) + 0.5, weights=rows))
    head = _between(len(ink), down - _HEAD_ROWS, down + _HEAD_ROWS) @ ink
    columns = np.arange(len(head)) + 0.5
    peak = columns[scipy.ndimage.uniform_filter1d(head, 5).argmax()]
    head *= np.abs(columns - peak) <= 3
    if not head.any():
        return None
    across = float(np.average(columns, weights=head))
    beside = ink @ (1 - _between(len(columns), across - _REACH, across + _REACH))
    halves = (_between(len(ink), *span) for span in ((down - 14, down), (down, down + 14)))
    return _SHRINK * np.array([across, down]), np.array([h @ beside > _GLOVE for h in halves])


def _action(group: Sequence[Ink]) -> str | None:
    readings = [reading for ink in group if (reading := _read(ink))]
    if len(readings) < FRAMES_PER_LATENT:
        return None
    return moves.action(*map(np.stack, zip(*readings, strict=True)))


def judge(frames: Frames, entities: Sequence[str]) -> dict[str, list[str | None]]:
    groups = frames.reshape(-1, FRAMES_PER_LATENT, *SIZE, 3)
    return {name: [_action(group) for group in _ink(groups, name)] for name in entities}
