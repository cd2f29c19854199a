"""From timed events to one prompt per latent frame.

Video frame j is at j / 16 s, and latent frame k >= 1 holds video frames 4k - 3 to 4k.
"""

import collections
import dataclasses
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import UInt8

from incantation_jax.core.clock import FPS, FRAMES_PER_LATENT, LATENTS_PER_SECOND

SAME_TIME = 1e-6  # Seconds. Times this close are equal.

Prompt = tuple[tuple[str, str], ...]
"""(entity, action) pairs, in the order of their sentences."""

Frame = UInt8[np.ndarray, "height width 3"]
Frames = UInt8[np.ndarray, "time height width 3"]


@dataclasses.dataclass(frozen=True)
class Event:
    """One action, which covers start <= time < end."""

    start: float
    end: float
    action: str


Timelines = Mapping[str, Sequence[Event]]
"""Each entity's events, none overlapping another of the same entity."""


@dataclasses.dataclass(frozen=True)
class Recording:
    """Labelled video, filmed or rendered. `frames` streams it at 16 fps, in a height and width."""

    name: str
    timelines: Timelines
    frames: Callable[[tuple[int, int]], Iterator[Frame]]
    place: str = ""  # Its line in a manifest.
    video: Path | None = None
    log: Path | None = None  # The animation log or the action table that its labels were read from.
    is_varied: bool = False  # Whether its bodies were made at random, and are not the cast's own.
    # For each button column that the label map never names, the frames in which it is pressed.
    unmapped_presses: Mapping[str, int] = dataclasses.field(default_factory=dict)


def tidy(phrase: str) -> str:
    """Gives phrases that read alike one spelling, with composed accents and single spaces."""
    return " ".join(unicodedata.normalize("NFC", phrase).split())


def likeness(phrase: str) -> str:
    """What phrases that differ only in letter case, spacing or dots have in common."""
    return re.sub(r"[\s_.-]", "", phrase.casefold())


def sentences(prompt: Prompt) -> list[str]:
    return [f"{entity} performs {action.rstrip('.')}." for entity, action in prompt]


def prompt_text(prompt: Prompt) -> str:
    return " ".join(sentences(prompt))


def frames_before(time: float) -> int:
    """How many video frames lie strictly before `time`."""
    return max(0, math.ceil((time - SAME_TIME) * FPS))


def end_time(timelines: Timelines) -> float:
    return max((event.end for events in timelines.values() for event in events), default=0.0)


def whole_latents(timelines: Timelines) -> int:
    """How many latent frames after the first have all their video frames before the end."""
    return max(0, (frames_before(end_time(timelines)) - 1) // FRAMES_PER_LATENT)


def _latent_of(frame: int) -> int:
    """The latent frame that holds a video frame. Frame 0 has no prompt, and counts as frame 1."""
    return max(1, -(-frame // FRAMES_PER_LATENT))


def _voted(events: Sequence[Event], count: int) -> list[str | None]:
    """Votes on each latent frame from 0 to `count`. It is None where unlabelled time wins."""
    per_frame: list[str | None] = [None] * (1 + FRAMES_PER_LATENT * count)
    for event in events:
        for frame in range(frames_before(event.start), frames_before(event.end)):
            per_frame[frame] = event.action
    starts = range(1, len(per_frame), FRAMES_PER_LATENT)
    groups = (per_frame[i : i + FRAMES_PER_LATENT] for i in starts)
    # max keeps the first of equals, so reading backwards gives a tie to the later action.
    return [None, *(max(reversed(group), key=group.count) for group in groups)]


def _placed(events: Sequence[Event]) -> tuple[list[str | None], list[list[int]]]:
    """The action of each latent frame from 0 on, and the latent frames that show each event.

    An event that wins no vote, such as a tap of a button, takes the latent frame that holds its
    middle, unless that would erase another event.
    """
    actions = _voted(events, _latent_of(frames_before(end_time({"": events}))))
    shown: list[list[int]] = []
    winners = collections.defaultdict[int, list[int]](list)
    for index, event in enumerate(events):
        first, last = max(1, frames_before(event.start)), frames_before(event.end) - 1
        touched = range(_latent_of(first), 1 + _latent_of(last)) if first <= last else ()
        shown.append([latent for latent in touched if actions[latent] == event.action])
        for latent in shown[-1]:
            winners[latent].append(index)
    for index, event in enumerate(events):
        if shown[index]:
            continue
        # By the frame nearest to the middle, which is one that the event covers if any is.
        middle = _latent_of(frames_before((event.start + event.end - 1 / FPS) / 2))
        if actions[middle] != event.action:
            if any(len(shown[other]) == 1 for other in winners[middle]):
                continue
            for other in winners.pop(middle):
                shown[other].remove(middle)
        actions[middle], shown[index] = event.action, [middle]
        winners[middle].append(index)
    return actions, shown


def latent_actions(events: Sequence[Event], count: int) -> list[str | None]:
    """The action of latent frames 1 to `count`; None where there is no label."""
    actions = _placed(events)[0][1 : 1 + count]
    return actions + [None] * (count - len(actions))


def lost_events(events: Sequence[Event], count: float = math.inf) -> list[Event]:
    """Lists the events that none of the latent frames 1 to `count` shows."""
    shown = zip(events, _placed(events)[1], strict=True)
    return [event for event, latents in shown if not latents or latents[0] > count]


def latent_prompts(timelines: Timelines, count: int) -> list[Prompt]:
    """The prompts of latent frames 1 to `count`. An unlabelled entity has no sentence."""
    actions = {entity: latent_actions(events, count) for entity, events in timelines.items()}
    return [
        tuple((entity, action) for entity in actions if (action := actions[entity][k]) is not None)
        for k in range(count)
    ]


def events_from_actions(actions: Sequence[str]) -> list[Event]:
    """The events that give `actions` to latent frames 1, 2, ..., on each of their video frames.

    An empty action is unlabelled time.
    """
    events, start = [], 1 / FPS
    for action, run in itertools.groupby(actions):
        end = start + len(list(run)) / LATENTS_PER_SECOND
        events += [Event(start, end, action)] if action else []
        start = end
    return events


def from_script(script: Mapping[str, Sequence[str]]) -> Timelines:
    return {entity: events_from_actions(actions) for entity, actions in script.items()}
