"""TAEHV's published weights: downloading them, and reading their files."""

from pathlib import Path

import jax
import numpy as np

from incantation_jax.codecs import taehv
from incantation_jax.core.config import TAEHV_MODELS
from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import get_cache_directory, local_path
from incantation_jax.core.settings import CodecSettings
from incantation_jax.runtime import downloads, tensor_files
from incantation_jax.runtime.foreign import Source, Tensors, read_tree, shapes_of, torch_piece

_COMMIT = "9055eee0391548d1787938d040a161cbe396bf98"
_BASE_URL = f"https://raw.githubusercontent.com/madebyollin/taehv/{_COMMIT}/safetensors"
_SHA256 = {
    "taew2_1": "04766eac0221b5390b985ae3fdcca652cbb4b1e8b82b28ea7ff89dfad1b1a93f",
    "taew2_2": "b84609b2a133d48434bd9636bfcb44bf05168dc436e2d3cecf26256faa1f5325",
    "taew2_2_super": "06503c1f388993e5314e2d1c7ab1276af57b4adab2f467196ceff100d3a216c4",
}


def find_published_name(codec: CodecSettings, is_super: bool = False) -> str | None:
    """Returns the name of the published model for `codec`'s latents, if there is one."""
    name = TAEHV_MODELS.get((codec.stride, codec.channels), "") + "_super" * is_super
    return name if name in _SHA256 else None


def download_file(codec: CodecSettings, is_super: bool = False) -> Path:
    """Returns the published file for `codec`'s latents, which is downloaded on first use."""
    if (name := find_published_name(codec, is_super)) is None:
        raise UserError(
            f"TAEHV has no published {'super ' * is_super}model for codec.stride {codec.stride} "
            f"and codec.channels {codec.channels}."
        )
    path = get_cache_directory() / "taehv" / f"{name}.safetensors"
    try:
        downloads.download_verified(f"{_BASE_URL}/{path.name}", _SHA256[name], path)
    except downloads.DownloadError as error:
        raise downloads.DownloadError(
            f"{error} Without a network, set codec.taehv_path to a copy of that file."
        ) from None
    return path


def read_params(path: Path, codec: CodecSettings, parts: tuple[str, ...]) -> taehv.Params:
    """Reads `parts` ("encoder", "decoder") as float32. The tensors determine the architecture."""
    if not path.is_file():
        raise UserError(f"{path} does not exist.")
    tensors = Tensors(Source(str(path.parent)), path.name)
    shapes = taehv.get_param_shapes(codec, is_super="decoder.0.weight" in tensors.listing)
    pieces = {}
    for name, array in tensor_files.flat({part: shapes[part] for part in parts}).items():
        part, module, leaf = name.split("/")
        pieces[name] = torch_piece(f"{part}.{module}", leaf, array.shape)
    # Some files upsample time at the first level too. Only the later frame's weights apply.
    piece = pieces["decoder/7.conv/kernel"]
    width = piece.shape[0]
    if piece.name in tensors.listing and tensors.listing[piece.name].shape[:1] == (2 * width,):
        pieces["decoder/7.conv/kernel"] = piece._replace(
            shape=(2 * width, *piece.shape[1:]), to_ours=lambda both: piece.to_ours(both[width:])
        )
    unused = tuple(f"{part}." for part in shapes if part not in parts)
    tensors.check(shapes_of(pieces.values()), unused)
    params = jax.tree.map(lambda array: array.astype(np.float32), read_tree(tensors, pieces))
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(params)):
        raise UserError(f"{path} holds values that are not finite.")
    return dict(params)


def load_codec_params(codec: CodecSettings) -> taehv.Params:
    """Returns the encoder and decoder in `codec.taehv_path`, or else the published ones."""
    path = local_path(codec.taehv_path) if codec.taehv_path else download_file(codec)
    return read_params(path, codec, ("encoder", "decoder"))
