"""Device time by kernel and by class of kernel, from a profiler trace of a session's steps."""

import collections
import logging
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax

from incantation_jax.runtime import hlo

# A kernel has the class of the first pattern that its description matches.
_CLASS_PATTERNS = {
    "attention": r"sdpa|fmha|flash|splash|/attention/",
    "convolution": r"conv(?!ert)|fprop",
    "matmul": r"gemm|nvjet|cutlass|matmul|\bdot(_general)?\b",
    "copy": r"(?i)^mem(cpy|set)|^copy\b",
    "collective": r"nccl|all-(reduce|gather|to-all)|reduce-scatter|collective-permute",
    "elementwise": r"",
}
_log = logging.getLogger(__name__)


class Kernel(NamedTuple):
    name: str
    description: str  # What its class is read from.
    start_ns: float
    duration_ns: float


def classify_kernel(description: str) -> str:
    return next(
        name for name, pattern in _CLASS_PATTERNS.items() if re.search(pattern, description)
    )


def _get_busy_ns(kernels: Iterable[Kernel]) -> float:
    """Returns the length of the union of the kernels' intervals."""
    busy, end = 0.0, float("-inf")
    for kernel in sorted(kernels, key=lambda kernel: kernel.start_ns):
        stop = max(end, kernel.start_ns + kernel.duration_ns)
        busy, end = busy + stop - max(end, kernel.start_ns), stop
    return busy


def summarize_kernels(kernels: list[Kernel], wall_ns: float, frame_count: int) -> dict[str, Any]:
    """Returns milliseconds per latent frame. `idle` is the wall time in which no kernel ran."""
    scale = 1e-6 / frame_count
    by_class = dict.fromkeys(("matmul", "attention", "elementwise"), 0.0)
    durations = collections.defaultdict[tuple[str, str], list[float]](list)
    for kernel in kernels:
        kernel_class = classify_kernel(kernel.description)
        by_class[kernel_class] = by_class.get(kernel_class, 0.0) + scale * kernel.duration_ns
        durations[re.sub(r"(\.\d+|\.clone)+$", "", kernel.name), kernel_class].append(
            kernel.duration_ns
        )
    rows = [
        {"kernel": name, "class": kind, "ms": scale * sum(ns), "calls": len(ns) / frame_count}
        for (name, kind), ns in sorted(durations.items(), key=lambda item: -sum(item[1]))
    ]
    return {
        "latent_frames": frame_count,
        "wall_ms": scale * wall_ns,
        "ms_by_class": by_class | {"idle": scale * (wall_ns - _get_busy_ns(kernels))},
        "kernels": rows,
    }


def _describe_instructions(programs: Iterable[str]) -> dict[tuple[str, str], str]:
    """Maps (module, instruction) in optimised HLO texts to the JAX operation that it came from.

    Control flow is left out, since its events span those of its body.
    """
    sources = {}
    for text in programs:
        module = text.split(maxsplit=2)[1].rstrip(",")
        for name, instruction in hlo.Program(text).named.items():
            if instruction.opcode not in ("while", "call", "conditional"):
                sources[module, name] = instruction.op_name
    return sources


def _read_kernels(
    path: Path, platform: str, sources: Mapping[tuple[str, str], str]
) -> Iterator[Kernel]:
    """Yields the first device's kernels. A GPU's are named for what they do, unlike a CPU's."""
    plane_name = "/host:CPU" if platform == "cpu" else f"/device:{platform.upper()}:0"
    line_prefix = {"cpu": "", "gpu": "Stream", "tpu": "XLA Ops"}[platform]
    plane = jax.profiler.ProfileData.from_file(str(path)).find_plane_with_name(plane_name)
    lines = [line for line in plane.lines if line.name.startswith(line_prefix)] if plane else []
    for event in (event for line in lines for event in line.events):
        description = event.name
        if platform == "cpu":
            stats = dict(event.stats)
            if (key := (stats.get("hlo_module", ""), stats.get("hlo_op", ""))) not in sources:
                continue
            description += f" {sources[key]}"
        yield Kernel(event.name, description, event.start_ns, event.duration_ns)


def profile_steps(
    step: Callable[[], Any], frame_count: int, platform: str, traced: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Profiles `frame_count` calls of `step`, which runs the `traced` programs and waits."""
    texts = [each.lower().compile().as_text() for each in traced.values() if platform == "cpu"]
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            start = time.perf_counter_ns()
            for _ in range(frame_count):
                step()
            wall_ns = time.perf_counter_ns() - start
        (path,) = Path(directory).rglob("*.xplane.pb")
        kernels = list(_read_kernels(path, platform, _describe_instructions(texts)))
    if not kernels:
        _log.warning("The profiler recorded no %s kernel, so there is no profile.", platform)
        return None
    return summarize_kernels(kernels, wall_ns, frame_count)
