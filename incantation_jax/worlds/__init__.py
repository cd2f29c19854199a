"""Worlds and their judges. The rest of the package knows them only through these protocols."""

import abc
import importlib
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Protocol, TypeGuard

import numpy as np

from incantation_jax.core import outside
from incantation_jax.core.errors import UserError, unknown_name
from incantation_jax.media.timeline import Frame, Frames

Script = Mapping[str, Sequence[str]]
"""Each entity's action in latent frames 1, 2, ..."""

Reading = str | frozenset[str] | None
"""An action, a set of those that look alike there, HIT, or None if the entity is not made out."""

Readings = Mapping[str, Sequence[Reading]]
HIT = "(hit)"  # A blow has landed, so the entity cannot do as it was told.


class Judge(Protocol):
    """Reads actions from pixels. Each world has one, and `evaluation.judge` names another."""

    def __call__(self, frames: Frames, entities: Sequence[str]) -> Readings:
        """Says what each entity does in each group of four frames, or None where it cannot tell."""


class World(Protocol):
    """A game that can be filmed with its labels, and read back from its pixels."""

    size: tuple[int, int]  # The height and width of the frames that the judge reads.
    neutral: str  # What an entity does without orders.
    leads: tuple[str, ...]  # Who is on stage when the user does not say.
    repertoires: Mapping[str, tuple[str, ...]]  # What each entity does in training.
    lead_in: int = 8  # The neutral latent frames at the start of a trial,
    hold: int = 12  # and those of its target actions.

    @abc.abstractmethod
    def episodes(self, latents: int, rng: np.random.Generator) -> Iterator[tuple[Script, Frames]]:
        """Yields true video of the kind that training sees, each of 1 + 4 * `latents` frames."""

    @abc.abstractmethod
    def opening(self, targets: Mapping[str, str], rng: np.random.Generator) -> Frame | None:
        """Returns a first frame from which each entity can do its target, if there is one."""

    @abc.abstractmethod
    def judge(self, frames: Frames, entities: Sequence[str]) -> Readings:
        """Says what each entity does in each group of four frames, or None where it cannot tell."""


class Simulator(World, Protocol):
    """A world that plays any script. A subclass needs only its four facts, `play` and `judge`.

    The facts are `size`, `neutral`, `leads` and `repertoires`. `data.world` names the subclass.
    """

    extra: str = ""  # An entity whose body is drawn anew for each episode, for `data.extras`.
    motions: Sequence[frozenset[str]] = ()  # Groups of actions that move alike.
    one_word_changed: Mapping[str, tuple[str, ...]] = MappingProxyType({})  # Probes, by action.
    reworded: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    negated: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    compositions: Mapping[str, str] = MappingProxyType({})  # The action that each one builds on.

    @abc.abstractmethod
    def play(self, script: Script, rng: np.random.Generator) -> Frames:
        """Draws the 1 + 4n frames of a script. The first depends only on its entities and `rng`."""

    def improvise(self, entities: Sequence[str], latents: int, rng: np.random.Generator) -> Script:
        """Makes a random script for training. By default each action lasts half a second."""
        drawn = {name: rng.choice(self.repertoires[name], latents // 2 + 1) for name in entities}
        return {name: actions.repeat(2)[:latents].tolist() for name, actions in drawn.items()}

    def episodes(self, latents: int, rng: np.random.Generator) -> Iterator[tuple[Script, Frames]]:
        while True:
            cast = rng.choice(list(self.repertoires), len(self.leads), replace=False).tolist()
            script = self.improvise(cast, latents, rng)
            yield script, self.play(script, rng)

    def opening(self, targets: Mapping[str, str], rng: np.random.Generator) -> Frame:
        first: Frame = self.play({name: [] for name in targets}, rng)[0]
        return first


class Fight(Simulator, Protocol):
    """A simulator whose blows land by chance, and whose judge reads a victim as "(hit)"."""

    assault: Sequence[str]  # Orders that, over and over, let the first lead beat a passive foe.

    @abc.abstractmethod
    def referee(self, script: Script, frames: Frames) -> Iterator[tuple[str, bool]]:
        """Yields each occasion in the frames of a script for an event, and whether that came."""

    @abc.abstractmethod
    def places(self, frames: Frames, entities: Sequence[str]) -> Sequence[Mapping[str, float]]:
        """Gives, for each group of four frames, the x in pixels of each entity that is made out."""

    def tactic(self, entity: str, places: Mapping[str, float], rng: np.random.Generator) -> str:
        """Chooses the built-in opponent's order for the next half second. By default it is any."""
        return str(rng.choice(self.repertoires[entity]))


def is_fight(world: World) -> TypeGuard[Fight]:
    return hasattr(world, "referee")


def portraits_of(world: World) -> Mapping[str, Frame]:
    """A world may have a method `portraits`, whose pictures show raters who is who."""
    return dict(world.portraits()) if hasattr(world, "portraits") else {}


def can_play(world: World) -> TypeGuard[Simulator]:
    return hasattr(world, "play")


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def load_world(name: str) -> World:
    """Returns a built-in world, or imports the one that `module:object` names."""
    if outside.is_outside(name):
        protocol = Simulator if can_play(outside.imported(name, "data.world")) else World
        world: World = outside.load(name, "data.world", protocol)
    elif name in names():
        world = importlib.import_module(f"{__name__}.{name}").WORLD
    else:
        raise unknown_name("world", name, names())
    return world


def load_simulator(name: str) -> Simulator:
    if not can_play(world := load_world(name)):
        raise UserError(f"{name} can be filmed, but cannot play a script.")
    return world
