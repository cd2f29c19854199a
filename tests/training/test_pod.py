"""All that can be shown of a TPU pod without one: lowering, sharding, splash and the plan."""

import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from support import ROOT, assert_close, normal, pod_programs, tiny_config

from incantation_jax import UserError, plan
from incantation_jax.benchmarking.random_model import abstract_model
from incantation_jax.core.config import STAGES, changed, load_config, settings_of
from incantation_jax.nn import attention, kernels
from incantation_jax.runtime import chips, memory, sharding, tensor_files
from incantation_jax.runtime import target as targets
from incantation_jax.streaming.engine import arrangement
from incantation_jax.training import compiling, planning
from incantation_jax.training.footprint import Footprint
from incantation_jax.training.phases import phases
from incantation_jax.weights import build


def planned_for(name, topology, changes=()):
    config = settings_of(load_config(name, changes))
    return planning.Planner(config, 0.4).plan(chips.read_topology(topology))


def abstract(topology, sizes, names):
    kind = topology.chip.device_kinds[0], topology.chip.units
    platform = ["tpu"] * ("platform" in AbstractDevice.__dataclass_fields__)
    device, auto = AbstractDevice(*kind, *platform), (AxisType.Auto,) * len(names)
    return AbstractMesh(sizes, names, auto, abstract_device=device)


@pytest.mark.parametrize(("name", "batch"), [("v5p-128", None), ("v6e-256", 256)])
def test_the_5b_steps_and_rollout_lower_for_a_pod_with_splash(name, batch):
    config = load_config("wan5b", [(f"{s}.batch", str(batch)) for s in STAGES if batch])
    topology = chips.read_topology(name)
    mesh = abstract(topology, sharding.abstract_mesh(0, topology.chips).axis_sizes, sharding.AXES)
    target = targets.for_training(config, targets.described(topology))
    programs = {
        name: traced.lower(lowering_platforms=("tpu",)).as_text()
        for name, traced in pod_programs(config, mesh, target)
    }
    assert list(programs) == [*STAGES, "rollout"]
    for program in programs.values():
        assert f"mhlo.num_partitions = {topology.chips}" in program
        assert "tpu_custom_call" in program


@pytest.mark.parametrize(
    ("name", "precision"), [("v5e-4", "auto"), ("v6e-4", "auto"), ("v5e-4", "int8")]
)
def test_a_session_of_the_5b_lowers_for_four_tpus_within_their_memory(name, precision):
    config, topology = (
        load_config("wan5b", [("sampling.precision", precision)]),
        chips.read_topology(name),
    )
    hardware = targets.described(topology)
    target = targets.for_sampling(config, hardware, abstract(topology, (4,), ("model",)))
    model = abstract_model(changed(config, {"sampling.decoder": "wan"}), hardware, target)
    step = model.engine.traced(1)["denoise"]
    program = step.lower(lowering_platforms=("tpu",)).as_text()
    assert "mhlo.num_partitions = 4" in program
    assert "tpu_custom_call" in program
    assert ("x3072xi8>" in program) == (precision == "int8")
    # The ring lies as splash reads it: a chip's six heads first, and keys in whole blocks.
    assert "tensor<1x24x3584x128xbf16>" in program
    ring = model.engine.put(jax.eval_shape(model.sampler.start, model.params, model.opening[None]))
    held = memory.tree_bytes((model.params, ring, model.codec))
    print(f"{name} in {precision}: {held / 1e9:.2f} GB on each chip")
    assert held < hardware.memory_bytes / 2


def test_one_v5e_is_refused_the_5b_and_a_host_of_four_shares_it():
    config, topology = load_config("wan5b"), chips.read_topology("v5e-4")
    sizes = tensor_files.flat(build.abstract_params(config)), 2_820_000_000  # With Wan's VAE.
    alone = targets.described(topology, jax.devices()[:1])
    with pytest.raises(UserError, match=r"in bf16 on 1 TPU v5 lite .* needs at least"):
        arrangement.choose_target(config, alone, *sizes)
    host = targets.described(topology, jax.devices()[:1] * 4)
    assert arrangement.choose_target(config, host, *sizes).chips == 4
    large = targets.described(chips.read_topology("h100-8"), jax.devices()[:1] * 8)
    assert arrangement.choose_target(config, large, *sizes).chips == 1


@pytest.mark.slow
def test_the_5b_compiles_on_64_devices_with_nothing_large_replicated_as_plan_says():
    compiled = json.loads(subprocess.check_output([sys.executable, ROOT / "tests/pod_compile.py"]))
    planned = planned_for("wan5b", "v5p-128")["stages"]
    assert list(compiled) == [*STAGES, "rollout"]
    for name, program in compiled.items():
        assert program["arguments"] < 2.6e9  # One whole copy of the weights would be 20 GB.
        assert program["outputs"] < 2.6e9
        # Larger than the largest matrix, an array may be neither whole layers nor a whole batch.
        for shape in program["large"]:
            assert shape[-2:] not in ([3072, 3072], [3072, 14336], [14336, 3072]), (name, shape)
            assert not {64, 128} & set(shape[:2]), (name, shape)
        if name in STAGES:
            assert planned[name]["bytes"]["arguments"] == pytest.approx(program["arguments"], 0.05)


@pytest.mark.parametrize(
    ("queries", "keys", "lengths"), [(130, 650, [[260], [650]]), (12, 12, [[6, 12], [6, 6]])]
)
def test_splash_equals_xla_attention_with_its_gradients_and_ignores_empty_slots(
    queries, keys, lengths
):
    lengths = jnp.array(lengths)
    hidden = (jnp.arange(keys) >= lengths.max(axis=1)[:, None])[..., None, None]
    inputs = normal(0, 2, queries, 2, 128), *(normal(i, 2, keys, 2, 128) for i in (1, 2))

    def with_gradients(kernel, garbage):
        def attend(query, *rest):
            rest = (jnp.where(hidden, garbage, x) for x in rest)
            return kernel(query, *rest, lengths)

        output, backward = jax.vjp(attend, *inputs)
        return output, backward(normal(3, *output.shape))

    run = jax.jit(with_gradients, static_argnums=0)
    assert_close(run(kernels.Splash(interpret=True), 1e4), run(attention.Attention(), 0.0), 1e-5)


@pytest.mark.parametrize(
    ("name", "chip_count", "slices"),
    [("v5p-128", 64, 1), ("v5litepod-16", 16, 1), ("2xV6E-256", 512, 2), ("H100-16", 16, 2)],
)
def test_topologies_are_read_as_their_makers_name_them(name, chip_count, slices):
    topology = chips.read_topology(name)
    assert (topology.chips, topology.slices) == (chip_count, slices)
    assert chips.read_topology(str(topology)) == topology


@pytest.mark.parametrize("name", ["v5p-127", "v3-8", "v6e-0", "v6e-512", "h100-12", ""])
def test_a_topology_that_does_not_exist_is_refused(name):
    with pytest.raises(UserError, match="There is no topology"):
        chips.read_topology(name)


def test_plan_says_what_fits(tmp_path, capsys):
    def fits(topology):
        plan.main(["--config", "wan5b", "--topology", topology, "--json", str(tmp_path / "p")])
        return json.loads((tmp_path / "p").read_text())

    results = fits("v5p-128")
    assert results["fits"]
    assert results["bytes_per_chip"]["self_forcing"] > results["bytes_per_chip"]["teacher"]
    teacher = results["stages"]["teacher"]
    tokens = 64 * 9 * 390
    assert 0.75 < teacher["flops_per_step"] / (6 * 5e9 * tokens) < 1.1
    assert teacher["hours"] == pytest.approx(
        50_000 * teacher["flops_per_step"] / 64 / 459e12 / 1440
    )
    assert not fits("v6e-256")["fits"]
    assert "--config.teacher.batch=256" in capsys.readouterr().out
    assert not fits("v5e-4")["fits"]
    assert "chips or more" in capsys.readouterr().out


def test_following_plans_advice_makes_it_fit():
    changes = [("model.remat", "none")]
    first = planned_for("wan5b", "a100-40gb-16", changes)
    changes += re.findall(r"--config\.([\w.]+)=(\w+)", " ".join(first["advice"]))
    assert not first["fits"]
    assert planned_for("wan5b", "a100-40gb-16", changes)["fits"]


@pytest.mark.parametrize(
    ("name", "topology", "hours"),
    [
        ("wan5b", "v5p-128", 24),
        ("wan5b", "h100-16", 48),
        ("wan5b_lora", "h100-1", 36),
        ("wan5b_lora", "v6e-8", 8),
        ("wan1_3b", "h100-16", 20),
    ],
)
def test_the_shipped_configs_fit_their_topologies_within_their_hours(name, topology, hours):
    planned = planned_for(name, topology)
    assert planned["fits"]
    assert planned["hours"] < hours


def test_the_least_hardware_fits_and_half_of_it_does_not(tmp_path, capsys):
    plan.main(["--config", "wan5b_lora", "--json", str(tmp_path / "p")])
    least = json.loads((tmp_path / "p").read_text())["least_hardware"]
    assert least.keys() == chips.CHIPS.keys()
    assert (
        least["h100"]["training"]["topology"] == least["h100"]["sampling"]["topology"] == "h100-1"
    )
    assert least["v5e"]["sampling"]["chips"] == 2
    assert least["h100"]["sampling"]["floor_ms_per_latent"] == pytest.approx(12, abs=2)
    smallest = chips.read_topology(least["l4"]["training"]["topology"])
    assert planned_for("wan5b_lora", str(smallest))["fits"]
    assert not planned_for("wan5b_lora", f"l4-{smallest.chips // 2}")["fits"]
    assert str(smallest) in capsys.readouterr().out


@pytest.mark.parametrize("rank", [0, 32])
def test_the_formula_counts_a_steps_products_as_xla_does(encoder, rank):
    sizes = dict(model__width=256, model__ffn=1024, model__layers=4, model__patch=1, text__tokens=8)
    plain = dict(model__remat="none", model__unroll=True, teacher__noisings=2)
    config = tiny_config(encoder, **sizes, **plain, adapters__rank=rank, pretrained__model="base")
    phase = phases(settings_of(config))[0]
    (traced,) = compiling.traced_steps(phase, sharding.make_mesh(0)).values()
    counted = traced.lower().compile().cost_analysis()["flops"]
    assert phase.build().flops == pytest.approx(counted, rel=0.08)


def test_a_step_that_compiles_too_large_gives_way_to_the_next_smaller(encoder, monkeypatch):
    phase, tried = phases(settings_of(tiny_config(encoder, model__remat="auto")))[0], []

    def compiled(choice, mesh, room):
        tried.append((choice.config.model.remat, choice.settings.microbatches))
        return {"fits": len(tried) == 2}

    monkeypatch.setattr(compiling, "_compiled", compiled)
    mesh, here = sharding.make_mesh(0), targets.here()
    sizes = [sum(parts.values()) for _, parts in Footprint(phase).choices(mesh, phase.target)]
    assert compiling.fitted(phase, mesh, here).settings.microbatches == 1
    card = here._replace(platform="gpu", memory_bytes=sizes[1] + 1024)
    assert compiling.fitted(phase, mesh, card).settings.microbatches == 4
    assert tried == [("dots", 2), ("dots", 4)]
