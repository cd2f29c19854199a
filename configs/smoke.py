"""Every stage on a sliver of the arena, to check an installation. It learns next to nothing.

python -m incantation_jax.train --config smoke

That takes about three minutes on two cores of a 2 GHz Xeon, and obeys no prompt.
"""

from ml_collections import ConfigDict

from incantation_jax.core.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.update(world="arena", episodes=24, episode_seconds=3, height=48, width=96)
    config.codec.update(stride=12, channels=16)
    config.codec.block.update(hidden=64, steps=50, batch=256, examples=8000)
    config.text.update(scope="sentence", tokens=48, standardize=True)
    config.model.update(width=48, ffn=96, heads=2, layers=2, patch=2, time_features=32)
    config.model.update(text_length=48)
    config.context.update(recent=2, cap=3)
    config.sampling.update(teacher_steps=4, guidance=2.0)

    config.teacher.update(steps=40, batch=8)
    config.teacher.optimizer.rate = 2e-3
    config.ode_init.update(steps=10, batch=8)
    config.ode_init.optimizer.rate = 5e-4
    config.self_forcing.update(steps=10, batch=8, frames=5, ema=0.5)
    config.self_forcing.optimizer.rate = 1e-4
    config.self_forcing.critic_optimizer.rate = 1e-4
    config.mesh.min_size = 1024
    config.log.update(every=5, checkpoint_every=20, sample_seconds=1, held_out_windows=16)
    config.evaluation.update(starts=1, seeds=1, long_seconds=2, trials=10)
    config.evaluation.update(trajectories=4, trajectory_seconds=2, horizon_seconds=6, episodes=2)
    return config
