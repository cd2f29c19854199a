"""Reading back the JSON by which our folders and files describe themselves, against its schema."""

import functools
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, cast

import pydantic

from incantation_jax.core.config import settings_from
from incantation_jax.core.errors import UserError, noting
from incantation_jax.core.paths import is_file
from incantation_jax.core.section import fields
from incantation_jax.core.settings import Settings
from incantation_jax.runtime import files


class Description(pydantic.BaseModel):
    format_version: int


def explained(error: pydantic.ValidationError, whole: str) -> str:
    """The first fault, as its field and its cause. `whole` names the value that has no field."""
    fault = error.errors()[0]
    field = ".".join(map(str, fault["loc"])) or whole
    cause = "it should be a JSON object" if fault["type"] == "model_type" else fault["msg"]
    is_plain = isinstance(fault["input"], str | int | float) and fault["type"] != "json_invalid"
    found = f" (found {repr(fault['input'])[:80]})" if is_plain else ""
    return f"{field}: {cause.removeprefix('Value error, ')}{found}."


@functools.cache
def _adapter(schema: Any) -> pydantic.TypeAdapter[Any]:
    return pydantic.TypeAdapter(schema)


def parse[Value](schema: type[Value], data: bytes | str, place: object) -> Value:
    """Nothing is converted, so a number that was retyped as text is refused."""
    try:
        value: Value = _adapter(cast(Hashable, schema)).validate_json(data, strict=True)
    except pydantic.ValidationError as error:
        raise UserError(f"{place}: {explained(error, 'it is damaged')}") from None
    return value


def parse_versioned[Value](schema: type[Value], data: bytes, place: object, newest: int) -> Value:
    found = parse(Description, data, place).format_version
    if not 1 <= found <= newest:
        advice = " Upgrade incantation_jax." if found > newest else ""
        raise UserError(
            f"{place} has format version {found}, and this release reads 1 to {newest}.{advice}"
        )
    return parse(schema, data, place)


def read[Value](schema: type[Value], path: Path, kind: str, newest: int) -> Value:
    """Reads the file by which a folder of this `kind` describes itself, up to version `newest`."""
    if not is_file(path):
        raise UserError(f"{path.parent} is not a {kind}: it has no {path.name}.")
    if not files.is_whole(path.parent):
        raise UserError(f"{path.parent} is incomplete: its upload did not finish.")
    return parse_versioned(schema, path.read_bytes(), path, newest)


def config_of(stored: Mapping[str, Any], place: object, whole: bool) -> Settings:
    """Checks stored settings. Those of an earlier format need not be `whole`."""
    with noting(None, str(place)):
        return settings_from(dict(fields(stored)), whole)
