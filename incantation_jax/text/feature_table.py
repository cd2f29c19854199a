"""The encoder's features of the training texts. They stay on disk, and are read text by text."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from incantation_jax.core.errors import UserError
from incantation_jax.runtime import stored, tensor_files
from incantation_jax.runtime.tensor_reader import TensorReader
from incantation_jax.text.encoder import Features

_RANKS = {"texts": 1, "features": 2, "lengths": 1, "mean": 1, "scale": 1}
_DTYPE = np.dtype(np.float32)


class Normalization(NamedTuple):
    """The transformer is given (features - mean) / scale."""

    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def create_identity(cls, width: int) -> "Normalization":
        return cls(np.zeros(width, _DTYPE), np.ones(1, _DTYPE))


class _RunningMoments:
    """The mean and variance of each feature, by Chan's pairwise update in float64."""

    def __init__(self, width: int) -> None:
        self._count, self._mean, self._squared_error = 0, np.zeros(width), np.zeros(width)

    def add_tokens(self, tokens: Features) -> None:
        mean = tokens.mean(axis=0, dtype=np.float64)
        delta, weight = mean - self._mean, len(tokens) / (self._count + len(tokens))
        self._squared_error += np.square(tokens - mean).sum(0) + delta**2 * self._count * weight
        self._mean += delta * weight
        self._count += len(tokens)

    def get_normalization(self) -> Normalization:
        scale = np.sqrt(self._squared_error.mean(keepdims=True) / self._count)
        return Normalization(self._mean.astype(_DTYPE), scale.astype(_DTYPE))


def _serialize_texts(texts: Iterable[str]) -> np.ndarray:
    return np.frombuffer(json.dumps(list(texts)).encode(), np.uint8)


def get_feature_bytes(token_count: int, width: int) -> int:
    return token_count * width * _DTYPE.itemsize


def check_ranks(path: Path, tensors: Mapping[str, Any], expected: Mapping[str, int]) -> None:
    if {name: tensor.ndim for name, tensor in tensors.items()} != expected:
        raise UserError(f"{path} is damaged, or is of another text.conditioner.")


def write_table(
    path: Path,
    token_counts: Mapping[str, int],
    features: Iterable[Features],
    width: int,
    normalization: Normalization | None,
) -> None:
    """Streams the `features` of each text in `token_counts` to `path`.

    Without a `normalization`, it stores the one that standardizes these features.
    """
    moments, lengths = _RunningMoments(width), np.array(list(token_counts.values()), np.int64)
    index = {"texts": _serialize_texts(token_counts), "lengths": lengths}
    shapes: dict[str, Sequence[int]] = {
        "features": (int(lengths.sum()), width),
        "mean": (width,),
        "scale": (1,),
    }

    def iter_parts(name: str) -> Iterator[np.ndarray]:
        if name in index:
            yield index[name]
        elif name == "features":
            for tokens in features:
                if normalization is None:
                    moments.add_tokens(tokens)
                yield tokens
        else:  # Tensors of one dtype are written in order of name, so `moments` is complete.
            yield getattr(normalization or moments.get_normalization(), name)

    listing = {name: jax.ShapeDtypeStruct(shape, _DTYPE) for name, shape in shapes.items()}
    listing |= {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in index.items()}
    tensor_files.write(path, listing, iter_parts)


class FeatureTable(Mapping[str, Features]):
    """Maps each text to its float32 features. Only the texts and their offsets are in memory."""

    def __init__(self, path: Path) -> None:
        self._reader = reader = TensorReader(path)
        check_ranks(path, reader.tensors, _RANKS)
        texts = stored.parse(list[str], reader.read_rows("texts").tobytes(), path)
        lengths = reader.read_rows("lengths").astype(int).tolist()
        self.normalization = Normalization(reader.read_rows("mean"), reader.read_rows("scale"))
        self._indices = {text: index for index, text in enumerate(texts)}
        self._offsets = [0, *itertools.accumulate(lengths)]
        expected_shape = self._offsets[-1], len(self.normalization.mean)
        if (
            not len(texts) == len(self._indices) == len(lengths)
            or min(lengths, default=0) < 1
            or reader.tensors["features"].shape != expected_shape
        ):
            raise UserError(f"{path} is damaged: its texts and features disagree.")

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __contains__(self, text: object) -> bool:
        return text in self._indices

    def __getitem__(self, text: str) -> Features:
        index = self._indices[text]
        rows = self._reader.read_rows("features", *self._offsets[index : index + 2])
        return rows.astype(_DTYPE, copy=False)

    def get_token_count(self, text: str) -> int:
        index = self._indices[text]
        return self._offsets[index + 1] - self._offsets[index]

    def _get_small_arrays(self) -> dict[str, np.ndarray]:
        index = {"texts": _serialize_texts(self), "lengths": np.diff(self._offsets)}
        return index | self.normalization._asdict()

    def get_arrays(self) -> dict[str, np.ndarray]:
        """Returns every tensor. Features that are stored in float32 are memory-mapped."""
        features = np.asarray(self._reader.map_tensor("features"), _DTYPE)
        return self._get_small_arrays() | {"features": features}

    def compute_digest(self) -> str:
        """Equals `digest_of_tree(self.get_arrays())`, in constant memory."""
        arrays = self._get_small_arrays()
        return tensor_files.digest_of_parts(
            _RANKS,
            lambda name: [arrays[name]] if name in arrays else self._reader.iter_blocks(name),
        )

    def save(self, path: Path) -> None:
        self._reader.link_or_copy(path)
