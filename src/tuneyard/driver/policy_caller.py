"""The user's searcher, scheduler, stopper and callbacks: consulting them, and keeping their state.

Their state is saved in the transaction that holds the results it came from, so a restore finds
the two in step.
"""

import time
from collections.abc import Mapping
from typing import Any

from tuneyard.common.errors import TuneError
from tuneyard.common.nested import Config, Metrics, flatten
from tuneyard.common.notices import Notices
from tuneyard.common.state import Stateful
from tuneyard.driver.controller import TrialController
from tuneyard.driver.plan import Plan
from tuneyard.driver.policy_states import PolicyStates
from tuneyard.model.trial import EndReason, Trial
from tuneyard.policies.callback import Callback
from tuneyard.policies.scheduler import TrialScheduler
from tuneyard.search.searcher import Searcher
from tuneyard.store.experiment import Experiment

SEARCHER_PATIENCE = 30.0
"""Seconds that a searcher may go on having no suggestion, when no trial is left to wait for."""

_DECISIONS = [
    TrialScheduler.CONTINUE,
    TrialScheduler.PAUSE,
    TrialScheduler.STOP,
    TrialScheduler.NOOP,
]


class PolicyCaller:
    def __init__(
        self,
        plan: Plan,
        experiment: Experiment,
        controller: TrialController,
        notices: Notices,
        others: Mapping[str, Stateful],
    ) -> None:
        self.turn = 0
        self._plan = plan
        self._experiment = experiment
        self._controller = controller
        self._notices = notices
        self.states = PolicyStates(plan, experiment, controller, notices, others)
        self._others = others
        self._searcher_finished = False
        self._silent_since: float | None = None
        self._note_if_spent()

    def suggest(self, trial_id: str, idle: bool) -> Config | None:
        searcher = type(self._plan.searcher).__name__
        suggestion = self._ask("searcher", Searcher.suggest, trial_id)
        if not isinstance(suggestion, dict | None) and suggestion != Searcher.FINISHED:
            raise TuneError(
                f"{searcher}.suggest() must return a dict, None or Searcher.FINISHED, "
                f"not {suggestion!r}."
            )
        self._searcher_finished = isinstance(suggestion, str)
        if suggestion is not None or not idle:
            self._silent_since = None
        elif self._silent_since is None:
            self._silent_since = time.monotonic()
        elif time.monotonic() - self._silent_since > SEARCHER_PATIENCE:
            self._searcher_finished = True
            self._notices.warn_once(
                "silent searcher",
                f"{searcher} has had no suggestion for {SEARCHER_PATIENCE:g} s with nothing "
                "running, so the experiment ends. Return Searcher.FINISHED to end it at once.",
            )
        self._note_if_spent()
        return suggestion if isinstance(suggestion, dict) else None

    def added(self, trial: Trial) -> None:
        self._note_if_spent()
        self._ask("scheduler", TrialScheduler.on_trial_add, self._controller, trial)

    def judge(self, trial: Trial, result: Metrics, flat: Metrics, repeat: bool) -> None:
        """Let a result decide its trial's fate. Only the stopper hears of a repeated step."""
        control, stopper = self._controller, self._plan.stopper
        if stopper:
            self.states.touch("stopper")
        if (stopper and stopper(trial.trial_id, result)) or result["done"]:
            control.end_trial(trial, EndReason.CONDITION)
        if repeat or trial.ending:
            return
        decision = self._ask("scheduler", TrialScheduler.on_trial_result, control, trial, flat)
        if decision not in _DECISIONS:
            raise TuneError(
                f"{type(self._plan.scheduler).__name__}.on_trial_result() must return one of "
                f"{_DECISIONS}, not {decision!r}."
            )
        if decision == TrialScheduler.STOP:
            control.stop_trial(trial)
        elif decision == TrialScheduler.PAUSE:
            control.pause_trial(trial)
        if not trial.ending:
            self._ask("searcher", Searcher.on_trial_result, trial.trial_id, flat)

    def choose(self) -> None:
        """Resume the paused trials that the scheduler names."""
        control = self._controller
        while control.paused:
            trial = self._plan.scheduler.choose_trial_to_run(control)
            if trial not in control.paused:
                break
            control.resume_trial(trial)
        # It is asked on every turn, and mostly has nothing to say.
        if control.has_wishes:
            self.states.touch("scheduler")

    def paused(self, trial: Trial, paused: bool) -> None:
        self._ask("searcher", Searcher.on_pause if paused else Searcher.on_unpause, trial.trial_id)

    def others_changed(self) -> None:
        for name in self._others:
            self.states.touch(name)

    def stop_all(self) -> bool:
        if self._plan.stopper is None:
            return False
        self.states.touch("stopper")
        return self._plan.stopper.stop_all()

    def concluded(self, trial: Trial, was_running: bool) -> None:
        failed = trial.status == Trial.ERROR
        flat = flatten(trial.last_result)
        flat |= {key: score for key, score in trial.scores.items() if flat.get(key) is None}
        if failed:
            self._ask("scheduler", TrialScheduler.on_trial_error, self._controller, trial)
        elif was_running:
            self._ask("scheduler", TrialScheduler.on_trial_complete, self._controller, trial, flat)
        else:
            self._ask("scheduler", TrialScheduler.on_trial_remove, self._controller, trial)
        result = None if failed else flat or None
        self._ask(
            "searcher", Searcher.on_trial_complete, trial.trial_id, result=result, error=failed
        )
        self.announce("on_trial_error" if failed else "on_trial_complete", trial=trial)

    def announce(self, hook: str, **details: Any) -> None:
        if self._plan.callbacks:
            self.call_back(hook, iteration=self.turn, trials=self._experiment.trials, **details)

    def call_back(self, hook: str, **arguments: Any) -> None:
        for index, callback in enumerate(self._plan.callbacks):
            if getattr(type(callback), hook) is not getattr(Callback, hook):
                self.states.touch(f"callback {index}")
            getattr(callback, hook)(**arguments)

    def _note_if_spent(self) -> None:
        count, made = self._plan.trial_count, len(self._experiment.trials)
        self._controller.spent = self._searcher_finished or (count is not None and made >= count)

    def _ask(self, name: str, hook: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call a hook. One that is left as in the base class changes no state worth saving."""
        method = getattr(getattr(self._plan, name), hook.__name__)
        if getattr(method, "__func__", None) is not hook:
            self.states.touch(name)
        answer = method(*arguments, **keywords)
        while self._controller.rungs:
            self._ask("searcher", Searcher.on_rung, *self._controller.rungs.popleft())
        return answer
