"""Right-sizing: how much of one resource a trial that asks for "auto" should have."""

import math
from typing import Any, NamedTuple

from tuneyard.common.state import Stateful, Table
from tuneyard.model.trial import Trial
from tuneyard.policies.peaks import Features, PeakModel, features

HEADROOM = 1.15
_REMEMBERED = 256
_RECENT = 32


class _Record(NamedTuple):
    """The peaks that were measured for one trial."""

    config: Features
    first: int
    """Its peak at its first report."""
    peak: int


class RightSizer(Stateful):
    """Sizes trials by the peaks that they and similar configs reached, in the core's units."""

    _saved = ("_records", "_floors")
    _unsaved = frozenset({"_model"})

    def __init__(self) -> None:
        self._records: Table[int, _Record] = Table()
        self._floors: Table[int, int] = Table()
        self._model: PeakModel | None = None

    def size(self, trial: Trial) -> int | None:
        """The amount to give the trial, or None if no trial has been measured yet."""
        config, floor = features(trial.evaluated_params), self._floors.get(trial.number, 0)
        own = self._records.get(trial.number)
        if own and own.config == config:
            peak = max(own.peak, self._grown(own.first))
        elif self._records:
            self._model = self._model or PeakModel(
                [(r.config, r.peak) for r in self._records.values()]
            )
            peak = self._model.predict(config)
        else:
            return floor or None
        return max(floor, math.ceil(peak * HEADROOM))

    def least(self) -> int | None:
        """The smallest size that a new trial could get."""
        peak = min((record.peak for record in self._records.values()), default=0)
        return math.ceil(peak * HEADROOM) or None

    def observe(self, trial: Trial, peak: int) -> bool:
        """Record a peak, and say whether it may change any trial's size."""
        config, old = features(trial.evaluated_params), self._records.get(trial.number)
        same = old if old and old.config == config else None
        if same and peak <= same.peak * 1.02:
            return False
        self._records[trial.number] = _Record(config, same.first if same else peak, peak)
        if len(self._records) > _REMEMBERED:
            del self._records[next(iter(self._records))]
        self._model = None
        return True

    def give_at_least(self, trial: Trial, amount: int) -> None:
        self._floors[trial.number] = amount

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self._model = None

    def _grown(self, first: int) -> float:
        """What a first peak may rise to, as when validation comes later, going by recent trials."""
        recent = list(self._records.values())[-_RECENT:]
        by_factor = first * max(record.peak / record.first for record in recent)
        return min(by_factor, first + max(record.peak - record.first for record in recent))
