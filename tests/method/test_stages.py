import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, normal, random_params, slow

from incantation_jax.core.config import settings_of
from incantation_jax.data.examples import Opening
from incantation_jax.method import flow, randomness
from incantation_jax.method import sampler as samplers
from incantation_jax.method.window import Window
from incantation_jax.training import augmentation, optimizers
from incantation_jax.training.phases import phases
from incantation_jax.weights import build

KEY = jax.random.key(3)
KEYS = randomness.for_each(KEY, 4)
OPENING = Opening(normal(0, 4, 4, 8, 4), normal(1, 4, 7, 5, 16))


def window(now=5):
    frames = np.tile(np.minimum([0, max(1, now - 2), max(2, now - 1)], now - 1), (2, 1))
    return Window(
        normal(0, 2, 3, 4, 8, 4),
        frames,
        np.full(2, now),
        normal(1, 2, 4, 8, 4),
        normal(2, 2, 5, 16),
    )


def built(config, name):
    (stage,) = (phase.build() for phase in phases(settings_of(config)) if phase.name == name)
    return stage


def student_gradient(stage):
    return jax.jit(functools.partial(stage.over_frames, stage.method.student_loss))


def self_forcing(config):
    config.self_forcing.frames = 7
    return built(config, "self_forcing")


def test_the_training_rollout_is_the_users_and_replay_repeats_its_exit_step(config):
    training, params = self_forcing(config), random_params(config)
    episode = jax.jit(training.method.roll_out)(params, *OPENING, KEYS)
    sampler = build.build_student(config, build.build_backbone(config))
    ring = sampler.start(params, OPENING.first)
    assert_close(
        episode.latents[:, 1:], samplers.rollout(sampler, params, ring, OPENING.conds, KEY)[1]
    )
    assert len(set(episode.exit_level.tolist())) == 2
    replay = jax.jit(training.method.replay)
    for now in range(1, 8):
        assert_close(
            replay(params, episode, jnp.full(4, now)), episode.exit_denoised[:, now - 1], 1e-3
        )


@pytest.mark.slow
def test_gradients_agree_with_and_without_rematerialisation_past_the_window(config):
    student, critic, teacher = (random_params(config, seed) for seed in range(3))
    episode = jax.jit(self_forcing(config).method.roll_out)(student, *OPENING, KEYS)
    gradients = []
    for config.model.remat in ("none", "full"):
        gradient = student_gradient(self_forcing(config))
        gradients.append(gradient(student, critic, teacher, episode, keys=KEYS)[1])
    assert optax.tree.norm(gradients[0]) > 1e-2
    assert_close(*gradients)


def test_the_student_has_no_gradient_when_the_critic_equals_the_teacher(config):
    config.sampling.guidance = 1.0
    training, student, teacher = (
        self_forcing(config),
        random_params(config),
        random_params(config, 1),
    )
    episode = jax.jit(training.method.roll_out)(student, *OPENING, KEYS)
    loss, gradient = student_gradient(training)(student, teacher, teacher, episode, keys=KEYS)
    assert loss == 0
    assert optax.tree.norm(gradient) == 0


def test_the_critic_learns_on_every_step_and_the_student_once_a_cycle(config):
    config.self_forcing.scored_frames = 2
    training, teacher = self_forcing(config), random_params(config, 1)
    state, moves = training.init(random_params(config), teacher), []
    for step in range(1, 7):
        after, _ = jax.jit(training.update_at(step))(state, teacher, OPENING, KEY)
        pairs = zip(state[:3], after[:3], strict=True)
        moves.append([bool(optax.tree.norm(optax.tree.sub(a, b)) > 0) for a, b in pairs])
        state = after
    assert moves == [[False, True, False], [False, True, False], [True, True, True]] * 2


def test_the_critic_learns_the_same_with_the_student_as_without(config):
    config.self_forcing.scored_frames = 2
    training, teacher = self_forcing(config), random_params(config, 1)
    given = training.init(random_params(config), teacher), teacher, OPENING, KEY
    alone, both = (jax.jit(each)(*given) for each in (training.update_critic, training.update))
    assert_close(alone[0].critic, both[0].critic)
    assert alone[1]["critic_loss"] == pytest.approx(both[1]["critic_loss"])


def test_the_levels_of_a_targets_noisings_are_spread_over_all_levels(config):
    config.teacher.noisings, config.windows.shift = 4, 1.0
    training, seen = built(config, "teacher"), []
    training.error = lambda params, teacher, sample: seen.append(sample) or sample.velocity
    training.loss({}, None, window(), KEYS[:2])
    (sample,) = seen
    assert (4 * sample.level).astype(int).tolist() == [0, 1, 2, 3] * 2
    clean = flow.denoised(sample.window.target, sample.velocity, sample.level)
    assert_close(clean, window().target.repeat(4, axis=0))


def test_a_step_at_the_critics_rate_moves_weights_of_size_one(config):
    config.self_forcing.critic_optimizer.rate = 4e-7
    optimizer = optimizers.make_optimizer(config.self_forcing.critic_optimizer, 10)
    ones = optax.tree.ones_like(random_params(config))
    moved = optimizers.descend(
        optimizer, optimizers.new_learner(optimizer, ones), random_params(config)
    )
    assert all(
        leaf.dtype == jnp.float32 and (leaf != 1).all() for leaf in jax.tree.leaves(moved.params)
    )


@pytest.mark.parametrize(
    "asked",
    [
        {},
        *({name: 1.0} for name in ("history_noise", "history_fade", "history_drift", "sink_slide")),
    ],
)
def test_history_is_the_data_unless_augmentation_is_asked_for(config, asked):
    config.windows.update(asked)
    training, seen = built(config, "teacher"), []
    training.error = lambda params, teacher, sample: seen.append(sample) or sample.velocity
    training.loss({}, None, window(), KEYS[:2])
    (sample,) = seen
    assert np.array_equal(sample.window.history, window().history) == (not asked)
    assert_close(
        flow.denoised(sample.window.target, sample.velocity, sample.level), window().target
    )
    noise = sample.velocity + window().target
    assert sample.level[0] != sample.level[1]
    assert np.abs(noise[0] - noise[1]).mean() > 0.5


def test_the_sink_slides_whole_and_never_for_the_first_target():
    before, after = window().history, augmentation.slide_sink(window(), 1.0, KEYS[:2]).history
    assert np.array_equal(after[:, 1:], before[:, 1:])
    for old, new in zip(before[:, 0], after[:, 0], strict=True):
        assert any(np.array_equal(np.roll(old, by, axis=1), new) for by in range(8))
    assert np.array_equal(augmentation.slide_sink(window(now=1), 1.0, KEYS[:2]).history, before)


@pytest.mark.parametrize("width", [1, 5, 8])
def test_a_rows_median_is_found_among_ties_too(width):
    x = jnp.round(2 * normal(0, 2, 2, 3, width, 4))
    assert np.array_equal(augmentation._row_medians(x), np.median(x, axis=3, keepdims=True))


def test_drift_changes_only_what_stands_out_in_recent_frames():
    backdrop = jnp.broadcast_to(normal(3, 2, 1, 4, 1, 4), (2, 3, 4, 8, 4))
    history = backdrop.at[:, :, 2, 5].add(3.0)
    drifted = augmentation.drift_history(window()._replace(history=history), 1.0, KEYS[:2])
    expected = np.zeros((2, 3, 4, 8), bool)
    expected[:, 1:, 2, 5] = True
    assert np.array_equal((drifted.history != history).any(axis=-1), expected)


@pytest.mark.parametrize("conditioner", ["language", "action_id", "action_id_trainable"])
def test_text_noise_never_weakens_an_action_id(config, conditioner):
    config.windows.text_noise, config.text.conditioner = 1.0, conditioner
    training, seen = built(config, "teacher"), []
    training.error = lambda params, teacher, sample: seen.append(sample) or sample.velocity
    training.loss({}, None, window(), KEYS[:2])
    assert np.array_equal(seen[0].window.cond, window().cond) == (conditioner != "language")


def test_ode_init_has_only_causality_to_learn(config):
    config.sampling.guidance = 1.0
    loss = jax.jit(built(config, "ode_init").loss)
    params = random_params(config)
    assert (
        loss(params, params, window(now=1), KEYS[:2]) < 1e-10
    )  # One frame reads the same either way.
    assert loss(params, params, window(now=5), KEYS[:2]) > 1e-6


def test_a_dropped_prompt_is_the_empty_prompt(config):
    params, batch = random_params(config), window()

    def loss(dropout, cond):
        config.teacher.prompt_dropout = dropout
        training = built(config, "teacher")
        return jax.jit(training.loss)(params, None, batch._replace(cond=cond), KEYS[:2])

    assert_close(loss(1.0, batch.cond), loss(0.0, jnp.zeros((2, 1, 16))), 1e-6)
    assert abs(loss(1.0, batch.cond) - loss(0.0, batch.cond)) > 1e-4


@pytest.mark.parametrize("name", ["teacher", slow("self_forcing")])
def test_accumulated_gradients_equal_the_large_batchs(config, name, monkeypatch):
    monkeypatch.setattr("optax.adamw", lambda *_, **__: optax.sgd(1.0))  # A step is the gradient.
    config.self_forcing.update(frames=7, critic_steps=1, scored_frames=2)
    config.teacher.update(prompt_dropout=0.5, noisings=2)
    config.windows.update(history_noise=0.3, history_fade=0.5)
    params, teacher, results = random_params(config), random_params(config, 1), []
    for config[name].microbatches in (1, 2):
        training = built(config, name)
        batch = window() if name == "teacher" else OPENING
        results.append(
            jax.jit(training.update)(training.init(params, teacher), teacher, batch, KEY)
        )
    assert results[0][1]["grad_norm"] > 1e-2
    assert_close(*results)
