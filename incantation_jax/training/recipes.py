"""A run keeps the recipe that it began under, though the shipped configs have since changed."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from incantation_jax.core.config import STAGES, changed, flat
from incantation_jax.core.settings import Settings
from incantation_jax.training import workdir as folders

_log = logging.getLogger(__name__)


class Revision(NamedTuple):
    """The settings that changed, each with its old and new value. `width` may name one model."""

    width: int | None
    values: dict[str, tuple[Any, Any]]


_WAN = {"self_forcing.frames": (20, 17), "self_forcing.scored_frames": (0, 4)}
_WAN_1_3B = {"data.height": (480, 256), "data.width": (832, 448)}
_ARENA = {
    "context.recent": (2, 1),
    "windows.shift": (10.0, 20.0),
    "windows.history_noise": (0.5, 0.25),
    "windows.history_fade": (0.1, 0.0),
    "windows.history_drift": (0.0, 0.3),
    "teacher.steps": (7000, 2200),
    "teacher.optimizer.rate": (4e-3, 7e-3),
    "teacher.optimizer.weight_decay": (0.01, 0.1),
    "ode_init.steps": (200, 100),
    "self_forcing.steps": (200, 100),
    "self_forcing.scored_frames": (0, 2),
}
_REVISIONS = [
    [
        Revision(None, _ARENA),
        Revision(None, {"self_forcing.steps": (75_000, 15_000)}),
        Revision(3072, _WAN),
        Revision(1536, _WAN | _WAN_1_3B | {"teacher.low_resolution.steps": (1000, 0)}),
    ]
]
"""A list for each count of `workdir.RECIPES`."""


def _has_begun(workdir: Path, section: str) -> bool:
    """The sections that are no stage's own hold for all of them."""
    if section not in STAGES or section == STAGES[0]:
        return True
    return folders.is_finished(workdir, section) or bool(folders.saved_steps(workdir, section))


def as_begun(config: Settings, workdir: Path) -> Settings:
    """Undoes our own revisions. A value that is neither the old nor the new is the user's."""
    since = [each for group in _REVISIONS[folders.recipes_at_start(workdir) :] for each in group]
    if not since:
        return config
    then, now = flat(folders.recorded_config(workdir)), flat(config)
    kept = {
        name: then[name]
        for width, values in since
        for name, change in values.items()
        if width in (None, config.model.width) and change == (then[name], now[name])
        if _has_begun(workdir, name.partition(".")[0])
    }
    if kept:
        listed = ", ".join(f"{name} = {value}" for name, value in kept.items())
        _log.warning("%s began under an earlier recipe, and keeps its %s.", workdir, listed)
    return changed(config, kept)
