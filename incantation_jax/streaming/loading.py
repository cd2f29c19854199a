"""Opens a model folder. It is data: code that it names is imported only if the user says so."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from incantation_jax import worlds
from incantation_jax.core import outside
from incantation_jax.core.config import changed, flat, is_of_machine, parsed
from incantation_jax.core.errors import UserError, noting, unknown_name
from incantation_jax.core.settings import Settings
from incantation_jax.method.backbone import Backbone
from incantation_jax.nn import hit_reader
from incantation_jax.nn.dit import Params
from incantation_jax.runtime import chips, files, memory, tensor_files
from incantation_jax.runtime import target as targets
from incantation_jax.runtime.target import Target
from incantation_jax.streaming import decoders
from incantation_jax.streaming.engine import arrangement
from incantation_jax.streaming.world_model import WorldModel, unused_settings
from incantation_jax.weights import build, model_folder
from incantation_jax.weights.model_folder import CODEC, DESCRIPTION, DIT, OBSERVER, OPENING

_CHANGEABLE = ("evaluation", "sampling", "engine", "context", "ablation", "state")
_TRAINING_ONLY, _TEACHER_ONLY = ("state.observer_steps",), ("ablation.history", "ablation.text_on")
_OPTIONAL_CODE = ("evaluation.judge", "state.observer", "state.tracker", "state.policy")
_log = logging.getLogger(__name__)


def load_arranged(config: Settings, path: Path, beside: Path) -> tuple[Target, Backbone, Params]:
    """Puts a transformer on the devices at hand, if the file `beside` would fit there too."""
    stored = tensor_files.listing(path)

    def fetch(name: str, layer: int | None) -> np.ndarray:
        if layer is None:
            return tensor_files.read(path, name)
        return np.asarray(tensor_files.read_rows(path, name, [layer])[0])

    others = memory.tree_bytes(tensor_files.listing(beside))
    target = arrangement.choose_target(config, targets.here(), stored, others)
    backbone = arrangement.fast_backbone(config, target, stored)
    return target, backbone, arrangement.arrange(backbone, target, stored, fetch)


def _check_folder(folder: Path, about: model_folder.Description, paths: Sequence[Path]) -> None:
    """Checks that a description fits the weights at `paths`, and the world that it names."""
    config, cast = about.config, about.cast
    with noting(None, str(folder / DESCRIPTION)):
        build.build_backbone(config)
        opening = {"latent": jax.ShapeDtypeStruct(build.latent_shape(config), np.float32)}
        codec = build.abstract_codec_params(config, tensor_files.listing(paths[1]))
        wanted = build.abstract_params(config), codec, opening
        for path, arrays in zip(paths, wanted, strict=True):
            tensor_files.check_shapes(path, tensor_files.listing(path), tensor_files.flat(arrays))
        for field in ("world", "filmed_in"):
            if (
                (name := getattr(cast, field))
                and not outside.is_outside(name)
                and name not in worlds.names()
            ):
                raise unknown_name(f"cast.{field}", name, worlds.names())


def _observer_params(folder: Path, config: Settings, entities: int) -> Params | None:
    if config.state.observer != hit_reader.LEARNT:
        return None
    if not (folder / OBSERVER).exists():
        raise UserError(f"state.observer is {hit_reader.LEARNT}, but {folder} has no {OBSERVER}.")
    params = tensor_files.load(folder / OBSERVER)
    wanted = jax.eval_shape(lambda: hit_reader.init(jax.random.key(0), entities))
    tensor_files.check_shapes(folder / OBSERVER, *map(tensor_files.flat, (params, wanted)))
    return dict(jax.device_put(params))


def _without_code(
    about: model_folder.Description, trusted: bool | Collection[str], place: Path
) -> model_folder.Description:
    """Leaves out what the folder names and the user has not allowed, or refuses if it is needed."""

    def is_barred(name: str) -> bool:
        is_allowed = trusted if isinstance(trusted, bool) else name in trusted
        return outside.is_outside(name) and not is_allowed

    advice = "To import it, pass trust_code=True or --trust-code."
    config, cast, values = about.config, about.cast, flat(about.config)
    if is_barred(name := config.text.conditioner):
        raise UserError(f"{place} needs the code {name}, as its text.conditioner. {advice}")
    barred = {setting: values[setting] for setting in _OPTIONAL_CODE if is_barred(values[setting])}
    config = changed(config, dict.fromkeys(barred, ""))
    if is_barred(cast.world) or is_barred(cast.filmed_in):
        barred["world"], cast = cast.judge, dataclasses.replace(cast, world="", filmed_in="")
    for role, name in barred.items():
        _log.warning("%s names %s as its %s, and is opened without. %s", place, name, role, advice)
    return about._replace(config=config, cast=cast)


def load(
    model: str | os.PathLike[str],
    *,
    text_encoder: str | os.PathLike[str] | None = None,
    tiny_decoder: str | os.PathLike[str] | None = None,
    settings: Mapping[str, object] | None = None,
    trust_code: bool | Collection[str] = False,
) -> WorldModel:
    """Opens a model folder, "owner/name@revision" on the hub, or the shipped "duel" or "arena".

    `text_encoder` says where its encoder is, if that has moved. `tiny_decoder` is a local
    TAEHV safetensors file, in place of the download. `settings` are those that a trained
    model may change, such as {"sampling.precision": "fp8"}. `trust_code` lets the folder's own
    `module:object` names be imported: all of them, or those that it lists.
    """
    chips.claim_gpu_memory()
    folder = model_folder.find(model)
    about = _without_code(model_folder.description(folder), trust_code, folder / DESCRIPTION)
    config, causal, cast, trained_on = about
    for name in settings or ():
        if name.partition(".")[0] not in _CHANGEABLE and not is_of_machine(name):
            raise UserError(f"A trained model can change only its {', '.join(_CHANGEABLE)}.")
        if name in _TRAINING_ONLY:
            raise UserError(f"{name} would do nothing, since only training reads it.")
        if name in unused_settings(causal) or (causal and name in _TEACHER_ONLY):
            kind = "student" if causal else "teacher"
            raise UserError(f"{name} would do nothing, since {model} is a {kind}.")
    overrides = {"text.encoder": os.fspath(text_encoder or config.text.encoder)}
    overrides |= parsed((name, str(value)) for name, value in (settings or {}).items())
    if tiny_decoder is not None:
        overrides["codec.taehv_path"] = os.fspath(tiny_decoder)
    config = changed(config, overrides)
    with contextlib.ExitStack() as stack:
        paths = [stack.enter_context(files.fetched(folder / n)) for n in (DIT, CODEC, OPENING)]
        _check_folder(folder, about, paths)
        weights, codec_file, opening = paths
        # Beside the loading, which reads the same pages.
        hasher = stack.enter_context(ThreadPoolExecutor(1))
        digest = hasher.submit(tensor_files.digest_of_file, weights)
        target, backbone, params = load_arranged(config, weights, beside=codec_file)
        codec = build.build_codec(config, tensor_files.load(codec_file), target)
        loaded = WorldModel(
            config,
            causal,
            params,
            decoders.select_decoder(codec, config, target.dtype),
            build.load_conditioner(config, folder),
            cast,
            tensor_files.read(opening, "latent"),
            target,
            backbone,
            trained_on,
            _observer_params(folder, config, len(cast.vocabulary)),
        )
        vars(loaded)["weights_digest"] = digest.result()
    return loaded
