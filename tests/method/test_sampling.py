import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from support import assert_close, normal, random_model, slow, tiny_config, write_text_encoder

import incantation_jax
from incantation_jax import UserError
from incantation_jax.benchmarking.compilation import compilations
from incantation_jax.codecs.codec import decode_clips
from incantation_jax.media import video_output
from incantation_jax.media.timeline import Event
from incantation_jax.method import flow, randomness
from incantation_jax.method import sampler as samplers
from incantation_jax.method.backbone import Past
from incantation_jax.method.ring import frames_in
from incantation_jax.nn.window_view import WindowView
from incantation_jax.runtime import memory
from incantation_jax.streaming import scripted

KEY = jax.random.key(7)
KEYS = randomness.for_each(KEY, 1)
ORDERS = [{"Player": action} for action in ("Roll", "Jump", "Roll", "Roll", "Jump", "Standing")]


@pytest.fixture(scope="module")
def model(encoder):
    return random_model(tiny_config(encoder, context__recent=3, context__cap=6))


def play(session, orders=ORDERS):
    return np.concatenate([session.step(each) for each in orders])


def scan(model, conds):
    ring = model.sampler.start(model.params, model.opening[None])
    return samplers.rollout(model.sampler, model.params, ring, conds, KEY)


def step(model, ring, cond):
    sampler, params = model.sampler, model.params
    return sampler.step(
        params, sampler.read_times(params), ring, sampler.read_text(params, cond), KEYS
    )


def test_the_ring_equals_a_plain_list_of_raw_keys_past_two_wraps_and_the_cap(model):
    backbone, conds = model.sampler.backbone, normal(0, 1, 13, 5, 16)
    spec = backbone.dit.spec

    @jax.jit
    def call(latent, level, position, cond, past):
        visible = 1 + (0 if past is None else past.positions.shape[1])
        level, position, visible = (jnp.full((1, 1), x) for x in (level, position, visible))
        turns = spec.rotation(position, latent), past and spec.rotation(past.positions, latent)
        text = None if cond is None else backbone.read_text(model.params, cond)
        inputs = backbone.read_time(model.params, level), text, WindowView(*turns, visible)
        velocity, own = backbone.run(model.params, latent[:, None], *inputs, past and past.memory)
        return velocity[:, 0], own

    stored, expected = [call(model.opening[None], 0.0, 0, None, None)[1]], []
    for now in range(1, 14):
        frames, position = [0, *range(max(1, now - 3), now)], min(now, 6)
        kept = jax.tree.map(lambda *each: jnp.concatenate(each, 2), *(stored[i] for i in frames))
        past = Past(kept, jnp.array([[0, *(position - now + i for i in frames[1:])]]))
        noise = jax.random.normal(jax.random.fold_in(KEYS[0], now), (2, 1, *model.opening.shape))
        latent = noise[0] - call(noise[0], 1.0, position, conds[:, now - 1], past)[0]
        noisy = latent / 6 + noise[1] * 5 / 6
        latent = noisy - 5 / 6 * call(noisy, 5 / 6, position, conds[:, now - 1], past)[0]
        stored.append(call(latent, 0.0, position, None, past)[1])
        expected.append(latent)
    assert_close(scan(model, conds)[1], jnp.stack(expected, axis=1), 1e-3)


@pytest.mark.parametrize("causal", [True, False])
def test_scan_equals_session(model, causal):
    model = dataclasses.replace(model, causal=causal)
    conds = np.stack([model.cond(model.cast.prompt(model.cast.leads, each)) for each in ORDERS])
    latents = jnp.concatenate([model.opening[None, None], scan(model, conds[None])[1]], axis=1)
    session = model.start(seed=7)
    streamed = np.concatenate([session.first_frame[None], play(session)])
    assert streamed.shape == (25, 48, 96, 3)
    assert streamed.dtype == np.uint8
    assert np.abs(streamed.astype(int) - decode_clips(model.codec, latents)[0]).max() <= 1


def test_the_teacher_reads_its_history_once_for_all_its_guided_steps(model):
    config = tiny_config(model.config.text.encoder, context__recent=3, context__cap=6)
    config.sampling.update(teacher_steps=50, guidance=4.0)
    model = dataclasses.replace(model, config=config, causal=False)
    backbone, conds = model.sampler.backbone, normal(0, 1, 6, 5, 16)
    made = jnp.concatenate([model.opening[None, None], scan(model, conds)[1]], axis=1)

    @jax.jit
    def velocity(noisy, level, cond):
        frames = backbone.context.window(6)
        past = backbone.encode_history(model.params, made[:, frames], frames, 6, causal=False)
        text = backbone.read_text(model.params, cond)
        return backbone.predict(model.params, noisy, level, text, past, 6)[0]

    latent = jax.random.normal(jax.random.fold_in(KEYS[0], 6), (1, *model.opening.shape))
    levels = np.array([*flow.sampling_levels(50, 5.0), 0.0])
    for level, change in zip(levels[:-1], np.diff(levels), strict=True):
        conditional, unconditional = (
            velocity(latent, level, cond) for cond in (conds[:, 5], 0 * conds[:, 5])
        )
        latent += change * (4 * conditional - 3 * unconditional)
    assert_close(made[:, 6], latent, 2e-3)


def test_a_frame_does_not_depend_on_how_late_it_comes(model, monkeypatch):
    ring, _ = scan(model, normal(0, 1, 19, 5, 16))
    delay = 100_000  # A whole number of turns of the ring.
    late = ring._replace(
        contents=ring.contents._replace(frame=ring.contents.frame + delay), now=ring.now + delay
    )
    monkeypatch.setattr(samplers, "frame_keys", lambda keys, now: keys)
    run = jax.jit(lambda ring: step(model, ring, normal(1, 1, 5, 16)))
    (early_ring, early), (late_ring, later) = run(ring), run(late)
    np.testing.assert_array_equal(early, later)
    jax.tree.map(
        np.testing.assert_array_equal, early_ring.contents.layers, late_ring.contents.layers
    )


def test_garbage_in_empty_slots_changes_nothing(model):
    ring = model.sampler.start(model.params, model.opening[None])
    layers = jax.tree.map(lambda x: jnp.full_like(x, 1e4), ring.contents.layers)
    dirty = ring._replace(contents=ring.contents._replace(layers=layers))
    conds = normal(0, 1, 6, 5, 16)
    clean, soiled = (
        samplers.rollout(model.sampler, model.params, r, conds, KEY) for r in (ring, dirty)
    )
    np.testing.assert_array_equal(clean[1], soiled[1])


def test_a_prompt_changes_its_frame_and_no_committed_history(model):
    ring, _ = scan(model, normal(0, 1, 6, 5, 16))
    run = jax.jit(lambda cond: step(model, ring, cond))
    (one, first), (other, second) = (run(normal(i, 1, 5, 16)) for i in (1, 2))
    assert np.abs(first - second).max() > 1e-2
    older = np.asarray(frames_in(ring.now, 5)[0] != ring.now)
    for name in ("raw_keys", "values"):
        ours, theirs = (
            jax.vmap(model.sampler.layout.unpack)(getattr(r.contents.layers, name))
            for r in (one, other)
        )
        np.testing.assert_array_equal(ours[:, :, older], theirs[:, :, older])


def test_a_changed_prompt_never_recompiles(model):
    session = model.start()
    session.step({"Ogre": "A first new phrase"})
    with compilations() as seconds:
        play(session, [*ORDERS, {"Ogre": "Another and rather longer phrase"}, {"Player": "Hop"}])
        model.start(seed=3, entities=["Ogre"]).step({"Ogre": "Slam"})
    assert seconds == []
    with compilations() as seconds:
        jax.jit(lambda x: x * 3)(np.ones(7))
    assert len(seconds) == 1


@pytest.mark.parametrize("minutes", [5, slow(125)])
def test_a_long_video_stays_finite_in_flat_memory_with_one_compilation(encoder, minutes):
    config = tiny_config(encoder, data__height=24, data__width=24, model__layers=1)
    session = random_model(config).start()
    play(session)
    with compilations() as seconds:
        for index in range(240 * minutes):
            session.step(ORDERS[index % 2])
            if index == 300:  # By now it has all the states that it keeps for rewinding.
                held = memory.tree_bytes(jax.live_arrays())
    assert seconds == []
    assert memory.tree_bytes(jax.live_arrays()) <= held
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(session.state))


def test_forks_share_a_past_and_then_stay_apart(model):
    alone = play(model.start(seed=1))
    session = model.start(seed=1)
    play(session, ORDERS[:2])
    twin, other = session.fork(), session.fork(seed=2)
    interleaved = [[each.step(orders) for each in (session, other, twin)] for orders in ORDERS[2:]]
    same, different, twinned = (np.concatenate(frames) for frames in zip(*interleaved, strict=True))
    np.testing.assert_array_equal(same, alone[8:])
    np.testing.assert_array_equal(twinned, alone[8:])
    assert (different != same).mean() > 0.5


def test_a_saved_model_opens_whole_and_needs_no_encoder_for_known_prompts(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = incantation_jax.load(tmp_path / "model", text_encoder=str(tmp_path))
    assert np.abs(play(loaded.start()).astype(int) - play(model.start())).max() <= 1
    with pytest.raises(UserError, match="already exists"):
        model.save(tmp_path / "model")


@pytest.mark.slow
def test_bf16_weights_are_widened_a_layer_at_a_time_where_compute_is_float32(encoder, tmp_path):
    model = random_model(tiny_config(encoder, model__layers=32, model__ffn=2048))
    half = jax.tree.map(lambda array: array.astype(jnp.bfloat16), model.params)
    dataclasses.replace(model, params=half).save(tmp_path / "model")
    loaded, conds = incantation_jax.load(tmp_path / "model"), normal(0, 1, 1, 5, 16)
    ring = loaded.sampler.start(loaded.params, loaded.opening[None])
    program = samplers.rollout.lower(loaded.sampler, loaded.params, ring, conds, KEY).compile()
    assert program.memory_analysis().temp_size_in_bytes < memory.tree_bytes(half)
    wide = dataclasses.replace(model, params=jax.tree.map(lambda x: x.astype(jnp.float32), half))
    assert_close(program(loaded.params, ring, conds, KEY)[1], scan(wide, conds)[1])


def test_another_text_encoder_is_refused(model, tmp_path):
    model.save(tmp_path / "model")
    other = write_text_encoder(tmp_path / "other", seed=1)
    session = incantation_jax.load(tmp_path / "model", text_encoder=str(other)).start()
    with pytest.raises(UserError, match="not the encoder"):
        session.step({"Player": "Something new"})


def test_a_model_too_large_is_refused_before_it_is_read(model, tmp_path, monkeypatch):
    model.save(tmp_path / "model")
    monkeypatch.setattr(memory, "free_bytes", lambda sharers=1: 1000)
    monkeypatch.setattr("incantation_jax.runtime.tensor_files.read", None)
    with pytest.raises(UserError, match=r"needs at least [\d,]+ bytes .* has 1,000 bytes"):
        incantation_jax.load(tmp_path / "model")


def test_a_start_image_may_be_an_array_a_picture_or_a_file(model, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(60, 200, 3), dtype=np.uint8)
    path = tmp_path / "100%d.png"
    Image.fromarray(pixels).save(path)
    firsts = [
        model.start(image=each).first_frame for each in (pixels, Image.fromarray(pixels), path)
    ]
    assert all(np.array_equal(first, firsts[0]) for first in firsts)
    assert not np.array_equal(firsts[0], model.start().first_frame)


@pytest.mark.parametrize(
    ("orders", "message"),
    [
        ({"Orge": "Slam"}, "Did you mean 'Ogre'.*Known: Player, Ogre"),
        ({"Ogre": 3}, "must be text"),
        ({"Ogre": "very " * 60}, "tokens long"),
        ({"Ogre": "跳"}, "cannot spell '跳'"),
    ],
)
def test_bad_orders_are_refused_and_the_session_goes_on(model, orders, message):
    session = model.start()
    with pytest.raises(UserError, match=message):
        session.step(orders)
    np.testing.assert_array_equal(play(session), play(model.start()))


def test_a_script_is_neutral_where_it_says_nothing(model, monkeypatch):
    frames = []
    monkeypatch.setattr(video_output, "writer", lambda _: contextlib.nullcontext(frames.append))
    take = scripted.Take({"Player": [Event(0.3, 0.55, "Jump")]}, 0, 12, None)
    scripted.film(model, [take], scripted.Look(scale=1))
    neutral = {"Player": "Standing", "Ogre": "Standing"}
    orders = [neutral, neutral | {"Player": "Jump"}, neutral]
    np.testing.assert_array_equal(frames[1:], play(model.start(), orders))
