"""Devices that are not here. XLA compiles for them, and nothing runs on them."""

import importlib.metadata
import os

import jax
from jax.experimental import topologies

from incantation_jax.core.errors import UserError
from incantation_jax.runtime import target
from incantation_jax.runtime.chips import Topology

# An H100 SXM with CUDA 13, as XLA's GpuTargetConfigProto describes one.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 }
runtime_version { major: 13 }
gpu_device_info {
  name: "NVIDIA H100 80GB HBM3"
  device_vendor: "NVIDIA Corporation"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.19.0"
}
"""
_COMPILERS = {
    "gpu": (
        ("jax-cuda13-plugin", "nvidia-cuda-nvcc", "nvidia-cudnn-cu13"),
        'pip install ".[compile]"',
    ),
    "tpu": (("libtpu",), 'pip install ".[tpu]"'),
}


def _require_compiler(topology: Topology) -> None:
    if topology.chip.platform == "gpu" and topology.family != "h100":
        raise UserError(f"Of the GPUs, only the H100 can be compiled for, and not {topology}.")
    packages, remedy = _COMPILERS[topology.chip.platform]
    for package in packages:
        try:
            importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            raise UserError(
                f"Compiling for {topology} needs {package}, which is not installed. "
                f"On Linux, `{remedy}` installs it."
            ) from None


def _compiler_options(topology: Topology) -> tuple[tuple[str, bool], ...]:
    """From JAX 0.12 on, XLA would have cuDNN plan its kernels, which needs a driver."""
    if topology.chip.platform != "gpu" or jax.__version_info__ < (0, 12):
        return ()
    return (("xla_gpu_experimental_disable_binary_libraries", True),)


def tpu_shape(topology: Topology) -> tuple[str, tuple[int, int, int]]:
    """libtpu's name for one slice, which is as near a square or a cube as can be, and its host."""
    chips = topology.chips // topology.slices // topology.chip.devices_per_chip
    sides = [1] * (3 if topology.chip.has_3d_torus else 2)
    if chips & (chips - 1):
        raise UserError(
            f"{topology} has {chips} chips in each slice, which must be a power of two."
        )
    for doubling in range(chips.bit_length() - 1):
        sides[doubling % len(sides)] *= 2
    sides = sides if chips <= 4 else sorted(sides)
    return f"{topology.family}:{'x'.join(map(str, sides))}", (min(2, sides[0]), min(2, sides[1]), 1)


def hardware(topology: Topology) -> target.Hardware:
    """Call this before JAX is first used, so that it leaves alone any accelerator that is here."""
    _require_compiler(topology)
    jax.config.update("jax_platforms", "cpu")
    if topology.chip.platform == "gpu":
        shape = f"{topology.slices}x1x{topology.chips // topology.slices}"
        found = topologies.get_topology_desc(platform="cuda", target_config=_H100, topology=shape)
    else:
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")  # Or libtpu asks the cloud what it is on.
        name, host = tpu_shape(topology)
        found = topologies.get_topology_desc(
            name, "tpu", chips_per_host_bounds=host, num_slices=topology.slices
        )
    return target.described(topology, found.devices)._replace(options=_compiler_options(topology))
