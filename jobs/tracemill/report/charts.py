"""Turns counts into the bars of the charts that need no script."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tracemill.report.scale import round_step

_MOST_BARS = 40
_MOST_LABELS = 9


class Bar(NamedTuple):
    label: str  # empty for most bars of a wide chart
    span: str
    counts: list[int]  # one for each series


class Chart(NamedTuple):
    series: list[str]
    bars: list[Bar]

    @property
    def tallest(self) -> int:
        return max(sum(bar.counts) for bar in self.bars)


def chart(series: Mapping[str, Counter[int]], top: int) -> Chart:
    """From 0 to `top`. The last bar takes in all that lies beyond."""
    width = int(round_step(top, _MOST_BARS, whole=True))
    labelled = max(width, int(round_step(top, _MOST_LABELS - 1, whole=True)))
    counts = [[0] * len(series) for _ in range(top // width + 1)]
    for index, values in enumerate(series.values()):
        for value, count in values.items():
            counts[max(0, min(value, top)) // width][index] += count
    beyond = any(value >= len(counts) * width for values in series.values() for value in values)
    bars = []
    for number, own in enumerate(counts):
        start, more = number * width, beyond and number == len(counts) - 1
        span = f"{start:,}" + (" or more" if more else f" to {start + width - 1:,}" * (width > 1))
        crowded = beyond and number >= len(counts) - 3
        label = f"{start:,}+" if more else "" if crowded or start % labelled else f"{start:,}"
        bars.append(Bar(label, span, own))
    return Chart(list(series), bars)


def percentile(values: Counter[int], share: float) -> int | None:
    """As `stats.json` has them."""
    if not values:
        return None
    return int(np.quantile(list(values), share, weights=list(values.values()), method="inverted_cdf"))
