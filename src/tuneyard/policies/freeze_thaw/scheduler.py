"""The scheduler: what runs next, which config is tried next, and which trials are given up."""

import math
import random
from typing import TYPE_CHECKING, Any

from tuneyard.common.errors import check_count, check_number
from tuneyard.common.nested import Config, Metrics
from tuneyard.common.state import Table
from tuneyard.core.reasons import EndReason
from tuneyard.model.trial import Trial
from tuneyard.policies.freeze_thaw.costs import Switch, SwitchCosts
from tuneyard.policies.freeze_thaw.curves import Curve, Curves
from tuneyard.policies.scheduler import Controller, RankingScheduler
from tuneyard.search.space import draw_config

if TYPE_CHECKING:
    from tuneyard.policies.freeze_thaw.features import Features
    from tuneyard.policies.freeze_thaw.outlook import Outlook

_RANDOM_STARTS = 5
_MAX_CURVES = 80
"""Of trials that are not running. It bounds the time of a decision."""
_MAX_RUNNING_CURVES = 30
_RESOLUTION = 50
"""The shortest turn is about this part of `max_t`."""
_TURN = 0.2
"""A longer turn adds this part to the steps that the trial has taken."""
_LOW_RUNGS = 3
_RUNG_SHARE = 0.3
"""Of all steps, the most that may go to new trials, and to those at each of the next two rungs.

Short curves are the least certain, and so would always seem to promise the most.
"""
_HOPELESS = 0.05
"""When no new trial can come, the chance to become the best that a trial needs in order to run."""


class FreezeThawScheduler(RankingScheduler):
    """Trains, a few steps at a time, whichever trial is expected to improve most on the best.

    That may be the one that is running, a paused one, or a new one with a config that it proposes.
    `switch_cost` is what a change of trial costs, in steps. By default it is measured.
    """

    _saved = ("_entropy", "_rows", "_first_step", "_steps_by_rung", "_turns", "_kernel")
    _unsaved = frozenset({"_curves", "_costs", "_features", "_outlook", "_resumed"})

    def __init__(
        self,
        max_t: int,
        seed: int | None = None,
        switch_cost: float | None = None,
        *,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__("training_iteration", metric, mode)
        check_count("max_t", max_t, 1)
        if seed is not None:
            check_count("seed", seed, 0)
        if switch_cost is not None:
            check_number("switch_cost", switch_cost)
            if not 0 <= switch_cost < math.inf:
                raise ValueError(
                    f"switch_cost must be a number of steps from 0, not {switch_cost}."
                )
        self._max_t, self._seed, self._switch_cost = max_t, seed, switch_cost
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._entropy = self._seed
        self._rows: Table[Trial, tuple[object, ...]] = Table()
        self._first_step: float | None = None
        """The earliest at which a trial has reported the metric."""
        self._steps_by_rung = [0.0] * (_LOW_RUNGS + 1)
        self._turns = 0
        self._kernel: list[float] = []
        self._curves, self._costs = Curves(self._rows), SwitchCosts()
        self._features: Features | None = None
        self._outlook: Outlook | None = None
        self._resumed: Trial | None = None

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        self._start_afresh()  # Its curves may be of another experiment's trials.
        return super().set_search_properties(metric, mode)

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        self._curves[trial] = Curve()
        self._costs.added(trial)
        self._give_turn(trial)

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        step, curve = self._time(result), self._record(trial, result)
        if step is not None and step >= self._max_t:
            return self.STOP
        if curve is None:
            return self.CONTINUE
        if curve.misses > 1:
            self._revise(trial, curve._replace(is_final=True))
            return self.STOP
        if trial.paused:  # It could not pause, so it is judged as ASHA would judge it.
            self._costs.forget(trial)
            has_saved = trial.can_resume and result.get("should_checkpoint")
            return self.CONTINUE if has_saved or self._curves.is_promising(trial) else self.STOP
        if curve.step >= curve.due and not curve.misses:
            paused = list(filter(Trial.is_resumable, tune_controller.paused_trials()))
            may_add = not tune_controller.spent
            if self._choose(tune_controller, [trial, *paused], may_add) is not trial:
                self._costs.making_room(trial)
                return self.PAUSE
            self._give_turn(trial)
        self._costs.going_on(trial)
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        curve = self._record(trial, result) or self._curves[trial]
        if trial.ending is not EndReason.SCHEDULER or curve.step >= self._max_t:
            self._revise(trial, curve._replace(is_final=True))
        self._costs.forget(trial)

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        """One that fails before its first result counts as the worst, so that few follow it."""
        if not self._curves[trial].step:
            self._revise(trial, Curve(step=1, is_final=True))
        self._costs.forget(trial)

    def on_trial_remove(self, tune_controller: Controller, trial: Trial) -> None:
        self._costs.forget(trial)

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        controller = tune_controller
        if self._resumed and self._resumed.status == Trial.PENDING:
            return None
        if not (controller.stalled or controller.has_room()):
            return None
        paused = list(filter(Trial.is_resumable, controller.paused_trials()))
        is_full = not controller.spent and controller.is_full()
        if is_full and self._free_budget(controller, paused):
            return None
        may_add = not (controller.spent or controller.stalled or is_full)
        ready = paused if controller.stalled else list(filter(controller.could_resume, paused))
        if ready and (chosen := self._choose(controller, ready, may_add)):
            kind = _switch_to(controller, chosen)
            self._costs.resumed(chosen, kind, is_typical=not _steps_to_repeat(controller, chosen))
            self._give_turn(chosen)
            self._resumed = chosen
            return chosen
        if not may_add:
            self._costs.left_idle()
        if controller.stalled:  # No trial is left that is worth running.
            for trial in paused:
                controller.stop_trial(trial)
        return None

    def debug_string(self) -> str:
        costs = ", ".join(f"{kind.name.lower()} {self._cost(kind):.2g}" for kind in Switch)
        return f"{type(self).__name__}: {self._turns} turns; a switch costs, in steps: {costs}"

    def set_state(self, state: Any) -> None:
        self._start_afresh()
        super().set_state(state)
        self._curves = Curves(self._rows)

    def _propose(self, controller: Controller, space: Config, drawn: Config, seed: int) -> Config:
        if self._entropy is None:
            self._entropy = seed
        rng = self._rng("config")
        if self._is_starting():
            return drawn if self._seed is None else draw_config(space, rng)
        return self._look_ahead(controller).propose(space, rng)

    def _forget_trial(self, trial_id: str) -> None:
        for trial in [each for each in self._curves if each.trial_id == trial_id]:
            self._revise(trial, Curve())

    def _revise(self, trial: Trial, curve: Curve) -> None:
        """For a change that calls for a new fit of the model."""
        self._curves[trial], self._outlook = curve, None

    def _record(self, trial: Trial, result: Metrics) -> Curve | None:
        """None if the result has no metric, or is of no new step."""
        step, merit, curve = self._time(result), self._merit(result), self._curves[trial]
        if step is None or merit is None or not step > curve.step:
            return None
        self._costs.reported(trial, step - curve.step)
        self._first_step = min(self._first_step or step, step)
        self._curves[trial] = curve = curve.extended(step, -merit, self._progress(step))
        if step >= curve.due:
            self._outlook = None
        return curve

    def _choose(self, controller: Controller, trials: list[Trial], may_add: bool) -> Trial | None:
        """None for a new trial or, if none may be added, when none of these is worth running."""
        if may_add and self._is_starting():
            return None
        outlook = self._look_ahead(controller)
        trials = [trial for trial in trials if not trial.ending]
        if controller.spent:
            leader = self._curves.leader()
            trials = [
                trial
                for trial in trials
                if outlook.chance(trial) > _HOPELESS or self._curves.leads(trial, leader)
            ]
        switches = {kind: self._cost(kind) for kind in Switch}
        costs: dict[Trial | None, float] = dict.fromkeys(trials, 0.0)
        for each in (trial for trial in trials if trial.paused):
            kind = _switch_to(controller, each)
            costs[each] = switches[kind] + _steps_to_repeat(controller, each)
        if may_add:
            costs[None] = switches[Switch.NEW]
        least_switch = min((costs[t] for t in costs if t is None or t.paused), default=0)

        def merit(trial: Trial | None) -> tuple[bool, float]:
            steps, is_running = self._turn_length(trial), trial and not trial.paused
            is_allowed = self._is_in_share(trial) or bool(is_running and least_switch > steps)
            # Of a turn's time, only this part goes on training.
            return is_allowed, outlook.gain(trial) + math.log(steps / (steps + costs[trial]))

        return max(costs, key=merit, default=None)

    def _look_ahead(self, controller: Controller) -> "Outlook":
        from tuneyard.policies.freeze_thaw.features import Features
        from tuneyard.policies.freeze_thaw.outlook import Outlook

        if self._features is None or self._features.space is not controller.param_space:
            rng = random.Random(f"{self._entropy}/space")
            self._features, self._outlook = Features(controller.param_space, rng), None
        if self._outlook is None:
            curves = {trial: self._curves[trial] for trial in self._thin_out(controller)}
            self._outlook = Outlook(
                curves, self._progress, self._features, self._kernel, self._rng("model")
            )
            self._kernel = self._outlook.kernel
        return self._outlook

    def _thin_out(self, controller: Controller) -> list[Trial]:
        """Forget and stop those for which the model has no room, and return those that it takes."""
        idle = [trial for trial in self._curves if trial.paused or trial.is_finished()]
        running = [trial for trial in self._curves if not (trial.paused or trial.is_finished())]
        while len(idle) > _MAX_CURVES:
            idle.remove(trial := self._curves.least_useful(idle))
            self._curves.forget(trial)
            controller.stop_trial(trial)
        running.sort(key=lambda trial: (self._curves[trial].step > 0, trial.heard_at))
        return [*idle, *running[-_MAX_RUNNING_CURVES:]]

    def _free_budget(self, controller: Controller, paused: list[Trial]) -> bool:
        """Stop the worst paused trial, unless all are promising. Say if one is on its way out."""
        if any(trial.ending for trial in controller.get_live_trials()):
            return True
        if poor := [trial for trial in paused if not self._curves.is_promising(trial)]:
            controller.stop_trial(max(poor, key=lambda trial: self._curves[trial].loss))
        return bool(poor)

    def _give_turn(self, trial: Trial) -> None:
        curve, steps = self._curves[trial], self._turn_length(trial)
        self._curves[trial] = curve._replace(due=curve.step + steps)
        self._steps_by_rung[self._rung(trial)] += min(steps, self._max_t - curve.step)
        self._turns += 1

    def _turn_length(self, trial: Trial | None) -> float:
        taken = self._curves[trial].step if trial else 0
        return max(self._shortest_turn(), int(_TURN * taken))

    def _cost(self, kind: Switch) -> float:
        return self._costs.in_steps(kind) if self._switch_cost is None else self._switch_cost

    def _is_in_share(self, trial: Trial | None) -> bool:
        rung, steps = self._rung(trial), self._steps_by_rung
        return rung == _LOW_RUNGS or steps[rung] <= _RUNG_SHARE * sum(steps)

    def _rung(self, trial: Trial | None) -> int:
        return min(len(self._curves[trial].at_rungs), _LOW_RUNGS) if trial else 0

    def _is_starting(self) -> bool:
        return sum(bool(self._curves[trial].step) for trial in self._curves) < _RANDOM_STARTS

    def _shortest_turn(self) -> float:
        return max(1, self._max_t // _RESOLUTION, self._first_step or 0)

    def _progress(self, step: float) -> float:
        """The logarithm of time: 0 after the shortest turn, and 1 at `max_t`."""
        if step >= self._max_t:
            return 1.0
        start = self._shortest_turn()
        return math.log(step / start) / math.log(self._max_t / start)

    def _rng(self, purpose: str) -> random.Random:
        return random.Random(f"{self._entropy}/{purpose}/{self._turns}")


def _switch_to(controller: Controller, trial: Trial) -> Switch:
    return Switch.PARKED if controller.is_parked(trial) else Switch.STORED


def _steps_to_repeat(controller: Controller, trial: Trial) -> int:
    """After a restore, a trial that was parked goes back to its checkpoint, or to its start."""
    if controller.is_parked(trial):
        return 0
    return trial.steps - (trial.resume_point.progress.step if trial.resume_point else 0)
