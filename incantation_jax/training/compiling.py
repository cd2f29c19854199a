"""Compiles a stage's steps from their shapes, to read them and to choose how they save memory."""

import logging
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings
from incantation_jax.runtime import chips, elsewhere, hlo, hosts, memory, sharding
from incantation_jax.runtime import target as targets
from incantation_jax.runtime.chips import Topology
from incantation_jax.runtime.target import Hardware
from incantation_jax.training.footprint import Footprint
from incantation_jax.training.phases import Phase, phases
from incantation_jax.training.planning import suggest_remedy
from incantation_jax.training.stage import update_at
from incantation_jax.training.train_step import jit_step

_LONGEST_CYCLE = 1000  # Steps, within which a stage is taken to use each of its updates.
_ESTIMATE_TOLERANCE = 1.1  # Estimates within this ratio may be in the wrong order.
_log = logging.getLogger(__name__)

_Choice = tuple[Phase, dict[str, int]]  # A remat and microbatch setting, with its estimated bytes.


def traced_steps(phase: Phase, mesh: Mesh | AbstractMesh) -> dict[str, Any]:
    """Traces each program that the training loop runs, under the name of its update."""
    arguments, stage = phase.arguments(mesh), phase.build()
    placement = jax.tree.map(lambda array: array.sharding, arguments.state)
    where = sharding.batch_sharding(mesh)
    asked = jax.ShapeDtypeStruct((phase.settings.batch,), bool, sharding=where)
    seed = jax.ShapeDtypeStruct((3,), np.uint32, sharding=sharding.replicated(mesh))
    steps = {update_at(stage, step).__name__: step for step in range(1, 1 + _LONGEST_CYCLE)}
    return {
        name: jit_step(phase, mesh, placement, step).trace(*arguments, asked, seed)
        for name, step in steps.items()
    }


def _compiled(phase: Phase, mesh: Mesh, room: int) -> dict[str, Any]:
    """Describes the stage's largest program, with any others under their own names."""
    how = {"remat": phase.config.model.remat, "microbatches": phase.settings.microbatches}
    _log.info("Compiling %s with remat %s and %d microbatch(es).", phase.name, *how.values())
    programs = {}
    for name, traced in traced_steps(phase, mesh).items():
        try:
            sizes = (facts := hlo.describe(traced.lower().compile()))["bytes"]
        except jax.errors.JaxRuntimeError as error:
            # The TPU compiler rejects a program that exceeds HBM, and GPU autotuning allocates.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return how | {"fits": False, "error": str(error).splitlines()[0]}
        needed = sum(sizes.values()) - 2 * sizes["updated_in_place"]
        programs[name] = {"bytes_per_chip": needed, "fits": needed <= room, **facts}
    largest = max(programs, key=lambda name: programs[name]["bytes_per_chip"])
    return how | programs.pop(largest) | programs


class _Trial(NamedTuple):
    """One choice of remat and microbatches, with its estimated and its compiled memory."""

    phase: Phase
    estimate: dict[str, int]
    report: dict[str, Any]
    fits: bool  # On every host.

    def get_required_bytes(self) -> float:
        """Returns the compiled bytes with the codec's, or infinity if compiling ran out."""
        return float(self.report.get("bytes_per_chip", math.inf) + self.estimate["codec"])


def _iter_candidates(footprint: Footprint, mesh: Mesh, usable: int) -> Iterator[_Choice]:
    """Yields the estimate's choice, then ever smaller ones, then any near the smallest."""
    choices = list(footprint.choices(mesh, footprint.phase.target))
    sizes = [sum(estimate.values()) for _, estimate in choices]
    indices = [choices.index(footprint.best(mesh, footprint.phase.target, usable))]
    for index in range(indices[0] + 1, len(choices)):
        if sizes[index] < sizes[indices[-1]]:
            indices.append(index)
    indices += [i for i, size in enumerate(sizes) if size <= _ESTIMATE_TOLERANCE * min(sizes)]
    return (choices[index] for index in dict.fromkeys(indices))


def _compile_until_fit(choices: Iterable[_Choice], mesh: Mesh, usable: int) -> _Trial:
    """Returns the first of `choices` whose compiled programs fit, or else the smallest."""
    trials = []
    for phase, estimate in choices:
        report = _compiled(phase, mesh, usable - estimate["codec"])
        trials.append(_Trial(phase, estimate, report, not hosts.anywhere(not report["fits"])))
        if trials[-1].fits:
            return trials[-1]
    return min(trials, key=_Trial.get_required_bytes)


def _suggest_memory_fraction(hardware: Hardware) -> str:
    """Returns advice for a GPU on which less is free than `plan` assumes, and else nothing."""
    for chip in chips.CHIPS.values():
        is_match = hardware.platform == "gpu" and hardware.name in chip.device_kinds
        if is_match and hardware.memory_bytes < 0.95 * chips.USABLE_MEMORY * chip.memory_bytes:
            return (
                f"JAX has less than the {chips.USABLE_MEMORY:.0%} of this GPU that `plan` assumes: "
                f"free other arrays, and set XLA_CLIENT_MEM_FRACTION={chips.USABLE_MEMORY} before "
                "JAX starts. Otherwise: "
            )
    return ""


def _create_memory_error(
    footprint: Footprint, smallest: _Trial, mesh: Mesh, hardware: Hardware
) -> UserError:
    usable, estimated = hardware.memory_bytes, sum(smallest.estimate.values())
    if math.isfinite(required := smallest.get_required_bytes()):
        cause = memory.shortfall(int(required), usable)
        usable = int(usable * estimated / required)  # Remedies are estimates, with the same error.
    else:
        cause = f"ran out of device memory while it was compiled ({smallest.report['error']})."
    calibrated = hardware._replace(memory_bytes=min(usable, estimated - 1))
    return UserError(
        f"The {smallest.phase.name} stage, with its activations, {cause} "
        f"{_suggest_memory_fraction(hardware)}{suggest_remedy(footprint, calibrated, mesh)}"
    )


def fitted(phase: Phase, mesh: Mesh, hardware: Hardware) -> Phase:
    """Chooses a stage's rematerialisation and microbatches, or raises if no choice fits.

    Only a compiled program refuses a stage, and never the estimate. On a CPU the first choice is
    the only one: its free memory changes from run to run, and so would a resumed run's rounding.
    """
    footprint, is_cpu = Footprint(phase), hardware.platform == "cpu"
    first, estimate = next(footprint.choices(mesh, phase.target))
    free = hardware.memory_bytes // (len(hardware.devices) if is_cpu else 1)
    if not hosts.anywhere(2 * sum(estimate.values()) > free):
        return first
    # In kibibytes, since hosts exchange only 32 bits.
    usable = 1024 * int(hosts.from_leader(np.array(min(free // 1024, 2**31 - 1))))
    choices = [(first, estimate)] if is_cpu else _iter_candidates(footprint, mesh, usable)
    if not (trial := _compile_until_fit(choices, mesh, usable)).fits:
        raise _create_memory_error(footprint, trial, mesh, hardware._replace(memory_bytes=usable))
    return trial.phase


def compile_stages(config: Settings, topology: Topology) -> dict[str, dict[str, Any]]:
    shape = sharding.abstract_mesh(config.mesh.fsdp, topology.chips, topology.slices)
    for phase in phases(config):
        phase.check(topology.chips)
    hardware = elsewhere.hardware(topology)
    mesh = Mesh(np.reshape(hardware.devices, shape.axis_sizes), shape.axis_names, shape.axis_types)
    reports, usable = {}, hardware.memory_bytes
    for phase in phases(config, targets.for_training(config, hardware)):
        choices = _iter_candidates(Footprint(phase), mesh, usable)
        reports[phase.name] = _compile_until_fit(choices, mesh, usable).report
    return reports
