"""Trees of arrays in safetensors files, read and written a tensor at a time."""

import hashlib
import json
import math
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
from flax import traverse_util

from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import is_file
from incantation_jax.runtime import files

Listing = Mapping[str, jax.ShapeDtypeStruct]

_DTYPES = {
    code: jnp.dtype(name)
    for code, name in dict(
        F32="float32", BF16="bfloat16", F16="float16", I64="int64", I32="int32", U8="uint8"
    ).items()
}
_HASHERS = 4  # Threads. Each holds one layer of one matrix.
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def flat(tree: Mapping[str, Any]) -> dict[str, Any]:
    return dict(traverse_util.flatten_dict(dict(tree), sep="/"))


def nested(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return dict(traverse_util.unflatten_dict(dict(arrays), sep="/"))


def _open(path: Path) -> Any:
    """Opens the file for each tensor, since the pages of one that stays mapped count as ours."""
    if not is_file(path):
        raise UserError(f"{path} does not exist.")
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is cut short, or is not a safetensors file: {error}.") from None


def listing(path: Path) -> Listing:
    """The shape and type of each tensor, from the header alone."""
    file, found = _open(path), {}
    for name in file.offset_keys():
        tensor = file.get_slice(name)
        if tensor.get_dtype() not in _DTYPES:
            raise UserError(f"{path}: {name} is {tensor.get_dtype()}, not F32, BF16 or F16.")
        found[name] = jax.ShapeDtypeStruct(tensor.get_shape(), _DTYPES[tensor.get_dtype()])
    return found


def read(path: Path, name: str) -> np.ndarray:
    return np.asarray(_open(path).get_tensor(name))


def read_rows(path: Path, name: str, indices: Iterable[int]) -> np.ndarray:
    table = _open(path).get_slice(name)
    return np.concatenate([table[index : index + 1] for index in indices])


def load(path: Path) -> dict[str, Any]:
    with files.fetched(path) as here:
        return nested({name: read(here, name) for name in listing(here)})


def digest_of_parts(names: Iterable[str], parts: Callable[[str], Iterable[Any]]) -> str:
    """Digests values alone, so a file and its arrays in memory agree, in any float type."""

    def of_tensor(name: str) -> bytes:
        total = hashlib.sha256(name.encode())
        for part in parts(name):
            total.update(np.ascontiguousarray(part, np.float32).reshape(-1).data)
        return total.digest()

    with ThreadPoolExecutor(_HASHERS) as pool:
        return hashlib.sha256(b"".join(pool.map(of_tensor, sorted(names)))).hexdigest()


def digest_of_tree(tree: Any) -> str:
    leaves = jax.tree.leaves_with_path(tree)
    arrays = {jax.tree_util.keystr(at, simple=True, separator="/"): leaf for at, leaf in leaves}
    return digest_of_parts(arrays, lambda name: [arrays[name]])


def digest_of_file(path: Path) -> str:
    """Stacked layers are read one at a time."""
    tensors = listing(path)

    def parts(name: str) -> Iterable[np.ndarray]:
        if tensors[name].ndim < 3:
            return [read(path, name)]
        return (read_rows(path, name, [row]) for row in range(len(tensors[name])))

    return digest_of_parts(tensors, parts)


def check_shapes(path: Path, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name in sorted(found.keys() | wanted.keys()):
        if name not in found or name not in wanted or found[name].shape != wanted[name].shape:
            raise UserError(f"{path} does not hold this model's weights: they differ at {name}.")


def load_sharded(path: Path, abstract: Mapping[str, Any]) -> dict[str, Any]:
    """Into the types and shardings of `abstract`. A host reads only what its devices hold."""
    with files.fetched(path) as here:
        check_shapes(path, listing(here), flat(abstract))

        def place(name: str, array: jax.ShapeDtypeStruct) -> jax.Array:
            def part(index: Any) -> np.ndarray:
                return np.asarray(_open(here).get_slice(name)[index], array.dtype)

            return jax.make_array_from_callback(array.shape, array.sharding, part)

        return nested({name: place(name, array) for name, array in flat(abstract).items()})


def write(path: Path, tensors: Listing, parts: Callable[[str], Iterable[Any]]) -> None:
    """Writes each tensor from its consecutive `parts`. The library would need them all at once."""
    header, end = {}, 0
    # Widest first, so that every tensor is aligned.
    for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):
        shape, dtype = tensors[name].shape, tensors[name].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with files.staged(path) as draft, draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in header:
            for part in parts(name):
                file.write(
                    np.asarray(part, tensors[name].dtype, order="C").reshape(-1).view(np.uint8).data
                )


def save(path: Path, tree: Mapping[str, Any]) -> None:
    arrays = flat(tree)
    write(path, arrays, lambda name: [arrays[name]])
