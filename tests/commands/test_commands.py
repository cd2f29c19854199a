import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT, command, manifest_line, metric_rows, read_clip, slow, succeed

from incantation_jax.__main__ import VERBS


def test_the_package_lists_every_verb():
    listing = subprocess.check_output(
        [sys.executable, "-m", "incantation_jax"], text=True, cwd=ROOT
    )
    modules = ROOT.glob("incantation_jax/*.py")
    assert {path.stem for path in modules if "cli.run(main)" in path.read_text()} == set(VERBS)
    assert all(f"  {verb} " in listing for verb in VERBS)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --config smoke --config.teacher.stepz=3", "Did you mean 'teacher.steps'?"),
        ("train --config smoke --data nowhere", "nowhere is not a data folder"),
        (
            "prepare --config smoke --manifest m.jsonl --out data",
            "m.jsonl, line 1: The file clip.mp4",
        ),
        ("prompts absent.jsonl", "absent.jsonl: No such file"),
        ("generate --model nowhere --out x.mp4", "nowhere is not a model folder"),
    ],
)
def test_a_mistake_ends_in_one_message(tmp_path, line, message):
    (tmp_path / "m.jsonl").write_text(manifest_line(person_1=[(0, 1, "Roll")]))
    result = command(*line.split(), cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert result.returncode == 1
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_prompts_are_utf8_whatever_the_locale(tmp_path):
    (tmp_path / "m.jsonl").write_text(manifest_line(person_1=[(0, 0.3, "Épée")]))
    result = succeed("prompts", tmp_path / "m.jsonl", PYTHONIOENCODING="ascii")
    assert result.stdout == "Player performs Épée.\n"


EXAMPLES = sorted(path.stem for path in ROOT.glob("examples/*.py"))
ENDINGS = {
    "own_world": r"obey in (9\d|100)% of trials",
    "own_loss": r"The loss went from 0\.\d+ to 0\.\d+",
    "search": r"starts [3-9]\d pixels[^$]*ends [0-3] pixels",
    "gradient": "The video shows Tail swipe",
    "policy": r"learnt policy leads by ([3-9]|\d\d)\.\d[^$]*random policy leads by (-\d|[01])\.",
    "export": "within [01] of 255",
}


@pytest.mark.parametrize("name", [n if n == "search" else slow(n) for n in EXAMPLES])
def test_an_example_runs_against_the_wheel_from_anywhere(site, tmp_path, name, optimised):
    script = shutil.copy(ROOT / "examples" / f"{name}.py", tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    env = os.environ | {"PYTHONPATH": str(site), "TMPDIR": str(tmp_path)}
    said = subprocess.check_output([sys.executable, script], cwd=elsewhere, env=env, text=True)
    assert re.search(ENDINGS[name], said), said


@pytest.mark.slow
def test_the_wheel_trains_and_generates_from_an_empty_folder(site, tmp_path):
    empty, installed = tmp_path, dict(cwd=tmp_path, PYTHONPATH=str(site))
    output = succeed("train", "--config", "smoke", **installed).stdout
    assert "Judge on true video" in output
    run = empty / "runs" / "smoke"
    assert len(read_clip(run / "rollout.mp4")) == 321
    assert len(list(run.glob("samples/*.mp4"))) == 3
    teacher = [row for row in metric_rows(run) if row["stage"] == "teacher"]
    assert teacher[-1]["loss"] < 0.9 * teacher[0]["loss"]
    assert {"motion", "true_motion", "saturation", "true_saturation"} <= teacher[-1].keys()
    succeed(
        "generate", "--model", "runs/smoke/model", "--out", "x.mp4", "--seconds", 1, **installed
    )
    assert len(read_clip(empty / "x.mp4")) == 17
