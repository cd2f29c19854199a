"""What a program is made for: a chip, a precision, kernels and a mesh.

`here` is the one place that asks which device is at hand. All else is told, so the same code runs
on this machine or is compiled for another.
"""

import dataclasses
import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from incantation_jax.core.errors import UserError
from incantation_jax.core.settings import Settings
from incantation_jax.runtime import accelerators, chips, memory, sharding

_TILES = {"cpu": 1, "gpu": 16, "tpu": 16}  # FP8 products want 16 rows, and so do a TPU's registers.
_MOST_CHIPS = 8
_log = logging.getLogger(__name__)


class Hardware(NamedTuple):
    platform: str  # cpu, gpu or tpu.
    name: str
    precisions: tuple[str, ...]  # Those that it has arithmetic for.
    memory_bytes: int  # What is free on one device.
    devices: Sequence[Any]
    options: tuple[tuple[str, Any], ...] = ()  # What the compiler needs for these devices.


def here() -> Hardware:
    device = (devices := jax.local_devices())[0]
    precisions = ["float32"]
    if device.platform == "tpu":
        # v5 and v6 have int8 matmuls. From TPU7x on, FP8 replaces them.
        match = re.search(r"\d+", device.device_kind)
        generation = int(match[0]) if match else 0
        precisions += ["bf16"] + ["int8"] * (generation in (5, 6)) + ["fp8"] * (generation >= 7)
    elif device.platform == "gpu":
        # NVIDIA's cards have bfloat16 from Ampere on, and FP8 from Ada on.
        nvidia = re.fullmatch(r"\d+\.\d", getattr(device, "compute_capability", ""))
        version = float(nvidia[0]) if nvidia else 8.0
        precisions += ["bf16", "int8"] * (version >= 8) + ["fp8"] * (version >= 8.9)
    elif jax.config.jax_platforms != "cpu":
        accelerators.warn_if_accelerator_is_unused()
    name = device.device_kind
    return Hardware(device.platform, name, tuple(precisions), memory.free_bytes(), devices)


def described(topology: chips.Topology, devices: Sequence[Any] = ()) -> Hardware:
    """Hardware that is elsewhere, with the `devices` that compile for it if there are any."""
    chip = topology.chip
    usable = int(chips.USABLE_MEMORY * chip.memory_bytes)
    return Hardware(chip.platform, chip.device_kinds[0], chip.precisions, usable, devices)


@dataclasses.dataclass(frozen=True)
class Target:
    """The default is the plain path, which every other is checked against."""

    platform: str = "cpu"
    precision: str = "float32"  # Of the large products.
    dtype: np.dtype = np.dtype("float32")  # Of activations, keys and values.
    attention: str = "xla"
    tile: int = 1  # A frame's tokens are padded to a multiple of this.
    compiler_options: tuple[tuple[str, Any], ...] = ()
    mesh: Mesh | AbstractMesh | None = None  # For sampling. None is the first device.

    @property
    def chips(self) -> int:
        return self.mesh.size if self.mesh else 1


PLAIN = Target()


def _attention(config: Settings, hardware: Hardware, dtype: np.dtype, asked: str) -> str:
    """The device's fused kernel wherever it applies, since JAX never picks one unasked."""
    size, gpu = config.model.width // config.model.heads, hardware.platform == "gpu"
    serves = {
        "cudnn": gpu and dtype == jnp.bfloat16 and size % 8 == 0 and size <= 128,
        "splash": hardware.platform == "tpu" and size % 128 == 0,
        "xla": True,
    }
    needs = (
        "cuDNN needs a GPU, bfloat16 and heads of a multiple of 8 features up to 128, and splash "
        f"a TPU and a multiple of 128. This is {dtype} with {size} features on {hardware.name}."
    )
    if asked != "auto" and not serves[asked]:
        raise UserError(f"engine.attention cannot be {asked}. {needs}")
    kernel = next(name for name, ok in serves.items() if ok) if asked == "auto" else asked
    if asked == "auto" and kernel == "xla" and hardware.platform != "cpu" and hardware.devices:
        _log.warning("Attention runs on XLA's slower kernel. %s", needs)
    return kernel


def _widest_fast(hardware: Hardware) -> str:
    return "bf16" if "bf16" in hardware.precisions else "float32"


def _dtype(precision: str) -> np.dtype:
    return jnp.dtype({"float32": jnp.float32, "bf16": jnp.bfloat16}[precision])


def _gpu_options(triton: bool = False, command_buffers: bool = True) -> tuple[tuple[str, Any], ...]:
    options: dict[str, Any] = {
        "xla_gpu_enable_triton_gemm": triton,
        # XLA would join the products of one input by copying their weights, in every call.
        "xla_gpu_dot_merger_threshold_mb": 0,
    }
    if not command_buffers:
        options["xla_gpu_enable_command_buffer"] = ""
    return tuple(options.items())


def for_training(config: Settings, hardware: Hardware) -> Target:
    dtype = _dtype(precision := _widest_fast(hardware))
    attention = _attention(config, hardware, dtype, "auto")
    options = _gpu_options() if hardware.platform == "gpu" else ()
    return Target(hardware.platform, precision, dtype, attention, 1, options + hardware.options)


def _precision(asked: str, hardware: Hardware) -> str:
    if asked == "auto":
        return _widest_fast(hardware)
    if asked not in hardware.precisions:
        if hardware.platform != "cpu":
            raise UserError(
                f"sampling.precision is {asked}, and {hardware.name} has no arithmetic for that. "
                f"It has {', '.join(hardware.precisions)}."
            )
        _log.warning(
            "sampling.precision is %s, which a CPU only emulates. That shows its accuracy, and "
            "not its speed: it may be slower than float32.",
            asked,
        )
    return asked


def for_sampling(
    config: Settings, hardware: Hardware, mesh: Mesh | AbstractMesh | None = None
) -> Target:
    precision, engine = _precision(config.sampling.precision, hardware), config.engine
    dtype = _dtype(_widest_fast(hardware) if precision in ("fp8", "int8") else precision)
    options = hardware.options
    if hardware.platform == "gpu":
        options += _gpu_options(engine.products == "triton", engine.command_buffers)
    attention = _attention(config, hardware, dtype, engine.attention)
    tile = engine.tile or _TILES[hardware.platform]
    return Target(hardware.platform, precision, dtype, attention, tile, options, mesh)


def sharing_counts(config: Settings) -> list[int]:
    """The numbers of chips among which a model's heads and hidden features divide."""
    model = config.model
    return [n for n in range(1, _MOST_CHIPS + 1) if model.heads % n == model.ffn % n == 0]


def check_sharing(config: Settings, count: int) -> None:
    if count not in (counts := sharing_counts(config)):
        raise UserError(
            f"{count} chips cannot share a session of this model. Its {config.model.heads} heads "
            f"and {config.model.ffn} hidden features can be shared by: "
            f"{', '.join(map(str, counts))}."
        )


def sampling_mesh(config: Settings, hardware: Hardware, count: int) -> Mesh:
    """The first `count` devices, to share each session."""
    check_sharing(config, count)
    if count > len(hardware.devices):
        raise UserError(
            f"sampling.chips is {count}, and this host has {len(hardware.devices)} "
            f"{hardware.name} device(s)."
        )
    return sharding.model_mesh(hardware.devices[:count])
