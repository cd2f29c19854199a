"""Wan's public weights in our layout: converting them, and opening the result."""

import dataclasses
import itertools
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from incantation_jax.codecs import wan_vae
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import as_path
from incantation_jax.core.section import differences, fields
from incantation_jax.core.settings import Settings
from incantation_jax.nn import dit
from incantation_jax.runtime import disk, files, hosts, stored, tensor_files
from incantation_jax.runtime.foreign import Source, Tensors, shapes_of
from incantation_jax.text import t5
from incantation_jax.weights import build, wan_layout

FORMAT_VERSION = 1
_DESCRIPTION, _DIT, _VAE = "pretrained.json", "dit.safetensors", "vae.safetensors"
_THEIR_ENCODER = "text_encoder/model.safetensors"
_log = logging.getLogger(__name__)


class _Description(stored.Description):
    settings: dict[Literal["model", "codec"], dict[str, Any]]
    vae_digest: str


def _checked(source: Source, part: str, pieces: wan_layout.Pieces) -> Tensors:
    tensors = Tensors(source, f"{part}/{wan_layout.WEIGHTS}")
    tensors.check(shapes_of(itertools.chain(*pieces.values())))
    return tensors


def _converted(tensors: Tensors, pieces: wan_layout.Pieces, ours: str) -> Iterator[np.ndarray]:
    for piece in pieces[ours]:
        tensor = tensors.read(piece.name)
        if not np.isfinite(tensor).all():
            raise UserError(f"The tensor {piece.name} holds values that are not finite.")
        yield piece.to_ours(tensor)


def _require_disk(source: Source, out: Path, text_spec: t5.T5Spec) -> None:
    """Checks the disk space for the download and for the converted weights."""
    to_fetch, converted = 0, 2 * t5.parameter_count(text_spec)  # The text encoder, in 16 bits.
    for name in (f"transformer/{wan_layout.WEIGHTS}", f"vae/{wan_layout.WEIGHTS}", _THEIR_ENCODER):
        whole = source.size(name)
        sizes = [whole] if whole else filter(None, map(source.size, source.shards(name)))
        for byte_count, is_remote in sizes:
            to_fetch += byte_count * is_remote
            converted += byte_count * (name != _THEIR_ENCODER)
    advice = "Free some, or choose other disks for the result and for the hub's cache (HF_HOME)."
    disk.require_room("Converting", [(source.cache, to_fetch), (out, converted)], advice)


def convert(name: str, out: Path) -> None:
    """Converts a diffusers folder or hub id. All of it is checked before anything is written."""
    files.require_unused(out)
    source = Source(name)
    if source.find("transformer_2/config.json"):
        raise UserError(
            f"{name} has a transformer_2. Only models of one transformer are supported."
        )
    codec, statistics = wan_layout.read_vae_config(source)
    text_spec = t5.T5Spec.read(source, "text_encoder/")
    model = wan_layout.read_dit_config(source, codec["channels"], text_spec.width)

    _require_disk(source, out, text_spec)

    spec = dit.DiTSpec(**model, remat="none", unroll=False, channels=codec["channels"])
    dit_arrays = tensor_files.flat(dit.abstract_params(spec))
    vae_arrays = tensor_files.flat(wan_vae.abstract_params(build.vae_spec(codec)))
    dit_pieces, vae_pieces = (
        wan_layout.dit_pieces(spec, dit_arrays),
        wan_layout.vae_pieces(vae_arrays),
    )
    transformer, vae = (
        _checked(source, "transformer", dit_pieces),
        _checked(source, "vae", vae_pieces),
    )
    text_spec, text_tensors = t5.open_files(source, "text_encoder/")
    text_files = [source.file("text_encoder/config.json"), source.file("tokenizer/spiece.model")]

    def as_stored(ours: str) -> Any:
        dtypes = [transformer.listing[piece.name].dtype for piece in dit_pieces[ours]]
        return dit_arrays[ours].update(dtype=jnp.result_type(*dtypes))

    with files.staged(out) as draft:
        _log.info("Converting the transformer.")
        listing = {ours: as_stored(ours) for ours in dit_arrays}
        tensor_files.write(
            draft / _DIT, listing, lambda ours: _converted(transformer, dit_pieces, ours)
        )
        _log.info("Converting the VAE.")
        tensor_files.write(
            draft / _VAE,
            vae_arrays,
            lambda ours: (
                [statistics[ours]] if ours in statistics else _converted(vae, vae_pieces, ours)
            ),
        )
        _log.info("Converting the text encoder.")
        (draft / "text_encoder").mkdir()
        t5.write_16_bit_weights(draft / _THEIR_ENCODER, text_spec, text_tensors)
        for path in text_files:
            shutil.copyfile(path, draft / "text_encoder" / path.name)
        description = {
            "format_version": FORMAT_VERSION,
            "source": name,
            "settings": {"model": model, "codec": codec},
            "vae_digest": files.digest(draft / _VAE),
        }
        files.write_json(draft / _DESCRIPTION, description)


@dataclasses.dataclass(frozen=True)
class Pretrained:
    """A converted folder."""

    folder: Path
    vae_digest: str

    @property
    def dit_file(self) -> Path:
        return self.folder / _DIT

    def vae_weights(self) -> dict[str, Any]:
        return tensor_files.load(self.folder / _VAE)


def obtain(config: Settings) -> Pretrained:
    """Opens `pretrained.folder`. If it is not there, converts `pretrained.source` into it."""
    folder, source = as_path(config.pretrained.folder), config.pretrained.source
    if source and not files.is_whole(folder):
        _log.info("%s does not exist, so it is made from %s.", folder, source)
        convert(source, folder)
    path = folder / _DESCRIPTION
    description = stored.read(_Description, path, "folder from `convert`", FORMAT_VERSION)
    theirs, ours = description.model_dump()["settings"], config.to_dict()
    flags = [
        f"'--config.{name}={tuple(value) if isinstance(value, list) else value}'"
        for name, value in fields(theirs)
        if differences({name: value}, dict(fields(ours)))
    ]
    if flags:
        raise UserError(
            f"{folder / _DESCRIPTION} describes another model than the config does. "
            f"Choose the config of that model, or add: {' '.join(flags)}"
        )
    return Pretrained(folder, description.vae_digest)


def obtain_together(config: Settings) -> Pretrained:
    """The leader converts, if need be, and then every host opens the one folder."""
    hosts.on_leader(lambda: obtain(config))
    if hosts.anywhere(not files.is_whole(as_path(config.pretrained.folder))):
        raise UserError(
            f"pretrained.folder, {config.pretrained.folder}, must be one that all the hosts share."
        )
    return obtain(config)
