"""A small model of your own footage at 256x448, in the latents of the pretrained TAEHV.

    python -m incantation_jax.train --config footage_taehv --manifest captions.jsonl

No codec is fitted, and nothing of Wan is downloaded. Like `footage`, it is large enough to overfit
a clip's first seconds, which checks the data. docs/results.md has its result on one real clip.
"""

from ml_collections import ConfigDict

from incantation_jax.core.config import load_config


def get_config() -> ConfigDict:
    config = load_config("footage")
    config.data.update(height=256, width=448, early_share=0.6)
    config.codec.kind = "taehv"
    # A token holds 192 latent values, so a narrower model could not reproduce it.
    config.model.update(width=256, ffn=768, heads=4, layers=3, patch=2)
    config.context.update(recent=1, cap=8)
    config.windows.shift = 20.0
    config.teacher.update(steps=1000, batch=8)
    config.ode_init.update(steps=50, batch=8)
    config.self_forcing.update(steps=20, batch=2, frames=9, scored_frames=2)
    config.log.sample_seconds = 2
    return config
