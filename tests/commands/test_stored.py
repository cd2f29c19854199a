"""What an earlier release stored still opens. stored/make_0_3_0.py says what the newest holds."""

import json
import shutil
import tarfile

import numpy as np
import pytest
import safetensors.numpy
from ml_collections import ConfigDict
from small_wan import small_config
from support import ROOT, assert_close, losses, metric_rows, run, stored_weights

import incantation_jax
from incantation_jax import UserError, evaluate, rate, train
from incantation_jax.data import dataset
from incantation_jax.evaluation import vision_judge
from incantation_jax.training import pipeline, workdir
from incantation_jax.weights import build, model_folder, pretrained

STORED = ROOT / "tests" / "stored"
FIRST_COMMAND = "--config", "config.py", "--manifest", "footage.jsonl", "--workdir", "run"


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Runs name their text encoder by a relative path.

    def unpack(*names):
        for name in names:
            with tarfile.open(STORED / f"{name}.tar.xz") as archive:
                archive.extractall(tmp_path, filter="data")
        return tmp_path

    return unpack


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def finished(request, unpack):
    return unpack(request.param) / "run"


def test_its_model_gives_the_frames_that_it_gave(finished):
    session = incantation_jax.load(finished).start(seed=0)
    frame = [session.step({"Player": "Roll"}) for _ in range(4)][-1][-1]
    assert np.abs(frame.astype(int) - np.load("frames.npz")["frames"]).max() <= 1
    assert session.step({"Player": "A new phrase"}).shape == (4, *frame.shape)


def test_a_session_of_the_arena_of_0_2_0_is_told_where_its_model_is(unpack):
    with pytest.raises(UserError, match=r"arena-0\.2\.0 from commit b9af693"):
        incantation_jax.load("arena").resume(unpack("0.2.0") / "arena.session")
    assert not model_folder.is_shipped("arena-0.2.0")


def test_a_session_file_of_version_1_is_refused_by_other_layers(unpack):
    path = (
        shutil.copytree(model_folder.find("arena"), unpack("sessions-0.3.0") / "zero")
        / "dit.safetensors"
    )
    arrays = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file({k: v * ("blocks/" not in k) for k, v in arrays.items()}, path)
    with pytest.raises(UserError, match="another model"):
        incantation_jax.load("zero").resume("arena.session")
    incantation_jax.load("arena", settings={"sampling.precision": "fp8"}).resume("arena.session")


@pytest.mark.parametrize(
    ("name", "model"),
    [("arena", "arena"), ("young", "run"), ("student", "run"), ("teacher", "run/teacher_model")],
)
def test_a_session_file_of_version_1_goes_on_saves_again_and_rewinds(name, model, unpack):
    unpack("0.2.0", "sessions-0.3.0")
    model, then = incantation_jax.load(model), np.load("frames.npz")[name]
    model.resume(f"{name}.session").save("again.session")
    for file in (f"{name}.session", "again.session"):
        session = model.resume(file)
        for _ in range(2):
            frames = np.stack([session.step({"Player": "Roll"})[-1] for _ in then])
            assert np.abs(frames.astype(int) - then).max() <= 1
            session.rewind(len(then))


def test_its_run_goes_on_from_its_checkpoint_and_its_shards(finished):
    config = ConfigDict(workdir.recorded_config(finished).to_dict())
    (finished / "model").rename(finished / "earlier_model")
    config.self_forcing.steps += 1
    config.windows.text_noise = 1.0
    with pytest.raises(UserError, match=r"text_noise was 0\.0"):
        pipeline.train(config, finished)
    config.windows.text_noise = 0.0
    before = metric_rows(finished)
    pipeline.train(config, finished)
    assert metric_rows(finished)[:-1] == before
    assert metric_rows(finished)[-1]["step"] == config.self_forcing.steps


def actions_in(data):
    return {action for prompt in dataset.describe(data).prompts for _, action in prompt}


def take_up(root, stage):
    (root / "run").rename(root / "unbroken")
    (root / "stopped" / stage).rename(root / "run")
    run(train, *FIRST_COMMAND)
    assert (root / "run" / "rollout.mp4").exists()


@pytest.mark.parametrize("stage", workdir.MODEL_FOLDERS)
def test_a_run_stopped_inside_a_stage_ends_as_it_would_have_and_keeps_its_labels(stage, unpack):
    take_up(root := unpack("0.3.0"), stage)
    assert_close(losses(root / "run"), losses(root / "unbroken"))
    assert_close(*(stored_weights(root / name / "model") for name in ("run", "unbroken")), 1e-3)
    assert "Tap" not in actions_in(root / "run" / "data")


def test_a_run_stopped_inside_its_data_is_labelled_by_one_rule_throughout(unpack):
    take_up(root := unpack("0.3.0"), "prepare")
    data = dataset.Dataset(root / "run" / "data", workdir.recorded_config(root / "run"))
    for split in data.splits.values():
        for episode in split.episodes:
            shown = [data.prompts[index][0][1] for index in split.read(episode, range(1, 5))[1]]
            assert shown == ["standing", "standing", "Tap", "Roll"]


def test_its_evaluation_gives_the_same_statistics_and_keeps_its_verdicts(unpack):
    folder = unpack("0.3.0") / "evaluation"
    then = json.loads((folder / "rated.json").read_text())
    run(rate, folder, "--results")
    assert json.loads((folder / "rated.json").read_text()) == then
    silent = type("Judge", (), dict(model="eyes", compare=lambda *_: None))()
    assert vision_judge.judge_folder(folder, silent)["seen"]["mean_score"]["model"] == 3


def test_its_converted_weights_open(unpack):
    config = small_config(**{"pretrained.folder": unpack("0.3.0") / "converted"})
    opened = pretrained.obtain(config)
    assert build.build_codec(config, opened.vae_weights()).params["latents_std"].tolist() == [
        1,
        2,
        3,
        4,
    ]
    assert stored_weights(opened.folder).keys() == build.abstract_params(config).keys()


def test_its_models_recordings_are_known_from_the_run_around_it(unpack):
    root, flags = unpack("0.3.0"), ["--manifest", "footage.jsonl", "--only", "seen"]
    shutil.copytree("run/model", "alone")
    for model, expected in (("run", (1, 2, True)), ("alone", (3, 0, False))):
        run(evaluate, "--model", model, *flags, "--out", f"of_{model}")
        results = json.loads((root / f"of_{model}" / "results.json").read_text())
        assert tuple(results["recordings"].values()) == expected
    assert "may not be held out" in (root / "of_alone" / "report.html").read_text()
