"""The values that label files hold, and how a wrong one is reported."""

import re
from typing import Annotated, Any

import pydantic

from incantation_jax.core.errors import UserError
from incantation_jax.media.timeline import tidy
from incantation_jax.runtime import stored

MAX_SECONDS = 24 * 3600
MAX_EVENTS = 500_000  # In one recording.
UNCLEAR = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])\d{3}")  # Its mark may part thousands.
_GROUPED = re.compile(r"[1-9]\d?(?P<mark>[., \xa0])\d{3}((?!(?P=mark))[.,]\d+)?")
_CLOCK = re.compile(r"\d{1,4}(:[0-5]\d){1,2}([.,]\d+)?")


def _seconds(value: Any) -> Any:
    """Reads the ways in which people write a time. Other text is left for pydantic to refuse."""
    if isinstance(value, bool):
        raise ValueError("it should be a number of seconds")
    if not isinstance(value, str):
        return value
    text = value.strip().removesuffix("s").rstrip()
    if clock := _CLOCK.fullmatch(text):
        *larger, seconds = clock[0].replace(",", ".").split(":")
        return float(seconds) + sum(int(n) * 60**i for i, n in enumerate(reversed(larger), 1))
    if unclear := UNCLEAR.fullmatch(text):
        if unclear["mark"] == ",":
            raise ValueError(ambiguous(text))
    elif grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped["mark"], "")
    return re.sub(r"^(\d+),(\d+)$", r"\1.\2", text)


def ambiguous(text: str) -> str:
    whole, part = re.split("[.,]", text)
    return f"it is ambiguous. Write {whole}{part} for the larger time, or {text}0 for the smaller"


def _phrase(value: str) -> str:
    if not tidy(value):
        raise ValueError("it is empty")
    value.encode()  # JSON can spell half of a character, which nothing can print.
    return tidy(value)


Phrase = Annotated[str, pydantic.AfterValidator(_phrase)]
Seconds = Annotated[
    float,
    pydantic.Field(ge=0, le=MAX_SECONDS, allow_inf_nan=False),
    pydantic.BeforeValidator(_seconds),
]


def parse[Model: pydantic.BaseModel](model: type[Model], value: Any, place: str) -> Model:
    try:
        return model.model_validate(value)
    except pydantic.ValidationError as error:
        raise UserError(f"{place}: {stored.explained(error, 'the line')}") from None
