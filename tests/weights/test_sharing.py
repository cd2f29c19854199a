import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from stand_in_hub import environment, hub
from support import ROOT, arena_model, random_model, run

import incantation_jax
from incantation_jax import UserError, evaluate
from incantation_jax.weights import model_folder

# The hub's client reads its settings once, so each attempt is made in a process of its own.
ATTEMPTS = """
import sys, zlib, incantation_jax
for name in sys.argv[1:]:
    try:
        print(zlib.crc32(incantation_jax.load(name).start().step({"Player": "Roll"}).tobytes()))
    except incantation_jax.UserError as error:
        print(error)
"""


def test_a_model_goes_to_a_hub_and_back_and_brings_no_code(tmp_path):
    folder = shutil.copytree(model_folder.find("arena"), tmp_path / "model")
    (folder / "trap.py").write_text("raise SystemExit('It ran.')")
    about = json.loads((folder / "model.json").read_text())
    about["config"]["state"] = {"observer": "trap:anything"}
    (folder / "model.json").write_text(json.dumps(about))

    def python(*words, **more):
        env = environment(server, tmp_path / "cache") | dict(PYTHONPATH=str(ROOT)) | more
        done = subprocess.run(
            [sys.executable, *words], env=env, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    with hub() as server:
        python("-m", "huggingface_hub.cli.hf", "upload", "me/arena", "model", "--private")
        (private,) = python("-c", ATTEMPTS, "me/arena", HF_TOKEN="")
        *_, commit = commits = server.repositories["me/arena"]
        commits["1" * 40] = commits[commit] | {"dit.safetensors": b"spoilt"}
        names = "model", f"me/arena@{commit}", "me/arena", "me/arena@v9", "me/other", "model/typo"
        here, pinned, newest, no_revision, missing, typo = python("-c", ATTEMPTS, *names)
    cached, unreached = python("-c", ATTEMPTS, f"me/arena@{commit}", "me/other")
    assert here.isdecimal() and here == pinned == cached
    assert "trap.py" not in server.fetched
    assert "dit.safetensors is cut short" in newest
    assert "has no revision v9" in no_revision
    assert all("no such model. If it is private" in each for each in (private, missing))
    assert "could not be reached" in unreached
    assert "hub" not in typo


def test_a_card_has_the_cast_and_the_settings_and_no_path(config, tmp_path):
    random_model(config).save(tmp_path / "model")
    card = huggingface_hub.ModelCard.load(tmp_path / "model" / "README.md")
    assert card.data.library_name == "incantation_jax"
    assert "\n    Player: Roll, Jump\n" in card.text
    assert "\n    model.width = 24\n" in card.text
    assert config.text.encoder not in card.text


def test_scores_replace_scores_and_nothing_of_the_owners(config, tmp_path):
    arena_model(config).save(folder := tmp_path / "model")
    flags = "--only", "seen", "--config.evaluation.starts=1", "--card"
    run(evaluate, "--model", folder, "--out", tmp_path / "a", *flags, "--config.evaluation.seeds=1")
    first = (folder / "README.md").read_bytes()
    (folder / "README.md").write_bytes(first + b"Caf\xe9\r\n")
    run(evaluate, "--model", folder, "--out", tmp_path / "b", *flags, "--config.evaluation.seeds=2")
    second = (folder / "README.md").read_bytes()
    assert [(b"/11;" in each, b"/22;" in each) for each in (first, second)] == [(1, 0), (0, 1)]
    assert second.endswith(b"Caf\xe9\r\n")
    with pytest.raises(UserError, match="a folder of your own"):
        run(evaluate, "--model", "arena", "--out", tmp_path / "c", *flags)
    assert incantation_jax.load(folder).causal
