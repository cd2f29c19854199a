"""Manifests and scripts: the files that say who does what, and when."""

import dataclasses
import functools
import itertools
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import pydantic

from incantation_jax.core.clock import LATENTS_PER_SECOND
from incantation_jax.core.errors import UserError, noting
from incantation_jax.core.paths import absolute, as_path, in_bucket
from incantation_jax.media import (
    action_table,
    animation_log,
    spreadsheets,
    text_files,
    timeline,
    video,
)
from incantation_jax.media.fields import MAX_EVENTS, Phrase, Seconds, parse
from incantation_jax.media.label_map import LabelMap
from incantation_jax.media.timeline import SAME_TIME, Event, Recording, Timelines, end_time

_LABELS_PAST_END = 2.0  # Seconds by which labels may outlast their video.
_LOGGED_AS = {"player": "person_1", "target": "boss_1"}  # The authors' logs and their manifests.
_JSON = re.compile(r"[\s\[]*\{")
_LOST_SHOWN = 3
_log = logging.getLogger(__name__)


class _Caption(pydantic.BaseModel):
    start_time: Seconds
    end_time: Seconds
    short_caption: Phrase


class _Participant(pydantic.BaseModel):
    timeline: list[_Caption] = pydantic.Field(max_length=MAX_EVENTS)


class _Prompt(pydantic.BaseModel):
    participants: dict[Phrase, _Participant]


_FileName = Annotated[str, pydantic.Field(pattern=r"^[^\x00]*$", max_length=4000)]


class _Line(pydantic.BaseModel):
    video: _FileName | None = None
    animation_log: _FileName | None = None
    action_table: _FileName | None = None
    action_columns: list[Phrase | None] | None = None


class _Captioned(pydantic.BaseModel):
    prompt: _Prompt


class _Row(pydantic.BaseModel):
    entity: Phrase
    start: Seconds
    end: Seconds
    action: Phrase


@dataclasses.dataclass(frozen=True)
class Entry:
    """One manifest line, or a whole CSV script."""

    place: str
    video: Path | None
    timelines: Timelines
    log: Path | None = None
    unmapped_presses: Mapping[str, int] = dataclasses.field(default_factory=dict)


def _in_order(entity: str, placed: Sequence[tuple[str, Event]]) -> list[Event]:
    """An entity's events by time. Those of no length cover nothing, and are reported."""
    if len(placed) > MAX_EVENTS:
        raise UserError(f"{placed[MAX_EVENTS][0]}: {entity} has more than {MAX_EVENTS:,} events.")
    for place, event in placed:
        if event.end < event.start - SAME_TIME:
            raise UserError(
                f"{place}: {entity}'s {event.action!r} ends at {event.end:g} s, "
                f"before it starts at {event.start:g} s."
            )
        if event.end <= event.start + SAME_TIME:
            message = "%s: %s's %r starts and ends at %g s, so it is left out."
            _log.warning(message, place, entity, event.action, event.start)
    lasting = [(place, event) for place, event in placed if event.end > event.start + SAME_TIME]
    lasting.sort(key=lambda pair: pair[1].start)
    for (_, earlier), (place, later) in itertools.pairwise(lasting):
        if later.start < earlier.end - SAME_TIME:
            raise UserError(
                f"{place}: {entity}'s {later.action!r} starts at {later.start:g} s, "
                f"while {earlier.action!r} runs until {earlier.end:g} s."
            )
    return [event for _, event in lasting]


def _renamed(place: str, named: Sequence[tuple[str, list[Event]]]) -> Timelines:
    entities = [entity for entity, _ in named]
    if twice := [entity for entity in entities if entities.count(entity) > 1]:
        raise UserError(f"{place}: two participants are both called {twice[0]!r}.")
    return dict(named)


def _logged(path: Path, names: Mapping[str, str], labels: LabelMap | None) -> Timelines:
    if labels is None:
        raise UserError(
            f"{path} is an animation log, which needs --labels. `prompts --ids` starts a label map."
        )

    def name(prefix: str) -> str:
        return names.get(prefix) or names.get(_LOGGED_AS.get(prefix.lower(), prefix), prefix)

    logged = animation_log.read_timelines(path, labels)
    # One order whatever that of the columns, which may differ from log to log.
    order = sorted(logged, key=lambda prefix: (prefix.lower() not in _LOGGED_AS, prefix.lower()))
    return _renamed(str(path), [(name(prefix), logged[prefix]) for prefix in order])


def file_named(manifest: Path, name: str) -> Path:
    """A name is relative to its manifest."""
    path = as_path(name)
    return path if in_bucket(name) or path.is_absolute() else manifest.parent / path


def name_in(manifest: Path, path: Path) -> str:
    return path.as_posix().removeprefix(f"{manifest.parent.as_posix()}/")


def _json_entry(
    path: Path, place: str, value: Any, names: Mapping[str, str], labels: LabelMap | None
) -> Entry:
    line = parse(_Line, value, place)
    clip, log = (file_named(path, n) if n else None for n in (line.video, line.animation_log))
    if line.action_table and (labels or "prompt" not in value):
        table = file_named(path, line.action_table)
        with noting(None, place):
            if log or not (clip and labels):
                raise UserError("An action_table needs a video and --labels, and no animation_log.")
            found, presses = action_table.read_timelines(table, clip, labels, line.action_columns)
        timelines = _renamed(place, [(names.get(key, key), found[key]) for key in found])
        return Entry(place, clip, timelines, table, presses)
    if log and (labels or "prompt" not in value):
        with noting(None, place):
            return Entry(place, clip, _logged(log, names, labels), log)
    named = []
    for key, participant in parse(_Captioned, value, place).prompt.participants.items():
        entity = names.get(key, key)
        events = [Event(c.start_time, c.end_time, c.short_caption) for c in participant.timeline]
        named.append((entity, _in_order(entity, [(place, event) for event in events])))
    return Entry(place, clip, _renamed(place, named))


def _csv_entry(table: spreadsheets.Table, names: Mapping[str, str]) -> Entry:
    placed: dict[str, list[tuple[str, Event]]] = {}
    for place, cells in table.rows(times=("start", "end")):
        row = parse(_Row, cells, place)
        event = Event(row.start, row.end, row.action)
        placed.setdefault(names.get(row.entity, row.entity), []).append((place, event))
    timelines = {name: _in_order(name, rows) for name, rows in placed.items()}
    return Entry(str(table.path), None, timelines)


def read_entries(
    path: Path,
    names: Mapping[str, str],
    labels: LabelMap | None = None,
    faults: list[str] | None = None,
) -> list[Entry]:
    """The lines of a manifest, or a CSV script or log as one entry. `names` renames participants.

    Given `faults`, it adds each faulty line to them instead of stopping there.
    """
    entries, text, columns = [], text_files.read_text(path), list(_Row.model_fields)
    is_json = _JSON.match(text)
    if not is_json and spreadsheets.find_table(path, text, [animation_log.TIME]):
        entries.append(Entry(str(path), None, _logged(path, names, labels), path))
    elif not is_json and (table := spreadsheets.find_table(path, text, columns)):
        entries.append(_csv_entry(table, names))
    elif is_json or path.suffix.lower() in (".json", ".jsonl"):
        for place, value in text_files.json_objects(path, text, faults):
            with noting(faults):
                entries.append(_json_entry(path, place, value, names, labels))
    else:
        raise UserError(
            f"{path}: no line is a header with a script's columns, {', '.join(columns)}, or with "
            f"a log's {animation_log.TIME}."
        )
    if not faults and not any(events for entry in entries for events in entry.timelines.values()):
        raise UserError(f"{path}: there is no event in it.")
    return entries


def report_lost(entry: Entry, latents: float = math.inf) -> None:
    """Warns of the events that none of the first `latents` prompts names."""
    for entity, events in entry.timelines.items():
        if lost := timeline.lost_events(events, latents):
            listed = ", ".join(f"{e.action!r} at {e.start:g} s" for e in lost[:_LOST_SHOWN])
            message = "%s: %d of %s's events found no latent frame to take, and are lost: %s%s"
            more = ", ..." if len(lost) > _LOST_SHOWN else "."
            _log.warning(message, entry.place, len(lost), entity, listed, more)


def read_script(path: Path, names: Mapping[str, str]) -> Entry:
    first, *others = read_entries(path, names)
    if others:
        raise UserError(f"{others[0].place}: a script is one manifest line, and this is a second.")
    report_lost(first)
    return first


def _check_video(entry: Entry, seen: dict[Path, str]) -> Path:
    if entry.video is None:
        raise UserError("it names no video.")
    if (earlier := seen.setdefault(absolute(entry.video), entry.place)) is not entry.place:
        raise UserError(f"{entry.video} is already labelled at {earlier}.")
    length, labelled = video.duration(entry.video), end_time(entry.timelines)
    if length <= 1 / LATENTS_PER_SECOND:
        raise UserError(f"{entry.video} is shorter than one latent frame of 0.25 s.")
    if labelled > length + _LABELS_PAST_END:
        raise UserError(
            f"{entry.video} lasts {length:.2f} s, but its labels run to {labelled:g} s. "
            "Are their times in seconds?"
        )
    return entry.video


def read_recordings(
    path: Path,
    names: Mapping[str, str],
    labels: LabelMap | None = None,
    faults: list[str] | None = None,
) -> list[Recording]:
    """A manifest's recordings, named by their videos. Each video is opened now, and read later."""
    recordings, seen = [], dict[Path, str]()
    for entry in read_entries(path, names, labels, faults):
        with noting(faults, entry.place):
            clip = _check_video(entry, seen)
            name = name_in(path, clip)
            frames = functools.partial(video.read_frames, clip)
            report_lost(entry, timeline.whole_latents(entry.timelines))
            recordings.append(
                Recording(
                    name,
                    entry.timelines,
                    frames,
                    entry.place,
                    clip,
                    entry.log,
                    unmapped_presses=entry.unmapped_presses,
                )
            )
    return recordings


def line_of(timelines: Timelines, video: str | None = None) -> dict[str, Any]:
    """The manifest line, or without a video the script, that reads back as `timelines`."""
    participants = {
        entity: _Participant(
            timeline=[
                _Caption(start_time=e.start, end_time=e.end, short_caption=e.action) for e in events
            ]
        )
        for entity, events in timelines.items()
    }
    prompt = _Captioned(prompt=_Prompt(participants=participants)).model_dump()
    return ({"video": video} if video else {}) | prompt
