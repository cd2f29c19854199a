"""One player's game: a session, its standing orders, its branches, and the frames that it made."""

import contextlib
import dataclasses
import os
import secrets
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from incantation_jax.core.clock import FRAMES_PER_LATENT, LATENTS_PER_SECOND
from incantation_jax.core.errors import UserError
from incantation_jax.media.timeline import Frame, Frames, Prompt
from incantation_jax.server import pictures
from incantation_jax.streaming.session import Session
from incantation_jax.streaming.world_model import WorldModel

MAX_BRANCHES = 4
MAX_STEPS, _MAX_BYTES = 2 * 3600 * LATENTS_PER_SECOND, 2**31
_FALLING = LATENTS_PER_SECOND  # The steps that are shown after the last hit.


class Place(NamedTuple):
    offset: int
    length: int


@dataclasses.dataclass
class Moment:
    """A game at one step, with all that led to it."""

    session: Session
    strips: list[Place]  # Of the first frame, and then of each step.
    orders: dict[str, str]
    name: str = dataclasses.field(default_factory=lambda: secrets.token_hex(6))

    def copy(self) -> "Moment":
        session = self.session.fork()
        return Moment(session, self.strips[: 1 + len(session.record)], self.orders)


@dataclasses.dataclass(frozen=True)
class Scene:
    entities: tuple[str, ...]
    seed: int
    hit_points: int | None = None
    image: Frame | None = None


def _write(file: BinaryIO, frames: Frames) -> Place:
    strip = pictures.as_strip(frames)
    place = Place(file.seek(0, os.SEEK_END), file.write(strip))
    if place.length < len(strip):
        raise OSError("the disk is full")
    return place


def first_moment(model: WorldModel, scene: Scene, file: BinaryIO) -> Moment:
    session = model.start(
        scene.seed, image=scene.image, entities=scene.entities, hit_points=scene.hit_points
    )
    return Moment(session, [_write(file, session.first_frame[None])], {})


@dataclasses.dataclass(eq=False)
class Game:
    """Its frames go to a file, so that it can be downloaded and yet take no memory."""

    name: str
    scene: Scene
    file: BinaryIO
    now: Moment
    branches: list[Moment] = dataclasses.field(default_factory=list)
    opponents: frozenset[str] = frozenset()  # The entities that the built-in opponent steers.
    paused: bool = False
    places: dict[str, float] = dataclasses.field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self._look()

    @property
    def session(self) -> Session:
        return self.now.session

    @property
    def steps(self) -> int:
        return len(self.now.strips) - 1

    @property
    def prompt(self) -> Prompt:
        return self.session.record[-1].prompts[0] if self.steps else ()

    @property
    def strip(self) -> bytes:
        offset, length = self.now.strips[-1]
        return os.pread(self.file.fileno(), length, offset)

    @property
    def winners(self) -> list[str] | None:
        """Once someone has fallen, those with the most points. A draw has none."""
        if not self.scene.hit_points or self.steps <= _FALLING:
            return None
        (health,) = self.session.record[-1 - _FALLING].health
        points = {name: each.points for name, each in health.items()}
        best = [name for name in points if 0 < points[name] == max(points.values())]
        return None if all(points.values()) else best

    def _look(self, frames: Frames | None = None) -> None:
        """Finds who is where, if the model's observer can tell."""
        if places := getattr(self.session.model.observer, "places", None):
            if frames is None:
                frames = pictures.from_strip(self.strip, len(self.session.first_frame))
            four = frames.repeat(FRAMES_PER_LATENT // len(frames), axis=0)
            self.places = {n: float(x) for n, x in places(four, self.scene.entities).items()}

    def next_prompt(self, orders: dict[str, str]) -> Prompt:
        """Does all that can refuse a step before it is made."""
        if self.steps >= MAX_STEPS or self.file.tell() > _MAX_BYTES:
            raise UserError("This game is as long as one can be. Download it, and start a new one.")
        model = self.session.model
        model.cond(prompt := model.cast.prompt(self.scene.entities, orders))
        return prompt

    def keep(self, frames: Frames) -> None:
        """Takes the frames of the step that its session has just made."""
        try:
            self.now.strips.append(_write(self.file, frames))
        except OSError as error:
            self.session.rewind(1)
            raise UserError(f"The server cannot store this game's frames: {error}.") from None
        self._look(frames)

    def rewind(self, steps: int) -> None:
        self.session.rewind(steps := min(steps, self.steps))
        del self.now.strips[len(self.now.strips) - steps :]
        self._look()

    def branch(self) -> None:
        if len(self.branches) == MAX_BRANCHES:
            raise UserError(f"A game keeps {MAX_BRANCHES} branches at most.")
        self.branches.append(self.now.copy())

    def go_to(self, branch: int) -> None:
        if branch >= len(self.branches):
            raise UserError(f"There is no branch {branch + 1}.")
        self.now = self.branches[branch].copy()
        self._look()

    @contextlib.contextmanager
    def reel(self) -> Iterator[Iterator[Frame]]:
        """Gives the frames so far, from a handle of its own, so the game may go on or be closed."""
        height, places = len(self.session.first_frame), list(self.now.strips)
        with os.fdopen(os.dup(self.file.fileno()), "rb") as file:
            strips = (os.pread(file.fileno(), each.length, each.offset) for each in places)
            yield (frame for strip in strips for frame in pictures.from_strip(strip, height))
