"""A session in one safetensors file: its state, its marks, its start, and its steps so far."""

import functools
import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from incantation_jax.core.errors import UserError, noting
from incantation_jax.core.section import differences
from incantation_jax.media.timeline import Prompt
from incantation_jax.method.sampler import Memory, Sampler
from incantation_jax.nn.ring_view import Slots
from incantation_jax.runtime import files, stored, tensor_files
from incantation_jax.streaming import decoders
from incantation_jax.streaming import session_version_1 as version_1
from incantation_jax.streaming.session import Healths, Session, State, Step
from incantation_jax.streaming.state_loop import Health

if TYPE_CHECKING:
    from incantation_jax.streaming.world_model import WorldModel

FORMAT_VERSION = 2
_DESCRIPTION, _CHECKSUM, _GIVEN = "session", "checksum", "given"
_DECODER_LAYER = re.compile(r"state\.decoder\['(.+)'\]")

_Word = Annotated[int, pydantic.Field(ge=0, lt=2**32)]
_KeyData = tuple[tuple[_Word, _Word]]  # Of a batch of one.


class _Description(stored.Description):
    model: str | dict[str, str]  # The digest of each part. Version 1 has that of one matrix.
    settings: dict[str, Any] = pydantic.Field(default_factory=dict)
    entities: tuple[str, ...]
    keys: _KeyData
    record: list[tuple[Prompt, _KeyData]]
    marks: list[pydantic.NonNegativeInt] = pydantic.Field(default_factory=list)
    health: list[dict[str, Health]] = pydantic.Field(default_factory=list)  # Then after each step.


def _with_layers(state: State, change: Callable[[Any], Any]) -> State:
    if not isinstance(held := state.ring.contents, Memory):
        return state
    contents = held._replace(layers=change(held.layers))
    return state._replace(ring=state.ring._replace(contents=contents))


def _portable(sampler: Sampler, state: State) -> State:
    """Lays keys and values out as [layers, batch, slots, n, heads, head_dim], for any device."""
    layers, unpack = sampler.backbone.dit.layers, sampler.layout.unpack
    return _with_layers(
        state, lambda held: layers.stacked(layers.each(lambda s: Slots(*map(unpack, s)), held))
    )


def _as_held(sampler: Sampler, state: State) -> State:
    layers, pack = sampler.backbone.dit.layers, sampler.layout.pack
    return _with_layers(
        state, lambda kept: layers.each(lambda s: Slots(*map(pack, s)), layers.from_stacked(kept))
    )


def _name(prefix: str, path: Any) -> str:
    return prefix + jax.tree_util.keystr(path).replace("/", ".")


def _key_data(keys: jax.Array) -> _KeyData:
    ((high, low),) = jax.random.key_data(keys).tolist()
    return ((high, low),)


def _checksum(arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    total = hashlib.sha256()
    for name in sorted(arrays):
        total.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        total.update(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)
    return np.frombuffer(total.digest(), np.uint8)


def save(session: Session, path: Path) -> None:
    if path.exists() and _DESCRIPTION not in _names(path):
        raise UserError(f"{path} exists, and is not a saved session. Choose another name.")
    model, distinct = session.model, {id(step.keys): step.keys for step in session.record}
    seeds = {name: _key_data(keys) for name, keys in distinct.items()}
    states = {"state": session.state} | {f"mark.{at}": s for at, s in session.marks.items()}
    description = _Description(
        format_version=FORMAT_VERSION,
        model=model.digests,
        settings=model.frame_settings,
        entities=session.entities,
        keys=_key_data(session.keys),
        record=[(step.prompts[0], seeds[id(step.keys)]) for step in session.record],
        marks=list(session.marks),
        health=[
            dict(each)
            for row in (session.full_health, *(s.health for s in session.record))
            for each in row
        ],
    )
    arrays = {
        _name(prefix, place): np.asarray(leaf)
        for prefix, state in states.items()
        for place, leaf in jax.tree.leaves_with_path(_portable(model.sampler, state))
    }
    arrays[_GIVEN] = np.stack(session.given)
    arrays[_DESCRIPTION] = np.frombuffer(description.model_dump_json().encode(), np.uint8)
    tensor_files.save(path, arrays | {_CHECKSUM: _checksum(arrays)})


def _names(path: Path) -> set[str]:
    try:
        with files.fetched(path) as here:
            return set(tensor_files.listing(here))
    except UserError:
        return set()


def _read(path: Path) -> tuple[_Description, dict[str, np.ndarray]]:
    with files.fetched(path) as here:
        if _DESCRIPTION not in (names := tensor_files.listing(here)):
            raise UserError(f"{path} is not a saved session.")
        arrays = {name: tensor_files.read(here, name) for name in names}
    damaged, checksum = UserError(f"{path} is damaged: it fails its checksum."), None
    if _CHECKSUM in arrays and (checksum := arrays.pop(_CHECKSUM)).tobytes() != bytes(
        _checksum(arrays)
    ):
        raise damaged
    text = arrays[_DESCRIPTION].tobytes()
    description = stored.parse_versioned(_Description, text, path, FORMAT_VERSION)
    if checksum is None and description.format_version > 1:
        raise damaged
    return description, arrays


def _require_same_model(model: "WorldModel", description: _Description) -> None:
    assert isinstance(description.model, dict)
    if other := [part for part, own in model.digests.items() if description.model.get(part) != own]:
        raise UserError(f"it was saved by another model, whose {' and '.join(other)} differed.")
    if changed := differences(description.settings, model.frame_settings):
        raise UserError(
            f"it was saved under other settings: {'; '.join(changed)}. Load the model with those."
        )


def _session(
    model: "WorldModel", description: _Description, arrays: dict[str, np.ndarray]
) -> Session:
    if isinstance(description.model, str):
        version_1.require_same_head(model, description.model)
    else:
        _require_same_model(model, description)
    given = arrays.get(_GIVEN, np.zeros(0))
    if given.shape[1:] != (1, *model.sampler.shape) or not len(given):
        raise UserError("it does not begin with frames of this model's size.")

    @functools.cache
    def keys(data: _KeyData) -> jax.Array:
        return jax.random.wrap_key_data(jnp.array(data, jnp.uint32))

    latents = [jnp.asarray(each, jnp.float32) for each in given]
    entities = model.cast.check(description.entities)
    if description.health:
        model.full_health(1, [entities])  # It refuses a model that could not go on counting.
    healths: list[Healths] = [(each,) for each in description.health] or [()]
    full, *later = healths
    fresh = Session.begin(model, entities, latents, keys(description.keys), health=full)
    shapes = jax.eval_shape(functools.partial(_portable, model.sampler), fresh.state)
    if description.format_version == 1:
        arrays = version_1.upgraded(model, arrays)

    def state(prefix: str, steps: int) -> State:
        def leaf(place: Any, like: Any) -> jax.Array:
            if (found := arrays.get(_name(prefix, place))) is None or found.shape != like.shape:
                raise UserError("it was saved with another decoder or context.")
            return jnp.array(found, like.dtype)

        held = _as_held(model.sampler, jax.tree.map_with_path(leaf, shapes))
        if held.ring.now.tolist() != [len(given) + steps]:
            raise UserError("it is damaged: its clock and its count of steps disagree.")
        return State(*model.engine.put(held))

    steps = functools.cache(lambda prompt, data: Step((prompt,), keys(data)))
    record = [steps(*each) for each in description.record]
    if full:
        record = [step._replace(health=each) for step, each in zip(record, later, strict=True)]
    marks = {at: state(f"mark.{at}", at) for at in description.marks}
    return fresh.moved_to(record, state("state", len(record)), marks)


def load(model: "WorldModel", path: Path) -> Session:
    description, arrays = _read(path)
    layers = [match[1] for name in arrays if (match := _DECODER_LAYER.fullmatch(name))]
    with noting(None, str(path)):
        if (codec := model.config.codec).kind != "block":
            model = model.with_decoder(decoders.infer_decoder_name(layers, codec))
        return _session(model, description, arrays)
