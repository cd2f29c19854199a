"""State that outlasts the window: the loop that the paper's appendix puts around the generator.

An observer reads hits from the generated pixels, a tracker counts them, and a policy replaces a
fighter's phrase by those counts. The generator is unchanged, and is never told of a hit.
"""

import dataclasses
import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from incantation_jax.core import outside
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import StateSettings
from incantation_jax.media.timeline import Frames, Prompt
from incantation_jax.text.cast import Cast

MOST_POINTS = 1000


class Health(NamedTuple):
    """What is counted of one entity."""

    points: int
    reeling: int = 0  # The steps for which it is still staggered.


Counts = Mapping[str, Health]


class Observer(Protocol):
    """Sees each step's frames, and never the prompt. `state.observer` names one.

    It may also have `places(frames, entities)`, which gives each entity's x in pixels. The game
    then writes names over the fighters, and its opponent knows how far away it is.
    """

    def __call__(self, frames: Frames, entities: Sequence[str]) -> Mapping[str, bool]:
        """Says for each entity whether its event, such as a hit, shows in these four frames."""


class Tracker(Protocol):
    """Counts what the observer saw. `state.tracker` names one, which must keep no state itself."""

    def __call__(self, health: Counts, hits: Mapping[str, bool]) -> Counts:
        """Returns each entity's `Health` after a step."""


class Policy(Protocol):
    """Overrules orders by the counts. `state.policy` names one."""

    def __call__(self, health: Counts) -> Mapping[str, str]:
        """Returns a phrase for each entity that is not to follow its own in the next step."""


def count_hits(health: Counts, hits: Mapping[str, bool]) -> Counts:
    """A hit takes a point. One in the very next step is the same hit, seen twice."""
    return {
        name: Health(points - 1, 1) if hits.get(name) and points and not reeling else Health(points)
        for name, (points, reeling) in health.items()
    }


def stagger_and_fall(staggered: str, fallen: str, health: Counts) -> Mapping[str, str]:
    return {
        name: staggered if points else fallen
        for name, (points, reeling) in health.items()
        if reeling or not points
    }


@dataclasses.dataclass(frozen=True)
class StateLoop:
    cast: Cast
    observer: Observer
    tracker: Tracker
    policy: Policy

    def at_start(self, hit_points: int | Mapping[str, int], entities: Sequence[str]) -> Counts:
        points = (
            hit_points if isinstance(hit_points, Mapping) else dict.fromkeys(entities, hit_points)
        )
        is_count = (
            isinstance(n, numbers.Integral) and not isinstance(n, bool) for n in points.values()
        )
        if not all(is_count) or not all(0 < n <= MOST_POINTS for n in points.values()):
            raise UserError(f"Hit points are whole, from 1 to {MOST_POINTS}, not {hit_points!r}.")
        if points.keys() != set(entities):
            raise UserError(f"hit_points must name each of {', '.join(entities)}, and no other.")
        return {name: Health(int(points[name])) for name in entities}

    def overruled(self, prompt: Prompt, health: Counts) -> Prompt:
        return self.cast.prompt(list(health), dict(prompt) | dict(self.policy(dict(health))))

    def counted(self, health: Counts, hits: Mapping[str, bool]) -> Counts:
        # The user's own tracker gets a copy, since the session's record holds the original.
        after = self.tracker(dict(health), hits)
        return {name: Health(*map(int, after[name])) for name in health}


def tracker_and_policy(settings: StateSettings, neutral: str) -> tuple[Tracker, Policy]:
    tracker: Tracker = count_hits
    policy: Policy = functools.partial(stagger_and_fall, neutral, settings.fallen)
    if settings.tracker:
        tracker = outside.load(settings.tracker, "state.tracker", Tracker)
    if settings.policy:
        policy = outside.load(settings.policy, "state.policy", Policy)
    return tracker, policy
