"""The models in the package, as users meet them."""

import json

import numpy as np
import pytest
from support import slow

import incantation_jax
from incantation_jax.core.config import load_config
from incantation_jax.core.section import differences
from incantation_jax.evaluation import fights, protocols, trials
from incantation_jax.weights import model_folder
from incantation_jax.worlds import load_world

pytestmark = pytest.mark.usefixtures("optimised")


@pytest.mark.parametrize(
    ("name", "config", "megabytes"), [("arena", "arena_shipped", 10), ("duel", "duel", 12)]
)
def test_each_is_small_and_was_made_by_its_config(name, config, megabytes):
    folder = model_folder.find(name)
    assert sum(path.stat().st_size for path in folder.iterdir()) < megabytes * 10**6
    stored = json.loads((folder / "model.json").read_text())["config"]
    assert not differences(stored, load_config(config).to_dict())


@pytest.mark.parametrize(
    ("name", "probes", "entities", "least"),
    [
        ("arena", trials.seen_probes, 2, 0.9),
        slow("arena", trials.seen_probes, 3, 0.8),
        slow("arena", trials.transfer_probes, 2, 0.7),
        slow("duel", trials.seen_probes, 3, 0.85),
        ("duel", trials.composed_probes, 2, 0.75),
    ],
)
def test_each_follows_prompts(name, probes, entities, least):
    world = load_world(name)
    made = trials.spread_trials(world, probes(world), 20, seed=1, entities=entities)
    clips = protocols.injected(incantation_jax.load(name), world, made, seed=1)
    verdicts = [protocols.passes(world, *pair) for pair in zip(made, clips, strict=True)]
    assert np.mean([all(each.values()) for each in verdicts]) >= least


def test_in_the_duel_a_fight_ends_by_the_loop_alone():
    found = fights.endings(incantation_jax.load("duel"), load_world("duel"), 15, seed=1)
    won, unhurt, without_loop = (each["accuracy"] for each in found.values())
    assert (won >= 0.9, unhurt, without_loop) == (True, 1, 0)
