"""Atari Boxing, filmed in the emulator of ale-py and labelled from its memory."""

from collections.abc import Mapping

from incantation_jax.worlds import World
from incantation_jax.worlds.boxing import emulator, judge, moves


class _Boxing:
    size = judge.SIZE
    neutral = moves.NEUTRAL
    leads: tuple[str, ...] = moves.FIGHTERS
    repertoires: Mapping[str, tuple[str, ...]] = dict.fromkeys(moves.FIGHTERS, moves.ACTIONS)
    lead_in, hold = 0, emulator.HOLD
    episodes = staticmethod(emulator.episodes)
    opening = staticmethod(emulator.opening)
    judge = staticmethod(judge.judge)


WORLD: World = _Boxing()
