"""The median stopping rule (Golovin et al., 2017)."""

import math
from typing import Any

from tuneyard.common.errors import check_count, check_number
from tuneyard.common.nested import Metrics
from tuneyard.common.state import Table
from tuneyard.model.trial import Trial
from tuneyard.policies.running_means import Point, RunningMeans, next_point
from tuneyard.policies.scheduler import Controller, RankingScheduler


class MedianStoppingRule(RankingScheduler):
    """Stops a trial whose best result is worse than the median of the others' running means.

    While fewer than `min_samples_required` others have come as far, a trial gives way to waiting
    ones after each `min_time_slice`. Without `hard_stop` it is paused instead of stopped, and
    finishes once every other trial has been made.
    """

    _saved = ("_points", "_early_best", "_gave_way", "_demoted")
    _unsaved = frozenset({"_means"})

    def __init__(
        self,
        time_attr: str = "time_total_s",
        metric: str | None = None,
        mode: str | None = None,
        grace_period: float = 60.0,
        min_samples_required: int = 3,
        min_time_slice: float = 0,
        hard_stop: bool = True,
    ) -> None:
        super().__init__(time_attr, metric, mode)
        check_number("grace_period", grace_period)
        check_number("min_time_slice", min_time_slice)
        check_count("min_samples_required", min_samples_required, 0)
        self._grace_period = grace_period
        self._min_samples = max(1, min_samples_required)
        self._min_time_slice = min_time_slice
        self._hard_stop = hard_stop
        self._points: Table[tuple[str, int], Point] = Table()
        self._means = RunningMeans()
        self._early_best: Table[str, float] = Table()
        self._gave_way: Table[str, float] = Table()
        self._demoted: Table[str, None] = Table()

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        point = self._record(trial, result)
        if point is None or trial.trial_id in self._demoted:
            return self.CONTINUE
        time, _, best = point
        if (median := self._means.median_of_others(trial.trial_id, self._min_samples)) is None:
            return self._give_way(tune_controller, trial, time)
        if best >= median and best > -math.inf:
            return self.CONTINUE
        if self._hard_stop:
            return self.STOP
        self._demoted[trial.trial_id] = None
        self._gave_way.pop(trial.trial_id, None)
        return self.PAUSE

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        self._record(trial, result)
        self._gave_way.pop(trial.trial_id, None)

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        no_new_trials = tune_controller.spent or tune_controller.stalled
        if not (no_new_trials or self._gave_way):
            return None
        for trial in tune_controller.paused_trials():
            if trial.is_resumable() and (no_new_trials or trial.trial_id not in self._demoted):
                return trial
        return None

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        self._build_index()

    def _arguments(self) -> dict[str, Any]:
        return {"min_samples_required": self._min_samples}

    def _forget_trial(self, trial_id: str) -> None:
        for index in range(len(self._means.curves[trial_id])):
            del self._points[trial_id, index]
        for table in (self._early_best, self._gave_way, self._demoted):
            table.pop(trial_id, None)
        self._build_index()

    def _build_index(self) -> None:
        self._means = RunningMeans((key[0], point) for key, point in self._points.items())

    def _record(self, trial: Trial, result: Metrics) -> Point | None:
        time, merit = self._time(result), self._merit(result)
        if time is None or merit is None:
            return None
        early_best = self._early_best.get(trial.trial_id, -math.inf)
        if time < self._grace_period:
            self._early_best[trial.trial_id] = max(merit, early_best)
            return None
        curve = self._means.curves[trial.trial_id]
        if curve and time <= curve[-1][0]:
            return None
        point = next_point(curve, time, merit, early_best)
        self._points[trial.trial_id, len(curve)] = point
        self._means.add(trial.trial_id, point)
        return point

    def _give_way(self, controller: Controller, trial: Trial, time: float) -> str:
        due = time - self._gave_way.get(trial.trial_id, -math.inf) > self._min_time_slice
        if due and any(other.status == Trial.PENDING for other in controller.get_live_trials()):
            self._gave_way[trial.trial_id] = time
            return self.PAUSE
        return self.CONTINUE
