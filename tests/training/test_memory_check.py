"""A stage that does not fit is refused before the run starts, and only by its compiled memory."""

import jax
import pytest
from support import tiny_config

from incantation_jax import UserError
from incantation_jax.core.config import load_config, settings_of
from incantation_jax.runtime import chips, sharding
from incantation_jax.runtime import target as targets
from incantation_jax.training import compiling, footprint, pipeline
from incantation_jax.training.footprint import Footprint
from incantation_jax.training.phases import phases


def mock_compiler(monkeypatch, get_bytes):
    def compile_phase(phase, mesh, free_bytes):
        return {"bytes_per_chip": get_bytes(phase), "fits": get_bytes(phase) <= free_bytes}

    monkeypatch.setattr(compiling, "_compiled", compile_phase)


def estimate_bytes(phase):
    estimate = next(Footprint(phase).choices(sharding.make_mesh(0), phase.target))[1]
    return sum(estimate.values()) - estimate["codec"]


def create_gpu(memory_bytes):
    return targets.here()._replace(platform="gpu", memory_bytes=memory_bytes)


def test_last_stage_is_refused_before_any_data_is_prepared(config, tmp_path, monkeypatch):
    mock_compiler(monkeypatch, lambda phase: 10**15 * (phase.stage == "self_forcing"))
    monkeypatch.setattr(footprint, "_activations", lambda *_: 10**15)
    with pytest.raises(UserError, match="The self_forcing stage, with its activations, needs"):
        pipeline.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_finished_stage_is_not_checked(config, tmp_path, monkeypatch):
    def stop_at_check(phase, mesh, hardware):
        raise UserError(f"Checked {phase.name}")

    monkeypatch.setattr(pipeline.folders, "is_finished", lambda _, name: name == "teacher")
    monkeypatch.setattr(pipeline.folders, "has_trained", lambda _: False)
    monkeypatch.setattr(compiling, "fitted", stop_at_check)
    with pytest.raises(UserError, match="Checked ode_init"):
        pipeline.train(config, tmp_path / "run")


def test_compiled_memory_overrules_the_estimate_in_both_directions(config, monkeypatch):
    phase, mesh = phases(settings_of(config))[0], sharding.make_mesh(0)
    monkeypatch.setattr(footprint, "_activations", lambda *_: 2**40)
    cpu = targets.here()._replace(memory_bytes=2**30)
    assert compiling.fitted(phase, mesh, cpu).name == "teacher"
    estimate = next(Footprint(phase).choices(mesh, phase.target))[1]
    monkeypatch.setattr(footprint, "_activations", lambda *_: 0)
    just_enough = sum(estimate.values()) - 2**40 + 1024
    with pytest.raises(UserError, match="with its activations, needs at least"):
        compiling.fitted(phase, mesh, cpu._replace(memory_bytes=just_enough))


def test_cpu_remedy_names_settings_that_fit(encoder, monkeypatch):
    phase = phases(settings_of(tiny_config(encoder, model__remat="none")))[0]
    mock_compiler(monkeypatch, estimate_bytes)
    cpu = targets.here()._replace(memory_bytes=estimate_bytes(phase) // 2)
    with pytest.raises(UserError, match=r"remat=dots --config.teacher.microbatches=4\."):
        compiling.fitted(phase, sharding.make_mesh(0), cpu)
    config = tiny_config(encoder, model__remat="dots", teacher__microbatches=4)
    compiling.fitted(phases(settings_of(config))[0], sharding.make_mesh(0), cpu)


def test_choice_with_a_slightly_larger_estimate_is_tried_before_refusing(config, monkeypatch):
    phase = phases(settings_of(config))[0]
    monkeypatch.setattr(footprint, "_activations", lambda _, examples: 2**40 + 2**30 * examples)
    mock_compiler(monkeypatch, lambda choice: 2**40 * (choice.settings.microbatches != 2))
    selected = compiling.fitted(phase, sharding.make_mesh(0), create_gpu(2**30))
    assert selected.settings.microbatches == 2


@pytest.mark.parametrize(
    ("status", "expected"),
    [("RESOURCE_EXHAUSTED", UserError), ("INTERNAL", jax.errors.JaxRuntimeError)],
)
def test_compiler_out_of_memory_is_a_refusal(config, monkeypatch, status, expected):
    class FailingStep:
        def lower(self):
            raise jax.errors.JaxRuntimeError(f"{status}: in memory space hbm")

    monkeypatch.setattr(compiling, "traced_steps", lambda *_: {"update": FailingStep()})
    with pytest.raises(expected, match=status):
        compiling.fitted(phases(settings_of(config))[0], sharding.make_mesh(0), create_gpu(2**16))


def test_wan5b_lora_needs_more_than_three_quarters_of_a_40_gb_a100(monkeypatch):
    config, mesh = settings_of(load_config("wan5b_lora")), sharding.make_mesh(0)
    a100 = targets.described(chips.read_topology("a100-40gb-1"))
    phase = phases(config, targets.for_training(config, a100))[-1]
    mock_compiler(monkeypatch, estimate_bytes)
    compiling.fitted(phase, mesh, a100)
    with pytest.raises(UserError, match=r"self_forcing .* XLA_CLIENT_MEM_FRACTION=0.9 .* 2 chips"):
        compiling.fitted(phase, mesh, a100._replace(memory_bytes=30 * 10**9))
