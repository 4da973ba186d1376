"""The trials' running means over time, kept sorted so that a median needs no pass over them all."""

import math
import statistics
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable

Point = tuple[float, float, float]
"""A time, the mean merit from the grace period up to then, and the best merit."""


class RunningMeans:
    """Times are rounded to three digits, so that the number of sorted lists is bounded."""

    def __init__(self, points: Iterable[tuple[str, Point]] = ()) -> None:
        self.curves: defaultdict[str, list[Point]] = defaultdict(list)
        self._times: list[float] = []
        self._means: dict[float, list[float]] = {}
        """At each of `_times`, those of the trials that have come as far."""
        for trial_id, point in points:
            self.curves[trial_id].append(point)

    def add(self, trial_id: str, point: Point) -> None:
        curve, now = self.curves[trial_id], _rounded(point)
        before = _rounded(curve[-1]) if curve else now
        for time in self._times[bisect_left(self._times, before) : bisect_right(self._times, now)]:
            means = self._means[time]
            if curve and time == before:
                del means[bisect_left(means, curve[-1][1])]
            insort(means, (point if time == now else curve[-1])[1])
        curve.append(point)

    def median_of_others(self, trial_id: str, least: int) -> float | None:
        """At the time of this trial's last point. None if fewer than `least` have come as far."""
        own = self.curves[trial_id][-1]
        means = self._means_at(_rounded(own))
        if (count := len(means) - 1) < least:
            return None
        skipped = bisect_left(means, own[1])
        middle = {(count - 1) // 2, count // 2}
        return statistics.median(means[index + (index >= skipped)] for index in middle)

    def _means_at(self, time: float) -> list[float]:
        if time not in self._means:
            insort(self._times, time)
            self._means[time] = sorted(
                curve[bisect_right(curve, time, key=_rounded) - 1][1]
                for curve in self.curves.values()
                if curve and _rounded(curve[0]) <= time <= _rounded(curve[-1])
            )
        return self._means[time]


def next_point(curve: list[Point], time: float, merit: float, early_best: float) -> Point:
    _, mean, best = curve[-1] if curve else (0.0, 0.0, early_best)
    mean = (mean * len(curve) + merit) / (len(curve) + 1)
    return time, -math.inf if math.isnan(mean) else mean, max(best, merit)


def _rounded(point: Point) -> float:
    return float(f"{point[0]:.3g}")
