"""The stages of a config in order, with their shapes: all that is known before there is data."""

import dataclasses
import functools
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from incantation_jax.core import outside
from incantation_jax.core.config import at_low_resolution
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings, StageSettings
from incantation_jax.data.examples import Opening
from incantation_jax.method.window import Window
from incantation_jax.nn import dit, lora
from incantation_jax.runtime import sharding
from incantation_jax.runtime.compiler_options import get_compiler_options
from incantation_jax.runtime.target import PLAIN, Target
from incantation_jax.training.augmentation import augmentations
from incantation_jax.training.ode_init import OdeInitStage
from incantation_jax.training.self_forcing import SelfForcingStage
from incantation_jax.training.stage import Stage
from incantation_jax.training.teacher import TeacherStage
from incantation_jax.weights import build

LOW_RESOLUTION = "teacher_low_resolution"
_BUILT_IN: dict[str, Any] = {k.name: k for k in (TeacherStage, OdeInitStage, SelfForcingStage)}


class _BlankExamples:
    """Examples of the right shapes, with the longest prompt allowed."""

    def __init__(self, config: Settings) -> None:
        self._slots = config.context.sink + config.context.recent
        self._frame = build.latent_shape(config)
        self._cond = config.text.tokens, config.model.text_dim

    def window(self, rng: np.random.Generator) -> Window:
        real, whole = (
            functools.partial(jax.ShapeDtypeStruct, dtype=t) for t in ("float32", "int32")
        )
        frames: Any = real((self._slots, *self._frame)), whole((self._slots,)), whole(())
        target: Any = real(self._frame), real(self._cond)
        return Window(*frames, *target)

    def opening(self, length: int, rng: np.random.Generator) -> Opening:
        shapes = self._frame, (length, *self._cond)
        arrays: Any = (jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
        return Opening(*arrays)


class Frozen(NamedTuple):
    """The weights that a step reads and does not change. No checkpoint holds them."""

    base: dit.Params | None  # Under adapters, the teacher, the critic and the student share it.
    teacher: dit.Params | None


class Arguments(NamedTuple):
    """What a step is given, as shapes."""

    state: Any
    frozen: Frozen
    batch: Any


class Phase(NamedTuple):
    """A stage, or the low-resolution start of one, with the config that it runs under."""

    name: str
    stage: str
    config: Settings
    after: str | None  # The phase whose weights it starts from.
    target: Target

    @property
    def settings(self) -> StageSettings:
        section: StageSettings = getattr(self.config, self.stage)
        return section

    @property
    def taught(self) -> bool:
        return self.stage != "teacher"

    def get_compiler_options(self) -> dict[str, Any]:
        return get_compiler_options(self.target, self.settings.steps * self.build().flops)

    def build(self, base: dit.Params | None = None) -> Stage:
        """Makes the stage. Given a `base`, the weights that it handles are only adapters."""
        backbone = build.training_backbone(self.config, self.target)
        if base is not None:
            backbone = dataclasses.replace(backbone, whole=functools.partial(lora.attached, base))
        kind, given = _BUILT_IN[self.stage], (backbone, augmentations(self.config))
        if not (name := self.settings.stage):
            return cast(Stage, kind(self.config, *given))
        own, what = outside.imported(name, f"{self.stage}.stage"), f"{self.stage}.stage, {name},"
        outside.require_concrete(own, Stage, what)
        outside.require_call(own, ["config", "backbone", "augmentations"], what)
        stage: Stage = outside.shaped(own(self.config, *given), Stage, what)
        if (stage.name, stage.starts_from) != (kind.name, kind.starts_from):
            raise UserError(
                f"{what} must be named {kind.name!r}, and start from {kind.starts_from}."
            )
        return stage

    def sharded(self, mesh: Mesh | AbstractMesh, abstract: Any) -> Any:
        min_size = self.config.mesh.min_size
        return sharding.placed(abstract, sharding.state_sharding(mesh, abstract, min_size))

    def fresh_adapters(self) -> dit.Params:
        shapes, key = build.abstract_params(self.config), jax.random.key(self.config.seed)
        return lora.fresh(shapes, self.config.adapters.rank, key)

    def learnt(self) -> dit.Params:
        """The shapes of the weights that learn: adapters, or else all of them."""
        if self.config.adapters.rank:
            return dict(jax.eval_shape(self.fresh_adapters))
        return build.abstract_params(self.config)

    def shapes(self) -> Arguments:
        """The arguments of a step, with one example for its batch and without shardings."""
        stage, learnt, base = self.build(), self.learnt(), None
        if self.config.adapters.rank:
            base = lora.frozen(build.abstract_params(self.config), self.target.dtype)
        frozen = Frozen(base, learnt if self.taught else None)
        example = stage.draw(_BlankExamples(self.config), np.random.default_rng(0))
        return Arguments(jax.eval_shape(stage.init, learnt, frozen.teacher), frozen, example)

    def arguments(self, mesh: Mesh | AbstractMesh) -> Arguments:
        state, frozen, example = self.shapes()
        size, where = self.settings.batch, sharding.batch_sharding(mesh)
        batch = jax.tree.map(lambda a: a.update(shape=(size, *a.shape), sharding=where), example)
        return Arguments(self.sharded(mesh, state), self.sharded(mesh, frozen), batch)

    def check(self, devices: int) -> None:
        config, batch, parts = self.config, self.settings.batch, self.settings.microbatches
        if config.self_forcing.frames <= config.context.cap:
            raise UserError(
                f"self_forcing.frames must exceed context.cap, {config.context.cap}, or the "
                "student would stream in positions that it never met."
            )
        if config.sampling.guidance != 1 and not config.teacher.prompt_dropout:
            raise UserError("sampling.guidance other than 1 needs teacher.prompt_dropout above 0.")
        if batch % (unit := devices * parts):
            split = f" in {parts} microbatches" if parts > 1 else ""
            raise UserError(
                f"{self.stage}.batch is {batch}, which {devices} device(s) cannot share{split}. "
                f"Try --config.{self.stage}.batch={max(1, round(batch / unit)) * unit}."
            )


def phases(config: Settings, target: Target = PLAIN) -> list[Phase]:
    found, first = [], LOW_RESOLUTION if config.teacher.low_resolution.steps else None
    if first:
        found.append(Phase(first, "teacher", at_low_resolution(config), None, target))
    for name, kind in _BUILT_IN.items():
        found.append(Phase(name, name, config, kind.starts_from or first, target))
    return found
