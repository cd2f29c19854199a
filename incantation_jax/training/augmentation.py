"""Spoils the history and the text of a window, in the ways that a rollout and its user will.

These are all ours. Small models need them, and the paper uses none.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from incantation_jax.core import outside
from incantation_jax.core.settings import Settings
from incantation_jax.method import randomness
from incantation_jax.method.randomness import Keys
from incantation_jax.method.window import Window
from incantation_jax.training.stage import Augmentation

_DEEPEST_DIMMING = 0.85  # Some of a body always remains, to show where it stands.

PerExample = Float[Array, "batch 1 1 1 1"]


def _draws(keys: Keys, count: int) -> list[PerExample]:
    return [randomness.uniform(k).reshape(-1, 1, 1, 1, 1) for k in randomness.split(keys, count)]


def _band(window: Window, centre: PerExample, reach: PerExample) -> Bool[Array, "batch 1 1 w 1"]:
    width = window.history.shape[3]
    columns = (0.5 + jnp.arange(width)[:, None]) / width
    return jnp.abs(columns - centre) < 0.1 + 0.2 * reach


def roughen_history(window: Window, most: float, keys: Keys) -> Window:
    """Adds noise of a deviation up to `most` to the history, as generated frames will have."""
    size_keys, noise_keys = randomness.split(keys, 2)
    size = most * randomness.uniform(size_keys).reshape(-1, 1, 1, 1, 1)
    noise = size * randomness.normal(noise_keys, window.history.shape[1:])
    return window._replace(history=window.history + noise)


def fade_history(window: Window, share: float, keys: Keys) -> Window:
    """In a `share` of examples, blends a band of the history's columns towards the sink.

    Whoever stood there fades or vanishes, as can happen in a rollout. A model that has met only
    true histories never brings them back.
    """
    chosen, centre, reach, depth = _draws(keys, 4)
    blend = ((chosen < share) & _band(window, centre, reach)) * jnp.minimum(1, 0.3 + 1.2 * depth)
    history = window.history
    return window._replace(history=history + blend * (history[:, :1] - history))


def _row_medians(x: Float[Array, "batch frames h w c"]) -> Float[Array, "batch frames h 1 c"]:
    """Counts ranks, since sorting took a tenth of a small model's step on a CPU."""
    width = x.shape[3]
    ranks = sum(column <= x for column in jnp.split(x, width, axis=3))
    low, high = (
        jnp.where(ranks > place, x, jnp.inf).min(axis=3, keepdims=True)
        for place in ((width - 1) // 2, width // 2)
    )
    return (low + high) / 2


def drift_history(window: Window, share: float, keys: Keys) -> Window:
    """In a `share` of examples, tints what stands out in the recent frames, and dims a band of it.

    A model that is unsure of a body draws it so. Unlike noise this does not average out, and the
    model must go back to the sink for the body's looks.
    """
    draw_keys, mix_keys, blur_keys = randomness.split(keys, 3)
    chosen, centre, reach, depth, size = _draws(draw_keys, 5)
    recent, channels = window.history[:, 1:], window.history.shape[-1]
    figures = recent - _row_medians(recent)
    mix = randomness.normal(mix_keys, (channels, channels)) / channels**0.5
    tint = size * jnp.einsum("bfhwc,bcd->bfhwd", figures, mix)
    blur = 0.25 * randomness.normal(blur_keys, (1, 1, 1, channels))
    lost = _band(window, centre, 2 * reach) * jnp.clip(depth + blur, 0, _DEEPEST_DIMMING)
    drifted = recent + (chosen < share) * ((1 - lost) * tint - lost * figures)
    return window._replace(history=window.history.at[:, 1:].set(drifted))


def slide_sink(window: Window, share: float, keys: Keys) -> Window:
    """In a `share` of examples, slides the sink sideways, and wraps it round.

    A model must then find each body there by its looks. Otherwise it takes the left one for the
    left one, a rule that has no answer for a third.
    """
    chosen, distance = map(randomness.uniform, randomness.split(keys, 2))
    sinks = window.history[:, 0]
    # The first target has no other frame to show where anyone stands.
    columns = ((chosen < share) & (window.now > 1)) * (distance * sinks.shape[2]).astype(jnp.int32)
    slid = jax.vmap(functools.partial(jnp.roll, axis=1))(sinks, columns)
    return window._replace(history=window.history.at[:, 0].set(slid))


def roughen_text(window: Window, most: float, keys: Keys) -> Window:
    """Adds noise of a deviation up to `most`, so that what lies near a phrase acts as it does."""
    size_keys, noise_keys = randomness.split(keys, 2)
    size = most * randomness.uniform(size_keys).reshape(-1, 1, 1)
    cond, is_text = window.cond, window.cond.any(axis=-1, keepdims=True)
    noise = is_text * size * randomness.normal(noise_keys, cond.shape[1:])
    return window._replace(cond=cond + noise)


def _on_stream(change: Callable[..., Window], stream: int, *amount: float) -> Augmentation:
    """Each draws from a random stream of its own, so that adding one changes no other."""
    return lambda window, keys: change(window, *amount, randomness.fold_in(keys, stream))


def augmentations(config: Settings) -> list[Augmentation]:
    """Lists those that the settings ask for, in order. The paper's recipe has none."""
    asked = config.windows
    built_in = (
        # No phrase lies near an index, and the noise would drown a one-hot token.
        (roughen_text, 5, asked.text_noise * (not config.text.conditioner.startswith("action_id"))),
        (fade_history, 0, asked.history_fade),
        (slide_sink, 6, asked.sink_slide),
        (drift_history, 7, asked.history_drift),
        (roughen_history, 1, asked.history_noise),
    )
    others = [outside.load(n, "windows.augmentations", Augmentation) for n in asked.augmentations]
    return [
        *(_on_stream(*each) for each in built_in if each[-1]),
        *(_on_stream(change, stream) for stream, change in enumerate(others, 8)),
    ]
