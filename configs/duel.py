"""The built-in duel, in which blows land. Its model ships in the package.

    python -m incantation_jax.train --config duel

That takes about two hours on two cores of an AMD EPYC. docs/duel.md has the model's figures.
"""

from ml_collections import ConfigDict

from incantation_jax.core.config import load_config
from incantation_jax.worlds.duel.language import WORDINGS


def get_config() -> ConfigDict:
    config = load_config("arena_shipped")
    config.data.update(world="duel", episodes=7000, episode_seconds=6, held_out=0.003)
    config.data.update(extras=0.4, recoloured=0.5, alone=0.05, crowded=0.3, balanced=0.0)
    config.codec.channels = 112
    config.codec.block.update(encoder=192, steps=3500, decoder_steps=2000)
    config.codec.block.update(examples=800_000, steadiness=0.01)
    config.text.wordings = tuple((action, each) for action in WORDINGS for each in WORDINGS[action])
    # A token is a whole column, as wide as a step, so a pose is the same tokens at any place.
    config.model.update(width=256, heads=8, patch=1, patch_height=8)
    config.state.update(observer="learnt", observer_steps=2000)
    config.windows.text_noise = 1.0
    config.mesh.cpu_bf16 = True

    config.teacher.update(steps=9000, batch=64, microbatches=2)
    config.teacher.optimizer.update(rate=5e-3)
    config.ode_init.steps = 200
    config.self_forcing.update(steps=300, frames=10, scored_frames=4, critic_steps=3, ema=0.97)
    config.self_forcing.optimizer.rate = 5e-5
    config.self_forcing.critic_optimizer.rate = 2e-4
    return config
