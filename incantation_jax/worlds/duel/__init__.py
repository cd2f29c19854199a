"""The duel: the arena's fighters in a game where blows land, and nothing in a prompt says so."""

from collections.abc import Mapping, Sequence

import numpy as np

from incantation_jax.media.timeline import Frames
from incantation_jax.worlds import Fight, Script
from incantation_jax.worlds.arena import WORLD as ARENA
from incantation_jax.worlds.arena import game
from incantation_jax.worlds.duel import judge, language, orders, rules


class _Duel(Fight):
    size, neutral, leads = ARENA.size, ARENA.neutral, ARENA.leads
    extra, motions = ARENA.extra, ARENA.motions
    repertoires: Mapping[str, tuple[str, ...]] = orders.REPERTOIRES
    one_word_changed: Mapping[str, tuple[str, ...]] = language.ONE_WORD_CHANGED
    reworded: Mapping[str, tuple[str, ...]] = language.REWORDED
    negated: Mapping[str, tuple[str, ...]] = language.NEGATED
    compositions: Mapping[str, str] = {n: o.animation.name for n, o in orders.COMPOSITIONS.items()}
    assault: Sequence[str] = ("Approach", "Approach", "Overhead slash", "Overhead slash")
    improvise = staticmethod(orders.improvise)
    portraits = staticmethod(game.portraits)
    referee = staticmethod(judge.referee)
    places = staticmethod(judge.places)
    tactic = staticmethod(orders.tactic)
    judge = staticmethod(judge.judge)

    def play(self, script: Script, rng: np.random.Generator, recoloured: bool = False) -> Frames:
        return game.play(script, rng, recoloured, rules.advance)


WORLD = _Duel()
