"""What a machine must be and have, and what its float32 must mean."""

import importlib
import json
import os
import re
import runpy
import sys
import types

import jax
import numpy as np
import pytest
from support import ROOT, random_params, run

from incantation_jax import UserError, plan
from incantation_jax.runtime import chips, elsewhere, target
from incantation_jax.text import t5
from incantation_jax.text.encoder import TextEncoder
from incantation_jax.weights import build


def products(program):
    found = re.findall(r"dot_general.*", program.as_text())
    assert found
    return {"HIGHEST" in each for each in found}


def test_products_that_are_meant_to_be_float32_ask_for_it(config, encoder, monkeypatch):
    read_time = jax.jit(build.build_backbone(config).read_time)
    assert products(read_time.lower(random_params(config), np.ones((1, 1), np.float32))) == {True}
    layer, asked = t5._apply_layer, set()
    monkeypatch.setattr(
        t5, "_apply_layer", lambda *a: (asked.update(products(layer.lower(*a))), layer(*a))[1]
    )
    TextEncoder(str(encoder), 20).encode(["Roll"])
    assert asked == {True}


def test_the_plan_counts_the_vae(tmp_path):
    run(plan, "--config", "wan5b", "--topology", "h100-16", "--json", tmp_path / "plan.json")
    for stage in json.loads((tmp_path / "plan.json").read_text())["stages"].values():
        assert stage["bytes"]["codec"] == pytest.approx(2.82e9, rel=0.01)
        assert stage["bytes_per_chip"] == sum(stage["bytes"].values())


@pytest.mark.parametrize(
    "chosen", [None, "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"]
)
def test_training_takes_the_share_of_a_gpu_that_the_plan_counts_on(chosen, monkeypatch):
    from jaxlib import xla_client

    monkeypatch.setattr(os, "environ", {chosen: "0.5"} if chosen else {})
    monkeypatch.setattr("incantation_jax.cli.run", lambda main: None)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    runpy.run_path(str(ROOT / "incantation_jax" / "train.py"), run_name="__main__")
    taken = xla_client.generate_pjrt_gpu_plugin_options()["memory_fraction"]
    assert taken == (0.5 if chosen else chips.USABLE_MEMORY)


def test_tpu7x_matches_the_figures_of_jax_and_has_fp8_but_no_int8(monkeypatch):
    from jax.experimental.pallas import tpu

    chip, expected = chips.CHIPS["tpu7x"], tpu.get_tpu_info_for_chip(tpu.ChipVersion.TPU_7X, 1)
    assert chip[:3] == (
        expected.hbm_capacity_bytes,
        expected.bf16_ops_per_second,
        expected.mem_bw_bytes_per_second,
    )
    device = types.SimpleNamespace(platform="tpu", device_kind="TPU7x", memory_stats=dict)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert target.here().precisions == chip.precisions == ("float32", "bf16", "fp8")


def test_tpu7x_topologies_count_two_devices_for_each_chip():
    topology = chips.read_topology("2xtpu7x-128")
    assert (topology.chips, str(topology)) == (256, "2xtpu7x-128")
    assert elsewhere.tpu_shape(topology) == ("tpu7x:4x4x4", (2, 2, 1))
    assert str(chips.sizes_of("tpu7x")[0]) == "tpu7x-8"
    with pytest.raises(UserError, match="There is no topology"):
        chips.read_topology("tpu7x-7")


@pytest.mark.parametrize("package", ["data", "server", "benchmarking"])
def test_windows_gets_a_message(package, monkeypatch):
    module = importlib.import_module(f"incantation_jax.{package}")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="inside WSL 2"):
        patch.setattr(sys, "platform", "win32")
        importlib.reload(module)
