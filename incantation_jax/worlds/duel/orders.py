"""What a fighter can be told to do, who does it in training, and random scripts of that."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from incantation_jax.worlds import Script
from incantation_jax.worlds.arena import game as arena
from incantation_jax.worlds.arena.sprites import ANIMATIONS, Animation
from incantation_jax.worlds.duel.sprites import COLLAPSE, RUN

Way = Literal["left", "right", "towards", "away"]


class Order(NamedTuple):
    animation: Animation
    way: Way | None = None  # Where it travels. Without one, it stays and faces its foe.


class Attack(NamedTuple):
    reach: int  # In pixels, from one fighter's middle to the other's.
    evaded_by: str


ATTACKS = {
    "Overhead slash": Attack(24, "Roll"),
    "Horizontal slash": Attack(24, "Jump"),
    "Tail swipe": Attack(24, "Jump"),
    "Light blade throw": Attack(30, "Roll"),
    "Fire burst": Attack(30, "Roll"),
}
_DEFENCES = ("Shield block", "Jump", "Roll")
_WAYS: dict[Way, str] = {
    "left": "to the left",
    "right": "to the right",
    "towards": "while approaching",
    "away": "while retreating",
}
COMPOSITIONS = {
    f"{action} {words}": Order(ANIMATIONS[action], way)
    for action in (*_DEFENCES, *ATTACKS)
    for way, words in _WAYS.items()
    if (action, way) != ("Roll", "towards")  # That is the plain roll.
}
# Training never pairs these two actions with a side.
HELD_OUT = tuple(
    f"{action} to the {side}"
    for action in ("Shield block", "Overhead slash")
    for side in ("left", "right")
)
ORDERS = {name: Order(animation) for name, animation in ANIMATIONS.items()} | COMPOSITIONS
ORDERS |= {
    "Move left": Order(RUN, "left"),
    "Move right": Order(RUN, "right"),
    "Roll": Order(ANIMATIONS["Roll"], "towards"),
    "Approach": Order(RUN, "towards"),
    "Retreat": Order(RUN, "away"),
    "Collapse": Order(COLLAPSE),
}


def _repertoire(of_arena: Sequence[str]) -> tuple[str, ...]:
    composed = [n for n, order in COMPOSITIONS.items() if order.animation.name in of_arena]
    return *of_arena, "Approach", "Retreat", "Collapse", *(n for n in composed if n not in HELD_OUT)


REPERTOIRES = {name: _repertoire(own) for name, own in arena.REPERTOIRES.items()}
_WITH_STRANGER = REPERTOIRES | {arena.STRANGER: _repertoire(arena.STRANGERS_ACTIONS)}
_COMMON = (arena.NEUTRAL, arena.NEUTRAL, "Collapse")
_ANSWERED = 0.2
_COMPOSED_WEIGHT = 0.25  # Compositions are many, and each shares most of its looks with another.


def _improvised(own: Sequence[str], rng: np.random.Generator) -> list[str]:
    """Draws a fighter's next few orders. Without closing in first, few blows would be in range."""

    def one_of(actions: Sequence[str]) -> str:
        # What only one of the cast does would otherwise be rare.
        rarity = [1 / (arena.PERFORMERS[ORDERS[each].animation.name] or 3) for each in actions]
        weights = np.sqrt(rarity) * [_COMPOSED_WEIGHT if a in COMPOSITIONS else 1 for a in actions]
        return str(rng.choice(actions, p=weights / weights.sum()))

    kind = rng.random()
    if kind < 0.25:
        attack = one_of([each for each in own if each in ATTACKS])
        return ["Approach"] * int(rng.integers(3)) + [attack] * int(rng.choice((2, 2, 4)))
    if kind < 0.35:
        return [one_of([each for each in own if each in _DEFENCES])] * int(rng.integers(2, 5))
    if kind < 0.45:  # A game is mostly made of these, and a fighter has many others.
        return [str(rng.choice(_COMMON))] * arena.random_hold(rng)
    return [one_of(own)] * arena.random_hold(rng)


def improvise(entities: Sequence[str], latents: int, rng: np.random.Generator) -> Script:
    script: dict[str, list[str]] = {entity: [] for entity in entities}
    for entity, actions in script.items():
        while len(actions) < latents:
            actions += _improvised(_WITH_STRANGER[entity], rng)
        del actions[latents:]
    # By chance alone, few blows would meet a defence.
    for striker, victim in itertools.permutations(entities, 2):
        defences = [each for each in _WITH_STRANGER[victim] if each in _DEFENCES]
        for k in range(0, latents - 1, 2):
            if script[striker][k] in ATTACKS and rng.random() < _ANSWERED:
                script[victim][k : k + 2] = [str(rng.choice(defences))] * 2
    return script


def tactic(entity: str, places: Mapping[str, float], rng: np.random.Generator) -> str:
    """Closes in and strikes, but often guards or hesitates, so that a newcomer can win."""
    own = REPERTOIRES[entity]
    distance = min(abs(x - places[entity]) for name, x in places.items() if name != entity)
    in_reach = [a for a in own if a in ATTACKS and distance < ATTACKS[a].reach + arena.STEP / 2]
    guards = [each for each in own if each in _DEFENCES]
    kinds = in_reach or ["Approach"], guards, ["Retreat"], [arena.NEUTRAL]
    return str(rng.choice(kinds[rng.choice(len(kinds), p=(0.5, 0.15, 0.05, 0.3))]))
