"""What a run would take on a topology, from shapes alone."""

from collections.abc import Sequence
from typing import Any

from jax.sharding import AbstractMesh, Mesh

from incantation_jax.core.config import changed
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings
from incantation_jax.media.timeline import Prompt
from incantation_jax.runtime import chips, sharding
from incantation_jax.runtime import target as targets
from incantation_jax.runtime.chips import Topology
from incantation_jax.runtime.target import Hardware
from incantation_jax.text.feature_table import get_feature_bytes
from incantation_jax.training.footprint import Footprint
from incantation_jax.training.phases import phases
from incantation_jax.weights import build

_TYPICAL_PROMPT_TOKENS = 17  # Two sentences, each of an entity and a short action.


def _plan_stage(
    footprint: Footprint, hardware: Hardware, mesh: Mesh | AbstractMesh
) -> dict[str, Any]:
    # Without devices, `for_training` does not repeat its warning about the attention kernel.
    target = targets.for_training(footprint.phase.config, hardware._replace(devices=()))
    phase, parts = footprint.best(mesh, target, hardware.memory_bytes)
    return {
        "bytes": parts,
        "bytes_per_chip": sum(parts.values()),
        "fits": sum(parts.values()) <= hardware.memory_bytes,
        "remat": phase.config.model.remat,
        "microbatches": phase.settings.microbatches,
    }


def suggest_remedy(footprint: Footprint, hardware: Hardware, mesh: Mesh | AbstractMesh) -> str:
    """Returns the cheapest change under which a stage that does not fit is estimated to fit."""
    phase, flags = footprint.phase, []
    if phase.config.model.remat not in ("auto", "full"):
        config, flags = changed(phase.config, {"model.remat": "auto"}), ["model.remat=auto"]
        footprint = Footprint(phase._replace(config=config))
    if hardware.platform == "cpu":  # There, `train` does not choose these settings itself.
        if not (stage := _plan_stage(footprint, hardware, mesh))["fits"]:
            return "Free some memory, or use a smaller model, a lower resolution or an accelerator."
        return (
            f"Add --config.model.remat={stage['remat']} "
            f"--config.{phase.stage}.microbatches={stage['microbatches']}."
        )
    fully_sharded = sharding.abstract_mesh(mesh.size, mesh.size, 1)
    for candidate, more in ((mesh, []), (fully_sharded, [f"mesh.fsdp={mesh.size}"])):
        if _plan_stage(footprint, hardware, candidate)["fits"]:
            return f"Add {' '.join(f'--config.{flag}' for flag in flags + more)}."
    for count in (mesh.size * 2**n for n in range(1, 9)):
        if _plan_stage(footprint, hardware, sharding.abstract_mesh(0, count, 1))["fits"]:
            return f"Shard it over {count} chips or more, with one example on each at a time."
    return "One example is too much for this chip: use a larger one, or a lower resolution."


def plan_text_table(config: Settings, prompts: Sequence[Prompt] | int) -> dict[str, Any]:
    """Returns the text table's size on disk: counted for `prompts`, or estimated for a count."""
    if not isinstance(prompts, int):
        table_bytes = build.count_text_table_bytes(config, prompts)
        return {"prompts": len(prompts), "bytes": table_bytes, "is_estimate": False}
    tokens = min(config.text.tokens, _TYPICAL_PROMPT_TOKENS) * prompts
    table_bytes = get_feature_bytes(tokens, config.model.text_dim)
    is_stored = config.text.conditioner == "language"
    return {"prompts": prompts, "bytes": table_bytes if is_stored else 0, "is_estimate": True}


class Planner:
    def __init__(self, config: Settings, utilisation: float) -> None:
        self._config, self._utilisation = config, utilisation
        self._stages = [(Footprint(phase), phase.build().flops) for phase in phases(config)]

    def _describe_devices(self, topology: Topology) -> tuple[Hardware, AbstractMesh]:
        mesh = sharding.abstract_mesh(self._config.mesh.fsdp, topology.chips, topology.slices)
        return targets.described(topology), mesh

    def _figures(self, topology: Topology) -> dict[str, dict[str, Any]]:
        rate = self._utilisation * topology.chips * topology.chip.flops_per_second
        return {
            footprint.phase.name: {
                **_plan_stage(footprint, *self._describe_devices(topology)),
                "flops_per_step": flops,
                "steps": footprint.phase.settings.steps,
                "hours": footprint.phase.settings.steps * flops / rate / 3600,
            }
            for footprint, flops in self._stages
        }

    def _refusals(self, topology: Topology) -> list[str]:
        found = []
        for footprint, _ in self._stages:
            try:
                footprint.phase.check(topology.chips)
            except UserError as error:
                found.append(str(error))
        return list(dict.fromkeys(found))

    def plan(self, topology: Topology) -> dict[str, Any]:
        stages = self._figures(topology)
        advice = self._refusals(topology) + [
            f"{each.phase.name} needs more memory than a chip has. "
            + suggest_remedy(each, *self._describe_devices(topology))
            for each, _ in self._stages
            if not stages[each.phase.name]["fits"]
        ]
        return {
            "topology": str(topology),
            "chips": topology.chips,
            "usable_bytes_per_chip": targets.described(topology).memory_bytes,
            "utilisation": self._utilisation,
            "bytes_per_chip": {name: stage["bytes_per_chip"] for name, stage in stages.items()},
            "stages": stages,
            "hours": sum(stage["hours"] for stage in stages.values()),
            "fits": not advice,
            "advice": advice,
        }

    def least(self, family: str) -> dict[str, Any] | None:
        """Returns the smallest topology of a family that the config fits as it is, if any."""
        for topology in chips.sizes_of(family):
            if self._refusals(topology) or topology.chips % (self._config.mesh.fsdp or 1):
                continue
            stages = self._figures(topology).values()
            if all(each["fits"] for each in stages):
                return {"topology": str(topology), "hours": sum(each["hours"] for each in stages)}
        return None
