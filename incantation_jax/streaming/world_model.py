"""A trained model: what sessions are started from."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from incantation_jax import worlds
from incantation_jax.codecs.codec import Codec, Latent, encode_stream
from incantation_jax.codecs.taehv import WithTaehvDecoder
from incantation_jax.core import outside
from incantation_jax.core.config import settings_of, to_store
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import as_path
from incantation_jax.core.section import fields
from incantation_jax.core.settings import Settings
from incantation_jax.media.timeline import Prompt
from incantation_jax.method import sampler as samplers
from incantation_jax.method.backbone import Backbone
from incantation_jax.nn.dit import Params
from incantation_jax.nn.hit_reader import LEARNT, LearntObserver
from incantation_jax.runtime import files, tensor_files
from incantation_jax.runtime.target import PLAIN, Target
from incantation_jax.streaming import decoders, session_file, state_loop
from incantation_jax.streaming.engine.programs import Engine
from incantation_jax.streaming.functional import Functional, functional
from incantation_jax.streaming.session import Healths, Session, seeds_and_keys
from incantation_jax.streaming.state_loop import Observer, StateLoop
from incantation_jax.text.cast import Cast
from incantation_jax.text.conditioner import (
    Conditioner,
    digest_conditioner,
    padded,
    save_conditioner,
)
from incantation_jax.text.nearness import Near, nearest
from incantation_jax.weights import build, card, model_folder
from incantation_jax.weights.model_folder import ADAPTERS, CODEC, DIT, OBSERVER, OPENING

if TYPE_CHECKING:
    from incantation_jax.media.video import Clip, Picture

_CLIP_LATENTS = 16  # Of a clip to start from, after its first frame.


def _cond(conditioner: Conditioner, tokens: int, prompt: Prompt) -> np.ndarray:
    return padded(conditioner(prompt), tokens)


def unused_settings(causal: bool) -> tuple[str, ...]:
    of_other = ("teacher_steps", "guidance") if causal else ("student_steps",)
    return "model.remat", "model.unroll", *(f"sampling.{name}" for name in of_other)


@dataclasses.dataclass(frozen=True, eq=False)
class WorldModel:
    """Weights, with all that is needed to turn words into video."""

    config: Settings
    causal: bool  # A student is causal; a teacher is not.
    params: Params
    codec: Codec
    conditioner: Conditioner
    cast: Cast
    opening: np.ndarray  # A first latent frame of the data, in which the leads appear.
    target: Target = PLAIN
    arranged: Backbone | None = None  # The engine's network, if `params` are held as it wants them.
    trained_on: frozenset[str] | None = None  # The marks of the recordings that it learnt.
    observer_params: Params | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", settings_of(self.config))

    @functools.cached_property
    def weights_digest(self) -> str:
        """`load` sets this from the file, since arranged weights depend on the device."""
        return tensor_files.digest_of_tree(self.params)

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """Digests each part that frames depend on, alike on any device and in any precision."""
        decoder = self.codec.decoder_params if isinstance(self.codec, WithTaehvDecoder) else {}
        return {
            "transformer": self.weights_digest,
            "codec": tensor_files.digest_of_tree(self.codec.params | {"tiny": decoder}),
            "text": digest_conditioner(self.conditioner),
        }

    @functools.cached_property
    def _models_by_decoder(self) -> dict[str, "WorldModel"]:
        return {}

    def with_decoder(self, name: str) -> "WorldModel":
        """Returns a model that shares these weights, with `name` as its `sampling.decoder`."""
        if name == decoders.get_decoder_name(self.codec, self.config.codec):
            return self
        if name not in self._models_by_decoder:
            codec = decoders.replace_decoder(self.codec, self.config.codec, name, self.target.dtype)
            self._models_by_decoder[name] = model = dataclasses.replace(self, codec=codec)
            vars(model)["weights_digest"] = self.weights_digest
        return self._models_by_decoder[name]

    @property
    def frame_settings(self) -> dict[str, Any]:
        """The settings that frames depend on, beyond the shapes of the weights."""
        settings, unused = to_store(self.config), unused_settings(self.causal)
        sections = {name: settings[name] for name in ("sampling", "context", "ablation", "model")}
        return {name: value for name, value in fields(sections) if name not in unused} | {
            "text.scope": self.config.text.scope,
            "text.standardize": self.config.text.standardize,
            "causal": self.causal,
            "cast.neutral": self.cast.neutral,
        }

    @functools.cached_property
    def sampler(self) -> samplers.Sampler:
        backbone = self.arranged or build.build_backbone(self.config, self.target)
        return build.build_sampler(self.config, backbone, self.causal)

    @functools.cached_property
    def engine(self) -> Engine:
        # It is not handed `self.cond`, since that circle would keep the weights on the device.
        cond = functools.partial(_cond, self.conditioner, self.config.text.tokens)
        return Engine(self.sampler, self.target, self.params, self.codec, cond)

    def cond(self, prompt: Prompt) -> np.ndarray:
        """The prompt's tokens, in one shape for every prompt so that none recompiles."""
        return _cond(self.conditioner, self.config.text.tokens, prompt)

    @functools.cached_property
    def observer(self) -> Observer | None:
        name = self.config.state.observer
        if name == LEARNT and self.observer_params:
            return LearntObserver(self.observer_params, list(self.cast.vocabulary))
        return outside.load(name, "state.observer", Observer) if name else None

    @functools.cached_property
    def loop(self) -> StateLoop:
        if not self.observer:
            raise UserError(
                "This model has no observer to read hits with, so it cannot count hit points. "
                "Use `duel`, or name your own in state.observer."
            )
        parts = state_loop.tracker_and_policy(self.config.state, self.cast.neutral or "")
        return StateLoop(self.cast, self.observer, *parts)

    def full_health(
        self, hit_points: int | Mapping[str, int] | None, scenes: Iterable[Sequence[str]]
    ) -> Healths:
        return (
            () if hit_points is None else tuple(self.loop.at_start(hit_points, s) for s in scenes)
        )

    def embed(
        self, actions: Mapping[str, str] | None = None, entities: Sequence[str] | None = None
    ) -> np.ndarray:
        """Returns the tokens that the pure `step` takes for these orders, to these entities."""
        names = self.cast.check(self.cast.leads if entities is None else entities)
        return self.cond(self.cast.prompt(names, actions or {}))

    def functional(self, floats: bool = False) -> Functional:
        """Returns `params, init, step`. With `floats`, frames are from about 0 to 1, unrounded."""
        return functional(self.sampler, self.params, self.codec, floats)

    def nearest(self, phrase: str) -> list[Near]:
        """Lists the trained actions with their similarity to `phrase`, the nearest first.

        The similarity is 1 for a phrase that training used. The list is empty if the model has
        no input for the phrase.
        """
        return nearest(self.conditioner, self.cast, self.config.text, phrase)

    def given(
        self,
        seed: int,
        entities: Sequence[str],
        image: "Picture | None" = None,
        clip: "Clip | None" = None,
    ) -> list[Latent]:
        """The latent frames that an episode begins with."""
        if image is not None and clip is not None:
            raise UserError("Start from an image or from a clip, not both.")
        if image is None and clip is None:
            if not self.cast.world:
                return [jax.device_put(self.opening[None])]
            scene = dict.fromkeys(entities, self.cast.neutral or "")
            image = worlds.load_simulator(self.cast.world).opening(
                scene, np.random.default_rng(seed)
            )
        from incantation_jax.media import video  # Here, so that the benchmark needs no PyAV.

        size = build.frame_size(self.config)
        frames = video.clip_ending([image] if clip is None else clip, size, _CLIP_LATENTS)
        return [jax.device_put(latent[None]) for latent in encode_stream(self.codec, frames)]

    def start(
        self,
        seed: int | Iterable[int] = 0,
        *,
        image: "Picture | None" = None,
        clip: "Clip | None" = None,
        entities: Sequence[str] | None = None,
        hit_points: int | Mapping[str, int] | None = None,
    ) -> Session:
        """Begins an episode, from an `image` or from the end of a `clip`.

        Without either, a world sets the scene for `entities` and `seed`, and a model of recordings
        starts from a first frame of its data. A list of seeds begins a batch, each row of which is
        that seed's own session. `hit_points`, for all or by entity, turns the state loop on.
        """
        seeds, keys = seeds_and_keys(seed)
        names = self.cast.check(self.cast.leads if entities is None else entities)
        health = self.full_health(hit_points, [names] * len(seeds))
        if image is None and clip is None:
            rows = [self.given(each, names) for each in seeds]
        else:
            rows = [self.given(0, names, image, clip)] * len(seeds)
        given = rows[0] if len(rows) == 1 else list(map(jnp.concatenate, zip(*rows, strict=True)))
        return Session.begin(self, names, given, keys, isinstance(seed, Iterable), health)

    def resume(self, path: str | os.PathLike[str]) -> Session:
        """Opens a file from `Session.save`, if this model made it under these settings.

        The session continues with the decoder that it was saved with.
        """
        return session_file.load(self, as_path(path))

    def write_session(self, session: Session, path: Path) -> None:
        session_file.save(session, path)

    def save(
        self, folder: str | os.PathLike[str], adapters: Params | None = None, data: str = ""
    ) -> None:
        """Writes a model folder, with any merged `adapters`. Its card sums up the `data`."""
        if self.arranged:
            raise UserError("A loaded model is arranged for sampling. Copy its folder instead.")
        files.require_unused(folder := as_path(folder))
        about = model_folder.Description(self.config, self.causal, self.cast, self.trained_on)
        with files.staged(folder) as draft:
            model_folder.describe(draft, about)
            (draft / card.FILE).write_text(card.text(about, data), "utf-8")
            tensor_files.save(draft / DIT, self.params)
            tensor_files.save(draft / CODEC, self.codec.params)
            tensor_files.save(draft / OPENING, {"latent": self.opening})
            save_conditioner(self.conditioner, draft)
            if self.observer_params:
                tensor_files.save(draft / OBSERVER, self.observer_params)
            if adapters:
                tensor_files.save(draft / ADAPTERS, adapters)
