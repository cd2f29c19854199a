"""Detects the host's accelerator without JAX, and names the extra that supports it.

`make install` runs this module before any dependency is installed, so it imports only the standard
library. It prints `cuda`, `cuda12`, `tpu` or `cpu`.
"""

import functools
import logging
import os
import re
import subprocess
from pathlib import Path

PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
_GOOGLE_VENDOR_ID = 0x1AE0
# v2 and v3, v4, v5p, v5e, v6e and TPU7x. Google's virtual NICs and disks have the same vendor ID.
_TPU_DEVICE_IDS = {0x27, 0x5E, 0x62, 0x63, 0x6F, 0x76}
_CUDA13_MIN_DRIVER_VERSION = 580
_CUDA13_MIN_COMPUTE_CAPABILITY = 7.5
_NVIDIA_SMI_TIMEOUT_SECONDS = 30
_log = logging.getLogger(__name__)


def _has_tpu() -> bool:
    for device_directory in PCI_DEVICES_DIRECTORY.glob("*"):
        try:
            vendor_id, device_id = (
                int((device_directory / name).read_text(), 16) for name in ("vendor", "device")
            )
        except (OSError, ValueError):
            continue
        if vendor_id == _GOOGLE_VENDOR_ID and device_id in _TPU_DEVICE_IDS:
            return True
    return False


def _query_gpus() -> list[tuple[int, float]]:
    """Returns each NVIDIA GPU's major driver version and compute capability."""
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        output = subprocess.run(
            command, capture_output=True, text=True, timeout=_NVIDIA_SMI_TIMEOUT_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = re.findall(r"^(\d+)[\d.]*, (\d+\.\d+)$", output, re.MULTILINE)
    return [(int(driver_version), float(capability)) for driver_version, capability in rows]


def detect_extra() -> str | None:
    """Returns the extra for this host's accelerator, or None if it has none."""
    if _has_tpu():
        return "tpu"
    if not (gpus := _query_gpus()):
        return None
    supports_cuda13 = all(
        driver_version >= _CUDA13_MIN_DRIVER_VERSION
        and capability >= _CUDA13_MIN_COMPUTE_CAPABILITY
        for driver_version, capability in gpus
    )
    return "cuda" if supports_cuda13 else "cuda12"


@functools.cache
def warn_if_accelerator_is_unused() -> None:
    """Logs, once per process, what to install. Call it when JAX has fallen back to the CPU."""
    extra = detect_extra()
    gpus_are_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if extra is None or (extra != "tpu" and gpus_are_hidden):
        return
    _log.warning(
        "This host has %s, but JAX is running on the CPU. In the project's directory, run "
        '`pip install ".[%s]"`, or `make install ACCELERATOR=%s` if you use make. '
        "Set JAX_PLATFORMS=cpu to use the CPU without this warning.",
        "a TPU" if extra == "tpu" else "an NVIDIA GPU",
        extra,
        extra,
    )


if __name__ == "__main__":
    print(detect_extra() or "cpu")
