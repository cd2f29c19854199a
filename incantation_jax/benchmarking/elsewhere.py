"""Compiles the session's step for a topology that is not here, and reads the result."""

import dataclasses
import logging
from typing import Any

from incantation_jax.benchmarking import compilation
from incantation_jax.benchmarking.random_model import abstract_model
from incantation_jax.benchmarking.suite import Options
from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings
from incantation_jax.runtime import chips, elsewhere, hlo
from incantation_jax.runtime import target as targets

_log = logging.getLogger(__name__)


def compile_for(config: Settings, topology: chips.Topology, options: Options) -> dict[str, Any]:
    """All the topology's chips share each session. Every figure is for one of them."""
    if config.sampling.chips not in (0, topology.chips):
        raise UserError(
            f"sampling.chips is {config.sampling.chips}, and {topology} has {topology.chips}."
        )
    # All that can be refused is refused before a compiler is asked for.
    targets.check_sharing(config, topology.chips)
    targets.for_sampling(config, targets.described(topology))
    hardware = elsewhere.hardware(topology)
    target = targets.for_sampling(
        config, hardware, targets.sampling_mesh(config, hardware, topology.chips)
    )
    model = abstract_model(config, hardware, target)
    model = dataclasses.replace(model, causal=not options.teacher)
    traced, programs = model.engine.traced(options.batch), {}
    for name, program in traced.items():
        _log.info("Compiling %s for %s.", name, topology)
        compiled = program.lower().compile()
        programs[name] = hlo.describe(compiled)
        if options.hlo:
            compilation.write_hlo(name, program, compiled, options.hlo)
    step, decoder = (programs[name]["bytes"] for name in ("denoise", "decode"))
    held = step["arguments"] + decoder["arguments"] + decoder["outputs"]
    needed = held + max(step["temporaries"], decoder["temporaries"])
    return {
        "compiled_for": str(topology),
        "timed": False,
        "launches_per_latent": programs["denoise"]["launches"],
        "bytes_per_chip": needed,
        "fits": needed <= hardware.memory_bytes,
        "programs": programs,
        "batch": options.batch,
        **compilation.how_it_runs(model, traced),
    }
