"""Trains the block codec's networks: its decoder alone, or that with a learnt encoder."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray, UInt8
from tqdm import tqdm

from incantation_jax.codecs.block_codec import BlockCodec
from incantation_jax.codecs.codec import from_pixels
from incantation_jax.core.clock import FRAMES_PER_LATENT

_LATENT_NOISE = 0.15  # The decoder will read generated latents, which are never exact.
# A free encoder would outgrow that noise in every channel, and detail would drown out the shapes.
_POWER_COST = 4e-4


def _distance(error: Float[Array, "batch block"], knee: float, steadiness: float) -> Array:
    """An error is squared below the `knee`. Flicker never is, so a still backdrop stays still."""
    flicker = jnp.diff(error.reshape(len(error), FRAMES_PER_LATENT, -1), axis=1)
    spatial, temporal = jnp.sqrt(error**2 + knee**2).mean(), jnp.sqrt(flicker**2 + 1e-4).mean()
    return spatial + steadiness * temporal


def _roughened(inputs: Float[Array, "batch inputs"], key: PRNGKeyArray) -> Array:
    noise_key, size_key = jax.random.split(key)
    size = _LATENT_NOISE * jax.random.uniform(size_key, (len(inputs), 1))
    return inputs + size * jax.random.normal(noise_key, inputs.shape)


def _fit(
    codec: BlockCodec,
    names: Sequence[str],
    loss: Callable[..., Array],
    batches: Iterable[Any],
    steps: int,
    rate: float,
    key: PRNGKeyArray,
) -> BlockCodec:
    """Minimises `loss(codec, key, *batch)` over the named networks. The rest stays as it is."""
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 50, steps)
    optimizer = optax.contrib.muon(schedule, consistent_rms=0.2, ns_steps=4)

    def whole(networks: Any) -> BlockCodec:
        return BlockCodec(codec.params | networks, codec.stride)

    @jax.jit
    def update(networks: Any, state: Any, *given: Any) -> Any:
        gradient = jax.grad(lambda each: loss(whole(each), *given))(networks)
        updates, state = optimizer.update(gradient, state, networks)
        return optax.apply_updates(networks, updates), state

    networks = {name: codec.params[name] for name in names}
    state = optimizer.init(networks)
    for step, batch in enumerate(tqdm(batches, "codec", steps, disable=None)):
        # The next batch is read while this one is learnt, and no further one.
        networks, state = update(
            *jax.block_until_ready((networks, state)), jax.random.fold_in(key, step), *batch
        )
    return whole(networks)


def _knee_and_rate(codec: BlockCodec) -> tuple[float, float]:
    """A loss near to L1 keeps edges sharp, but a learnt encoder would give up on small details."""
    return (1.0, 0.003) if "encoder" in codec.params else (0.1, 0.006)


def fit_decoder(
    codec: BlockCodec, batches: Iterable[Any], steps: int, steadiness: float, key: PRNGKeyArray
) -> BlockCodec:
    """A fixed encoder lets a batch be single blocks, each with what the decoder reads for it."""
    knee, rate = _knee_and_rate(codec)

    def loss(codec: BlockCodec, key: PRNGKeyArray, inputs: Array, blocks: Array) -> Array:
        error = codec.restore(_roughened(inputs, key)) - from_pixels(blocks)
        return _distance(error, knee, steadiness)

    return _fit(codec, ["decoder"], loss, batches, steps, rate, key)


def fit_both(
    codec: BlockCodec, batches: Iterable[Any], steps: int, steadiness: float, key: PRNGKeyArray
) -> BlockCodec:
    """A batch has each block's surroundings as pixels, the block itself first."""
    knee, rate = _knee_and_rate(codec)

    def loss(
        codec: BlockCodec,
        key: PRNGKeyArray,
        around: UInt8[Array, "batch places block"],
        is_inside: Array,
    ) -> Array:
        own, others = from_pixels(around[:, :1]), from_pixels(around[:, 1:])
        # The encoder learns from the block itself alone, which saves most of its arithmetic.
        latents = [codec.encoded(own), jax.lax.stop_gradient(codec.encoded(others))]
        inputs = (jnp.concatenate(latents, axis=1) * is_inside[..., None]).reshape(len(own), -1)
        error = codec.restore(_roughened(inputs, key)) - own[:, 0]
        return _distance(error, knee, steadiness) + _POWER_COST * jnp.mean(latents[0] ** 2)

    return _fit(codec, ["encoder", "decoder"], loss, batches, steps, rate, key)
