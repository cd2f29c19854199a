"""The launch scripts, against stand-ins for the cloud tools and sbatch. See stand_in.py."""

import itertools
import json
import os
import re
import runpy
import shlex
import subprocess
import sys

import pytest
from support import ROOT, slow

from incantation_jax import UserError
from incantation_jax.core.config import load_config
from incantation_jax.training.phases import phases
from incantation_jax.training.workdir import MODEL_FOLDERS

AWKWARD = [
    "--config=arena",
    "--workdir",
    "gs://b/it's a $(run) `x`;",
    '--config.data.neutral="*" & \\',
]
AWKWARD += [f"--config.{stage}.batch=256" for stage in ("teacher", "ode_init", "self_forcing")]
JOB = ["-m", "incantation_jax.train", "--distributed", *AWKWARD]
FLAGS = {
    "tpu": "--name demo --project p --zone z --type v5p-128 --runtime r",
    "xpk": "--name demo --cluster c --project p --zone z --type v6e-256",
    "slurm": "--partition gpu --nodes 2 --python /bin/true",
}
GKE_FLAGS = "--name demo --image registry.invalid:5000/worker --type tpu7x-64"


def stand_in(path):
    path.write_text(f"#!{sys.executable} -S\n{(ROOT / 'tests' / 'stand_in.py').read_text()}")
    path.chmod(0o755)
    return path


def launch(
    tmp_path, script, *more, job=AWKWARD, outcomes="done", workers=2, checked=False, **variables
):
    """Unless the command is to be `checked`, which takes seconds, `true` stands in for Python."""
    for tool in ("gcloud", "xpk", "docker", "kubectl", "sbatch"):
        stand_in(tmp_path / tool)
    (calls := tmp_path / "calls").touch()
    env = dict(PATH=f"{tmp_path}:{os.defpath}", CALLS=calls, OUTCOMES=outcomes, POLL_SECONDS="0")
    env |= dict(WORKERS=str(workers), PYTHON=sys.executable if checked else "/bin/true")
    env |= variables
    flags = GKE_FLAGS if script == "gke" else FLAGS[script]
    line = [ROOT / "launch" / f"{script}.sh", *flags.split(), *more, "--", "train", *job]
    result = subprocess.run(line, env=env, capture_output=True, text=True, timeout=300)
    return result, [json.loads(line) for line in calls.read_text().splitlines()]


def inner_job(calls):
    """The words that a shell makes of the command which is handed on."""
    (word,) = (word for call in calls for word in call if "incantation_jax.train" in word)
    printed = subprocess.check_output(["sh", "-c", f"printf '%s\\0' {word.partition('=')[2]}"])
    return printed.decode().split("\0")[:-1][-len(JOB) :]


def slices_used(calls):
    verbs = [call[3] for call in calls if call[3] in ("create", "delete")]
    assert verbs == ["create", "delete"] * (len(verbs) // 2), "a slice was left running"
    return len(verbs) // 2


@pytest.mark.parametrize("script", FLAGS)
def test_arguments_reach_the_workers_unchanged(tmp_path, script):
    result, calls = launch(tmp_path, script, checked=True)
    assert result.returncode == 0, result.stderr
    assert inner_job(calls) == JOB
    for worker in tmp_path.glob("slice-*/*/arguments"):
        assert worker.read_text().split("\0")[:-1] == JOB


@pytest.mark.parametrize("script", FLAGS)
def test_a_dry_run_prints_the_commands_and_calls_nothing(tmp_path, script):
    result, calls = launch(tmp_path, script, "--dry-run")
    assert (result.returncode, calls) == (0, [])
    assert inner_job(map(shlex.split, result.stdout.splitlines())) == JOB


@pytest.mark.parametrize(
    ("outcomes", "slices", "status"),
    [
        ("preempted preempted done", 3, 0),
        ("gone gone done", 3, 0),
        ("dropped", 1, 0),
        ("broken", 1, 2),
        ("unreachable", 1, 2),
        ("preempted gone preempted", 3, 2),
    ],
)
def test_only_the_jobs_own_word_is_success_and_only_a_preempted_slice_is_replaced(
    tmp_path, outcomes, slices, status
):
    result, calls = launch(tmp_path, "tpu", "--restarts", "2", outcomes=outcomes)
    assert (result.returncode, slices_used(calls)) == (status, slices), result.stderr
    assert ("The loss is not finite." in result.stdout) == (outcomes == "broken")
    assert all(path.read_text() == "started\n" for path in tmp_path.glob("slice-*/*/starts"))


def test_a_slice_of_more_workers_than_gcloud_reaches_at_once_finishes(tmp_path):
    result, calls = launch(tmp_path, "tpu", workers=66)
    assert (result.returncode, slices_used(calls)) == (0, 1), result.stderr
    assert len(list(tmp_path.glob("slice-1/*/starts"))) == 66


def test_a_slice_that_was_already_there_is_not_deleted(tmp_path):
    result, calls = launch(tmp_path, "tpu", outcomes="taken")
    assert result.returncode != 0
    assert [call[3] for call in calls] == ["create"]


@pytest.mark.parametrize(
    "flags", [["--slices", "two"], ["--zoen", "z"], ["--zone", ""], ["--type", "tpu7x-8"]]
)
def test_a_bad_flag_is_named_before_anything_is_made(tmp_path, flags):
    result, calls = launch(tmp_path, "tpu", *flags)
    assert (result.returncode, calls) == (2, [])
    assert flags[0] in result.stderr.splitlines()[0]


@pytest.mark.parametrize("script", ["tpu", "xpk", slow("gke")])
def test_the_example_at_a_scripts_head_is_sound_and_without_its_shared_folder_is_not(
    tmp_path, script
):
    head = (ROOT / "launch" / f"{script}.sh").read_text()
    example = re.search(r"-- train (.*?)\nset ", head, re.DOTALL)[1].replace("\\\n#", "")
    job = subprocess.check_output(["bash", "-c", f"echo {example}"], text=True).split()
    result, _ = launch(tmp_path, script, "--dry-run", job=job, checked=True)
    assert result.returncode == 0, result.stderr
    job = [word for word in job if "pretrained" not in word]
    result, calls = launch(tmp_path, script, job=job, checked=True)
    assert (result.returncode, calls) == (2, [])
    assert "--config.pretrained.folder=gs://BUCKET/NAME" in result.stderr


def test_slurm_refuses_an_interpreter_without_a_gpu_plugin(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -S "$@"\n')
    python.chmod(0o755)
    result, calls = launch(tmp_path, "slurm", "--python", python)
    assert (result.returncode, calls) == (2, [])
    assert "make install ACCELERATOR=cuda" in result.stderr
    (tmp_path / "site" / "jax_plugins").mkdir(parents=True)
    result, calls = launch(tmp_path, "slurm", "--python", python, PYTHONPATH=tmp_path / "site")
    assert (result.returncode, len(calls)) == (0, 1)


@pytest.mark.parametrize(
    ("slice_type", "flag_count", "fusion"),
    [("v3-8", 0, None), ("v4-8", 1, None), ("v5p-8", 3, "false"), ("v5litepod-4", 5, "true")],
)
def test_workers_get_the_libtpu_flags_of_their_generation(tmp_path, slice_type, flag_count, fusion):
    launch(tmp_path, "tpu", "--type", slice_type, workers=1)
    value = (tmp_path / "slice-1" / "0" / "libtpu_init_args").read_text()
    flags = dict(flag.split("=") for flag in value.split())
    assert (len(flags), flags.get("--xla_tpu_enable_async_collective_fusion")) == (
        flag_count,
        fusion,
    )


@pytest.mark.parametrize("value", ["--a=1 --b='$x'", ""])
def test_user_libtpu_init_args_replace_the_defaults(tmp_path, value):
    launch(tmp_path, "tpu", workers=1, LIBTPU_INIT_ARGS=value)
    assert (tmp_path / "slice-1" / "0" / "libtpu_init_args").read_text() == value
    _, calls = launch(tmp_path, "xpk", LIBTPU_INIT_ARGS=value)
    command = shlex.split(calls[-1][-1].removeprefix("--command="))
    assert command[:3] == ["exec", "env", f"LIBTPU_INIT_ARGS={value}"]


def get_job_spec(jobset):
    (replicated_job,) = jobset["spec"]["replicatedJobs"]
    return replicated_job["template"]["spec"]


def test_gke_pushes_an_image_and_creates_a_jobset_that_runs_it(tmp_path):
    flags = "--type tpu7x-128 --slices 2 --restarts 3 --queue batch --service-account trainer"
    flags += " --node-selector cloud.google.com/gke-spot=true"
    result, calls = launch(tmp_path, "gke", *flags.split(), checked=True)
    assert result.returncode == 0, result.stderr
    build, push, create = calls
    jobset = json.loads((tmp_path / "jobset.json").read_text())
    job_spec = get_job_spec(jobset)
    pod_spec = job_spec["template"]["spec"]
    (container,) = pod_spec["containers"]
    assert f"--tag={container['image']}" in build
    assert (push, create[0]) == (["push", container["image"]], "create")
    assert jobset["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "batch"}
    assert jobset["spec"]["failurePolicy"] == {"maxRestarts": 3}
    assert jobset["spec"]["replicatedJobs"][0]["replicas"] == 2
    assert job_spec["completions"] == job_spec["parallelism"] == 16
    assert pod_spec["serviceAccountName"] == "trainer"
    assert pod_spec["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu7x",
        "cloud.google.com/gke-tpu-topology": "4x4x4",
        "cloud.google.com/gke-spot": "true",
    }
    assert container["env"] == [
        {"name": "LIBTPU_INIT_ARGS", "value": "--xla_enable_async_all_gather=true"}
    ]
    # Kubernetes replaces $$ with $, and $(NAME) with a variable's value.
    command = [
        re.sub(r"\$(\$)|\$\(\w+\)", lambda match: match[1] or "", argument)
        for argument in container["command"]
    ]
    assert command == ["bash", "launch/tpu_worker.sh", *JOB]
    context = tmp_path / "context"
    copies = re.findall(r"^COPY (.*) \S+$", (context / "launch" / "Dockerfile").read_text(), re.M)
    for path in [*" ".join(copies).split(), "incantation_jax/train.py", "configs/arena.py"]:
        assert (context / path).exists(), path


def test_gke_dry_run_prints_the_commands_and_calls_nothing(tmp_path):
    result, calls = launch(tmp_path, "gke", "--dry-run")
    assert (result.returncode, calls) == (0, [])
    commands = re.findall(r"^(?:docker|kubectl) \w+", result.stdout, re.MULTILINE)
    assert commands == ["docker build", "docker push", "kubectl create"]


@pytest.mark.parametrize(
    ("topology", "accelerator", "shape", "host_count"),
    [
        ("v4-8", "tpu-v4-podslice", "2x2x1", 1),
        ("v5litepod-32", "tpu-v5-lite-podslice", "4x8", 8),
        ("v5p-256", "tpu-v5p-slice", "4x4x8", 32),
        ("v6e-256", "tpu-v6e-slice", "16x16", 64),
    ],
)
def test_jobset_selects_the_nodes_of_its_topology(
    topology, accelerator, shape, host_count, monkeypatch, capsys
):
    flags = "--name=n --image=i --restarts=0 --service-account=s --libtpu-init-args="
    monkeypatch.setattr(sys, "argv", ["jobset", *flags.split(), f"--topology={topology}", "x.py"])
    runpy.run_path(str(ROOT / "launch" / "jobset.py"))["main"]()
    job_spec = get_job_spec(json.loads(capsys.readouterr().out))
    assert job_spec["parallelism"] == host_count
    assert list(job_spec["template"]["spec"]["nodeSelector"].values()) == [accelerator, shape]


def test_gke_creates_no_jobset_if_the_push_fails(tmp_path):
    result, calls = launch(tmp_path, "gke", outcomes="denied")
    assert result.returncode != 0
    assert [call[0] for call in calls] == ["build", "push"]


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--type", "h100-8"), ("--type", "tpu7x-4"), ("--node-selector", "spot"), ("--image", "a:b")],
)
def test_gke_names_an_invalid_flag_before_it_builds(tmp_path, flag, value):
    result, calls = launch(tmp_path, "gke", flag, value, checked=True)
    assert (result.returncode, calls) == (2, [])
    assert flag in result.stderr and value in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train --config arena", "--workdir is runs"),
        ("train --config arena --workdir gs://b/r --data data", "--data is data"),
        ("prepare --config footage --out gs://b/d --manifest m.jsonl", "--manifest is m.jsonl"),
        ("prepare --config footage --out gs://b/d", "needs a --manifest"),
        ("train --config tests/tiny.py --workdir gs://b/r", "only configs/ is copied"),
        ("train --config boxing --workdir gs://b/r", "filmed into a local folder"),
        ("train --config arena --workdir gs://b/r --config.teacher.stepz=1", "teacher.steps"),
        ("train --config smoke --workdir gs://b/r", "64 device.* cannot share"),
        ("train --config smoke --workdir gs://b/r[1]", "cannot have"),
    ],
)
def test_what_cannot_work_on_a_slice_is_refused(words, message, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT / "launch")
    monkeypatch.setattr(sys, "argv", ["preflight", "v5p-128", "1", "", *words.split()])
    with pytest.raises(UserError, match=message):
        __import__("preflight").main()


@pytest.mark.parametrize(
    ("group", "rows"), [("conditioning", 6), ("attention", 4), ("context", 10), ("distillation", 4)]
)
def test_each_ablation_is_a_sound_config_and_scores_a_model_that_it_trained(tmp_path, group, rows):
    python = stand_in(tmp_path / "python")
    env = dict(PATH=os.defpath, PYTHON=python, CALLS=tmp_path / "calls")
    subprocess.run([ROOT / "launch" / "ablations.sh", "o ut", group], env=env, check=True)
    trained, scored = {}, set()
    for line in (tmp_path / "calls").read_text().splitlines()[1:]:
        words = json.loads(line)
        flags = dict(itertools.pairwise(words))
        changes = [word[9:].split("=") for word in words if word.startswith("--config.")]
        if "--stage" in flags:
            for phase in phases(load_config(flags["--config"], changes)):
                phase.check(devices=1)
            trained[f"{flags['--workdir']}/{MODEL_FOLDERS[flags['--stage']]}"] = changes
        else:
            for model in filter(None, map(flags.get, ("--model", "--baseline"))):
                before = trained[model if model.endswith("_model") else f"{model}/model"]
                config = load_config("arena_shipped", before + changes)
                scored.add((model.rpartition("/")[2], str(config)))
    assert len(scored) == rows
