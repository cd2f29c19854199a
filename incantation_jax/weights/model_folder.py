"""A model folder: its files, where a name finds it, and whether a new run may start from it."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

from incantation_jax.core.config import to_store
from incantation_jax.core.errors import UserError, noting
from incantation_jax.core.paths import absolute, as_path
from incantation_jax.core.section import differences
from incantation_jax.core.settings import Settings
from incantation_jax.runtime import files, stored
from incantation_jax.text import conditioner
from incantation_jax.text.cast import Cast, neutral_among
from incantation_jax.weights import hub

FORMAT_VERSION = 3
SHIPPED = Path(__file__).parents[1] / "shipped"
DESCRIPTION = "model.json"
DIT, CODEC, OPENING = "dit.safetensors", "codec.safetensors", "opening.safetensors"
OBSERVER = "observer.safetensors"
ADAPTERS = "adapters.safetensors"  # Already merged into DIT, and kept for the stages that follow.


def find(model: str | os.PathLike[str]) -> Path:
    if hub.names_repository(model):
        return hub.download(
            str(model), (DESCRIPTION, DIT, CODEC, OPENING, OBSERVER, conditioner.FILE)
        )
    folder = as_path(model)
    if (folder / "model").is_dir():
        return folder / "model"  # A work folder stands for the student in it.
    if is_shipped(model) and not (folder / DESCRIPTION).exists():
        return SHIPPED / model
    return folder


def is_shipped(name: object) -> bool:
    return name in [each.name for each in SHIPPED.iterdir()]


def lasting_name(name: str | os.PathLike[str]) -> str:
    """Makes a path that exists absolute. The names of shipped and hub models stay as they are."""
    path, is_ours = as_path(name), is_shipped(name) and find(name).parent == SHIPPED
    return str(absolute(path)) if path.exists() and not is_ours else os.fspath(name)


def find_own(model: str) -> Path:
    """Finds a folder that may be written to."""
    if hub.names_repository(model) or (folder := find(model)).parent == SHIPPED:
        raise UserError(f"{model} is not a folder of your own, so its card cannot be changed.")
    return folder


class _Description(stored.Description):
    causal: bool
    cast: Cast
    config: dict[str, Any]
    trained_on: frozenset[str] | None = None


class Description(NamedTuple):
    config: Settings
    causal: bool
    cast: Cast
    trained_on: frozenset[str] | None  # The marks of its recordings. Version 0.3.0 kept none.


def description(folder: Path) -> Description:
    path = folder / DESCRIPTION
    found = stored.read(_Description, path, "model folder", FORMAT_VERSION)
    config, cast = stored.config_of(found.config, path, found.format_version >= 3), found.cast
    with noting(None, f"{path}: cast.leads"):
        cast.check(cast.leads)
    # Version 0.3.0 missed a neutral action that the labels spelt in another letter case.
    neutral = cast.neutral or neutral_among(cast.vocabulary, config.data.neutral)
    cast = dataclasses.replace(cast, neutral=neutral)
    return Description(config, found.causal, cast, found.trained_on)


def describe(folder: Path, model: Description) -> None:
    contents = {
        "format_version": FORMAT_VERSION,
        "causal": model.causal,
        "cast": dataclasses.asdict(model.cast),
        "config": to_store(model.config),
    }
    learnt = {} if model.trained_on is None else {"trained_on": sorted(model.trained_on)}
    files.write_json(folder / DESCRIPTION, contents | learnt)


def _meaning(config: Settings) -> dict[str, Any]:
    """The settings without which trained weights do not fit, or mean something else."""
    settings = config.to_dict()
    for speed_only in ("remat", "unroll"):
        settings["model"].pop(speed_only)
    settings["codec"].pop("taehv_path")
    text = {
        name: settings["text"][name] for name in ("conditioner", "encoder", "scope", "standardize")
    }
    return {"codec": settings["codec"], "model": settings["model"], "text": text}


def to_fine_tune(config: Settings) -> Path | None:
    """The folder that `pretrained.model` names, if `config` describes the same network."""
    if not config.pretrained.model:
        return None
    folder = find(config.pretrained.model)
    trained = description(folder).config
    if changed := differences(_meaning(trained), _meaning(config)):
        raise UserError(
            f"pretrained.model, {config.pretrained.model}, was trained with other settings: "
            f"{'; '.join(changed)}."
        )
    return folder
