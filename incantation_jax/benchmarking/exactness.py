"""Checks the engine against the plain float32 path, on the device at hand."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from incantation_jax.benchmarking import compilation, latency
from incantation_jax.benchmarking.random_model import random_model, random_weight
from incantation_jax.core.settings import Settings
from incantation_jax.method import flow
from incantation_jax.method.backbone import Backbone
from incantation_jax.method.sampler import Student
from incantation_jax.nn import attention, dit
from incantation_jax.nn.block import FRAME_AXIS
from incantation_jax.runtime import sharding, tensor_files
from incantation_jax.streaming.world_model import WorldModel
from incantation_jax.weights import build

TOLERANCE = {"float32": 1e-4, "bf16": 3e-2, "int8": 6e-2, "fp8": 2e-1}


def _plain_weights(config: Settings) -> dit.Params:
    """Draws the weights of `random_model`, stacked, unfused and in float32."""

    def draw(name: str, array: jax.ShapeDtypeStruct) -> Any:
        if not name.startswith("blocks/"):
            return random_weight(name, array)
        return jnp.stack([random_weight(name, array, layer) for layer in range(len(array))])

    arrays = tensor_files.flat(build.abstract_params(config))
    return tensor_files.nested({name: draw(name, array) for name, array in arrays.items()})


@functools.partial(jax.jit, static_argnums=0)
def _plain_pass(
    backbone: Backbone, params: dit.Params, latent: Any, level: Any, cond: Any, past: Any, now: Any
) -> tuple[Any, Any]:
    with jax.default_matmul_precision("float32"):
        text = None if cond is None else backbone.read_text(params, cond)
        return backbone.predict(params, latent, level, text, past, now)


def plain_latents(model: WorldModel) -> list[np.ndarray]:
    """What a `Player` of a `random_model` should make, until its ring has wrapped.

    Each pass stands alone here, and reads a growing list of raw keys.
    """
    student, plain = model.sampler, build.build_backbone(model.config)
    assert isinstance(student, Student)
    run = functools.partial(_plain_pass, plain, _plain_weights(model.config))
    stored, latents = [run(model.opening[None], 0.0, None, None, 0)[1]], []
    levels = flow.sampling_levels(student.steps, student.shift).tolist()
    frames = range(1, plain.context.slots + 4)
    for now, prompt in zip(frames, itertools.cycle(latency.all_prompts(model))):
        window = plain.context.window(now)
        kept = jax.tree.map(lambda *x: jnp.concatenate(x, FRAME_AXIS), *(stored[i] for i in window))
        past = plain.past(kept, jnp.asarray(window), jnp.asarray(now))
        noise, cond = latency.frame_noise(student, 1, now), model.cond(prompt)[None]
        latent = noise[0]
        for level, fresh in zip(levels, noise, strict=True):
            noisy = flow.add_noise(latent, fresh, level)
            latent = flow.denoised(noisy, run(noisy, level, cond, past, now)[0], level)
        stored.append(run(latent, 0.0, None, past, now)[1])
        latents.append(np.asarray(latent))
    return latents


def _error(actual: Any, expected: Any) -> float:
    actual, expected = (np.asarray(x, np.float32) for x in (actual, expected))
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def worst_error(model: WorldModel, expected: list[np.ndarray]) -> float:
    player = latency.Player(model, 1)
    return float(np.max([_error(player.step()["denoise"], latent) for latent in expected]))


def attention_errors(model: WorldModel) -> dict[int, float]:
    """The kernel against plain attention, at each length that a filling ring has.

    The keys past that length are large, so that a kernel which reads any of them fails.
    """
    network, layout, target = model.sampler.backbone.dit, model.sampler.layout, model.target
    rng, heads = np.random.default_rng(0), (network.spec.heads, network.spec.head_dim)
    query, keys, values = (
        rng.standard_normal((1, tokens, *heads), np.float32).astype(target.dtype)
        for tokens in (layout.n + -layout.n % network.tile, layout.capacity, layout.capacity)
    )
    kernel = network.block.attention
    fused = jax.jit(sharding.on_mesh(target.mesh, kernel.__call__) if target.mesh else kernel)
    errors, plain = {}, jax.jit(attention.Attention())
    for length in range(layout.n, layout.n * (layout.slots + 1), layout.n):
        lengths, spare = np.full((1, 1), length, np.int32), np.arange(layout.capacity) >= length
        soiled = (np.where(spare[:, None, None], x.dtype.type(1e4), x) for x in (keys, values))
        with jax.default_matmul_precision("float32"):
            expected = plain(*(x.astype(np.float32) for x in (query, keys, values)), lengths)
        with jax.default_matmul_precision("float32" if target.dtype == jnp.float32 else "default"):
            errors[length] = _error(fused(query, *soiled, lengths), expected)
    return errors


def check_fast_path(config: Settings) -> dict[str, Any]:
    model = random_model(config)
    worst, by_length = worst_error(model, plain_latents(model)), attention_errors(model)
    tolerance = TOLERANCE[model.target.precision]
    kernel_tolerance = TOLERANCE["float32" if model.target.dtype == jnp.float32 else "bf16"]
    return {
        "relative_error": worst,
        "tolerance": tolerance,
        "attention_error_by_key_length": by_length,
        "agrees": worst < tolerance and all(e < kernel_tolerance for e in by_length.values()),
        **compilation.how_it_runs(model, model.engine.traced(1)),
    }
