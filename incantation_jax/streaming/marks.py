"""Copies of a session's past states, from which rewinding replays."""

from collections.abc import Mapping
from typing import Any

from incantation_jax.runtime import memory

EVERY = 40  # Steps.
_MOST, _BYTES = 8, 2**28  # Of all the marks of a small model's session.


def room_for(state: Any) -> int:
    """How many marks to keep. A large model gets two, if its device can spare them."""
    if 2 * (size := memory.tree_bytes(state)) <= _BYTES:
        return min(_MOST, _BYTES // size)
    return 2 * (8 * size <= memory.free_bytes())


def is_due(steps: int) -> bool:
    """The first step has one, so that copying is compiled with the rest."""
    return steps % EVERY == 1


def thinned[State](marks: Mapping[int, State], room: int) -> dict[int, State]:
    """Keeps the newest two, and lets the others grow sparser with age.

    The one to go is that whose gap would be least beside the length of a rewind that fell in it.
    """
    steps = [0, *sorted(marks)]
    while len(steps) > 1 + room:
        gaps = (
            ((steps[i + 1] - steps[i - 1]) / (steps[-1] - steps[i + 1]), i)
            for i in range(1, len(steps) - 2)
        )
        del steps[min(gaps)[1]]
    return {at: marks[at] for at in steps[1:]}
