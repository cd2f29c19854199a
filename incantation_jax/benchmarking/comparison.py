"""Compares two benchmark results, or two environments: ratios of medians with 95% intervals."""

import logging
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import pydantic
from scipy import special

from incantation_jax.core.errors import UserError
from incantation_jax.core.paths import local_path
from incantation_jax.core.section import differences
from incantation_jax.media import text_files
from incantation_jax.runtime import stored

_BLOCK_COUNT = 10
_MIN_SAMPLE_COUNT = 3
# Processes of one program differ in memory layout, which no single run can show. A smaller change
# than this is therefore not reported as one.
TOLERANCE = 0.03
_log = logging.getLogger(__name__)

_Duration = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]


class Result(pydantic.BaseModel):
    """What a comparison reads of a benchmark's JSON file."""

    samples: dict[str, list[_Duration]] = pydantic.Field(default_factory=dict)
    config: dict[str, Any] = pydantic.Field(default_factory=dict)
    versions: dict[str, str] = pydantic.Field(default_factory=dict)
    flags: dict[str, str] = pydantic.Field(default_factory=dict)
    hardware: dict[str, Any] = pydantic.Field(default_factory=dict)
    commit: str | None = None
    sampler: str | None = None
    batch: int | None = None


class Estimate(NamedTuple):
    """A logarithm, with the half-width of its 95% interval."""

    value: float
    margin: float

    def get_interval(self) -> list[float]:
        return [math.exp(self.value - self.margin), math.exp(self.value + self.margin)]


def _get_margin(values: np.ndarray, metric_count: int) -> float:
    """Any one metric can fail a comparison, so the metrics share its error rate (Bonferroni)."""
    quantile = 1 - 0.025 / metric_count
    return float(special.stdtrit(len(values) - 1, quantile) * values.std(ddof=1))


def estimate_median(samples: Sequence[float] | np.ndarray, metric_count: int = 1) -> Estimate:
    """Estimates the median of another run like this one, from those of its consecutive blocks.

    A machine's speed drifts over seconds, so blocks are not independent, and their spread is not
    divided by their number.
    """
    logs = np.log(samples)
    blocks = np.array_split(logs, min(_BLOCK_COUNT, len(logs)))
    margin = _get_margin(np.array(list(map(np.median, blocks))), metric_count)
    return Estimate(float(np.median(logs)), margin)


def _format_row(metric: str, a: float, b: float, ratio: Estimate) -> dict[str, Any]:
    low, high = ratio.get_interval()
    verdict = "within noise"
    if abs(ratio.value) > max(ratio.margin, math.log1p(TOLERANCE)):
        verdict = "B is slower" if ratio.value > 0 else "B is faster"
    row = {"metric": metric, "A": a, "B": b, "ratio": math.exp(ratio.value)}
    return row | {"low": low, "high": high, "verdict": verdict}


def _summarize(rows: list[dict[str, Any]], a: Result, b: Result) -> dict[str, Any]:
    if not rows:
        raise UserError(f"The results share no metric of {_MIN_SAMPLE_COUNT} samples or more.")
    return {
        "metrics": rows,
        "is_slower": any(row["verdict"] == "B is slower" for row in rows),
        "differences": differences(*(each.model_dump(exclude={"samples"}) for each in (a, b))),
    }


def read_result(path: Path) -> Result:
    result = stored.parse(Result, text_files.read_text(path), path)
    if not result.samples:
        raise UserError(f"{path} has no timing samples. Write it with `benchmark --json`.")
    return result


def compare_results(a: Result, b: Result) -> dict[str, Any]:
    """Compares one run with another, so that only the drift within each shows the noise."""
    rows = []
    for metric, samples in a.samples.items():
        if min(len(samples), len(b.samples.get(metric, ()))) >= _MIN_SAMPLE_COUNT:
            old, new = (estimate_median(run.samples[metric], len(a.samples)) for run in (a, b))
            ratio = Estimate(new.value - old.value, math.hypot(old.margin, new.margin))
            rows.append(_format_row(metric, math.exp(old.value), math.exp(new.value), ratio))
    return _summarize(rows, a, b)


def compare_rounds(rounds: Sequence[tuple[Result, Result]]) -> dict[str, Any]:
    """Compares pairs of adjacent runs, with a paired t interval on the log of their ratio."""
    rows, (a, b) = [], rounds[0]
    for metric in (name for name in a.samples if name in b.samples):
        logs = np.log([[np.median(run.samples[metric]) for run in pair] for pair in rounds])
        changes = logs[:, 1] - logs[:, 0]
        margin = _get_margin(changes, len(a.samples)) / math.sqrt(len(rounds))
        ratio = Estimate(float(changes.mean()), margin)
        old, new = np.exp(logs.mean(axis=0)).tolist()
        rows.append(_format_row(metric, old, new, ratio))
    return _summarize(rows, a, b) | {"rounds": [[run.samples for run in pair] for pair in rounds]}


def _run_benchmark(python: str, environment: Mapping[str, str], argv: Sequence[str]) -> Result:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "result.json")
        # With -P, another interpreter imports its own copy of the package, even inside a checkout.
        command = [python, *["-P"] * (python != sys.executable), "-m", "incantation_jax.benchmark"]
        process = subprocess.run(
            [*command, *argv, "--skip-text-encoder", "--skip-start-up", "--json", str(path)],
            env=os.environ | dict(environment),
            capture_output=True,
            text=True,
        )
        if process.returncode:
            cause = "\n".join(process.stderr.strip().splitlines()[-3:])
            raise UserError(f"The benchmark failed under {python} {dict(environment)}:\n{cause}")
        return read_result(path)


def compare_against(other: str, argv: Sequence[str], round_count: int) -> dict[str, Any]:
    """Runs `benchmark` on `argv` in alternating order: A under `other`, and B as this process is.

    `other` is a Python executable, or the value of XLA_FLAGS.
    """
    baseline: tuple[str, dict[str, str]] = sys.executable, {"XLA_FLAGS": other}
    if other and not other.lstrip().startswith("--"):
        if (python := shutil.which(local_path(other))) is None:
            raise UserError(f"--against takes a Python executable or XLA flags, not {other!r}.")
        baseline = python, {}
    sides, rounds = [baseline, (sys.executable, {})], []
    for index in range(round_count):
        _log.info("Round %d of %d.", index + 1, round_count)
        results = {side: _run_benchmark(*sides[side], argv) for side in (index % 2, 1 - index % 2)}
        rounds.append((results[0], results[1]))
    return compare_rounds(rounds)
