"""Trains the learnt observer on true fights, as the codec gives them back from noisy latents."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

from incantation_jax import worlds
from incantation_jax.codecs.codec import Codec, decode_clips, encode_stream
from incantation_jax.core.clock import FRAMES_PER_LATENT
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings
from incantation_jax.media.timeline import Frames
from incantation_jax.nn import hit_reader

_LATENTS, _BATCH, _RATE = 32, 64, 3e-3
_STEPS_AN_EPISODE = 4
_LATENT_NOISE = 0.5  # The most. It will read generated frames, which are rougher than true ones.
_MISSES_KEPT = 0.25  # Of the latent frames without a hit, which are most of them.
_ABSENT, _COST_A_PIXEL = -1.0, 0.01


def fight_of(config: Settings) -> worlds.Fight:
    if not (config.data.world and worlds.is_fight(world := worlds.load_world(config.data.world))):
        raise UserError(
            "state.observer = learnt needs a data.world whose blows land, such as duel."
        )
    return world


def _examples(
    world: worlds.Fight, codec: Codec, rng: np.random.Generator
) -> Iterator[list[tuple[Frames, list[bool], list[float]]]]:
    """Yields some of each episode's latent frames, with who is hit in each, and who is where."""
    for script, frames in world.episodes(_LATENTS, rng):
        read, places = world.judge(frames[1:], list(script)), world.places(frames[1:], list(script))
        latents = np.stack(list(encode_stream(codec, frames)))
        latents += rng.uniform(0, _LATENT_NOISE) * rng.standard_normal(latents.shape, np.float32)
        groups = decode_clips(codec, latents[None])[0, 1:]
        kept = []
        for k, group in enumerate(groups.reshape(-1, FRAMES_PER_LATENT, *groups.shape[1:])):
            hits = [name in read and read[name][k] == worlds.HIT for name in world.repertoires]
            if any(hits) or rng.random() < _MISSES_KEPT:
                xs = [places[k].get(name, _ABSENT) for name in world.repertoires]
                kept.append((group.copy(), hits, xs))
        yield kept


def fit_observer(config: Settings, codec: Codec) -> dict[str, Any]:
    world, steps = fight_of(config), config.state.observer_steps
    rng = np.random.default_rng([config.seed, 0, 1, 1])
    episodes = itertools.islice(_examples(world, codec, rng), 1 + steps // _STEPS_AN_EPISODE)
    frames, hits, xs = map(np.array, zip(*itertools.chain(*episodes), strict=True))
    optimizer = optax.adamw(optax.cosine_decay_schedule(_RATE, steps), weight_decay=0.05)

    def loss(params: Any, frames: jax.Array, hits: jax.Array, xs: jax.Array) -> Any:
        seen = hit_reader.read(params, frames)
        astray = (xs != _ABSENT) * abs(seen.x - xs)
        return (optax.sigmoid_binary_cross_entropy(seen.hit, hits) + _COST_A_PIXEL * astray).mean()

    @jax.jit
    def update(params: Any, state: Any, *batch: jax.Array) -> Any:
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    params = hit_reader.init(jax.random.key(config.seed), len(world.repertoires))
    state = optimizer.init(params)
    for _ in tqdm(range(steps), "observer", disable=None):
        rows = rng.integers(len(frames), size=_BATCH)
        batch = frames[rows], hits[rows], xs[rows]
        params, state = update(*jax.block_until_ready((params, state)), *batch)
    return params
