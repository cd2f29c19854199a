"""A data folder: shards of latent frames, the codec that made them, and their description."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from jaxtyping import Float, Int

from incantation_jax.codecs.codec import Codec
from incantation_jax.core.clock import LATENTS_PER_SECOND
from incantation_jax.core.config import frame_sizes
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import is_file
from incantation_jax.core.section import differences
from incantation_jax.core.settings import Settings
from incantation_jax.data.shards import Shards
from incantation_jax.media import provenance
from incantation_jax.media.provenance import Source
from incantation_jax.media.timeline import Prompt
from incantation_jax.runtime import files, locks, stored, tensor_files
from incantation_jax.weights import build

FORMAT_VERSION = 1
TRAIN, HELD_OUT = "train", "held_out"
DESCRIPTION, CODEC, UNFINISHED = "dataset.json", "codec.safetensors", "unfinished"
PLAN = "plan.json"


@dataclasses.dataclass(frozen=True, slots=True)
class Episode:
    """One recording's place in its split."""

    name: str
    entities: Annotated[list[str], pydantic.Field(min_length=1)]
    shard: pydantic.NonNegativeInt
    first: Annotated[int, pydantic.Field(ge=0, lt=2**31)]
    length: Annotated[int, pydantic.Field(ge=2, lt=2**31)]  # Latent frames, frame 0 included.


class Plan(stored.Description):
    """What a data folder is made from, and how. It is written before anything else."""

    origin: dict[str, Any]
    sizes: list[tuple[int, int]]
    encoding: dict[str, dict[str, Any]]
    codec_digest: str | None = None
    labels_digest: str | None = None
    vae_digest: str | None = None
    sources: dict[str, Source] | None = None  # A user's videos and logs. Version 0.3.0 kept none.
    splits_by_content: bool = False  # Version 0.4.0 split recordings by their index.

    @pydantic.model_validator(mode="after")
    def _names_its_encoder(self) -> "Plan":
        """Version 0.3.0 had no learnt encoder, and so no setting for one."""
        if isinstance(block := self.encoding.get("codec", {}).get("block"), dict):
            block.setdefault("encoder", 0)
        return self


class Description(Plan):
    codec_digest: str
    digest: str
    prompts: list[Prompt] = pydantic.Field(min_length=2)
    # Indices into `prompts`. Version 0.4.0 did not record them.
    validation_only_prompts: frozenset[int] = frozenset()
    shards: dict[str, pydantic.PositiveInt]
    splits: dict[str, Annotated[list[Episode], pydantic.Field(min_length=1)]]

    @pydantic.model_validator(mode="after")
    def _agrees(self) -> "Description":
        if TRAIN not in self.splits or self.splits.keys() != self.shards.keys():
            raise ValueError(f"splits and shards must have the same names, and {TRAIN!r}")
        entities = {name for split in self.splits.values() for e in split for name in e.entities}
        if strangers := {name for prompt in self.prompts for name, _ in prompt} - entities:
            raise ValueError(f"prompts name {min(strangers)!r}, who is in no recording")
        if not isinstance(self.origin.get("world", ""), str | None):
            raise ValueError("origin.world should be text")
        return self

    @property
    def trained_on(self) -> frozenset[str]:
        """The marks of the training split's videos. A built-in world has none."""
        episodes = self.splits[TRAIN] if "manifest" in self.origin else []
        return frozenset(provenance.mark(each.name, self.sources or {}) for each in episodes)


def encoding(config: Settings) -> dict[str, Any]:
    """The settings that decide what a latent means."""
    codec = config.codec.to_dict()
    names = "kind", "stride", "channels", codec["kind"]
    return {"codec": {name: codec[name] for name in names if name in codec}}


@dataclasses.dataclass(frozen=True)
class Split:
    name: str
    episodes: Sequence[Episode]
    shards: Shards
    prompt_count: int

    def read(
        self, episode: Episode, frames: Iterable[int]
    ) -> tuple[Float[np.ndarray, "frames height width channels"], Int[np.ndarray, " frames"]]:
        """The latents of some of an episode's frames, and their places in the prompt table."""
        places = [episode.first + int(frame) for frame in frames]
        latents, prompts = self.shards.read(self.name, episode.shard, places)
        if prompts.max() >= self.prompt_count:
            raise UserError(f"{self.shards.root / DESCRIPTION} lacks prompts that its shards name.")
        return latents, prompts


def is_prepared(folder: Path) -> bool:
    return (folder / DESCRIPTION).exists()


def describe(folder: Path) -> Description:
    if not is_prepared(folder) and (folder / UNFINISHED).exists():
        raise UserError(f"{folder} is unfinished. Run the same `prepare` again to finish it.")
    return stored.read(Description, folder / DESCRIPTION, "data folder", FORMAT_VERSION)


def begun_plan(folder: Path) -> Plan | None:
    """Reads an unfinished data folder's plan. An empty one has none, and any other is refused."""
    unfinished = folder / UNFINISHED
    if (unfinished / PLAN).exists() and not is_prepared(folder):
        try:
            return stored.read(Plan, unfinished / PLAN, "data folder", FORMAT_VERSION)
        except UserError as error:
            raise UserError(f"{error} {files.in_use(folder)}") from None
    holds_more = files.contents(folder) - {locks.LOCK, UNFINISHED} or files.contents(
        unfinished, [PLAN]
    )
    if holds_more or is_file(folder) or is_file(unfinished):
        raise files.in_use(folder)
    return None


def is_ours(folder: Path) -> bool:
    """Whether it is a data folder, finished or not, or is empty."""
    try:
        describe(folder) if is_prepared(folder) else begun_plan(folder)
    except UserError:
        return False
    return True


class Dataset:
    """An opened data folder, checked against the config that will train on it."""

    def __init__(self, folder: Path, config: Settings) -> None:
        description = describe(folder)
        faults = differences(description.encoding, encoding(config))
        faults += [
            "they have no frames of height {} and width {}".format(*size)
            for size in frame_sizes(config)
            if size not in description.sizes
        ]
        if faults:
            raise UserError(
                f"The shards in {folder} were made with another codec or size: "
                f"{'; '.join(faults)}. Prepare them again, or use the config that made them."
            )
        self.codec_digest, self.trained_on = description.codec_digest, description.trained_on
        if files.digest(folder / CODEC) != self.codec_digest:
            raise UserError(
                f"The shards in {folder} were made with another codec than its {CODEC}."
            )
        self._folder, self._config = folder, config
        self.world: str = description.origin.get("world") or ""
        self.digest, self.prompts = description.digest, description.prompts
        self._validation_only_prompts = description.validation_only_prompts
        size, shape = build.frame_size(config), build.latent_shape(config)
        shards = Shards(folder, size, shape, description.shards, config.loader.in_memory)
        self.splits: Mapping[str, Split] = {
            split: Split(split, episodes, shards, len(self.prompts))
            for split, episodes in description.splits.items()
        }

    @functools.cached_property
    def codec(self) -> Codec:
        return build.build_codec(self._config, tensor_files.load(self._folder / CODEC))

    @property
    def showcase(self) -> Split:
        """Where samples start from: held-out recordings, if there are any."""
        return self.splits.get(HELD_OUT, self.splits[TRAIN])

    @property
    def summary(self) -> str:
        episodes = self.splits[TRAIN].episodes
        minutes = sum(each.length - 1 for each in episodes) / LATENTS_PER_SECOND / 60
        kind = "episode(s) of a simulated world" if self.world else "recording(s)"
        return f"It was trained on {minutes:,.1f} minutes of video, in {len(episodes):,} {kind}."

    @property
    def vocabulary(self) -> dict[str, list[str]]:
        """Each entity's actions in the training split, both in order of first appearance."""
        episodes = self.splits[TRAIN].episodes
        actions = {entity: dict[str, None]() for each in episodes for entity in each.entities}
        for index, prompt in enumerate(self.prompts):
            for entity, action in () if index in self._validation_only_prompts else prompt:
                if entity in actions:
                    actions[entity][action] = None
        return {entity: list(own) for entity, own in actions.items()}
