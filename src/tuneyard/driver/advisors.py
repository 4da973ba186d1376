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
from tuneyard.driver.control import Control
from tuneyard.driver.plan import Plan
from tuneyard.model.trial import EndReason, Trial
from tuneyard.policies.callback import Callback
from tuneyard.policies.scheduler import TrialScheduler
from tuneyard.search.searcher import Searcher
from tuneyard.store.experiment import Experiment
from tuneyard.store.states import StateKeeper, UnsavableError

SEARCHER_PATIENCE = 30.0
"""Seconds that a searcher may go on having no suggestion, when no trial is left to wait for."""

_DECISIONS = [
    TrialScheduler.CONTINUE,
    TrialScheduler.PAUSE,
    TrialScheduler.STOP,
    TrialScheduler.NOOP,
]
_SLOW_SAVING = 5.0
"""Seconds of saving one object's state, after which it is named if that is much of the run."""


class Advisors:
    def __init__(
        self,
        plan: Plan,
        experiment: Experiment,
        controller: Control,
        notices: Notices,
        others: Mapping[str, Stateful],
    ) -> None:
        self.turn = 0
        self._plan = plan
        self._experiment = experiment
        self._controller = controller
        self._notices = notices
        self._keeper = StateKeeper(experiment.journal, experiment.trials, controller)
        self._began = time.monotonic()
        self._saving_time: dict[str, float] = {}
        self._others = others
        self._holders: dict[str, Stateful] = {
            **others,
            "searcher": plan.searcher,
            "scheduler": plan.scheduler,
            **({"stopper": plan.stopper} if plan.stopper else {}),
            **{
                f"callback {index}": callback
                for index, callback in enumerate(plan.callbacks)
                if type(callback).get_state is not Callback.get_state
            },
        }
        self._consulted = set(self._holders)
        self._searcher_finished = False
        self._silent_since: float | None = None
        with experiment.explained():
            for name, holder in self._holders.items():
                self._keeper.load(name, holder)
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
            self._consulted.add("stopper")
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
            self._consulted.add("scheduler")

    def paused(self, trial: Trial, paused: bool) -> None:
        self._ask("searcher", Searcher.on_pause if paused else Searcher.on_unpause, trial.trial_id)

    def others_changed(self) -> None:
        self._consulted.update(self._others)

    def stop_all(self) -> bool:
        if self._plan.stopper is None:
            return False
        self._consulted.add("stopper")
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
                self._consulted.add(f"callback {index}")
            getattr(callback, hook)(**arguments)

    def save(self) -> None:
        for name in self._consulted & self._holders.keys():
            try:
                self._save(name)
            except UnsavableError as error:
                self._notices.warn_once(
                    name,
                    f"Cannot save the state of {type(self._holders.pop(name)).__name__}: {error}. "
                    "A restore will find it as it was before. To fix that, give it get_state() "
                    "and set_state().",
                )
        self._consulted.clear()

    def _save(self, name: str) -> None:
        began, holder = time.monotonic(), self._holders[name]
        with self._experiment.explained():
            self._keeper.save(name, holder)
        spent = self._saving_time[name] = self._saving_time.get(name, 0) + time.monotonic() - began
        if spent > max(_SLOW_SAVING, (began - self._began) / 3):
            self._notices.warn_once(
                f"slow {name}",
                f"Saving the state of {type(holder).__name__} after each result has taken "
                f"{spent:.0f} s so far. Give it a get_state() that returns only what it needs.",
            )

    def _note_if_spent(self) -> None:
        count, made = self._plan.trial_count, len(self._experiment.trials)
        self._controller.spent = self._searcher_finished or (count is not None and made >= count)

    def _ask(self, name: str, hook: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call a hook. One that is left as in the base class changes no state worth saving."""
        method = getattr(getattr(self._plan, name), hook.__name__)
        if getattr(method, "__func__", None) is not hook:
            self._consulted.add(name)
        answer = method(*arguments, **keywords)
        while self._controller.rungs:
            self._ask("searcher", Searcher.on_rung, *self._controller.rungs.popleft())
        return answer
