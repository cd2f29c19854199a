import jax.numpy as jnp
import pytest
from gymnasium.utils.env_checker import check_env
from pettingzoo.test import parallel_api_test, parallel_seed_test
from support import arena_model, tiny_config

from incantation_jax import UserError, envs


def ogre_by_parity(frames, entities):
    return {name: name == "Ogre" and frames.sum() % 2 == 1 for name in entities}


@pytest.fixture(scope="module")
def model(encoder):
    return arena_model(
        tiny_config(encoder, text__scope="bound", state__observer=f"{__name__}:ogre_by_parity")
    )


@pytest.mark.parametrize(("observations", "actions"), [("pixels", "indices"), ("latents", "text")])
def test_the_libraries_own_checks_pass(model, observations, actions):
    options = dict(observations=observations, actions=actions, seconds=3, hit_points=2)
    parallel_api_test(envs.parallel_env(model, entities=["Imp", "Ogre", "Witch"], **options), 20)
    parallel_seed_test(lambda: envs.parallel_env(model, **options), 20)
    check_env(envs.gym_env(model, render_mode="rgb_array", **options), skip_render_check=True)


def test_rewards_and_endings_come_from_the_hit_points(model):
    def played(env):
        env.reset(seed=0)
        steps = [env.step(1)]
        while not any(steps[-1][2:4]):
            steps.append(env.step(1))
        with pytest.raises(UserError, match="Call reset"):
            env.step(1)
        return sum(step[1] for step in steps), *steps[-1][2:4]

    assert played(env := envs.gym_env(model, hit_points=3, opponent=lambda *_: "Jump")) == (3, 1, 0)
    assert env.fight.session.prompts[0] == (("Player", "Move left"), ("Ogre", "Jump"))
    assert played(envs.gym_env(model, hit_points=3, entities=["Ogre", "Imp"])) == (-3, 1, 0)
    assert played(envs.gym_env(model, entities=["Witch", "Imp"], seconds=1)) == (0, 0, 1)


def test_rendered_frames_last_as_long_as_the_episode_and_a_jax_scalar_is_an_action(model):
    env = envs.gym_env(model, entities=["Witch", "Imp"], seconds=1, render_mode="rgb_array")
    env.reset(seed=0)
    step_count = 1
    while not env.step(jnp.int32(1))[3]:
        step_count += 1
    assert step_count / env.metadata["render_fps"] == 1


def test_mistakes_are_named(model):
    with pytest.raises(UserError, match="no observer"):
        envs.parallel_env("arena")
    (env := envs.parallel_env(model)).reset()
    for actions, message in (({"Ogre": -1}, "actions 0 to 6"), ({"Imp": 0}, "agent")):
        with pytest.raises(UserError, match=message):
            env.step(actions)
