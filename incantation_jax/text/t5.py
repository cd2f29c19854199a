"""The encoder of the T5 family in Flax: T5, Sentence-T5, flan-T5 and umT5."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from incantation_jax.core.errors import UserError
from incantation_jax.nn import attention
from incantation_jax.runtime import memory, tensor_files
from incantation_jax.runtime.foreign import (
    Piece,
    Readable,
    Shape,
    Source,
    Tensors,
    read_tree,
    shapes_of,
    torch_piece,
)


@dataclasses.dataclass(frozen=True)
class T5Spec:
    vocabulary: int
    width: int
    ffn: int
    heads: int
    head_dim: int
    layers: int
    buckets: int
    max_distance: int
    epsilon: float
    shared_bias: bool  # flan-T5's layers share one position bias; umT5's have one each.
    gated: bool = True  # By GELU. The first T5 has a plain ReLU.
    embedding: str = "shared.weight"

    @classmethod
    def read(cls, source: Source, subfolder: str = "") -> "T5Spec":
        config = source.json(filename := f"{subfolder}config.json")
        family, activation = config.get("model_type"), config.get("feed_forward_proj")
        if family not in ("t5", "mt5", "umt5") or activation not in ("gated-gelu", "relu"):
            raise UserError(
                f"{source.name} is not a T5 encoder, such as flan-T5 or umT5: "
                f"its {filename} has model_type {family!r} and feed_forward_proj {activation!r}."
            )
        sizes = ("vocab_size", "d_model", "d_ff", "num_heads", "d_kv", "num_layers")
        if missing := [name for name in sizes if name not in config]:
            raise UserError(f"{source.file(filename)} lacks {missing[0]}.")
        return cls(
            *(config[name] for name in sizes),  # type: ignore[misc]
            buckets=config.get("relative_attention_num_buckets", 32),
            max_distance=config.get("relative_attention_max_distance", 128),
            epsilon=config.get("layer_norm_epsilon", 1e-6),
            shared_bias=family != "umt5",
            gated=activation != "relu",
        )


UMT5_XXL = T5Spec(256_384, 4096, 10_240, 64, 64, 24, 32, 128, 1e-6, shared_bias=False)


def _distance_buckets(length: int, spec: T5Spec) -> Int[np.ndarray, "queries keys"]:
    """Half the buckets look each way: near distances have one each, and far ones share."""
    offset = np.arange(length) - np.arange(length)[:, None]
    distance, half = np.abs(offset), spec.buckets // 2
    exact = half // 2
    growth = np.log2(np.maximum(distance, 1) / exact) / math.log2(spec.max_distance / exact)
    far = np.minimum(exact + (growth * (half - exact)).astype(int), half - 1)
    return half * (offset > 0) + np.where(distance < exact, distance, far)


class _Layer(nn.Module):
    spec: T5Spec

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch tokens width"], lengths: Int[Array, " batch"]
    ) -> Array:
        spec = self.spec
        dense = functools.partial(nn.Dense, use_bias=False, dtype=jnp.float32)
        table = self.param("position_bias", nn.initializers.zeros, (spec.buckets, spec.heads))
        bias = table[_distance_buckets(x.shape[1], spec)].transpose(2, 0, 1).astype(jnp.float32)
        bias += jnp.where(jnp.arange(x.shape[1]) < lengths[:, None, None, None], 0, -jnp.inf)

        normed = nn.RMSNorm(spec.epsilon, name="attention_norm")(x)
        query, key, value = (
            dense(spec.heads * spec.head_dim, name=name)(normed).reshape(
                *x.shape[:2], spec.heads, -1
            )
            for name in ("query", "key", "value")
        )
        # T5 does not scale its logits, so this undoes the scaling in `attend`.
        mixed = attention.attend(query * spec.head_dim**0.5, key, value, bias)
        x += dense(spec.width, name="out")(mixed.reshape(*x.shape[:2], -1))

        normed = nn.RMSNorm(spec.epsilon, name="ffn_norm")(x)
        if spec.gated:
            gate, up = (dense(spec.ffn, name=name)(normed) for name in ("gate", "up"))
            hidden = nn.gelu(gate) * up
        else:
            hidden = nn.relu(dense(spec.ffn, name="ungated")(normed))
        return x + dense(spec.width, name="down")(hidden)


_LAYER_TENSORS = {
    "position_bias": "0.SelfAttention.relative_attention_bias",
    "attention_norm": "0.layer_norm",
    "query": "0.SelfAttention.q",
    "key": "0.SelfAttention.k",
    "value": "0.SelfAttention.v",
    "out": "0.SelfAttention.o",
    "ffn_norm": "1.layer_norm",
    "gate": "1.DenseReluDense.wi_0",
    "up": "1.DenseReluDense.wi_1",
    "ungated": "1.DenseReluDense.wi",
    "down": "1.DenseReluDense.wo",
}
_FINAL_NORM = "encoder.final_layer_norm.weight"
_TIED_EMBEDDING = "encoder.embed_tokens.weight"  # A file holds this, `shared`, or both.
_UNUSED = ("decoder.", "lm_head.", _TIED_EMBEDDING)
_EMBEDDING_CHUNK_ROWS = 4096


@functools.cache
def _layer_shapes(spec: T5Spec) -> dict[str, Shape]:
    x, lengths = jnp.zeros((1, 1, spec.width)), jnp.ones(1, jnp.int32)
    abstract = jax.eval_shape(_Layer(spec).init, jax.random.key(0), x, lengths)["params"]
    return {name: array.shape for name, array in tensor_files.flat(abstract).items()}


def _layer_pieces(spec: T5Spec, index: int) -> dict[str, Piece]:
    pieces = {}
    for ours, shape in _layer_shapes(spec).items():
        module, _, leaf = ours.partition("/")
        block = 0 if spec.shared_bias and module == "position_bias" else index
        pieces[ours] = torch_piece(
            f"encoder.block.{block}.layer.{_LAYER_TENSORS[module]}", leaf, shape
        )
    return pieces


def tensor_shapes(spec: T5Spec) -> dict[str, Shape]:
    """The encoder's tensors, in the layout of transformers."""
    layers = (piece for i in range(spec.layers) for piece in _layer_pieces(spec, i).values())
    return {
        spec.embedding: (spec.vocabulary, spec.width),
        **shapes_of(layers),
        _FINAL_NORM: (spec.width,),
    }


def parameter_count(spec: T5Spec) -> int:
    return sum(map(math.prod, tensor_shapes(spec).values()))


@functools.partial(jax.jit, static_argnums=0)
def _apply_layer(spec: T5Spec, params: dict[str, Any], x: Array, lengths: Array) -> Any:
    # Left alone, an accelerator would round the operands of a float32 product.
    with jax.default_matmul_precision("float32"):
        return _Layer(spec).apply({"params": params}, x, lengths)


def open_files(source: Source, subfolder: str = "") -> tuple[T5Spec, Tensors]:
    """An encoder's sizes and its tensors, checked against each other."""
    spec = T5Spec.read(source, subfolder)
    tensors = Tensors(source, f"{subfolder}model.safetensors")
    if spec.embedding not in tensors.listing and _TIED_EMBEDDING in tensors.listing:
        spec = dataclasses.replace(spec, embedding=_TIED_EMBEDDING)
    tensors.check(tensor_shapes(spec), _UNUSED)
    return spec, tensors


def write_16_bit_weights(path: Path, spec: T5Spec, tensors: Tensors) -> None:
    """Writes the encoder's tensors to one file, rounding those in float32 to bfloat16."""
    listing = {name: tensors.listing[name] for name in tensor_shapes(spec)}
    for name, array in listing.items():
        if array.dtype == jnp.float32:
            listing[name] = array.update(dtype=jnp.bfloat16)

    def read_chunks(name: str) -> Iterator[np.ndarray]:
        if name != spec.embedding:
            yield tensors.read(name)
            return
        # umT5's embedding is 4.2 GB in float32, 25 times its next largest tensor.
        for start in range(0, spec.vocabulary, _EMBEDDING_CHUNK_ROWS):
            yield tensors.rows(name, range(spec.vocabulary)[start : start + _EMBEDDING_CHUNK_ROWS])

    tensor_files.write(path, listing, read_chunks)


class T5Encoder:
    """Stays on the device if there is room, and else is read from disk a layer at a time."""

    def __init__(self, spec: T5Spec, tensors: Readable) -> None:
        self.spec, self.tensors = spec, tensors
        self.resident: bool | None = None  # It is known once the first layer has been read.
        self._layers: dict[int, dict[str, Any]] = {}

    def _layer(self, index: int) -> dict[str, Any]:
        if index in self._layers:
            return self._layers[index]
        stored = read_tree(self.tensors, _layer_pieces(self.spec, index))
        if self.resident is None:
            # The other half is left to sessions. Embeddings are read from the file in any case.
            size = self.spec.layers * memory.tree_bytes(stored)
            self.resident = 2 * size <= memory.free_bytes()
        params: dict[str, Any] = jax.device_put(stored)
        if self.resident:
            self._layers[index] = params
        return params

    def __call__(
        self, ids: Int[np.ndarray, "groups batch tokens"], lengths: Int[np.ndarray, "groups batch"]
    ) -> Float[np.ndarray, "groups batch tokens width"]:
        """All the groups pass each layer while it is loaded."""
        used, places = np.unique(ids, return_inverse=True)
        table = self.tensors.rows(self.spec.embedding, used.tolist()).astype(np.float32)
        groups = list(table[places])
        for index in range(self.spec.layers):
            params = self._layer(index)
            groups = [
                _apply_layer(self.spec, params, *pair) for pair in zip(groups, lengths, strict=True)
            ]
            if not self.resident:  # Or the layers that are queued would all be held at once.
                jax.block_until_ready(groups)
        x, scale = np.stack(groups), self.tensors.read(_FINAL_NORM).astype(np.float32)
        return x / np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + self.spec.epsilon) * scale
