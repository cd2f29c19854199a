"""Atari Boxing, filmed and then trained on as a user's footage is. It needs the `boxing` extra.

    python -m incantation_jax.train --config boxing

That takes under an hour on two cores of an AMD EPYC, and both boxers then obey in 74% of trials.
"""

from ml_collections import ConfigDict

from incantation_jax.core.config import load_config


def get_config() -> ConfigDict:
    config = load_config("arena")
    config.data.update(world="boxing", episodes=1000, height=72, width=60, early_share=0.2)
    config.codec.update(stride=6, channels=20)
    config.codec.block.update(hidden=256, examples=600_000)
    config.model.patch = 2
    config.text.update(scope="bound")
    config.context.cap = 3
    config.sampling.guidance = 3.0

    config.windows.update(shift=10.0, history_noise=0.5, history_fade=0.05, history_drift=0.0)
    config.teacher.update(steps=10_000, batch=32, prompt_dropout=0.1)
    config.teacher.optimizer.update(rate=4e-3, weight_decay=0.01)
    config.ode_init.steps = 600
    config.ode_init.optimizer.rate = 1e-3
    config.self_forcing.update(steps=400, frames=4, scored_frames=0)
    config.self_forcing.optimizer.rate = 2e-5
    config.evaluation.update(starts=10, seeds=2, long_seconds=0, horizon_seconds=0)
    return config
