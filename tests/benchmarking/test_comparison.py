"""`--compare`, `--against` and the profile's arithmetic, on synthetic timings."""

import json
import sys

import numpy as np
import pytest
from support import TINY, run

from incantation_jax import UserError, benchmark
from incantation_jax.benchmarking import comparison, profile
from incantation_jax.benchmarking.profile import Kernel


def simulate_run(rng, median_ms=20.0, drift=0.01):
    """Samples with a heavy tail, a slow drift, and an offset for the whole process."""
    logs = rng.normal(0, drift, 4).repeat(100) + rng.exponential(0.03, 400) + rng.normal(0, 0.005)
    return comparison.Result(samples={"ms_per_latent": (median_ms * np.exp(logs)).tolist()})


@pytest.mark.parametrize(
    ("factor", "drift", "expected_rate"),
    [(1, 0.01, 0), (1, 0.2, 0), (1.1, 0.01, 1), (0.5, 0.01, 0)],
)
def test_only_a_slowdown_beyond_noise_is_reported(factor, drift, expected_rate):
    rng = np.random.default_rng(0)
    pairs = [
        (simulate_run(rng, 20, drift), simulate_run(rng, 20 * factor, drift)) for _ in range(200)
    ]
    rate = np.mean([comparison.compare_results(*pair)["is_slower"] for pair in pairs])
    assert rate == pytest.approx(expected_rate, abs=0.025)


def test_compare_prints_ratios_and_differences_and_sets_the_exit_status(tmp_path, capsys):
    rng, (fast, slow) = np.random.default_rng(0), (tmp_path / "fast.json", tmp_path / "slow.json")
    for path, median_ms, version in ((fast, 20, "1"), (slow, 30, "2")):
        result = simulate_run(rng, median_ms).model_copy(update={"versions": {"jax": version}})
        path.write_text(result.model_dump_json(), "utf-8-sig")
    run(benchmark, "--compare", slow, fast)
    assert "B is faster" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="1"):
        run(benchmark, "--compare", fast, slow, "--json", tmp_path / "comparison.json")
    assert "versions.jax was '1' and is now '2'" in capsys.readouterr().out
    (row,) = json.loads((tmp_path / "comparison.json").read_text())["metrics"]
    assert 1.3 < row["low"] < 1.5 < row["high"] < 1.7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"ms_per_latent": {"p50": 2}}', "has no timing samples"),
        ('{"samples": {"ms_per_latent": [1, 0, 2]}}', "greater than 0"),
        ('{"samples": {"ms_per_latent": [1, 2]}}', "no metric of 3 samples"),
        ("{", "a.json: .*Invalid JSON"),
    ],
)
def test_a_result_that_cannot_be_compared_is_refused(tmp_path, text, message):
    (path := tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=message):
        run(benchmark, "--compare", path, path)


def test_against_alternates_the_order_and_cancels_a_drift_that_both_sides_share(
    monkeypatch, capsys
):
    rng, calls = np.random.default_rng(0), []

    def run_benchmark(python, environment, argv):
        calls.append(environment.get("XLA_FLAGS"))
        assert (python, argv) == (sys.executable, ["--config", TINY, "--rounds", "4"])
        return simulate_run(rng, (20 if environment else 22) * 1.5 ** ((len(calls) - 1) // 2))

    monkeypatch.setattr(comparison, "_run_benchmark", run_benchmark)
    with pytest.raises(SystemExit, match="1"):
        run(benchmark, "--config", TINY, "--against", "--xla_flag=1", "--rounds", 4)
    assert calls == ["--xla_flag=1", None, None, "--xla_flag=1"] * 2
    assert "B is slower" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("other", "message"),
    [("no-such-python", "takes a Python executable"), ("--xla_no_such_flag", "Unknown flag")],
)
def test_against_names_an_environment_that_cannot_run(other, message):
    with pytest.raises(UserError, match=message):
        run(benchmark, "--config", TINY, "--against", other)


@pytest.mark.parametrize(
    ("description", "expected"),
    [
        ("nvjet_tst_192x208_64x4_2x1_v_bz_coopB_bias_NNT", "matmul"),
        ("sm90_xmma_gemm_bf16bf16_bf16f32_f32_nn_n_tilesize128x128x64", "matmul"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "convolution"),
        ("loop_convert_fusion_3", "elementwise"),
        ("MemcpyD2H", "copy"),
        ("ynn_fusion.7 dot jit(step)/DiT/attention/dot_general", "attention"),
    ],
)
def test_kernels_are_classified_by_name(description, expected):
    assert profile.classify_kernel(description) == expected


def test_idle_time_counts_overlapping_kernels_once():
    spans = [("dot.1", 0, 4), ("dot.2", 1, 1), ("add", 3, 3), ("add", 8, 1)]
    kernels = [Kernel(name, name, 1e6 * start, 1e6 * length) for name, start, length in spans]
    summary = profile.summarize_kernels(kernels, wall_ns=10e6, frame_count=2)
    expected = {"matmul": 2.5, "attention": 0, "elementwise": 2, "idle": 1.5}
    assert summary["ms_by_class"] == pytest.approx(expected)
    assert summary["kernels"][0] == {"kernel": "dot", "class": "matmul", "ms": 2.5, "calls": 1}
