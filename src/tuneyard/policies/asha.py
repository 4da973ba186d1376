"""Asynchronous successive halving (Li et al., 2020)."""

import math
import random
from bisect import insort
from collections import defaultdict
from typing import Any

from tuneyard.common.errors import check_count, check_number
from tuneyard.common.nested import Metrics
from tuneyard.common.state import Table
from tuneyard.policies.scheduler import Controller, RankingScheduler
from tuneyard.store.trial import Trial


class AsyncHyperBandScheduler(RankingScheduler):
    """Stops a trial at a rung unless it is in the best `1 / reduction_factor` seen there so far.

    The rungs lie at `grace_period` times the powers of `reduction_factor`, up to `max_t`. Each
    further bracket skips one more of the lowest rungs.
    """

    _unsaved = frozenset({"_ranked"})

    def __init__(
        self,
        time_attr: str = "training_iteration",
        metric: str | None = None,
        mode: str | None = None,
        max_t: float = 100,
        grace_period: float = 1,
        reduction_factor: float = 4,
        brackets: int = 1,
        stop_last_trials: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("max_t", max_t, above=0)
        check_number("grace_period", grace_period, above=0)
        check_number("reduction_factor", reduction_factor, above=1)
        check_count("brackets", brackets, 1)
        if not grace_period <= max_t < math.inf:
            raise ValueError(f"max_t ({max_t}) must be finite and at least grace_period.")
        self._max_t = max_t
        self._reduction_factor = reduction_factor
        self._brackets = brackets
        self._stop_last_trials = stop_last_trials
        rungs = math.floor(math.log(max_t / grace_period, reduction_factor) + 1e-9) + 1
        self._milestones = [grace_period * reduction_factor**rung for rung in range(rungs)]
        self._merits: Table[tuple[int, int, str], float] = Table()
        """By bracket, rung and trial."""
        self._ranked: defaultdict[tuple[int, int], list[float]] = defaultdict(list)

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        time = self._time(result)
        if time is not None and time >= self._max_t and self._stop_last_trials:
            return self.STOP
        return self.CONTINUE if self._passes(trial, result) else self.STOP

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        self._passes(trial, result)

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self._ranked = defaultdict(list)
        for (bracket, rung, _), merit in self._merits.items():
            insort(self._ranked[bracket, rung], merit)

    def _passes(self, trial: Trial, result: Metrics) -> bool:
        """Enter the result at the highest rung that the trial has reached and is not yet on."""
        time, merit = self._time(result), self._merit(result)
        if time is None or merit is None:
            return True
        bracket = self._bracket(trial)
        for rung in reversed(range(bracket, len(self._milestones))):
            key = (bracket, rung, trial.trial_id)
            if time >= self._milestones[rung] and key not in self._merits:
                ranked = self._ranked[bracket, rung]
                passes = not ranked or merit >= _quantile(ranked, 1 - 1 / self._reduction_factor)
                self._merits[key] = merit
                insort(ranked, merit)
                return passes and merit > -math.inf
        return True

    def _bracket(self, trial: Trial) -> int:
        """Each bracket gets 1/e as many trials as the one before, which stops them sooner."""
        if self._brackets == 1:
            return 0
        brackets = range(self._brackets)
        return random.Random(trial.number).choices(brackets, [math.exp(-b) for b in brackets])[0]


ASHAScheduler = AsyncHyperBandScheduler


def _quantile(ranked: list[float], fraction: float) -> float:
    position = fraction * (len(ranked) - 1)
    below, above = ranked[math.floor(position)], ranked[math.ceil(position)]
    if math.isinf(below) or below == above:
        return below
    return below + (above - below) * (position % 1)
