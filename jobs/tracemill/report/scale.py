"""Round numbers for an axis, and a score's exact place among them."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np

_MOST_STEPS = 100


def round_step(span: float, steps: int, *, whole: bool = False) -> float:
    """The least of 1, 2, 5, 10, 20... times a power of ten that crosses the span in so many steps."""
    least = max(span / steps, 1 if whole else 1e-9)
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def stops_for(sample: Sequence[float], bounds: Sequence[float], *, whole: bool) -> list[float]:
    """The bounds that a slider offers: even steps across the bulk of the scores, and the present ones."""
    scores = np.array([score for score in sample if math.isfinite(score)] or bounds, dtype=np.float64)
    low, high = min(float(scores.min()), *bounds), float(scores.max())
    if low >= 0 and high > 1:  # a few loops would otherwise squeeze all the rest into one bar
        high = min(high, max(3 * max(bounds), 2 * float(np.quantile(scores, 0.75)), 1))
    near = [bound for bound in bounds if bound <= 2 * high]
    high = max(high, *near, low)
    if 0 <= low < high / 3:
        low = 0
    if high == low:
        high = low + 1
    step = round_step(high - low, _MOST_STEPS, whole=whole)
    steps = range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)
    # Through text, so that each stop is the very number that a manifest would parse.
    return sorted({float(f"{number * step:.12g}") for number in steps}.union(map(float, bounds)))


def place(stops: Sequence[float], score: float) -> int:
    """2k + 1 on stop k, and 2k just below it. Places compare with stops exactly as scores do."""
    return bisect_left(stops, score) + bisect_right(stops, score)
