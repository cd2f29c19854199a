import datetime
import importlib.metadata
import json
import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, TINY, succeed

from incantation_jax import UserError, benchmark
from incantation_jax.benchmarking import exactness, latency, machine, sweeps, training_step
from incantation_jax.benchmarking.random_model import random_model
from incantation_jax.benchmarking.suite import Options
from incantation_jax.core.config import load_config, settings_of
from incantation_jax.method import ring
from incantation_jax.runtime import chips
from incantation_jax.runtime import target as targets
from incantation_jax.streaming.engine import cpu
from incantation_jax.weights import cost

ABSENT_ON_A_BARE_MACHINE = "av PIL clu ftfy grain tensorboardX tensorflow_datasets torch"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """One whole benchmark, with the data libraries made impossible to import."""
    folder = tmp_path_factory.mktemp("benchmark")
    for name in ABSENT_ON_A_BARE_MACHINE.split():
        (folder / f"{name}.py").write_text("raise ImportError")
    flags = ["--frames", "10", "--json", "b.json", "--hlo", "hlo", "--trace", "trace"]
    flags += ["--sweep", "batch=2", "--profile"]
    result = succeed("benchmark", "--config", TINY, *flags, cwd=folder, PYTHONPATH=str(ROOT))
    return folder, json.loads((folder / "b.json").read_text()), result.stdout


def test_the_benchmark_reports_its_figures_and_how_they_were_made(run):
    folder, results, table = run
    assert results["compilations_while_timed"] == 0
    assert (results["attention"], results["dtype"]) == ("xla", "float32")
    assert results["versions"]["jax"] == jax.__version__
    assert results["fraction_of_floor"] == results["floor"]["ms"] / results["ms_per_latent"]["p50"]
    assert results["compile_seconds"]["cold"] > results["compile_seconds"]["warm"] == 0
    assert results["new_phrase"]["ms"] > 0
    (doubled,) = results["sweep"]
    assert doubled["floor"]["flops"] == pytest.approx(2 * results["floor"]["flops"], rel=0.01)
    assert re.search("ms per latent +p50 .* p95 .* p99", table)
    assert "dot" in (folder / "hlo" / "denoise.optimized.txt").read_text()
    assert list(folder.glob("trace/**/*.xplane.pb"))


def test_the_json_has_raw_samples_its_provenance_and_a_profile(run):
    folder, results, table = run
    assert np.median(results["samples"]["ms_per_latent"]) == results["ms_per_latent"]["p50"]
    assert results["version"] == importlib.metadata.version("incantation-jax")
    assert datetime.datetime.fromisoformat(results["date"]).tzinfo == datetime.UTC
    assert (results["commit"] is not None) == (ROOT / ".git").exists()
    assert results["hardware"]["core_count"] == os.cpu_count()
    by_class = results["profile"]["ms_by_class"]
    assert all(by_class[name] > 0 for name in ("matmul", "attention", "elementwise", "idle"))
    assert re.search("ms by class +matmul", table)
    benchmark.main(["--compare", *[str(folder / "b.json")] * 2])


def test_a_training_step_is_timed_with_its_mfu_and_planned_memory(monkeypatch):
    monkeypatch.setattr(chips, "peak_flops", lambda *_: 1e9)
    config = settings_of(load_config(TINY))
    results = training_step.time_training(config, "teacher", machine.Limits(1e9, 1e9))
    assert results["mfu"] == cost.teacher_step_flops(config) / results["seconds_per_step"] / 1e9
    assert results["memory_bytes"]["plan"] > 0 and np.isfinite(results["last_metrics"]["loss"])


def test_the_parts_add_up_to_the_wall_clock(monkeypatch):
    ticks = iter(range(10**6))
    player = latency.Player(random_model(load_config(TINY)), 1)
    monkeypatch.setattr(latency, "time", type("Clock", (), {"perf_counter": ticks.__next__}))
    parts = player.time_parts(100)
    assert parts.pop("all") == pytest.approx(sum(parts.values()), rel=0.01)
    assert list(parts) == ["text", "denoise", "decode", "copy"]
    figures = latency.time_session(player, 10)
    assert figures["ms_per_latent"]["p50"] == 4000 / figures["video_frames_per_second"]


def test_the_check_passes_and_can_fail(monkeypatch):
    config = load_config(TINY)
    results = exactness.check_fast_path(config)
    assert results["agrees"]
    assert list(results["attention_error_by_key_length"]) == [8, 16, 24, 32]
    monkeypatch.setattr(ring, "frames_in", lambda newest, slots: jnp.zeros((1, slots), int))
    config.sampling.shift = 4.0  # Another sampler, so that the step is traced again.
    assert not exactness.check_fast_path(config)["agrees"]


def test_the_check_finds_a_kernel_that_reads_past_one_length(monkeypatch):
    kernel = cpu.ByHead.__call__

    def careless(self, query, key, value, lengths, bias=None):
        return kernel(self, query, key, value, lengths + (lengths == 16), bias)

    monkeypatch.setattr(cpu.ByHead, "__call__", careless)
    errors = exactness.attention_errors(random_model(load_config(TINY, [("context.recent", "1")])))
    assert [length for length, error in errors.items() if error > 1e-4] == [16]


def test_tuning_keeps_a_variant_only_if_it_is_faster_and_right(monkeypatch, capsys, tmp_path):
    def time_frames(player, count):
        return np.full(count, {1: 3.0, 16: 2.0, 64: 1.0}[player.session.model.target.tile])

    error = exactness.worst_error
    monkeypatch.setattr(latency.Player, "time_frames", time_frames)
    monkeypatch.setattr(exactness, "worst_error", lambda m, e: error(m, e) + (m.target.tile == 64))
    benchmark.main(["--config", TINY, "--tune", "--frames", "2", "--json", str(tmp_path / "t")])
    results = json.loads((tmp_path / "t").read_text())
    assert [row.get("verdict") for row in results["variants"]] == [None, "kept", "wrong"]
    assert results["best"] == {"settings": {"engine.tile": 16}, "ms": 2.0}
    assert "--config.engine.tile=16" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--compile-for h200-1", "only the H100 can be compiled for"),
        ("--compile-for h100-3", "3 chips cannot share .* 1, 2, 4, 8"),
        ("--compile-for h100-16", "16 chips cannot share"),
        ("--compile-for h100-4 --config.sampling.chips=2", "sampling.chips is 2, and h100-4 has 4"),
        ("--compile-for v6e-4 --config.sampling.precision=fp8", "TPU v6 lite has no arithmetic"),
        ("--compile-for v5e-4 --config.engine.attention=cudnn", "cannot be cudnn"),
        ("--compile-for v5e-4", r"needs libtpu.*\[tpu\]"),
        ("--compile-for h100-1", r"needs jax-cuda13-plugin.*\[compile\]"),
        ("--compile-for h100-1 --frames 3", "runs nothing"),
        ("--config.sampling.precision=fp4", "Unknown sampling.precision 'fp4'"),
        ("--config.sampling.chips=2", "sampling.chips is 2, and this host has 1"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, message, monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    monkeypatch.setattr(machine, "measure_limits", None)  # Which allocates gigabytes.
    with pytest.raises(UserError, match=message):
        benchmark.main(["--config", "wan5b", *flags.split()])


def test_the_cost_formula_counts_what_xla_does_where_nothing_is_scanned():
    sizes = {"width": 768, "heads": 12, "ffn": 2048, "layers": 3, "time_features": 2}
    config = load_config(TINY, [(f"model.{name}", str(size)) for name, size in sizes.items()])
    config.sampling.student_steps, config.model.patch = 1, 1
    counted = random_model(config).engine.traced(1)["denoise"].lower().cost_analysis()["flops"]
    # XLA also counts norms, softmax and the embeddings, which the formula leaves out.
    assert 0.95 < cost.student_frame(config, 1).flops / counted < 1


def test_the_5b_frame_costs_eleven_teraflops():
    work = cost.student_frame(load_config("wan5b"), 1)
    assert work.flops == pytest.approx(11.2e12, rel=0.02)


def test_a_gpu_that_cannot_use_cudnn_says_so(caplog):
    gpu = targets.described(chips.read_topology("h100-1"), devices=["a card"])
    assert targets.for_sampling(load_config("wan5b"), gpu).attention == "cudnn"
    assert not caplog.text
    assert targets.for_sampling(load_config(TINY), gpu).attention == "xla"
    assert "slower" in caplog.text


@pytest.mark.parametrize("sweep", ["batch", "batch=0", "size=1", "resolution=48", "window=2,,3"])
def test_a_malformed_sweep_is_refused(sweep):
    with pytest.raises(UserError, match="--sweep takes"):
        sweeps.points(sweep, load_config(TINY), Options())


def test_sweeps_change_what_they_name():
    config = load_config(TINY)
    ((wider, _),) = sweeps.points("window=7", config, Options()).values()
    ((larger, _),) = sweeps.points("resolution=96x120", config, Options()).values()
    assert (wider.context.recent, wider.context.cap, wider.data.height) == (7, 8, 48)
    assert (larger.data.height, larger.data.width, larger.context.recent) == (96, 120, 2)


def test_a_python_without_torch_is_refused_before_anything_is_timed():
    with pytest.raises(UserError, match="false cannot import torch"):
        benchmark.main(["--config", TINY, "--baseline", "torch", "--torch-python", "false"])


@pytest.mark.slow
def test_the_gpu_script_writes_json_for_each_step(tmp_path):
    env = os.environ | {"CONFIG": TINY, "PYTHON": sys.executable, "PATIENCE": "10"}
    out = tmp_path / "with space"
    subprocess.run([ROOT / "launch/gpu_check.sh", out, "teacher", "training"], env=env, check=True)
    read = {path.stem: json.loads(path.read_text()) for path in out.glob("*.json")}
    assert {name: row["status"] for name, row in read["summary"].items()} == {
        "compile": 0,
        "teacher": 0,
        "training": 0,
    }
    assert read["teacher"]["sampler"] == "teacher, 2 steps"
    assert read["training"]["model_flops_utilisation"] > 0
