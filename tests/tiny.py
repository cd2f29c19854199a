"""The smallest config that meets every code path. Tests set its text encoder."""

from incantation_jax.core.config import load_config


def get_config():
    config = load_config("smoke")
    config.data.update(episodes=6, episode_seconds=2)
    config.codec.update(channels=4)
    config.codec.block.update(hidden=16, steps=5, batch=64, examples=1000)
    config.text.update(tokens=96)
    config.model.update(width=24, ffn=32, heads=2, text_dim=16, text_length=128)
    config.sampling.update(teacher_steps=2)
    config.teacher.update(steps=7)
    config.ode_init.update(steps=2)
    config.self_forcing.update(steps=6, frames=4, critic_steps=3)
    config.mesh.min_size = 16
    config.log.update(every=1, checkpoint_every=2, sample_every=0)
    config.evaluation.update(long_seconds=1)
    return config
