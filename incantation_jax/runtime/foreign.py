"""Other people's weights, read a tensor at a time from a folder or from the model hub."""

import atexit
import contextlib
import dataclasses
import functools
import json
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import pydantic

from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import as_path, in_bucket, is_file, local_path
from incantation_jax.runtime import downloads, files, stored, tensor_files

Shape = tuple[int, ...]


class _Index(pydantic.BaseModel):
    weight_map: dict[str, str]


@functools.cache
def _local_copy(path: Path) -> Path | None:
    """Fetches a file from a bucket once, and removes the copy when the process ends."""
    if not is_file(path):
        return None
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(files.fetched(path))


@dataclasses.dataclass(frozen=True)
class Source:
    """A folder, local or in a bucket, or else a repository on the Hugging Face hub."""

    name: str

    @property
    def is_on_hub(self) -> bool:
        return not (in_bucket(self.name) or local_path(self.name).is_dir())

    def size(self, filename: str) -> tuple[int, bool] | None:
        """A file's bytes, and whether it has yet to be fetched. None if there is no such file."""
        if in_bucket(self.name):
            remote: Any = as_path(self.name) / filename
            return (remote.stat().length, True) if is_file(remote) else None
        if not self.is_on_hub:
            return (path.stat().st_size, False) if (path := self.find(filename)) else None
        import huggingface_hub

        try:
            if isinstance(kept := huggingface_hub.try_to_load_from_cache(self.name, filename), str):
                return Path(kept).stat().st_size, False
            url = huggingface_hub.hf_hub_url(self.name, filename)
            return huggingface_hub.get_hf_file_metadata(url).size or 0, True
        except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError):
            return None

    @property
    def cache(self) -> Path:
        """Where its files are fetched to."""
        if not self.is_on_hub:
            return Path(tempfile.gettempdir())
        import huggingface_hub

        return Path(huggingface_hub.constants.HF_HUB_CACHE)

    def shards(self, filename: str) -> list[str]:
        """The files that the index of `filename` lists, if it has one."""
        if (path := self.find(index := f"{filename}.index.json")) is None:
            return []
        listed = sorted(set(stored.parse(_Index, path.read_bytes(), path).weight_map.values()))
        return [str(Path(index).parent / Path(name).name) for name in listed]

    def find(self, filename: str) -> Path | None:
        if in_bucket(self.name):
            return _local_copy(as_path(self.name) / filename)
        if not self.is_on_hub:
            return path if (path := local_path(self.name) / filename).is_file() else None
        import huggingface_hub  # Here, so that a local folder needs no hub client.

        try:
            if isinstance(
                cached := huggingface_hub.try_to_load_from_cache(self.name, filename), str
            ):
                return Path(cached)
            return downloads.from_hub(self.name, filename)
        except (OSError, ValueError, huggingface_hub.errors.EntryNotFoundError):
            return None

    def file(self, filename: str) -> Path:
        if path := self.find(filename):
            return path
        if not self.is_on_hub:
            raise UserError(f"{as_path(self.name) / filename} does not exist.")
        raise UserError(
            f"{self.name} is not a folder, and {filename} could not be fetched from a model of "
            "that name on the Hugging Face hub. Check the name and the network."
        )

    def json(self, filename: str) -> dict[str, Any]:
        path = self.file(filename)
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"{path} is not a JSON object: {error}.") from None


class Readable(Protocol):
    def read(self, name: str) -> np.ndarray: ...

    def rows(self, name: str, indices: Iterable[int]) -> np.ndarray: ...


class Tensors:
    """The tensors of one safetensors file, or of the shards that its index lists."""

    def __init__(self, source: Source, filename: str) -> None:
        self._place = f"{source.name}/{filename}"
        shards = [] if source.find(filename) else source.shards(filename)
        self.paths = list(map(source.file, shards or [filename]))
        listings = {path: tensor_files.listing(path) for path in self.paths}
        self._files = {name: path for path, listing in listings.items() for name in listing}
        self.listing = {name: listings[path][name] for name, path in self._files.items()}

    def check(self, wanted: Mapping[str, Shape], unused: tuple[str, ...] = ()) -> None:
        """Exactly the `wanted` tensors are here, but for those whose names start with `unused`."""
        for name, shape in wanted.items():
            if name not in self.listing:
                raise UserError(f"{self._place} lacks the tensor {name}.")
            if (found := self.listing[name].shape) != shape:
                raise UserError(f"{self._files[name]}: {name} has shape {found}, not {shape}.")
        for name, path in self._files.items():
            if name not in wanted and not name.startswith(unused):
                raise UserError(f"{path} holds {name}, a tensor that this model does not have.")

    def read(self, name: str) -> np.ndarray:
        return tensor_files.read(self._files[name], name)

    def rows(self, name: str, indices: Iterable[int]) -> np.ndarray:
        return tensor_files.read_rows(self._files[name], name, indices)


class Piece(NamedTuple):
    """A PyTorch tensor, and how it becomes one of ours, or one layer of one."""

    name: str
    shape: Shape
    to_ours: Callable[[np.ndarray], np.ndarray]


def torch_piece(module: str, leaf: str, shape: Shape) -> Piece:
    """The piece for a Flax `leaf`. Our kernels are (*window, in, out); theirs (out, in, ...)."""
    if leaf != "kernel":
        return Piece(f"{module}.{'bias' if leaf == 'bias' else 'weight'}", shape, np.asarray)
    theirs = (shape[-1], shape[-2], *shape[:-2])
    return Piece(f"{module}.weight", theirs, lambda tensor: np.moveaxis(tensor, (0, 1), (-1, -2)))


def shapes_of(pieces: Iterable[Piece]) -> dict[str, Shape]:
    return {piece.name: piece.shape for piece in pieces}


def read_tree(tensors: Readable, pieces: Mapping[str, Piece]) -> dict[str, Any]:
    flat = {ours: piece.to_ours(tensors.read(piece.name)) for ours, piece in pieces.items()}
    return tensor_files.nested(flat)
