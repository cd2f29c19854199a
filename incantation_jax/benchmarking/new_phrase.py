"""Times the text encoder on a phrase that no table holds."""

import dataclasses
import time
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from incantation_jax.core.settings import Settings
from incantation_jax.text import t5

_FLAN_T5_SMALL = t5.T5Spec(32_128, 512, 1024, 6, 64, 8, 32, 128, 1e-6, shared_bias=True)


class _RandomTensors:
    """Stands for an encoder's files once the system has them in memory."""

    def __init__(self, spec: t5.T5Spec, dtype: DTypeLike) -> None:
        self._shapes, self._width = t5.tensor_shapes(spec), spec.width
        values = np.random.default_rng(0).standard_normal(spec.width * spec.ffn, np.float32)
        self._values = (values / spec.width**0.5).astype(dtype)

    def read(self, name: str) -> np.ndarray:
        shape = self._shapes[name]
        return self._values[: np.prod(shape)].reshape(shape).copy()

    def rows(self, name: str, indices: Iterable[int]) -> np.ndarray:
        return self._values.reshape(-1, self._width)[list(indices)]


def time_new_phrase(config: Settings) -> dict[str, float | str]:
    """The encoder is umT5-XXL if the model's text is as wide, and else of flan-T5-small's size."""
    if config.model.text_dim == t5.UMT5_XXL.width:
        name, spec, dtype = "umT5-XXL", t5.UMT5_XXL, jnp.bfloat16
    else:
        spec = dataclasses.replace(_FLAN_T5_SMALL, width=config.model.text_dim)
        name, dtype = "flan-T5-small", jnp.float32
    encoder, tokens = t5.T5Encoder(spec, _RandomTensors(spec, dtype)), config.text.tokens
    durations: list[float] = []
    while len(durations) < (6 if encoder.resident else 2):
        ids = len(durations) + np.arange(tokens).reshape(1, 1, -1) % 20
        began = time.perf_counter()
        encoder(ids, np.full((1, 1), tokens, np.int32))
        durations.append(time.perf_counter() - began)
    milliseconds = 1000 * float(np.median(durations[1:]))  # The first loads and compiles.
    return {"encoder": name, "ms": milliseconds, "stays_on_device": bool(encoder.resident)}
