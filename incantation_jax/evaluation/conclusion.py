"""What an evaluation found, in words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import scipy  # It loads `stats` at first use, which spares `train` a second at its start.

Results = Mapping[str, Any]

_SURE = 0.05


def names(results: Results) -> dict[str, str]:
    """Says what to call each variant. One folder may be both, under other settings."""
    about = results["about"]
    given = {variant: about.get(variant) or f"the {variant}" for variant in ("model", "baseline")}
    if given["model"] == given["baseline"]:
        return {variant: f"{name} (the {variant})" for variant, name in given.items()}
    return given


def _chance(test: Results) -> float:
    """It is the exact two-sided test, since few trials may differ and either model may be ahead."""
    differing = test["won"] + test["lost"]
    return float(scipy.stats.binomtest(test["won"], differing).pvalue) if differing else 1.0


def _compared(conditions: Sequence[Results], ours: str, theirs: str) -> Iterator[str]:
    unsure = []
    for each in conditions:
        if (p := _chance(each["mcnemar"])) >= _SURE:
            unsure.append(each["title"].lower())
            continue
        (low, worse), (high, better) = sorted(
            [(each["accuracy"], ours), (each["baseline"]["accuracy"], theirs)]
        )
        yield (
            f"{each['title']}: {better} is better than {worse}, with {high:.0%} against {low:.0%}. "
            f"Equal models would differ so much with a chance of {p:.2g}."
        )
    if unsure:
        yield f"These trials cannot tell {ours} from {theirs} on: {'; '.join(unsure)}."


def _alone(conditions: Sequence[Results], name: str) -> Iterator[str]:
    def words(each: Results) -> str:
        figures = "{accuracy:.0%} of trials, and likely {interval[0]:.0%} to {interval[1]:.0%}"
        return f"{each['title'].lower()}: {figures.format(**each)}"

    worst, *better = sorted(conditions, key=lambda each: each["accuracy"])
    if better:
        yield f"Of what was tried, {name} does best on {words(better[-1])}."
    yield (
        f"It does worst on {words(worst)}." if better else f"The score of {name} on {words(worst)}."
    )


def sentences(results: Results) -> Iterator[str]:
    called = names(results)
    tried = [
        each
        for name, each in results["conditions"].items()
        if name != "wrong_prompts" and not name.startswith("true_")  # Those are controls.
    ]
    if compared := [each for each in tried if "mcnemar" in each]:
        yield from _compared(compared, *called.values())
    elif judged := [each for each in tried if "accuracy" in each]:
        yield from _alone(judged, called["model"])
    elif tried:
        yield "No program can judge this video, so its clips wait for people to rate them."
    for variant, scores in results.get("explanation", {}).items():
        yield (
            f"For {called[variant]}, the true prompt explains {scores['true_is_better']:.0%} of "
            f"{scores['frames']} frames better than a wrong one. Without control it would be 50%."
        )
