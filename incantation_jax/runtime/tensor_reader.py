"""Random access to the rows of a safetensors file that is too large to load."""

import contextlib
import json
import math
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from incantation_jax.core.errors import UserError
from incantation_jax.runtime import files, tensor_files

_BLOCK_BYTES = 2**23
_HEADER_LENGTH_BYTES = 8


class TensorReader:
    """A thread-safe reader that outlives the removal or the atomic replacement of its file.

    It uses `pread` and not a memory map, whose pages would count as resident memory, and whose
    I/O errors would end the process with SIGBUS.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with files.fetched(path) as local_path:
            self.tensors = tensor_files.listing(local_path)  # This validates the header.
            self._descriptor = os.open(local_path, os.O_RDONLY)
            self._local_path = local_path.absolute()
        weakref.finalize(self, os.close, self._descriptor)
        self._file_size = os.fstat(self._descriptor).st_size
        header_length = int.from_bytes(self._read_bytes(0, _HEADER_LENGTH_BYTES), "little")
        header = json.loads(self._read_bytes(_HEADER_LENGTH_BYTES, header_length))
        self._offsets: dict[str, int] = {
            name: _HEADER_LENGTH_BYTES + header_length + header[name]["data_offsets"][0]
            for name in self.tensors
        }

    def _read_bytes(self, offset: int, byte_count: int) -> bytes:
        data = os.pread(self._descriptor, byte_count, offset)
        if len(data) != byte_count:
            raise UserError(f"{self.path} was truncated while it was in use.")
        return data

    def _get_row_bytes(self, name: str) -> int:
        tensor = self.tensors[name]
        return int(math.prod(tensor.shape[1:]) * tensor.dtype.itemsize)

    def read_rows(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns rows `start` to `stop` of the tensor `name`, read-only."""
        tensor, row_bytes = self.tensors[name], self._get_row_bytes(name)
        row_count = min(len(tensor), len(tensor) if stop is None else stop) - start
        data = self._read_bytes(self._offsets[name] + start * row_bytes, row_count * row_bytes)
        return np.frombuffer(data, tensor.dtype).reshape(row_count, *tensor.shape[1:])

    def iter_blocks(self, name: str) -> Iterator[np.ndarray]:
        """Yields all rows of the tensor `name`, in consecutive blocks of bounded size."""
        block_rows = max(1, _BLOCK_BYTES // self._get_row_bytes(name))
        for start in range(0, len(self.tensors[name]), block_rows):
            yield self.read_rows(name, start, start + block_rows)

    def map_tensor(self, name: str) -> np.ndarray:
        """Returns a read-only memory map of the tensor `name`."""
        tensor = self.tensors[name]
        with os.fdopen(self._descriptor, "rb", closefd=False) as file:
            return np.memmap(file, tensor.dtype, "r", self._offsets[name], tensor.shape)

    def _try_hard_link(self, destination: Path) -> bool:
        with contextlib.suppress(OSError):
            destination.hardlink_to(self._local_path.resolve())
            if os.path.samestat(destination.stat(), os.fstat(self._descriptor)):
                return True
            destination.unlink()  # Another file has replaced the one that is open.
        return False

    def link_or_copy(self, destination: Path) -> None:
        """Saves the file as a hard link, or as a copy where the file system allows no link."""
        with files.staged(destination) as temporary_path:
            if not self._try_hard_link(temporary_path):
                with temporary_path.open("wb") as file:
                    for offset in range(0, self._file_size, _BLOCK_BYTES):
                        byte_count = min(_BLOCK_BYTES, self._file_size - offset)
                        file.write(self._read_bytes(offset, byte_count))
