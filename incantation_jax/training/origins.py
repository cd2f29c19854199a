"""Where a stage's weights come from: an earlier stage, a pretrained model, or a random draw."""

import functools
from pathlib import Path

import jax
from jax.sharding import Mesh

from incantation_jax.core.settings import Settings
from incantation_jax.nn import dit
from incantation_jax.runtime import files, tensor_files
from incantation_jax.text.action_id import ActionIdConditioner
from incantation_jax.text.conditioner import Conditioner
from incantation_jax.training import workdir as folders
from incantation_jax.training.phases import Frozen, Phase
from incantation_jax.weights import build, model_folder, pretrained


def _pretrained_file(config: Settings) -> Path | None:
    if start := model_folder.to_fine_tune(config):
        return start / model_folder.DIT
    return pretrained.obtain(config).dit_file if config.pretrained.folder else None


def base_digest(config: Settings) -> str:
    """Digests the values of the weights under the adapters. It is empty if there are none."""
    if not (config.adapters.rank and (path := _pretrained_file(config))):
        return ""
    with files.fetched(path) as here:
        return tensor_files.digest_of_file(here)


def _learnt_in(stage: str, phase: Phase, abstract: dit.Params, workdir: Path) -> dit.Params:
    folder = folders.model_folder(workdir, stage)
    model_folder.description(folder)
    name = model_folder.ADAPTERS if phase.config.adapters.rank else model_folder.DIT
    return tensor_files.load_sharded(folder / name, abstract)


def frozen_weights(phase: Phase, mesh: Mesh, workdir: Path) -> Frozen:
    base, teacher = phase.arguments(mesh).frozen
    if base and (path := _pretrained_file(phase.config)):
        base = tensor_files.load_sharded(path, base)
    return Frozen(base, teacher and _learnt_in("teacher", phase, teacher, workdir))


def first_weights(phase: Phase, mesh: Mesh, conditioner: Conditioner, workdir: Path) -> dit.Params:
    """Reads or draws the weights that a stage begins with, sharded from the start."""
    config, abstract = phase.config, phase.sharded(mesh, phase.learnt())
    shardings = jax.tree.map(lambda array: array.sharding, abstract)
    jit = functools.partial(
        jax.jit, out_shardings=shardings, compiler_options=phase.get_compiler_options()
    )
    if phase.after:
        return _learnt_in(phase.after, phase, abstract, workdir)
    if config.adapters.rank:
        return dict(jit(phase.fresh_adapters)())
    if path := _pretrained_file(config):
        return tensor_files.load_sharded(path, abstract)
    spec, table = build.dit_spec(config), {}
    if spec.id_table:
        assert isinstance(conditioner, ActionIdConditioner)
        table["id_table"] = conditioner.first_table()

    def draw() -> dit.Params:
        return dit.init_params(spec, jax.random.key(config.seed)) | table

    return dict(jit(draw)())
