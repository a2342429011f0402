"""Percentiles, and Markdown tables that appear a row at a time."""

import math
from collections.abc import Sequence


def percentile(samples: Sequence[float], percent: float) -> float:
    """The smallest sample that is at least as large as that share of them."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.3f}"


def mebibytes(size: int | None) -> str:
    return "unknown" if size is None else f"{size / 2**20:.1f}"


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
