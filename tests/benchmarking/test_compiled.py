"""What XLA makes of a few layers of the 5B for an H100. Nothing here runs on one."""

import json
import os
import re
import subprocess
import sys

import pytest

from incantation_jax.runtime import hlo

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("optimised")]
RING = 3 * 3510 * 3072 * 2  # Bytes of one layer's raw keys, keys and values.


def run(verb, folder, *flags, **env):
    line = [sys.executable, "-m", f"incantation_jax.{verb}", "--config", "wan5b", *map(str, flags)]
    # A cached program would leave no dump.
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": ""} | env
    subprocess.run([*line, "--json", folder / "out.json"], env=env, check=True)
    return json.loads((folder / "out.json").read_text())


def step(folder, layers, *flags, topology="h100-1", **env):
    flags = (
        "--compile-for",
        topology,
        f"--config.model.layers={layers}",
        "--hlo",
        folder / "hlo",
        *flags,
    )
    facts = run("benchmark", folder, *flags, **env)["programs"]["denoise"]
    return facts, (folder / "hlo" / "denoise.optimized.txt").read_text()


def copies_of_the_ring(facts):
    return [each for each in facts["large_copies_and_pads"] if "3510" in each]


def test_a_frame_of_the_whole_5b_is_one_command_buffer_of_at_most_1200_launches(tmp_path):
    facts, program = step(tmp_path, 30, XLA_FLAGS=f"--xla_dump_to={tmp_path / 'dump'}")
    assert facts["launches"] <= 1200
    assert (facts["loops"], facts["pads_before_products"], copies_of_the_ring(facts)) == (0, 0, [])
    assert facts["bytes"]["updated_in_place"] >= 30 * RING
    assert facts["launches_by_kind"]["attention"] == 5 * 30 - 1
    assert len(re.findall('"epilogue":"BIAS_GELU"', program)) == 2 * 30
    assert "[3072,18432]" not in program  # The modulation's matrix.
    written = {path.name for path in (tmp_path / "hlo").glob("*.optimized.txt")}
    assert written == {"denoise.optimized.txt", "decode.optimized.txt"}
    # XLA's own list of what it launches checks our count.
    (dump,) = tmp_path.glob("dump/*jit_step*thunk_sequence_after_thunk_passes.txt")
    thunks = re.findall(r"^( *)\d+: (k\w+)", dump.read_text(), re.MULTILINE)
    assert [kind for indent, kind in thunks if not indent] == ["kCommandBuffer"]
    assert len(thunks) - 1 == facts["launches"]


@pytest.mark.parametrize(("precision", "narrow"), [("fp8", "f8e4m3fn"), ("int8", "s8")])
def test_the_large_products_are_narrow_calls(tmp_path, precision, narrow):
    facts, text = step(tmp_path, 3, f"--config.sampling.precision={precision}")
    program = hlo.Program(text)
    calls = [each for each, _ in program.launches() if "product" in program.kind(each)]
    inputs = [program.named[call.operands[0]].shape.partition("[")[0] for call in calls]
    assert inputs.count(narrow) == 2 * 3 * 6
    assert set(inputs) == {narrow, "f32"}  # The patches, the head and the rotations stay wide.
    assert facts["launches_by_kind"].get("fp8_product", 0) == (36 if precision == "fp8" else 0)
    assert (facts["pads_before_products"], copies_of_the_ring(facts)) == (0, [])


def test_four_cards_share_the_weights_and_the_ring_and_only_sum(tmp_path):
    facts, _ = step(tmp_path, 3, topology="h100-4")
    assert list(facts["collectives"]) == ["all-reduce"]
    assert facts["collectives"]["all-reduce"]["count"] == 2 * 3 * 5
    assert facts["bytes"]["updated_in_place"] == pytest.approx(3 * RING / 4, rel=0.01)
    assert facts["bytes"]["arguments"] < 300e6
    assert copies_of_the_ring(facts) == []


def test_a_batch_of_mixed_ages_copies_no_ring(tmp_path):
    facts, _ = step(tmp_path, 2, "--batch", 3)
    assert copies_of_the_ring(facts) == []
    assert facts["bytes"]["temporaries"] < 3 * RING


def test_the_teachers_branches_are_one_batch(tmp_path):
    _, program = step(tmp_path, 2, "--teacher")
    assert len(re.findall(r"\(bf16\[800,14336\]", program)) == 2


def test_the_report_sees_the_pads_that_fp8_rows_need_without_tiles(tmp_path):
    facts, _ = step(tmp_path, 2, "--config.engine.tile=1", "--config.sampling.precision=fp8")
    assert facts["pads_before_products"] > 0


@pytest.mark.slow
def test_plan_compiles_each_stage_for_two_nodes(tmp_path):
    flags = "--topology", "h100-16", "--compile", "--config.model.layers=2"
    results = run("plan", tmp_path, *flags, "--config.teacher.low_resolution.steps=0")
    assert list(results["compiled"]) == ["teacher", "ode_init", "self_forcing"]
    for name, stage in results["compiled"].items():
        planned = results["stages"][name]["bytes"]["arguments"]
        assert stage["bytes"]["arguments"] == pytest.approx(planned, rel=0.05)
        assert stage["collectives"]["all-gather"]["bytes"] > 0
        assert stage["launches_by_kind"]["attention"] > 0
    moved, weights = results["compiled"]["teacher"]["collectives"], results["parameters"]
    # A card gives its eighth of each bfloat16 weight once for each direction, or fewer.
    assert moved["all-gather"]["bytes"] <= 1.02 * 2 * 2 * weights / 8
    assert moved["reduce-scatter"]["bytes"] == pytest.approx(4 * weights, rel=0.05)
