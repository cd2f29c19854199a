import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from incantation_jax.method import dmd, flow, randomness
from incantation_jax.training import optimizers

KEY = jax.random.key(3)
KEYS = randomness.for_each(KEY, 4)


@pytest.mark.slow
def test_distribution_matching_recovers_both_modes_and_the_spread_of_a_mixture():
    modes, spread = jnp.array([-1.0, 1.0]), 0.25
    network = nn.Sequential([nn.Dense(32), nn.silu, nn.Dense(32), nn.silu, nn.Dense(1)])

    def teacher(noisy, level):
        s = level[:, None]
        variance, offset = ((1 - s) * spread) ** 2 + s**2, noisy - (1 - s) * modes
        share = jax.nn.softmax(-(offset**2) / (2 * variance))
        return (share * (modes + (1 - s) * spread**2 / variance * offset)).sum(-1, keepdims=True)

    def generate(params, key, count=256):
        noise = jax.random.normal(key, (count, 1))
        return 0.3 * noise + network.apply(params, noise)

    def critic_velocity(params, noisy, level):
        return network.apply(params, 3 * jnp.hstack([noisy, level[:, None]]))

    def noised(sample, key):
        level_key, noise_key = jax.random.split(key)
        level, noise = (
            dmd.scoring_levels(jax.random.uniform(level_key, (256,)), 1.0),
            jax.random.normal(noise_key, sample.shape),
        )
        return flow.add_noise(sample, noise, level), level, noise

    def critic_loss(critic, student, key):
        sample = generate(student, jax.random.fold_in(key, 0))
        noisy, level, noise = noised(sample, jax.random.fold_in(key, 1))
        return jnp.mean((critic_velocity(critic, noisy, level) - (noise - sample)) ** 2)

    def student_loss(student, critic, key):
        sample = generate(student, jax.random.fold_in(key, 0))
        noisy, level, _ = noised(sample, jax.random.fold_in(key, 1))
        fake = flow.denoised(noisy, critic_velocity(critic, noisy, level), level)
        # One row stands for a frame, whose many values share a scale.
        gradient = dmd.direction(sample.T, fake.T, teacher(noisy, level).T).T
        return dmd.surrogate_loss(sample, gradient)

    slow, fast = (
        optax.adam(optax.cosine_decay_schedule(r, n)) for r, n in ((3e-3, 1500), (1e-2, 7500))
    )

    def cycle(learners, key):
        student, critic = learners

        def teach(critic, key):
            return optimizers.descend(
                fast, critic, jax.grad(critic_loss)(critic.params, student.params, key)
            ), None

        keys = jax.random.split(key, 6)
        critic, _ = jax.lax.scan(teach, critic, keys[1:])
        gradient = jax.grad(student_loss)(student.params, critic.params, keys[0])
        return (optimizers.descend(slow, student, gradient), critic), None

    learners = tuple(
        optimizers.new_learner(optimizer, network.init(KEY, jnp.zeros((1, inputs))))
        for optimizer, inputs in ((slow, 1), (fast, 2))
    )
    (student, _), _ = jax.lax.scan(cycle, learners, jax.random.split(KEY, 1500))
    samples = np.asarray(generate(student.params, jax.random.key(9), 20_000))
    assert np.mean(samples > 0) == pytest.approx(0.5, abs=0.08)
    assert np.abs(samples).mean() == pytest.approx(1.0, abs=0.08)
    assert np.abs(samples).std() == pytest.approx(spread, abs=0.08)
