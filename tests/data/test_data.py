import dataclasses
import itertools
import logging
import re
import shutil

import jax
import numpy as np
import pytest
import tensorflow_datasets as tfds
from support import manifest_line, random_model, tiny_config, write_clip

from incantation_jax import UserError
from incantation_jax.codecs.block_codec import surroundings
from incantation_jax.codecs.codec import decode_clips, encode_stream, from_pixels, round_trip
from incantation_jax.data import codec_training, loader, preparation, sources
from incantation_jax.data.codec_fitting import fit_codec
from incantation_jax.data.dataset import HELD_OUT, TRAIN, Dataset
from incantation_jax.data.sources import Footage
from incantation_jax.media.timeline import Event, Recording
from incantation_jax.method.context import ContextSpec
from incantation_jax.runtime import tensor_files
from incantation_jax.text import conditioner, t5
from incantation_jax.text.conditioner import LanguageConditioner
from incantation_jax.text.encoder import TextEncoder
from incantation_jax.worlds import load_world


@pytest.fixture
def examples(config, arena_data):
    dataset = Dataset(arena_data, config)
    table = LanguageConditioner.fit(config.text, dataset.prompts)
    return loader.ShardExamples(dataset, table, ContextSpec(**config.context), early_share=0.1)


def flashing_manifest(folder, end=2.0):
    """A clip at 30 fps that is white from 1.03 s to 1.28 s, and labelled so."""
    times = np.arange(60) / 30
    frames = [np.full((30, 50, 3), 255 * (1.03 <= time < 1.28), np.uint8) for time in times]
    write_clip(folder / "clip.mp4", frames, times)
    events = [(0, 1.03, "Wait"), (1.03, 1.28, "Flash"), (1.28, end, "Wait")]
    (folder / "m.jsonl").write_text(manifest_line(person_1=events))
    return Footage(folder / "m.jsonl")


def test_a_flash_and_its_label_land_on_the_same_latent_frame(config, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        preparation.prepare(config, tmp_path / "data", flashing_manifest(tmp_path))
    assert "no held-out split, since there is only one distinct recording" in caplog.text
    dataset = Dataset(tmp_path / "data", config)
    (episode,) = dataset.splits[TRAIN].episodes
    latents, prompts = dataset.splits[TRAIN].read(episode, range(episode.length))
    flashing = np.abs(latents - latents[1]).max(axis=(1, 2, 3)) > 0.1
    labelled = [dataset.prompts[index] == (("Player", "Flash"),) for index in prompts]
    assert flashing.tolist() == labelled == [k == 5 for k in range(episode.length)]


def test_labels_far_longer_than_their_video_leave_no_data(config, tmp_path):
    with pytest.raises(UserError, match=r"clip.mp4 lasts 2.* s, but its labels run to 2000 s"):
        preparation.prepare(config, tmp_path / "data", flashing_manifest(tmp_path, end=2000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["clip.mp4", "m.jsonl"]


def test_all_faulty_clips_are_reported_at_once_and_skipped_only_when_asked(
    config, tmp_path, caplog
):
    path = flashing_manifest(tmp_path).manifest
    for name in "abc":
        shutil.copy(tmp_path / "clip.mp4", tmp_path / f"{name}.mp4")
    lines = [
        '{"video": "a.mp4", "prompt": {',
        manifest_line("absent.mp4", person_1=[(0, 1, "Roll")]),
        manifest_line("a.mp4", person_1=[(0, 1, "Roll"), (0.5, 2, "Jump")]),
        manifest_line("b.mp4", person_1=[(0, 1, "跳")]),
        manifest_line("c.mp4", person_1=[(0, 1, "wait")]),
        path.read_text(),
    ]
    path.write_text("\n".join(lines))
    with pytest.raises(UserError, match="4 recording") as error:
        preparation.prepare(config, tmp_path / "data", Footage(path))
    for line, cause in enumerate(["not valid JSON", "not exist", "runs until", "cannot spell"], 1):
        assert re.search(f"m.jsonl, line {line}: .*{cause}", str(error.value))
    assert not (tmp_path / "data").exists()

    with caplog.at_level(logging.INFO, "incantation_jax"):
        preparation.prepare(config, tmp_path / "data", Footage(path, skip_faulty=True))
    assert "Skipping 4 faulty" in caplog.text
    assert "train: 2 recording(s)" in caplog.text
    assert "Player: Wait 37.5%, wait 18.8%, Flash 6.2%, unlabelled 37.5%" in caplog.text
    assert re.search("'.ait' and '.ait' differ only in case or spacing", caplog.text)


def test_prepare_never_overwrites(config, arena_data):
    with pytest.raises(UserError, match="already exists"):
        preparation.prepare(config, arena_data)


def test_recordings_are_split_whole(config, arena_data):
    splits = Dataset(arena_data, config).splits
    train, held = (
        {episode.name for episode in splits[name].episodes} for name in (TRAIN, HELD_OUT)
    )
    assert (len(train), len(held), train & held) == (5, 1, set())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"codec__channels": 8}, "channels was 4 and is now 8"), ({"data__width": 48}, "width 48")],
)
def test_shards_of_other_codec_settings_are_refused(encoder, arena_data, change, message):
    with pytest.raises(UserError, match=f"made with another codec.*{message}"):
        Dataset(arena_data, tiny_config(encoder, **change))


def test_shards_beside_another_codec_are_refused(config, arena_data, tmp_path):
    folder = shutil.copytree(arena_data, tmp_path / "data")
    tensor_files.save(folder / "codec.safetensors", random_model(config).codec.params)
    with pytest.raises(UserError, match="made with another codec"):
        Dataset(folder, config)


def test_a_batch_depends_on_its_seed_and_step_alone(examples):
    from_start = list(itertools.islice(loader.batches(examples.window, 4, range(4), (0, 1), 0), 4))
    resumed = next(loader.batches(examples.window, 4, range(4), (0, 1), 3))
    jax.tree.map(np.testing.assert_array_equal, resumed, from_start[3])
    assert not np.array_equal(resumed.target, from_start[2].target)
    assert not np.array_equal(
        resumed.target, next(loader.batches(examples.window, 4, range(4), (1, 1), 3)).target
    )


def test_hosts_draw_their_own_rows_of_one_batch_and_no_others(examples):
    whole = next(loader.batches(examples.window, 6, range(6), (0,), 2))
    for rows in ([0, 1, 4], [2, 3, 5]):
        part = next(loader.batches(examples.window, 6, rows, (0,), 2))
        jax.tree.map(lambda a, b, rows=rows: np.testing.assert_array_equal(a, b[rows]), part, whole)


def test_tfds_opens_the_shards(config, arena_data):
    split = Dataset(arena_data, config).splits[TRAIN]
    records = tfds.builder_from_directory(arena_data / "shards" / "48x96").as_data_source(TRAIN)
    assert len(records) == sum(episode.length for episode in split.episodes)
    last = split.episodes[-1]
    latents, _ = split.read(last, [last.length - 1])
    np.testing.assert_array_equal(records[len(records) - 1]["latent"], latents[0])


def test_an_interrupted_prepare_goes_on_from_the_clip_where_it_stopped(
    config, tmp_path, monkeypatch
):
    monkeypatch.setattr(preparation, "_SHARD_BYTES", 1)
    preparation.prepare(config, tmp_path / "unbroken")
    clips = []

    def encode_or_stop(codec, frames):
        clips.append(frames)
        if len(clips) == 4:
            raise KeyboardInterrupt
        return encode_stream(codec, frames)

    monkeypatch.setattr(preparation, "encode_stream", encode_or_stop)
    with pytest.raises(KeyboardInterrupt):
        preparation.prepare(config, tmp_path / "data")
    with pytest.raises(UserError, match="unfinished"):
        Dataset(tmp_path / "data", config)
    with pytest.raises(UserError, match="seed was 0 and is now 1"):
        preparation.prepare(tiny_config(config.text.encoder, seed=1), tmp_path / "data")
    monkeypatch.setattr(preparation, "fit_codec", None)
    preparation.prepare(config, tmp_path / "data")
    assert len(clips) == 1 + config.data.episodes
    described = {(tmp_path / name / "dataset.json").read_text() for name in ("data", "unbroken")}
    assert len(described) == 1


def test_a_damaged_shard_is_named(config, arena_data, tmp_path):
    folder = shutil.copytree(arena_data, tmp_path / "data")
    (shard,) = folder.glob("shards/*/*train*")
    shard.write_bytes(shard.read_bytes()[:1000])
    split = Dataset(folder, config).splits[TRAIN]
    with pytest.raises(UserError, match=f"{shard.name} is missing or damaged"):
        split.read(split.episodes[0], [0])


def test_windows_are_frames_of_one_training_episode_in_every_layout(config, arena_data, examples):
    split = Dataset(arena_data, config).splits[TRAIN]
    episodes = [split.read(episode, range(episode.length))[0] for episode in split.episodes]
    batch = next(loader.batches(examples.window, 100, range(100), (0,), 0))
    assert set(batch.now) == set(range(1, 9))
    for history, frames, now, target, _ in zip(*batch, strict=True):
        (own,) = (latents for latents in episodes if np.array_equal(latents[0], history[0]))
        assert frames.tolist() == ContextSpec(**config.context).window(now).tolist()
        np.testing.assert_array_equal([*history, target], own[[*frames, now]])


def test_the_fitted_codec_gives_back_frames_that_it_never_saw(config):
    world, rng = load_world("arena"), np.random.default_rng(0)
    clips = [world.play(world.improvise(world.leads, 7, rng), rng) for _ in range(41)]
    labels = {"Player": [Event(0, 1.8, "Any")]}
    config.codec.update(channels=32)
    config.codec.block.update(hidden=64, steps=150, batch=256, examples=10_000)
    codec = fit_codec(config, [Recording("", labels, lambda _, c=c: iter(c)) for c in clips[1:]])
    latents = np.stack(list(encode_stream(codec, clips[0])))
    assert latents.shape == (8, 4, 8, 32)
    assert 0.7 < latents.std() < 1.4
    error = np.square(decode_clips(codec, latents[None])[0] - clips[0].astype(float)).mean()
    assert error < 0.4 * clips[0].var()


def test_a_learnt_encoder_is_trained_on_what_the_decoder_will_read(config, monkeypatch):
    world, rng = load_world("duel"), np.random.default_rng(0)
    clip = world.play(world.improvise(world.leads, 7, rng), rng)
    recording = Recording("", {"Player": [Event(0, 1.8, "Any")]}, lambda _: iter(clip))
    config.codec.block.update(hidden=64, encoder=64, steps=200, batch=128, examples=256)
    fit, batches = codec_training.fit_both, []

    def watched(codec, given, *rest):
        batches.extend(given)
        return fit(codec, batches, *rest)

    monkeypatch.setattr(codec_training, "fit_both", watched)
    codec = fit_codec(config, [recording])
    latents, (around, is_inside) = np.stack(list(encode_stream(codec, clip))), batches[0]
    read = surroundings(latents[[0, *range(7)]], latents).reshape(256, -1)
    learnt = (codec.encoded(from_pixels(around)) * is_inside[..., None]).reshape(128, 1, -1)
    assert np.abs(learnt - read).max(axis=-1).min(axis=-1).max() < 1e-3

    without = codec.replace(params={n: p for n, p in codec.params.items() if n != "encoder"})
    whole, projected = (
        np.square(round_trip(c, clip) - clip.astype(float)).mean() for c in (codec, without)
    )
    assert whole < 0.8 * min(projected, 0.4 * clip.var())


def test_further_steps_fit_the_decoder_to_the_casts_own_video_and_change_no_latent(config):
    config.data.update(episodes=12, extras=0.3, recoloured=0.3)
    config.codec.block.encoder = 8
    recordings, played = sources.read_recordings(config, None), []
    assert 0 < sum(each.is_varied for each in recordings) < len(recordings)

    def watched(each):
        return dataclasses.replace(each, frames=lambda s: played.append(each) or each.frames(s))

    before, first = fit_codec(config, list(map(watched, recordings))), len(played)
    config.codec.block.decoder_steps = 100
    after = fit_codec(config, list(map(watched, recordings)))
    assert {each.is_varied for each in played[2 * first :]} == {False}
    clip = np.stack(list(played[-1].frames((48, 96))))
    assert np.array_equal(*(list(encode_stream(codec, clip)) for codec in (before, after)))
    errors = [np.square(round_trip(c, clip) - clip.astype(float)).mean() for c in (before, after)]
    assert errors[1] < 0.9 * errors[0]


def test_crowded_episodes_have_one_more_entity_and_are_other_data(config):
    config.data.episodes = 100
    origin, counts = sources.origin(config, None), []
    for share in (0.0, 0.3):
        config.data.crowded = share
        counts.append([len(each.timelines) for each in sources.read_recordings(config, None)])
    assert (set(counts[0]), set(counts[1])) == ({2}, {2, 3})
    assert counts[1].count(3) == pytest.approx(30, abs=10)
    assert sources.origin(config, None) != origin


def test_each_distinct_text_is_encoded_once(config, monkeypatch):
    encode, seen = TextEncoder.encode, []
    monkeypatch.setattr(
        TextEncoder,
        "encode",
        lambda self, texts, how: seen.extend(texts) or encode(self, texts, how),
    )
    first, second = (("Player", "Roll"), ("Ogre", "Jump")), (("Player", "Roll"), ("Ogre", "Slam"))
    table = LanguageConditioner.fit(config.text, [first, second, first])
    before = table(first)
    assert sorted(seen) == ["Ogre performs Jump.", "Ogre performs Slam.", "Player performs Roll."]
    for _ in range(2):
        table((("Ogre", "Dance"),))
    assert seen.count("Ogre performs Dance.") == 1
    np.testing.assert_array_equal(table(first), before)


def test_new_texts_are_kept_up_to_a_limit_and_encode_alike_when_they_return(config, monkeypatch):
    monkeypatch.setattr(conditioner, "_NEW_TEXTS_KEPT", 2)
    table = LanguageConditioner.fit(config.text, [(("Player", "Roll"),)])
    outputs = [table((("Ogre", action),)) for action in "ABCDA"]
    assert len(table._new) == 2
    np.testing.assert_array_equal(outputs[0], outputs[-1])


def test_a_text_encodes_alike_alone_in_company_and_after_cleaning(encoder):
    alone = TextEncoder(str(encoder), 20).encode(['"Roll" & Move'])[0]
    together = TextEncoder(str(encoder), 40).encode(["Ogre", " “Roll”\n&amp;amp;  Move"])[1]
    np.testing.assert_allclose(alone, together, atol=1e-5)


def test_an_encoder_without_room_is_not_held_in_memory(encoder, monkeypatch):
    expected = TextEncoder(str(encoder), 20).encode(["Roll"])
    monkeypatch.setattr(t5.memory, "free_bytes", lambda: 0)
    large, held = TextEncoder(str(encoder), 20), len(jax.live_arrays())
    np.testing.assert_array_equal(large.encode(["Roll"]), expected)
    assert len(jax.live_arrays()) <= held
