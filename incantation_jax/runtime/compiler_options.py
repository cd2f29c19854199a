"""Trades a program's run time against its compile time, by how much work it will do."""

from typing import Any

from incantation_jax.runtime.target import Target

# On a CPU, LLVM's optimisation is about 60% of a training step's compile time. Without it a small
# model's step runs about three times slower, which costs less than it saves below this much work.
_MIN_FLOPS_TO_OPTIMIZE = 50e9


def get_compiler_options(target: Target, total_flops: float) -> dict[str, Any]:
    """Returns the XLA options of a program whose calls will add up to `total_flops`."""
    options = dict(target.compiler_options)
    if target.platform == "cpu" and 0 < total_flops < _MIN_FLOPS_TO_OPTIMIZE:
        options["xla_backend_optimization_level"] = 0
    return options
