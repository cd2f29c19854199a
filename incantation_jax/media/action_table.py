"""Tables with a row for each frame of a video, as most public game data has them."""

import contextlib
import io
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import is_file
from incantation_jax.media import animation_log, fields, spreadsheets, text_files, video
from incantation_jax.media.animation_log import Run
from incantation_jax.media.label_map import Code, LabelMap, read_buttons, read_id
from incantation_jax.media.timeline import Event, tidy

_ACTION, _FRAME = "action", "frame"
_UNNAMED = " "  # A column without a name is keyed by this and its index, as in spreadsheets.py.
_SEPARATORS = "._ :"  # Between an entity and its button, in a column's name.
_WORDS = {"true": "1", "false": "0", "": "0"}  # For the state of a button.


class _Table(NamedTuple):
    path: Path
    columns: Mapping[str, Sequence[str]]  # By their names in lower case.
    place: Callable[[int], str]  # Of a row, for messages.


def _buttons(actions: Mapping[Code, str]) -> list[str]:
    return sorted({name for code in actions if isinstance(code, frozenset) for name in code})


def _by_name(
    path: Path, names: Sequence[str], columns: Sequence[Sequence[str]]
) -> dict[str, Sequence[str]]:
    folded = [name if name.startswith(_UNNAMED) else tidy(name).casefold() for name in names]
    if twice := [name for name in folded if folded.count(name) > 1]:
        raise UserError(f"{path}: there are two columns {twice[0]!r}.")
    return dict(zip(folded, columns, strict=True))


def _read_csv(path: Path, labels: LabelMap) -> _Table:
    text = text_files.read_text(path)
    wanted = [*labels, *(name for own in labels.values() for name in _buttons(own)), _ACTION]
    qualified = [
        f"{entity}{separator}{button}"
        for entity, actions in labels.items()
        for button in _buttons(actions)[:1]
        for separator in _SEPARATORS
    ]
    tables = (spreadsheets.find_table(path, text, [name]) for name in wanted + qualified)
    # The first such line, since a later row may hold a button's name too.
    if (table := min(filter(None, tables), key=lambda each: each.header_row, default=None)) is None:
        raise UserError(f"{path}: no line is a header with any of the columns {', '.join(wanted)}.")
    if not (rows := list(table.rows())):
        raise UserError(f"{path}: there is no row under its header.")
    names = list(rows[0][1])
    columns = [[cells[name] for _, cells in rows] for name in names]
    return _Table(path, _by_name(path, names, columns), lambda row: rows[row][0])


def _read_numpy(path: Path, names: Sequence[str | None] | None) -> _Table:
    if not is_file(path):
        raise UserError(f"The file {path} does not exist.")
    try:
        array = np.lib.format.read_array(io.BytesIO(path.read_bytes()), allow_pickle=False)
    except (ValueError, MemoryError, SyntaxError) as error:
        raise UserError(f"{path} is not one array as `numpy.save` writes it: {error}.") from None
    if array.ndim not in (1, 2) or array.dtype.kind not in "biufU" or not array.size:
        found = f"{array.dtype} {array.shape}"
        raise UserError(
            f"{path} must hold numbers or text, as [frames] or [frames, columns], not {found}."
        )
    columns = array.reshape(len(array), -1).T
    if len(names := names or [_ACTION]) != len(columns):
        raise UserError(f"{path} has {len(columns)} column(s), which action_columns must name.")
    texts = [column.astype(str).tolist() for column in columns]
    unique_names = [name or f"{_UNNAMED}{index}" for index, name in enumerate(names)]
    return _Table(path, _by_name(path, unique_names, texts), lambda row: f"{path}, row {row}")


def _require_in_order(table: _Table) -> None:
    """A table that was sorted by another column would still have the right number of rows."""
    cells = enumerate(table.columns.get(_FRAME, ()))
    numbers = [read_id(cell, f"{table.place(row)}: {_FRAME}") for row, cell in cells]
    for row, (before, number) in enumerate(itertools.pairwise(numbers), 1):
        if number <= before:
            raise UserError(f"{table.place(row)}: frame {number} comes after frame {before}.")


def _read_button_states(table: _Table, column: str) -> list[bool]:
    states = []
    for row, cell in enumerate(table.columns[column]):
        location = f"{table.place(row)}: {column}"
        if (state := read_id(_WORDS.get(cell.casefold(), cell), location)) not in (0, 1):
            raise UserError(f"{location}: a button is 0 or 1, not {cell!r}.")
        states.append(state == 1)
    return states


def _find_button_columns(table: _Table, labels: LabelMap) -> dict[str, dict[str, str]]:
    """Maps each entity whose buttons all have columns to the column of each button.

    A column such as `Blue.Up` belongs to Blue. A bare `Up` may serve only one entity.
    """
    found, owners = {}, dict[str, str]()
    for entity, actions in labels.items():
        columns = {}
        for button in _buttons(actions):
            names = [f"{entity.casefold()}{separator}{button}" for separator in _SEPARATORS]
            columns[button] = next((name for name in names if name in table.columns), button)
        if not columns or not set(columns.values()) <= table.columns.keys():
            continue
        for button, column in columns.items():
            if (owner := owners.setdefault(column, entity)) != entity:
                raise UserError(
                    f"{table.path}: {entity} and {owner} would both read the column {column!r}. "
                    f"Give each its own, named {entity}.{button} and {owner}.{button}."
                )
        found[entity] = columns
    return found


def _count_unmapped_presses(table: _Table, mapped: Collection[str]) -> dict[str, int]:
    """Counts the rows with a 1 in each column of 0 and 1 that is not among `mapped`."""
    counts = {}
    for column in table.columns:
        if column not in mapped and not column.startswith(_UNNAMED):
            with contextlib.suppress(UserError):  # It is not a button.
                counts[column] = sum(_read_button_states(table, column))
    return {column: count for column, count in counts.items() if count}


def _read_codes(
    table: _Table,
    entity: str,
    actions: Mapping[Code, str],
    button_columns: Mapping[str, str] | None,
    is_only_entity: bool,
) -> list[Code | None]:
    """Reads an entity's `button_columns`, or else its own column, or else `action`."""
    if button_columns:
        states = (_read_button_states(table, column) for column in button_columns.values())
        rows = zip(*states, strict=True)
        return [frozenset(itertools.compress(button_columns, row)) for row in rows]
    buttons, names = _buttons(actions), [entity.casefold(), *[_ACTION] * is_only_entity]
    if (name := next((name for name in names if name in table.columns), None)) is None:
        lacking = [button for button in buttons if button not in table.columns]
        nor = f", nor for its button {lacking[0]!r}" if lacking else ""
        raise UserError(f"{table.path} has no column for {entity}{nor}.")
    if buttons:
        return [read_buttons(cell) for cell in table.columns[name]]
    cells = enumerate(table.columns[name])
    return [read_id(cell, table.place(row)) if cell else None for row, cell in cells]


def read_timelines(
    path: Path, clip: Path, labels: LabelMap, names: Sequence[str | None] | None = None
) -> tuple[dict[str, list[Event]], dict[str, int]]:
    """Returns each entity's events, and the press counts of buttons that `labels` never names.

    Row j holds while frame j of `clip` is on screen. `names` are those of an array's columns, with
    None for one to ignore.
    """
    is_array = path.suffix.lower() in (".npy", ".npz")
    table = _read_numpy(path, names) if is_array else _read_csv(path, labels)
    times, rows = video.frame_times(clip), len(next(iter(table.columns.values())))
    if rows != len(times) - 1:
        raise UserError(
            f"{path} has {rows:,} rows, and {clip} has {len(times) - 1:,} frames. "
            "It needs one row for each frame."
        )
    _require_in_order(table)
    known, timelines = {entity: own for entity, own in labels.items() if own}, {}
    button_columns = _find_button_columns(table, known)
    for entity, actions in known.items():
        codes = _read_codes(table, entity, actions, button_columns.get(entity), len(known) == 1)
        edges = [0, *(row for row in range(1, rows) if codes[row] != codes[row - 1]), rows]
        if len(edges) > fields.MAX_EVENTS:
            raise UserError(
                f"{path}: {entity}'s action changes more than {fields.MAX_EVENTS:,} times."
            )
        runs = [Run(times[a], times[b], codes[a]) for a, b in itertools.pairwise(edges)]
        events = animation_log.labelled(path, entity, runs, actions)
        timelines[entity] = _joined(events)
    mapped = {_FRAME, *(name for own in button_columns.values() for name in own.values())}
    return timelines, _count_unmapped_presses(table, mapped) if button_columns else {}


def _joined(events: Sequence[Event]) -> list[Event]:
    """Several IDs may stand for one action, which is then one event."""
    joined: list[Event] = []
    for event in events:
        goes_on = joined and (joined[-1].end, joined[-1].action) == (event.start, event.action)
        joined.append(
            Event(joined.pop().start if goes_on else event.start, event.end, event.action)
        )
    return joined
