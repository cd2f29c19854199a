"""An episode in progress, which runs the sampler's step jitted and with donated state."""

import dataclasses
import numbers
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from incantation_jax.codecs import codec as codecs
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import as_path
from incantation_jax.media.timeline import Frame, Frames, Prompt
from incantation_jax.method import randomness
from incantation_jax.method.randomness import Keys
from incantation_jax.method.ring import Ring
from incantation_jax.nn.ring_view import Slots
from incantation_jax.streaming import marks
from incantation_jax.streaming.engine.programs import concatenated
from incantation_jax.streaming.state_loop import Counts

if TYPE_CHECKING:
    from incantation_jax.streaming.world_model import WorldModel


Orders = Mapping[str, str] | None
Healths = tuple[Counts, ...]  # For each episode of a batch. It is empty without hit points.
_SHARED_STEPS = 8  # A step that repeats one of this many before it takes no memory of its own.


def seed_key(seed: int) -> PRNGKeyArray:
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**32:
        raise UserError(f"A seed is a whole number from 0 to {2**32 - 1}, not {seed!r}.")
    return jax.random.key(seed)


def seeds_and_keys(seed: int | Iterable[int]) -> tuple[list[int], Keys]:
    """Gives each seed the key that it has alone, so that no row depends on its batch."""
    if not (seeds := list(seed) if isinstance(seed, Iterable) else [seed]):
        raise UserError("A batch needs one seed or more.")
    keys = [randomness.for_each(seed_key(each), 1) for each in seeds]
    return seeds, keys[0] if len(keys) == 1 else jnp.concatenate(keys)


class State(NamedTuple):
    """All that a session's next frame depends on, besides its prompt and its keys."""

    ring: Ring
    decoder: codecs.State


class Step(NamedTuple):
    """What made a latent frame, for each episode of a batch."""

    prompts: tuple[Prompt, ...]
    keys: Keys
    health: Healths = ()  # After it.


@jax.jit
def _copy(state: State) -> State:
    return State(*jax.tree.map(jnp.copy, state))


@jax.jit
def _take(state: State, rows: jax.Array) -> State:
    def of(node: Any) -> Any:
        # Layers that are stacked come before the batch.
        axis = node.keys.ndim - 4 if isinstance(node, Slots) else 0
        return jax.tree.map(lambda array: array.take(rows, axis), node)

    return State(*jax.tree.map(of, state, is_leaf=lambda node: isinstance(node, Slots)))


def _opened(model: "WorldModel", given: Sequence[codecs.Latent]) -> tuple[State, Frames]:
    """The state after the `given` latent frames, and each episode's last frame of them."""
    engine = model.engine
    ring, (decoder, pixels) = engine.start(given[0]), engine.decode(None, engine.put(given[0]))
    for latent in map(engine.put, given[1:]):
        ring, (decoder, pixels) = engine.observe(ring, latent), engine.decode(decoder, latent)
    return State(ring, decoder), np.array(pixels)[:, -1]


@dataclasses.dataclass(eq=False, repr=False)
class Session:
    """An episode in progress, or a batch of them. Threads may share one, and take turns.

    `WorldModel.start` makes one. An interruption leaves it as it was before a step or after it.
    """

    model: "WorldModel"
    entities: tuple[str, ...]
    first_frames: Frames
    given: Sequence[codecs.Latent]  # The image or the clip that it began from.
    keys: Keys
    # The record grows by one assignment, and the state can always be made again from it.
    record: list[Step]
    marks: dict[int, State]  # Copies of the state after some counts of steps.
    _latest: tuple[int, State] | None  # With its count of steps. None while a step is spending it.
    batched: bool = False  # Whether its frames and orders have a leading axis over episodes.
    full_health: Healths = ()
    observed: Any = None  # What the model's observer read from the frames of the latest `step`.
    _turn: Any = dataclasses.field(default_factory=threading.RLock, init=False)

    @classmethod
    def begin(
        cls,
        model: "WorldModel",
        entities: tuple[str, ...],
        given: Sequence[codecs.Latent],
        keys: Keys,
        batched: bool = False,
        health: Healths = (),
    ) -> "Session":
        state, frames = _opened(model, given)
        return cls(model, entities, frames, given, keys, [], {}, (0, state), batched, health)

    def moved_to(self, record: list[Step], state: State, kept: dict[int, State]) -> "Session":
        """Returns a session of the same start, whose steps were `record`."""
        return dataclasses.replace(
            self, record=record, marks=kept, _latest=(len(record), state), observed=None
        )

    @property
    def state(self) -> State:
        with self._turn:
            if self._latest is None or self._latest[0] != len(self.record):
                self._replay(len(self.record))
            assert self._latest is not None
            return self._latest[1]

    @property
    def first_frame(self) -> Frame:
        """The frame on screen before the first step, as uint8 [height, width, 3]."""
        frame: Frame = self._as_asked(self.first_frames)
        return frame

    @property
    def latent(self) -> np.ndarray:
        """The newest latent frame, as float32 [height, width, channels]."""
        with self._turn:
            ring = self.state.ring
            if self.model.causal and (ring.contents.frame == ring.now).any():
                raise UserError("A session file of version 1 has no latent frame. Take a step.")
            latent: np.ndarray = self._as_asked(np.array(self.model.sampler.newest(ring)))
        return latent

    def _as_asked(self, by_row: Any) -> Any:
        return by_row if self.batched else by_row[0]

    @property
    def prompts(self) -> list[Any]:
        """The prompt of each step so far, as (entity, action) pairs."""
        rows = [[step.prompts[row] for step in self.record] for row in range(len(self.keys))]
        return list(self._as_asked(rows))

    @property
    def health(self) -> Healths:
        with self._turn:
            return self.record[-1].health if self.record and self.full_health else self.full_health

    @property
    def hit_points(self) -> Any:
        """Each entity's hit points, in a dict. It is None unless `start` was given some."""
        rows = [{name: each.points for name, each in row.items()} for row in self.health]
        return self._as_asked(rows) if rows else None

    def _overruled(self, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
        health = self.health
        return list(map(self.model.loop.overruled, prompts, health)) if health else prompts

    def parts(self, prompts: Sequence[Prompt]) -> Iterator[tuple[str, Any]]:
        """Queues one step for a batch of `prompts`, and yields each part's name and result."""
        engine, (ring, decoder) = self.model.engine, self.state
        text = engine.text(prompts := self._overruled(prompts))
        yield "text", text
        self._latest = None
        ring, latent = engine.denoise(ring, text, self.keys)
        yield "denoise", latent
        decoder, pixels = engine.decode(decoder, latent)
        self._advance(State(ring, decoder), prompts, pixels)
        yield "decode", pixels

    def stream(self, script: Iterable[Sequence[Prompt]]) -> Iterator[np.ndarray]:
        """Yields the frames of each step, for a batch whose prompts are known ahead.

        The next step is queued before these frames are waited for, so the device goes on while
        they are copied and used.
        """
        queued: list[jax.Array] = []
        for prompts in script:
            queued.append(dict(self.parts(prompts))["decode"])
            queued[-1].copy_to_host_async()
            if len(queued) > 1:
                yield np.array(queued.pop(0))
        yield from map(np.array, queued)

    def _advance(self, state: State, prompts: Sequence[Prompt], pixels: Any) -> None:
        hits = []
        if health := self.health:  # Only then must a step wait for its own pixels.
            hits = list(map(self.model.loop.observer, np.array(pixels), map(tuple, health)))
            health = tuple(map(self.model.loop.counted, health, hits))
        steps, step = len(self.record) + 1, Step(tuple(prompts), self.keys, health)
        for earlier in self.record[-_SHARED_STEPS:]:
            if earlier.keys is step.keys and (earlier.prompts, earlier.health) == (
                step.prompts,
                health,
            ):
                step = earlier
        self._latest = steps, state
        self.record.append(step)
        self.observed = self._as_asked(hits) if hits else None
        if marks.is_due(steps) and (room := marks.room_for(state)):
            self.marks = marks.thinned(self.marks | {steps: _copy(state)}, room)

    def _replay(self, steps: int) -> None:
        """Goes back to its first `steps` steps, from the newest mark among them."""
        kept = {at: state for at, state in self.marks.items() if at <= steps}
        start = max(kept, default=0)
        state = _copy(kept[start]) if kept else _opened(self.model, self.given)[0]
        # The record has the prompts as they were overruled, and the counts, so the loop stays off.
        again = self.moved_to(self.record[:start], state, kept)
        again.full_health = ()
        for step in self.record[start:steps]:
            again.keys = step.keys
            dict(again.parts(step.prompts))
        # In this order, it is a whole session between any two of these lines.
        self.marks, self._latest = again.marks, again._latest
        del self.record[steps:]
        self.observed = None

    def step(self, actions: Orders | Sequence[Orders] = None) -> Frames:
        """Makes the next 0.25 s, as uint8 [4, height, width, 3]. An entity left out is neutral.

        A batch takes one dict of orders for all its rows, or a list with one for each.
        """
        rows = (
            actions
            if self.batched and isinstance(actions, Sequence)
            else [actions] * len(self.keys)
        )
        if len(rows) != len(self.keys) or not all(isinstance(r, Mapping | None) for r in rows):
            each = f", or a list of {len(self.keys)} of them" * self.batched
            raise UserError(f"Orders are a dict of each entity's action{each}.")
        prompts = [self.model.cast.prompt(self.entities, row or {}) for row in cast(Any, rows)]
        observer = self.model.observer
        with self._turn:
            pixels = np.array(dict(self.parts(prompts))["decode"])
            if observer and not self.full_health:
                self.observed = self._as_asked([observer(row, self.entities) for row in pixels])
        frames: Frames = self._as_asked(pixels)
        return frames

    def _of_rows(self, rows: Sequence[int]) -> "Session":
        index = jnp.array(rows)
        keys_of = {id(step.keys): step.keys for step in self.record}
        keys_of = {name: keys[index] for name, keys in keys_of.items()}

        def taken(state: State) -> State:
            return State(*self.model.engine.put(_take(state, index)))

        def chosen(by_row: tuple[Any, ...]) -> tuple[Any, ...]:
            return by_row and tuple(by_row[row] for row in rows)

        record = [
            Step(chosen(s.prompts), keys_of[id(s.keys)], chosen(s.health)) for s in self.record
        ]
        other = self.moved_to(
            record, taken(self.state), {n: taken(s) for n, s in self.marks.items()}
        )
        other.first_frames, other.keys = self.first_frames[list(rows)], self.keys[index]
        other.full_health = chosen(self.full_health)
        other.given = [latent[index] for latent in self.given]
        return other

    def fork(
        self, seed: int | Iterable[int] | None = None, *, rows: int | None = None
    ) -> "Session":
        """Returns a session with the same past. Without a `seed` it has the same noise to come.

        A list of seeds, or a count of `rows`, makes a batch of one session's futures.
        """
        keys = self.keys if seed is None else seeds_and_keys(seed)[1]
        count = (
            len(keys) if isinstance(seed, Iterable) else len(self.keys) if rows is None else rows
        )
        fits = isinstance(count, numbers.Integral) and count > 0 and len(self.keys) in (1, count)
        if not fits or rows not in (None, count):
            raise UserError(
                f"A session of {len(self.keys)} row(s) cannot fork into {rows or count}."
            )
        with self._turn:
            if count == len(self.keys):
                other = self.moved_to(list(self.record), _copy(self.state), self.marks)
            else:
                other = self._of_rows([0] * count)
        other.keys = keys if len(keys) == count else keys[jnp.zeros(count, int)]
        other.batched |= rows is not None or isinstance(seed, Iterable)
        return other

    def row(self, index: int) -> "Session":
        """Returns one episode of a batch as a session of its own."""
        if not isinstance(index, numbers.Integral) or not 0 <= index < len(self.keys):
            raise UserError(f"This session has the rows 0 to {len(self.keys) - 1}, not {index!r}.")
        with self._turn:
            other = self._of_rows([int(index)])
        other.batched = False
        return other

    def rewind(self, steps: int) -> None:
        """Takes back the last `steps` steps. The same orders then give the same frames again."""
        with self._turn:
            if not isinstance(steps, numbers.Integral) or not 0 <= steps <= len(self.record):
                raise UserError(
                    f"A rewind is of 0 to {len(self.record)} steps here, not {steps!r}."
                )
            if steps:
                self._replay(len(self.record) - steps)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a file from which `WorldModel.resume` goes on, bit for bit."""
        if len(self.keys) > 1:
            raise UserError(
                "A file holds one episode. Save a row, as in session.row(0).save(path)."
            )
        with self._turn:
            self.model.write_session(self, as_path(path))


@jax.jit
def _rows(state: State) -> list[State]:
    batch = len(state.ring.now)
    return [jax.tree.map(lambda x, row=row: x[row : row + 1], state) for row in range(batch)]


def step_together(sessions: Sequence[Session], prompts: Sequence[Prompt]) -> np.ndarray:
    """Takes one step of each of a loaded model's sessions, as one batch, whatever their ages.

    Each gets the frames that it would get alone, to within rounding.
    """
    # A resumed session may have another decoder, and so another model, than the rest.
    if len(sessions) == 1 or len({session.model for session in sessions}) > 1:
        pairs = zip(sessions, prompts, strict=True)
        return np.concatenate([dict(session.parts([p]))["decode"] for session, p in pairs])
    engine = sessions[0].model.engine
    prompts = [each._overruled([prompt])[0] for each, prompt in zip(sessions, prompts, strict=True)]
    (ring, decoder), keys = concatenated([(each.state, each.keys) for each in sessions])
    ring, latent = engine.denoise(ring, engine.text(prompts), keys)
    decoder, pixels = engine.decode(decoder, latent)
    states, frames = _rows(State(ring, decoder)), np.array(pixels)
    for session, state, prompt, own in zip(sessions, states, prompts, frames, strict=True):
        session._advance(engine.put(state) if engine.target.mesh else state, [prompt], own[None])
    return frames
