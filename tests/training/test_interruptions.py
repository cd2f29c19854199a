"""Real processes: several hosts, kills, SIGTERM and a full disk, each against an unbroken run."""

import contextlib
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest
from support import ROOT, TINY, assert_close, losses, metric_rows, stored_weights, tiny_config

from incantation_jax import UserError
from incantation_jax.core.config import STAGES
from incantation_jax.data.dataset import Dataset
from incantation_jax.training import pipeline

STEPS = 6
SETTINGS = {f"{stage}__steps": STEPS for stage in STAGES} | {"log__sample_every": 4}


@pytest.fixture(scope="module")
def start(encoder, arena_data):
    flags = [f"--config.{name.replace('__', '.')}={value}" for name, value in SETTINGS.items()]
    line = [sys.executable, "-m", "incantation_jax.train", "--config", TINY, *flags]
    line += [f"--config.text.encoder={encoder}", "--config.evaluation.long_seconds=0"]

    with contextlib.ExitStack() as stack:

        def begin(workdir, *more, data=("--data", arena_data), **options):
            words = [*line, "--workdir", workdir, *data, *more]
            process = subprocess.Popen(
                words, cwd=ROOT, stderr=subprocess.PIPE, text=True, **options
            )
            stack.callback(process.kill)
            return process

        yield begin


def finish(*processes, status=0):
    """What each said on standard error."""
    said = [process.communicate(timeout=900)[1] for process in processes]
    assert {process.returncode for process in processes} == {status}, "\n\n".join(said)
    return said


@pytest.fixture(scope="module")
def unbroken(start, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    finish(start(workdir))
    return workdir


def two_hosts(start, workdir, *more, **options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    # Fewer sharded arrays mean fewer collectives, which are slow between processes.
    flags = "--coordinator", address, "--hosts=2", "--config.mesh.min_size=1024"
    return [start(workdir, *more, *flags, f"--host-index={i}", **options) for i in range(2)]


def wait_until(process, condition):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.001)


def reached(workdir, stage, step):
    log = workdir / "metrics.jsonl"
    return lambda: log.exists() and f'"stage": "{stage}", "step": {step},' in log.read_text()


def assert_same_run(workdir, unbroken):
    assert len(metric_rows(workdir)) == len(STAGES) * STEPS
    assert losses(workdir) == losses(unbroken)
    weights = (stored_weights(each / "model") for each in (workdir, unbroken))
    jax.tree.map(np.testing.assert_array_equal, *weights)


@pytest.mark.slow
def test_two_hosts_prepare_and_train_as_one_does_and_stop_together(
    start, unbroken, arena_data, config, tmp_path
):
    leader, other = two_hosts(start, tmp_path, data=())
    wait_until(other, reached(tmp_path, "teacher", 1))
    other.send_signal(signal.SIGTERM)
    (message,) = {said.splitlines()[-1] for said in finish(leader, other, status=143)}
    step = metric_rows(tmp_path)[-1]["step"]
    assert message.startswith(f"teacher stopped at step {step}.")
    assert (tmp_path / "checkpoints" / "teacher" / str(step)).is_dir()
    assert Dataset(tmp_path / "data", config).digest == Dataset(arena_data, config).digest

    said = finish(*two_hosts(start, tmp_path, data=()))
    assert ["on 2 device(s)" in errors for errors in said] == [True, False]
    assert len(metric_rows(tmp_path)) == len(STAGES) * STEPS
    assert_close(losses(tmp_path), losses(unbroken))
    assert_close(stored_weights(tmp_path / "model"), stored_weights(unbroken / "model"), 1e-3)
    assert (tmp_path / "rollout.mp4").exists()


@pytest.mark.slow
def test_killed_at_random_in_each_stage_and_during_saves_it_ends_bit_equal(
    start, unbroken, tmp_path
):
    rng, cut_saves = random.Random(0), 0
    for stage in STAGES:
        process = start(tmp_path)
        wait_until(process, reached(tmp_path, stage, rng.randint(1, 3)))
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        process.communicate()

        def saving(folder=tmp_path / "checkpoints" / stage):
            return any(folder.glob("*.orbax-checkpoint-tmp*"))

        process = start(tmp_path)
        wait_until(process, reached(tmp_path, stage, STEPS))
        wait_until(process, saving)
        process.kill()
        process.communicate()
        cut_saves += saving()
    assert cut_saves
    finish(start(tmp_path))
    assert_same_run(tmp_path, unbroken)


@pytest.fixture
def halfway(unbroken, tmp_path):
    """A copy of the unbroken run, with its student not yet written out."""
    workdir = shutil.copytree(unbroken, tmp_path / "run")
    shutil.rmtree(workdir / "model")
    return workdir


def largest_file(checkpoint):
    return max((p for p in checkpoint.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size)


@pytest.mark.parametrize("damage", ["cut short", "bits flipped", "emptied"])
def test_a_damaged_newest_checkpoint_is_named_and_the_one_before_is_used(
    halfway, unbroken, encoder, damage, caplog
):
    newest = halfway / "checkpoints" / "self_forcing" / str(STEPS)
    contents = bytearray((file := largest_file(newest)).read_bytes())
    if damage == "emptied":
        for path in filter(lambda path: path.is_file(), newest.rglob("*")):
            path.write_bytes(b"")
    elif damage == "cut short":
        file.write_bytes(contents[: len(contents) // 2])
    else:
        contents[len(contents) // 2] ^= 1
        file.write_bytes(contents)
    caplog.set_level("INFO", "incantation_jax")
    pipeline.train(tiny_config(encoder, **SETTINGS), halfway)
    assert f"{newest} is damaged" in caplog.text
    assert f"from step {STEPS - 2}" in caplog.text
    assert (halfway / "damaged" / f"1-self_forcing-{STEPS}").is_dir()
    assert_same_run(halfway, unbroken)


def test_with_no_sound_checkpoint_nothing_is_touched(halfway, encoder):
    saved = sorted(halfway.glob("checkpoints/self_forcing/[0-9]*"))
    for checkpoint in saved:
        largest_file(checkpoint).unlink()
    with pytest.raises(UserError, match=r"No checkpoint in .* can be read"):
        pipeline.train(tiny_config(encoder, **SETTINGS), halfway)
    assert sorted(halfway.glob("checkpoints/self_forcing/[0-9]*")) == saved


def test_a_full_disk_loses_nothing_saved(start, halfway, unbroken):
    folder = halfway / "checkpoints" / "self_forcing"
    shutil.rmtree(folder / str(STEPS))
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    # A sample would meet the limit first. The logs fit under it, and a checkpoint is 500 kB.
    process = start(halfway, "--config.log.sample_every=0")
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (2**15, 2**15))
    (said,) = finish(process, status=1)
    assert "A checkpoint could not be saved" in said
    assert all(path.read_bytes() == contents for path, contents in before.items())
    finish(start(halfway))
    assert_same_run(halfway, unbroken)


def test_the_newest_checkpoints_and_the_best_are_kept(unbroken):
    for stage in ("teacher", "ode_init"):
        saved = [row for row in metric_rows(unbroken) if row["stage"] == stage][1::2]
        best = min(saved, key=lambda row: row["loss"])["step"]
        kept = {int(path.name) for path in unbroken.glob(f"checkpoints/{stage}/[0-9]*")}
        assert kept == {best, STEPS - 2, STEPS}
    drift = {
        row["step"]: sum(abs(np.log(row[n] / row[f"true_{n}"])) for n in ("motion", "saturation"))
        for row in metric_rows(unbroken)
        if row["stage"] == "self_forcing" and "motion" in row
    }
    best = min(drift, key=drift.get)
    assert (unbroken / "checkpoints" / "self_forcing" / str(best)).is_dir()
    assert (unbroken / "best_model").exists() == (best != STEPS)
