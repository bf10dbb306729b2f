"""Numbers and colours that the page and its charts share."""

import itertools
import math
from collections.abc import Iterable

from commtune.results.findings import Series

GREY = "#7d8694"
# Okabe and Ito's palette for colour-blind readers, without its yellow, and two more.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#222222")


def number(value: float | None) -> str:
    """Four digits at most after the first, and no exponent at everyday sizes."""
    if value is None or not math.isfinite(value):
        return "\N{EN DASH}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{round(value, 12) + 0.0:.4g}"


def colours(series: Iterable[Series]) -> dict[str, str]:
    palette = itertools.cycle(PALETTE)
    by_name: dict[str, str] = {}
    for one in series:
        if one.name not in by_name:
            by_name[one.name] = GREY if one.baseline else next(palette)
    return by_name
