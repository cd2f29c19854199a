import collections
import itertools
import re

import numpy as np
import pytest

from incantation_jax.evaluation import protocols, trials
from incantation_jax.worlds import HIT, load_world
from incantation_jax.worlds.arena import game
from incantation_jax.worlds.arena.backdrops import backdrops
from incantation_jax.worlds.arena.game import Pose
from incantation_jax.worlds.duel import language, orders, rules, sprites
from incantation_jax.worlds.duel.orders import ATTACKS, ORDERS

DUEL = load_world("duel")


def pose(entity, action, x, facing=1, phase=0, moving=0):
    return Pose(entity, ORDERS[action].animation, phase, facing, x, moving)


def hurt_share(attack, answer, distance, wound_up=True):
    before = [pose("Player", attack if wound_up else "Standing", 30)]
    before.append(pose("Ogre", "Standing", 30 + distance, -1))
    rng, told = np.random.default_rng(0), {"Player": attack, "Ogre": answer}
    victims = [rules.advance(before, told, rng)[0][1] for _ in range(300)]
    hurt = [each for each in victims if each.animation is sprites.STAGGER]
    assert all(each.x == 30 + distance + game.STEP for each in hurt)
    return len(hurt) / len(victims)


@pytest.mark.parametrize("attack", ATTACKS)
def test_a_blow_lands_by_chance_unless_it_is_short_blocked_or_evaded(attack):
    reach, evasion = ATTACKS[attack]
    other = "Jump" if evasion == "Roll" else "Roll"
    for answer in ("Standing", other, "Retreat", "Shield block to the right"):
        assert hurt_share(attack, answer, reach) == pytest.approx(0.7, abs=0.08)
    for answer in ("Shield block", evasion, "Collapse"):
        assert hurt_share(attack, answer, reach) == 0
    assert hurt_share(attack, "Standing", reach + game.STEP) == 0
    assert hurt_share(attack, "Standing", reach, wound_up=False) == 0


@pytest.mark.parametrize("side", [-1, 1])
def test_approach_and_retreat_depend_on_the_foe_and_a_composition_does_not(side):
    before = sorted(
        [pose("Imp", "Standing", 48), pose("Ogre", "Standing", 48 + 36 * side)], key=lambda p: p.x
    )
    for action, way in [
        ("Approach", side),
        ("Retreat", -side),
        ("Jump to the left", -1),
        ("Jump while approaching", side),
        ("Jump", 0),
    ]:
        after, _ = rules.advance(
            before, {"Imp": action, "Ogre": "Standing"}, np.random.default_rng(0)
        )
        assert next(each.x for each in after if each.entity == "Imp") == 48 + game.STEP * way


@pytest.mark.parametrize("fighters", [2, 3])
def test_the_judge_reads_every_order_on_every_body(fighters):
    rng, right = np.random.default_rng(fighters), []
    for _ in range(3):
        entities = rng.choice(list(DUEL.repertoires), fighters, replace=False).tolist()
        script = {entity: rng.permutation(list(ORDERS)).repeat(2).tolist() for entity in entities}
        right += protocols.agreement(DUEL, script, DUEL.play(script, rng)[1:]).values()
    assert np.mean(right) >= 0.99


def read(*poses):
    frames = np.tile(backdrops()[7], (4, 1, 1, 1))
    for each in poses:
        game.draw(frames, each)
    return DUEL.judge(frames, [each.entity for each in poses])[poses[0].entity][0]


def test_the_judge_wants_both_halves_of_a_composition_and_the_right_way():
    foe = pose("Ogre", "Standing", 84, -1)
    leftwards = {"Jump to the left", "Jump while retreating"}
    assert read(pose("Imp", "Jump", 30, -1, moving=1), foe) == leftwards
    assert read(pose("Imp", "Jump", 30, -1), foe) == {"Jump"}
    assert read(pose("Imp", "Jump", 12, -1), foe) == {"Jump", *leftwards}  # At the wall.
    assert read(pose("Imp", "Approach", 30, -1, moving=1), foe) == {"Move left", "Retreat"}
    assert read(pose("Imp", "Approach", 30, 1, moving=1), foe) == {"Move right", "Approach"}
    assert read(pose("Imp", "Approach", 30, 1), foe) == set()  # It runs on the spot.
    assert read(Pose("Imp", sprites.STAGGER, 0, 1, 30, -1), foe) == HIT


def test_the_opponents_tactic_beats_one_who_stands_and_uses_only_its_own_orders():
    poses, rng, hits = (
        [pose("Imp", "Standing", 12), pose("Ogre", "Standing", 84, -1)],
        np.random.default_rng(0),
        0,
    )
    for _ in range(60):
        order = DUEL.tactic("Ogre", {each.entity: each.x for each in poses}, rng)
        assert order in DUEL.repertoires["Ogre"]
        for _ in range(2):
            poses, _ = rules.advance(poses, {"Imp": "Standing", "Ogre": order}, rng)
            hits += poses[0].animation is sprites.STAGGER
    assert hits >= 5


def test_hits_excuse_at_most_half_of_the_frames():
    def share(*readings):
        return protocols.shares({"Imp": ["Roll"] * 4}, {"Imp": readings})["Imp"]

    assert share("Roll", HIT, "Roll", HIT) == 1
    assert (share("Roll", HIT, HIT, HIT), share("Roll", "Jump", None, HIT)) == (0.5, 1 / 3)


def rates(clips):
    events = collections.defaultdict(list)
    for event, came in itertools.chain(*(DUEL.referee(s, frames[1:]) for s, frames in clips)):
        events[event].append(came)
    return {event: np.mean(each) for event, each in events.items()}


def test_the_referee_finds_the_rules_in_true_video_and_not_in_a_mime_or_a_mean(monkeypatch):
    def clips():
        return itertools.islice(DUEL.episodes(40, np.random.default_rng(0)), 16)

    true = rates(clips())
    assert true.pop("A blow in range hurts") == pytest.approx(0.7, abs=0.15)
    assert len(true) == 7
    assert true == pytest.approx({event: float("sharp" in event) for event in true}, abs=0.1)

    # A sampler that cannot choose draws the mean of an effect's patterns.
    script, films = {"Knight": ["Fire burst"] * 8}, []
    for pattern in range(3):
        fixed = lambda on, kind, _, n=pattern: Pose(on.entity, kind, n, on.facing, on.x)  # noqa: E731
        with monkeypatch.context() as patch:
            patch.setattr(rules, "effect", fixed)
            films.append(DUEL.play(script, np.random.default_rng(0)))
    assert (
        rates([(script, np.mean(films, axis=0).astype(np.uint8))])["Flames: one pattern is sharp"]
        == 0
    )
    monkeypatch.setattr(rules, "LANDS", 0)
    assert rates(itertools.islice(clips(), 4))["A blow in range hurts"] == 0


def test_training_holds_out_what_the_trials_ask_for():
    script = DUEL.improvise([*DUEL.repertoires, DUEL.extra], 4000, np.random.default_rng(0))
    assert {name: set(script[name]) for name in DUEL.repertoires} == {
        name: set(own) for name, own in DUEL.repertoires.items()
    }
    asked = {probe.expected for probe in trials.composed_probes(DUEL)}
    assert asked == set(orders.HELD_OUT)
    assert not asked & {*itertools.chain(*script.values()), *language.WORDINGS}

    def words(phrases):
        return set(re.findall(r"\w+", " ".join(phrases).lower()))

    wordings = list(itertools.chain(*language.WORDINGS.values()))
    new = words(itertools.chain(*DUEL.one_word_changed.values(), *DUEL.reworded.values()))
    assert not (new - words([*ORDERS, "for from"])) & words(wordings)
    assert not set(DUEL.negated["Standing"]) & set(wordings)
    meanings = {(each, action) for action, own in language.WORDINGS.items() for each in own}
    assert len(meanings) == len(set(wordings))
