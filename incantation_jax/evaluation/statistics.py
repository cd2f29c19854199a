"""Intervals and tests for trials that pass or fail, and for ratings of them."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import scipy  # It loads `stats` at first use, which spares `train` a second at its start.


def proportion(outcomes: Sequence[bool]) -> dict[str, Any]:
    """The share that passed, with its 95% Wilson interval."""
    passed, trials = int(sum(outcomes)), len(outcomes)
    interval = scipy.stats.binomtest(passed, trials).proportion_ci(method="wilson")
    bounds = [float(interval.low), float(interval.high)]
    return {"accuracy": passed / trials, "passed": passed, "trials": trials, "interval": bounds}


def mcnemar(ours: Sequence[bool], theirs: Sequence[bool]) -> dict[str, float]:
    """Tests matched trials by McNemar, uncorrected. `p` is one-sided, for ours being better."""
    pairs = list(zip(map(bool, ours), map(bool, theirs), strict=True))
    won, lost = pairs.count((True, False)), pairs.count((False, True))
    z = (won - lost) / math.sqrt(won + lost) if won + lost else 0.0
    return {"won": won, "lost": lost, "z": z, "p": float(scipy.stats.norm.sf(z))}


def within_one_agreement(ratings: Sequence[Sequence[int]]) -> float | None:
    """The share of pairs of raters, over all items, whose scores differ by one at most."""
    close = [abs(a - b) <= 1 for item in ratings for a, b in itertools.combinations(item, 2)]
    return sum(close) / len(close) if close else None
