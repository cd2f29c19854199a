"""What the game's page may say to the server."""

from typing import Annotated, Literal

import pydantic

from incantation_jax.core.errors import UserError

MAX_BYTES, MAX_PHRASE = 4096, 200


class Join(pydantic.BaseModel):
    """`key` is the browser's own secret. The answer lists the games that it began."""

    type: Literal["join"]
    key: str = pydantic.Field(pattern=r"^[0-9a-f]{32}$")


class TakeUp(pydantic.BaseModel):
    type: Literal["take_up"]
    game: str = pydantic.Field(max_length=32)


class Steer(pydantic.BaseModel):
    """Hands an entity to the built-in opponent, or takes it back."""

    type: Literal["steer"]
    entity: str
    by_opponent: bool


class Start(pydantic.BaseModel):
    type: Literal["start"]
    entities: list[str] = pydantic.Field(max_length=16)
    seed: int = pydantic.Field(ge=0, lt=2**32)
    from_upload: bool = False
    opponents: list[str] = pydantic.Field(default_factory=list, max_length=16)


class Order(pydantic.BaseModel):
    """It stands until the next one for that entity. An empty phrase is the neutral action."""

    type: Literal["order"]
    entity: str
    phrase: str = pydantic.Field(max_length=MAX_PHRASE)


class Rewind(pydantic.BaseModel):
    type: Literal["rewind"]
    steps: int = pydantic.Field(ge=1, le=40)


class GoTo(pydantic.BaseModel):
    type: Literal["go_to"]
    branch: int = pydantic.Field(ge=0)


class Plain(pydantic.BaseModel):
    """`seen` answers each picture, and lets the server send another."""

    type: Literal["seen", "pause", "resume", "branch"]


Message = Join | TakeUp | Steer | Start | Order | Rewind | GoTo | Plain
_READER = pydantic.TypeAdapter[Message](Annotated[Message, pydantic.Field(discriminator="type")])


def read(data: str | bytes) -> Message:
    try:
        return _READER.validate_json(data)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise UserError(
            f"{fault['loc'][-1] if fault['loc'] else 'Message'}: {fault['msg']}."
        ) from None
