import dataclasses
import itertools
import re

import numpy as np
import pytest
import scipy.ndimage
from support import slow

from incantation_jax import UserError
from incantation_jax.evaluation import protocols, trials
from incantation_jax.worlds import load_world
from incantation_jax.worlds.arena import game, sprites, strangers
from incantation_jax.worlds.arena.backdrops import backdrops
from incantation_jax.worlds.arena.bodies import BODIES

ARENA = load_world("arena")
ACTIONS = sorted(set(itertools.chain(*ARENA.repertoires.values())))


@pytest.mark.parametrize("fighters", [2, 3])
def test_the_judge_reads_every_action_on_every_body(fighters):
    rng, right = np.random.default_rng(fighters), []
    for _ in range(15):
        entities = rng.choice(list(ARENA.repertoires), fighters, replace=False).tolist()
        script = {entity: rng.permutation(ACTIONS).repeat(2).tolist() for entity in entities}
        read = ARENA.judge(ARENA.play(script, rng)[1:], entities)
        right += [np.array(script[entity]) == read[entity] for entity in entities]
    assert np.mean(right) >= 0.99


def test_the_judge_sees_nothing_in_noise_nor_in_one_who_is_absent():
    rng = np.random.default_rng(0)
    noise = rng.integers(256, size=(8, 48, 96, 3), dtype=np.uint8)
    assert ARENA.judge(noise, ["Ogre"]) == {"Ogre": [None, None]}
    frames = ARENA.play({"Knight": ["Roll", "Jump"]}, rng)[1:]
    assert ARENA.judge(frames, ["Knight", "Ogre"]) == {
        "Knight": ["Roll", "Jump"],
        "Ogre": [None] * 2,
    }


def test_the_first_frame_depends_on_the_seed_and_not_on_the_script():
    def first(action, seed):
        return ARENA.play({"Player": [action], "Ogre": [action]}, np.random.default_rng(seed))[0]

    np.testing.assert_array_equal(first("Jump", 0), first("Roll", 0))
    assert len({first("Jump", seed)[:12].tobytes() for seed in range(20)}) > 8


def test_sparks_are_truly_random():
    frames = ARENA.play({"Knight": ["Shield block"] * 30}, np.random.default_rng(0))[1:]
    assert len({group.tobytes() for group in frames.reshape(30, -1)}) == 4


def test_neither_boss_does_the_others_actions_in_training():
    ogre, knight = (set(ARENA.repertoires[name]) for name in ("Ogre", "Knight"))
    assert {"Tail swipe", "Light blade throw"} <= ogre - knight
    assert {"Shield block", "Fire burst"} <= knight - ogre
    script = ARENA.improvise(["Ogre", "Knight"], 500, np.random.default_rng(0))
    assert (set(script["Ogre"]), set(script["Knight"])) == (ogre, knight)


def test_a_stretched_body_is_the_same_picture():
    rng = np.random.default_rng(0)
    for body in BODIES.values():
        other, rows = strangers.stretch(body, rng), body.art.split()
        assert other.art.split() != rows
        for row in other.art.split():
            in_order = ".*".join(re.escape(letter) for letter, _ in itertools.groupby(row))
            assert any(re.search(in_order, old) for old in rows)


def test_balanced_play_favours_what_few_do():
    def share(balanced):
        script = ARENA.improvise(["Knight"], 4000, np.random.default_rng(0), balanced)
        assert set(script["Knight"]) == set(ARENA.repertoires["Knight"])
        return script["Knight"].count("Fire burst") / 4000

    assert share(True) > 2 * share(False)


def test_a_crowd_is_refused():
    with pytest.raises(UserError, match="1 to 3 entities"):
        ARENA.play({name: [] for name in ARENA.repertoires}, np.random.default_rng(0))


def test_trials_cover_every_seen_action_and_pass_only_when_both_entities_do():
    made = trials.make_trials(ARENA, trials.seen_probes(ARENA), starts=5, seeds=4, seed=0)
    assert len(made) == 20 * len(ACTIONS)
    pairs = {pair for trial in made for pair in trial.targets.items()}
    assert pairs == {(name, action) for name, own in ARENA.repertoires.items() for action in own}
    asked = dataclasses.replace(made[0], targets={"Player": "Jump", "Ogre": "Tail swipe"})
    played = dataclasses.replace(made[0], targets={"Player": "Jump", "Ogre": "Jump"})
    verdict = protocols.passes(ARENA, asked, protocols.true_clip(ARENA, played))
    assert verdict == {"Player": True, "Ogre": False}


def scene(*poses):
    """Three latent frames of `poses`, each an entity with its action and its place."""
    frames = np.tile(backdrops()[7], (4, 1, 1, 1))
    for entity, action, x in poses:
        game.draw(frames, game.Pose(entity, sprites.ANIMATIONS[action], 0, 1, x))
    return np.tile(frames, (3, 1, 1, 1))


def softened(frames):
    """As a model draws: blurred, and with speckle."""
    blurred = scipy.ndimage.gaussian_filter(frames.astype(float), (0, 0.5, 0.5, 0))
    noise = np.random.default_rng(0).normal(0, 6, frames.shape)
    return (blurred + noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize("look", [np.asarray, softened])
@pytest.mark.parametrize("action", [slow("Standing"), slow("Shield block"), "Fire burst"])
def test_each_entity_needs_a_body_of_its_own_and_a_stray_fails_the_frame(action, look):
    for first, second in itertools.permutations(BODIES, 2):
        other = next(name for name in BODIES if name not in (first, second))
        here, there, between = ((action, x) for x in (12, 72, 42))

        def read(*poses, names=(first, second)):
            readings = ARENA.judge(look(scene(*poses)), names)
            return [readings[name][1] for name in names]

        assert read((first, *here), (second, *there)) == [action, action]
        assert read((first, *here)) == [action, None], "one is lost"
        assert read((first, *here), (first, *there)) == [None, None], "one is drawn twice"
        assert read((first, *here), (other, *there)) == [None, None], "one has become another"
        assert read((first, *here), (second, *there), (first, *between)) == [None, None]
        assert None in read((first, *here), (second, *here)), "two have merged"


def test_a_smear_that_is_no_ones_body_fails_the_frame_and_a_spark_does_not():
    frames = scene(("Player", "Standing", 12), ("Ogre", "Standing", 84))
    sparked, smeared = frames.copy(), frames.copy()
    game.draw(sparked[4:8], game.Pose("Player", sprites.SPARKS, 0, 1, 30))
    smeared[4:8, 26:40, 42:52] = np.random.default_rng(0).integers(256, size=(4, 14, 10, 3))
    assert ARENA.judge(sparked, ["Player", "Ogre"])["Ogre"] == ["Standing"] * 3
    assert ARENA.judge(smeared, ["Player", "Ogre"])["Ogre"] == ["Standing", None, "Standing"]
