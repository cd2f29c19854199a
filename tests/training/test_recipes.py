"""A run that began before the shipped configs were revised goes on under the same command."""

import json

import pytest
from support import ROOT

from incantation_jax.core.config import STAGES, changed, flat, load_config
from incantation_jax.core.section import differences
from incantation_jax.runtime import stored
from incantation_jax.training import recipes, workdir

# What `load_config(name).to_dict()` gave in that release.
RELEASED = json.loads((ROOT / "tests/stored/configs-0.3.0.json").read_text())
THEN = {"self_forcing.steps": 75_000, "self_forcing.frames": 20, "self_forcing.scored_frames": 0}
LARGE = {"data.height": 480, "data.width": 832, "teacher.low_resolution.steps": 1000}


def begin(folder, config, stages, old=True):
    workdir.record_run(folder, config, folder / "data", "digest")
    for stage in stages:
        (workdir.checkpoint_folder(folder, stage) / "40000").mkdir(parents=True)
    record = json.loads((folder / "run.json").read_text())
    (folder / "run.json").write_text(
        json.dumps({k: record[k] for k in record if k != "recipes" or not old})
    )


def test_it_keeps_its_recipe_however_often_it_resumes(tmp_path):
    now = changed(load_config("wan5b"), {})
    begin(tmp_path, began := changed(now, THEN), ["self_forcing"])
    for _ in range(2):
        resumed = recipes.as_begun(now, tmp_path)
        assert resumed == began
        workdir.check_resumable(tmp_path, resumed)
        workdir.record_run(tmp_path, resumed, tmp_path / "data", "digest")
    own = recipes.as_begun(changed(now, {"self_forcing.steps": 50_000}), tmp_path)
    assert own.self_forcing.steps == 50_000


def test_a_stage_that_has_not_begun_takes_the_new_recipe(tmp_path):
    now = changed(load_config("wan1_3b"), {})
    begin(tmp_path, changed(now, THEN | LARGE), ["teacher"])
    assert flat(recipes.as_begun(now, tmp_path)) == flat(now) | LARGE


def test_a_new_run_may_be_changed_to_any_value(tmp_path):
    now = changed(load_config("wan5b"), {})
    begin(tmp_path, changed(now, THEN), ["self_forcing"], old=False)
    assert recipes.as_begun(now, tmp_path) == now


@pytest.mark.parametrize("name", RELEASED)
def test_each_config_of_0_3_0_resumes_as_it_began(name, tmp_path):
    began = stored.config_of(RELEASED[name], name, whole=True)
    begin(tmp_path, began, STAGES)
    now = changed(load_config(name), {"text.encoder": began.text.encoder})
    changes = differences(began.to_dict(), recipes.as_begun(now, tmp_path).to_dict())
    assert [
        each for each in changes if not each.startswith(("log.", "loader.", "model.remat"))
    ] == []
