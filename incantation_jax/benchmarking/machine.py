"""The device that the benchmark runs on: what it is, and what it can do at best."""

import resource
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import psutil

from incantation_jax.runtime import chips
from incantation_jax.runtime.target import Target


class Limits(NamedTuple):
    flops_per_second: float
    bytes_per_second: float

    def floor_ms(self, flops: float, bytes_read: float) -> float:
        return 1000 * max(flops / self.flops_per_second, bytes_read / self.bytes_per_second)


def measure_limits(target: Target) -> Limits:
    """A large matrix product, and a read of more memory than any cache holds."""
    size, rows = (2048, 2**14) if target.platform == "cpu" else (8192, 2**17)
    large, row_sums = jnp.ones((rows, 2**12), jnp.float32), jax.jit(lambda x: x.sum(axis=1))
    reading = chips.best_seconds(lambda: row_sums(large), target.platform)
    return Limits(chips.measured_flops(target.dtype, size, target.platform), large.nbytes / reading)


def bytes_in_use() -> int:
    """On the accelerator, or else by this process."""
    stats = jax.local_devices()[0].memory_stats()
    return int(stats["bytes_in_use"] if stats else psutil.Process().memory_info().rss)


def peak_bytes() -> int:
    if stats := jax.local_devices()[0].memory_stats():
        return int(stats["peak_bytes_in_use"])
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
