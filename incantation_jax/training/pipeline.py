"""The stages in order, each starting from the model folders of those before it."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from clu import parameter_overview
from jax.sharding import Mesh

from incantation_jax import worlds
from incantation_jax.core import outside
from incantation_jax.core.config import STAGES, Config, flat, is_of_machine, settings_of
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import local_path
from incantation_jax.core.settings import Settings
from incantation_jax.data import dataset as datasets
from incantation_jax.data import preparation, sources
from incantation_jax.data.dataset import HELD_OUT, TRAIN, Dataset
from incantation_jax.data.loader import ShardExamples
from incantation_jax.nn import dit, hit_reader, lora
from incantation_jax.runtime import files, hosts, locks, sharding, tensor_files
from incantation_jax.runtime import target as targets
from incantation_jax.streaming.loading import load
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.text.cast import Cast, neutral_among
from incantation_jax.text.conditioner import Conditioner, wordings_of
from incantation_jax.training import admission, compiling, loop, observer, origins, recipes, samples
from incantation_jax.training import workdir as folders
from incantation_jax.training.phases import Phase, phases
from incantation_jax.weights import build, model_folder, pretrained

_log = logging.getLogger(__name__)


def _cast(config: Settings, dataset: Dataset) -> Cast:
    if dataset.world and worlds.can_play(world := worlds.load_world(dataset.world)):
        return Cast(dataset.world, world.repertoires, world.leads, world.neutral)
    vocabulary, leads = dataset.vocabulary, dataset.splits[TRAIN].episodes[0].entities
    neutral = neutral_among(vocabulary, config.data.neutral)
    return Cast("", vocabulary, leads, neutral, filmed_in=dataset.world)


def _trained_on(config: Settings, dataset: Dataset, workdir: Path) -> frozenset[str]:
    """A model has also learnt what the one that it was fine-tuned from had."""
    finished = [name for name in folders.MODEL_FOLDERS if folders.is_finished(workdir, name)]
    start = folders.model_folder(workdir, finished[0]) if finished else None
    if not start and config.pretrained.model:
        with contextlib.suppress(UserError):  # A run that has begun can do without its start.
            start = model_folder.find(config.pretrained.model)
    is_here = start is not None and start.exists()
    earlier = model_folder.description(start).trained_on if start and is_here else None
    return dataset.trained_on | (earlier or frozenset())


def _train_phase(
    phase: Phase, dataset: Dataset, conditioner: Conditioner, mesh: Mesh, workdir: Path
) -> None:
    config, learnt, last = phase.config, phase.learnt(), phase.stage == STAGES[-1]
    opening = dataset.splits[TRAIN].read(dataset.splits[TRAIN].episodes[0], [0])[0][0]
    cast = _cast(config, dataset)
    codec = build.build_codec(config, dataset.codec.params, phase.target)
    parts = learnt, codec, conditioner, cast, opening
    is_learnt = config.state.observer == hit_reader.LEARNT
    model = WorldModel(
        config,
        phase.taught,
        *parts,
        phase.target,
        trained_on=_trained_on(config, dataset, workdir),
        observer_params=tensor_files.load(workdir / model_folder.OBSERVER) if is_learnt else None,
    )
    sampler, frozen = (
        samples.Samples(model, dataset, mesh),
        origins.frozen_weights(phase, mesh, workdir),
    )

    def sample(step: int, params: dit.Params) -> dict[str, float]:
        path = workdir / "samples" / f"{phase.name}_{step:06}.mp4"
        metrics = sampler.write(lora.attached(frozen.base or {}, params), path)
        if last:
            samples.warn_of_collapse(f"{phase.name}, step {step}", metrics)
        return metrics

    def save(folder: Path, params: dit.Params) -> None:
        base, own = hosts.to_leader((frozen.base, params))

        def write() -> None:
            whole, adapters = (lora.merged(base, own), own) if base else (own, None)
            dataclasses.replace(model, params=whole).save(folder, adapters, dataset.summary)

        hosts.on_leader(lambda: None if files.is_whole(folder) else write())

    def keep_best(step: int, params: dit.Params) -> None:
        save(folder := workdir / folders.BEST_MODELS[phase.name], params)
        _log.warning(
            "%s was best at step %d, and not at its last: see %s.", phase.name, step, folder
        )

    drawing = dataset, conditioner, model.sampler.backbone.context, config.data.early_share
    job = loop.Job(
        phase,
        seed=(config.seed, list(folders.MODEL_FOLDERS).index(phase.name)),
        first_batch=folders.first_batches(workdir).get(phase.name, phase.settings.batch),
        examples=ShardExamples(*drawing, wordings_of(config.text), config.text.reworded),
        held_out=ShardExamples(*drawing, split=HELD_OUT) if HELD_OUT in dataset.splits else None,
        start=functools.partial(origins.first_weights, phase, mesh, conditioner, workdir),
        frozen=frozen,
        sample=sample,
        keep_best=keep_best if phase.name in folders.BEST_MODELS else None,
    )
    sizes = f"{parameter_overview.count_parameters(learnt):,}", phase.settings.steps, mesh.size
    _log.info("%s: %s parameters learn, for %d steps on %d device(s).", phase.name, *sizes)
    save(folders.model_folder(workdir, phase.name), loop.run(job, mesh, workdir))


def _data_folder(config: Settings, workdir: Path, footage: sources.Footage | None) -> Path:
    """The data that the run has begun on, or else new data inside the work folder."""
    data = folders.recorded_data(workdir)
    if data is None:
        data = workdir / folders.DATA
        if hosts.anywhere(not datasets.is_prepared(data)):
            preparation.prepare(config, data, footage)
    elif footage is None:
        return data

    def require_fresh() -> None:
        if changed := sources.changes(datasets.describe(data), config, footage):
            raise UserError(
                f"{data} was made from other files or under other settings: {'; '.join(changed)}. "
                "Pass it as --data to train on it anyway, or choose another --workdir."
            )

    hosts.on_leader(require_fresh)
    return data


def _begin(
    config: Settings, dataset: Dataset, data: Path, workdir: Path, check_disk: Callable[[int], None]
) -> None:
    """The leader's part of opening a run. `check_disk` takes the bytes of a new text table."""
    base = origins.base_digest(config)
    folders.check_resumable(workdir, config, dataset.digest)
    folders.require_same_base(workdir, config, base)
    if outside.is_outside(dataset.world) and dataset.world != config.data.world:
        raise UserError(f"{data} is of the world {dataset.world}. To import that, set data.world.")
    if not folders.has_trained(workdir):
        wan = pretrained.obtain(config) if config.pretrained.folder else None
        if wan and dataset.codec_digest != wan.vae_digest:
            raise UserError(
                f"The shards in {data} were made with another codec than {wan.folder}'s VAE."
            )
        start = model_folder.to_fine_tune(config)
        if start and dataset.codec_digest != files.digest(start / model_folder.CODEC):
            raise UserError(
                f"The shards in {data} were made with another codec than pretrained.model's. "
                "Prepare them with that setting too."
            )
        check_disk(build.count_text_table_bytes(config, dataset.prompts))
        build.fit_conditioner(config, dataset.prompts, workdir)
    # What a folder holds can change under its name. The table serves if the folder is gone.
    elif (
        config.text.encoder != folders.recorded_config(workdir).text.encoder
        or local_path(config.text.encoder).is_dir()
    ):
        build.require_same_encoder(config, build.load_conditioner(config, workdir), dataset.prompts)
    path = workdir / model_folder.OBSERVER
    if config.state.observer == hit_reader.LEARNT and not (
        path.exists() and folders.has_trained(workdir)
    ):
        _log.info("Training the observer.")
        tensor_files.save(path, observer.fit_observer(config, dataset.codec))
    folders.record_run(workdir, config, data, dataset.digest, base)


def trained_model(config: Settings, workdir: Path, stage: str) -> WorldModel:
    """Opens a stage's model, with this machine's settings and the code that `config` names."""
    values = flat(config)
    own = {
        n: v
        for n, v in values.items()
        if is_of_machine(n) or n.startswith(("evaluation.", "state."))
        if n != "state.observer_steps"
    }
    named = [value for value in values.values() if isinstance(value, str)]
    folder, encoder = folders.model_folder(workdir, stage), config.text.encoder
    return load(folder, text_encoder=encoder, settings=own, trust_code=named)


def train(
    config: Config,
    workdir: Path,
    stages: Sequence[str] = STAGES,
    *,
    data: Path | None = None,
    footage: sources.Footage | None = None,
) -> None:
    """Runs those of `stages` that `workdir` has not finished. Without `data`, it makes its own."""
    hosts.on_leader(lambda: folders.require_ours(workdir))
    config = hosts.together(functools.partial(recipes.as_begun, settings_of(config), workdir))
    mesh, hardware = sharding.make_mesh(config.mesh.fsdp), targets.here()
    target = targets.for_training(config, hardware)
    asked = [phase for phase in phases(config, target) if phase.stage in stages]
    if (before := asked[0].after) and not folders.is_finished(workdir, before):
        raise UserError(
            f"{asked[0].name} starts from {before}, which has not finished in {workdir}."
        )
    left = [each for each in asked if hosts.anywhere(not folders.is_finished(workdir, each.name))]
    for phase in left:
        hosts.together(functools.partial(admission.require_memory, phase, mesh))

    def admit() -> None:
        folders.check_resumable(workdir, config)
        for phase in left:
            admission.require_same_state(phase, mesh, workdir)
        admission.require_named_code(config)
        admission.require_disk(left, mesh, workdir)

    hosts.on_leader(admit)  # Before the lock, which would be a change to a stranger's folder.
    # Last of the checks, since it may compile.
    fitted = {phase.name: compiling.fitted(phase, mesh, hardware) for phase in left}
    with locks.locked(workdir):
        hosts.on_leader(lambda: folders.claim(workdir, config))
        place = data or _data_folder(config, workdir, footage)
        dataset = hosts.together(lambda: Dataset(place, config))
        check_disk = functools.partial(admission.require_disk, left, mesh, workdir)
        hosts.on_leader(lambda: _begin(config, dataset, place, workdir, check_disk))
        conditioner = hosts.together(lambda: build.load_conditioner(config, workdir))
        if HELD_OUT not in dataset.splits:
            _log.warning("The data has no held-out split, so samples show training recordings.")
        for phase in asked:
            if folders.is_finished(workdir, phase.name):
                _log.info("%s: already finished.", phase.name)
            else:
                sized = dataset if phase.config is config else Dataset(place, phase.config)
                _train_phase(fitted[phase.name], sized, conditioner, mesh, workdir)
