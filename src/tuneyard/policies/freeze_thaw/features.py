"""Configs as vectors, for any kind of space: a sample of it shows what values there are."""

import contextlib
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tuneyard.common.nested import Config, KeyPath, children, lookup, search
from tuneyard.model.trial import Trial
from tuneyard.search.space import Grid, draw_config, variables

Vectors = NDArray[np.float64]

_SAMPLE = 100
_MAX_COLUMNS = 100
_MAX_CHOICES = 12
"""Of one parameter's values that are not numbers, only the commonest are told apart."""


class Features:
    """A number becomes its quantile in the sample, so that each has the scale it is drawn on.

    Any other value gets a column of its own. A number that a config lacks counts as the median.
    """

    def __init__(self, space: Config, rng: random.Random) -> None:
        self.space = space
        self._paths = variables(space)
        grid = Grid(space)
        configs = [draw_config(grid[rng.randrange(grid.size)], rng) for _ in range(_SAMPLE)]
        numbers: dict[KeyPath, list[float]] = defaultdict(list)
        labels: dict[KeyPath, Counter[str]] = defaultdict(Counter)
        for path, value in (leaf for config in configs for leaf in self._leaves(config)):
            if isinstance(value, str):
                labels[path][value] += 1
            else:
                numbers[path].append(value)
        scales = ((path, _scale(values)) for path, values in numbers.items())
        self._scales = dict([each for each in scales if len(each[1][0]) > 1][:_MAX_COLUMNS])
        self._labels = [
            (path, label)
            for path, counts in labels.items()
            for label, count in counts.most_common(_MAX_CHOICES)
            if 1 < count < _SAMPLE
        ][:_MAX_COLUMNS]
        self.sample = self.of(configs)
        self._of_trials: dict[Trial, Vectors] = {}

    def of_trials(self, trials: list[Trial]) -> Vectors:
        known = self._of_trials
        self._of_trials = {t: known[t] if t in known else self.of([t.config]) for t in trials}
        return np.vstack(list(self._of_trials.values()))

    def of(self, configs: list[Config]) -> Vectors:
        rows = [dict(self._leaves(config)) for config in configs]
        columns: list[ArrayLike] = []
        for path, (values, quantiles) in self._scales.items():
            found = [v if isinstance(v := row.get(path), float) else math.nan for row in rows]
            columns.append(np.nan_to_num(np.interp(found, values, quantiles), nan=0.5))
        columns += [
            [0.5 * (row.get(path) == label) for row in rows] for path, label in self._labels
        ]
        return np.array(columns, float).reshape(len(columns), len(rows)).T

    def _leaves(self, config: Config) -> Iterator[tuple[KeyPath, float | str]]:
        for path in self._paths:
            with contextlib.suppress(LookupError, TypeError):
                for inner, value in search(lookup(config, path), _is_leaf, path):
                    yield inner, _number_or_label(value)


def _is_leaf(value: Any) -> bool:
    is_long = isinstance(value, list | tuple | dict) and len(value) > _MAX_COLUMNS
    return is_long or next(iter(children(value)), None) is None


def _number_or_label(value: Any) -> float | str:
    if isinstance(value, Real):
        with contextlib.suppress(OverflowError):
            return float(value) if math.isfinite(value) else repr(value)
    if isinstance(value, str | None):
        return repr(value)
    # Not its repr, which may hold an address that a restore changes.
    return str(getattr(value, "__qualname__", type(value).__qualname__))


def _scale(values: list[float]) -> tuple[Vectors, Vectors]:
    distinct, counts = np.unique(values, return_counts=True)
    return distinct, (counts.cumsum() - counts / 2) / len(values)
