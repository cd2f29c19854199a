"""Accelerators as their makers publish them, and topologies of them by name."""

import os
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.typing import DTypeLike

from incantation_jax.core.errors import UserError


class Chip(NamedTuple):
    memory_bytes: int
    flops_per_second: float  # Dense bfloat16, or float32 on a chip that has none.
    bytes_per_second: float  # From its own memory.
    device_kinds: tuple[str, ...]  # As JAX names it.
    units: int = 1  # What one chip counts for in a topology's name: v5p counts its two cores.
    largest_slice: int = 256
    platform: str = "tpu"
    precisions: tuple[str, ...] = ("float32", "bf16", "int8")
    # JAX shows a TPU7x as two devices. The fields above, and `Topology.chips`, are then per device.
    devices_per_chip: int = 1

    @property
    def has_3d_torus(self) -> bool:
        """The TPUs with two cores are linked in three dimensions, and the others in two."""
        return self.units * self.devices_per_chip == 2


def _card(gigabytes: int, flops: float, bandwidth: float, kind: str, *narrow: str) -> Chip:
    return Chip(gigabytes * 10**9, flops, bandwidth, (kind,), 1, 8, "gpu", ("float32", *narrow))


CHIPS = {
    "t4": _card(16, 8.1e12, 320e9, "Tesla T4"),
    "l4": _card(24, 121e12, 300e9, "NVIDIA L4", "bf16", "int8", "fp8"),
    "a100-40gb": _card(40, 312e12, 1555e9, "NVIDIA A100-SXM4-40GB", "bf16", "int8"),
    "a100": _card(80, 312e12, 2039e9, "NVIDIA A100-SXM4-80GB", "bf16", "int8"),
    "h100": _card(80, 989e12, 3350e9, "NVIDIA H100 80GB HBM3", "bf16", "int8", "fp8"),
    "h200": _card(141, 989e12, 4800e9, "NVIDIA H200", "bf16", "int8", "fp8"),
    "b200": _card(180, 2250e12, 7700e9, "NVIDIA B200", "bf16", "int8", "fp8"),
    "v4": Chip(32 * 10**9, 275e12, 1200e9, ("TPU v4",), 2, 4096, precisions=("float32", "bf16")),
    "v5e": Chip(16 * 10**9, 197e12, 819e9, ("TPU v5 lite", "TPU v5e")),
    "v5p": Chip(95 * 10**9, 459e12, 2765e9, ("TPU v5", "TPU v5p"), units=2, largest_slice=6144),
    "v6e": Chip(32 * 10**9, 918e12, 1640e9, ("TPU v6 lite", "TPU v6e")),
    "tpu7x": Chip(
        103 * 10**9,
        1155e12,
        3700e9,
        ("TPU7x",),
        largest_slice=2 * 9216,
        precisions=("float32", "bf16", "fp8"),
        devices_per_chip=2,
    ),
}
USABLE_MEMORY = 0.9  # The compiler and the runtime take the rest.


def claim_gpu_memory() -> None:
    """Has JAX take the share that `plan` counts on, and not its own 75%, unless the user chose."""
    if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # JAX refuses to be given both names.
        os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", str(USABLE_MEMORY))


class Topology(NamedTuple):
    family: str
    chips: int
    slices: int  # Groups of chips on fast links: TPU slices, or GPU nodes.

    @property
    def chip(self) -> Chip:
        return CHIPS[self.family]

    def __str__(self) -> str:
        if self.chip.platform == "gpu" or self.slices == 1:
            return f"{self.family}-{self.chips * self.chip.units}"
        return f"{self.slices}x{self.family}-{self.chips // self.slices * self.chip.units}"


def read_topology(name: str) -> Topology:
    spelt = name.strip().lower().replace("v5litepod", "v5e")
    if match := re.fullmatch(rf"(?:([1-9]\d?)x)?({'|'.join(CHIPS)})(?:-([1-9]\d{{0,4}}))?", spelt):
        slices, family, chip = int(match[1] or 1), match[2], CHIPS[match[2]]
        chips, odd = divmod(int(match[3] or chip.units), chip.units)
        if chip.platform == "gpu" and chips % chip.largest_slice == 0:
            slices, chips = slices * chips // chip.largest_slice, chip.largest_slice
        if not odd and chips % chip.devices_per_chip == 0 and chips <= chip.largest_slice:
            return Topology(family, slices * chips, slices)
    raise UserError(
        f"There is no topology {name!r}. Name one such as v5e-256, v5p-128 (64 chips), v6e-64 or "
        f"h100-16, or several TPU slices as 2xv6e-256. The chips are {', '.join(CHIPS)}."
    )


def sizes_of(family: str) -> list[Topology]:
    """Lists the topologies of a family that are rented, by powers of two up to 256 chips."""
    chip = CHIPS[family]
    fewest = 4 * chip.devices_per_chip if chip.has_3d_torus else 1  # Those come by the host.
    return [read_topology(f"{family}-{2**n * chip.units}") for n in range(9) if 2**n >= fewest]


def best_seconds(run: Callable[[], Any], platform: str) -> float:
    """The best of a few trials. On an accelerator each queues several calls, to hide a launch."""
    calls = 1 if platform == "cpu" else 8

    def trial() -> float:
        began = time.perf_counter()
        jax.block_until_ready([run() for _ in range(calls)])
        return (time.perf_counter() - began) / calls

    return min(trial() for _ in range(8))


def measured_flops(dtype: DTypeLike, size: int, platform: str) -> float:
    """The rate of a square matrix product on one device."""
    square = jax.random.normal(jax.random.key(0, impl="rbg"), (size, size), dtype)
    return 2 * size**3 / best_seconds(lambda: square @ square, platform)


def peak_flops(dtype: DTypeLike, platform: str) -> float:
    """Returns one device's published rate if it is one of CHIPS, and else measures it."""
    for chip in CHIPS.values():
        if jax.local_devices()[0].device_kind in chip.device_kinds:
            return chip.flops_per_second
    if platform == "cpu":  # CPU devices share the cores.
        return measured_flops(dtype, 1024, platform) / jax.local_device_count()
    return measured_flops(dtype, 8192, platform)
