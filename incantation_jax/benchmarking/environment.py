"""The date, code, libraries and hardware that a benchmark result comes from."""

import contextlib
import datetime
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import tomllib
from pathlib import Path
from typing import Any

import jax
import psutil

_FLAGS = ("XLA_FLAGS", "LIBTPU_INIT_ARGS", "XLA_PYTHON_CLIENT_MEM_FRACTION", "GLIBC_TUNABLES")
_ROOT = Path(__file__).parents[2]


def _describe_package() -> dict[str, str | None]:
    """A commit is known for a Git checkout, and for an install from a Git URL."""
    if (_ROOT / "launch" / "gpu_check.sh").exists():  # A source tree, which need not be installed.
        version = tomllib.loads((_ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
        command = ["git", "--git-dir", ".git", "describe", "--always", "--dirty", "--exclude=*"]
        commit = None
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            commit = subprocess.check_output(
                [*command, "--abbrev=40"], cwd=_ROOT, text=True, stderr=subprocess.DEVNULL
            ).strip()
        return {"version": version, "commit": commit}
    distribution = importlib.metadata.distribution("incantation-jax")
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    return {"version": distribution.version, "commit": origin.get("vcs_info", {}).get("commit_id")}


def describe_software() -> dict[str, Any]:
    versions = {name: importlib.metadata.version(name) for name in ("jax", "jaxlib", "flax")}
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        **_describe_package(),
        "versions": versions | {"python": platform.python_version()},
        "flags": {name: os.environ[name] for name in _FLAGS if name in os.environ},
    }


def _get_processor_name() -> str:
    path = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", path.read_text("utf-8") if path.exists() else "")
    return match[1] if match else platform.processor() or platform.machine()


def describe_environment() -> dict[str, Any]:
    device = jax.local_devices()[0]
    return {
        "device": device.device_kind,
        "platform": " ".join(device.client.platform_version.split()),
        "host": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "hardware": {
            "device": device.device_kind,
            "device_count": jax.local_device_count(),
            "processor": _get_processor_name(),
            "core_count": os.cpu_count(),
            "host_memory_bytes": psutil.virtual_memory().total,
        },
        **describe_software(),
    }
