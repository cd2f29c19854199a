"""Nested results as tables for people."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any


def _shown(value: Any) -> str:
    if isinstance(value, Mapping):
        return ", ".join(f"{name} {_shown(each)}" for name, each in value.items()) or "none"
    if isinstance(value, list):
        return f"[{', '.join(map(_shown, value))}]"
    if isinstance(value, int | float) and abs(value) >= 1e6:
        scale, prefix = next(s for s in ((1e12, "T"), (1e9, "G"), (1e6, "M")) if abs(value) >= s[0])
        return f"{value / scale:.4g} {prefix}"
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
    return str(value)


def _rows(results: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in results.items():
        title = prefix + name.replace("_", " ")
        if isinstance(value, Mapping) and any(isinstance(v, Mapping) for v in value.values()):
            yield from _rows(value, f"{title}: ")
        else:
            yield title, _shown(value)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def table(results: Mapping[str, Any]) -> str:
    return _aligned(list(_rows(results)))


def columns(rows: Sequence[Mapping[str, Any]], *names: str) -> str:
    header = [name.replace("_", " ") for name in names]
    return _aligned([header, *([_shown(row.get(name, "")) for name in names] for row in rows)])
