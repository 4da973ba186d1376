"""The user's searcher, scheduler, stopper and callbacks: consulting them, and keeping their state.

Their state is saved in the transaction that holds the results it came from, so a restore finds
the two in step.
"""

import time
from typing import Any

from tuneyard.common.errors import TuneError
from tuneyard.common.nested import Config, Metrics, flatten
from tuneyard.common.notices import Notices
from tuneyard.common.state import Stateful
from tuneyard.core.lifecycle import Goal
from tuneyard.driver.plan import Plan
from tuneyard.policies.callback import Callback
from tuneyard.policies.scheduler import Controller, TrialScheduler
from tuneyard.search.searcher import Searcher
from tuneyard.store.experiment import Experiment
from tuneyard.store.states import StateKeeper, UnsavableError
from tuneyard.store.trial import Trial

SEARCHER_PATIENCE = 30.0
"""Seconds that a searcher may go on having no suggestion, when no trial is left to wait for."""

_GOALS = {TrialScheduler.CONTINUE: Goal.RUN, TrialScheduler.STOP: Goal.STOP}


class Advisors:
    def __init__(
        self, plan: Plan, experiment: Experiment, controller: Controller, notices: Notices
    ) -> None:
        self.turn = 0
        self._plan = plan
        self._experiment = experiment
        self._controller = controller
        self._notices = notices
        self._keeper = StateKeeper(experiment.journal, experiment.trials, controller)
        self._holders: dict[str, Stateful] = {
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

    @property
    def spent(self) -> bool:
        """Whether there will be no more trials."""
        count = self._plan.trial_count
        made = len(self._experiment.trials)
        return self._searcher_finished or (count is not None and made >= count)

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
            self._notices.tell(
                "silent searcher",
                f"{searcher} has had no suggestion for {SEARCHER_PATIENCE:g} s with nothing "
                "running, so the experiment ends. Return Searcher.FINISHED to end it at once.",
            )
        return suggestion if isinstance(suggestion, dict) else None

    def added(self, trial: Trial) -> None:
        self._ask("scheduler", TrialScheduler.on_trial_add, self._controller, trial)

    def judge(self, trial: Trial, result: Metrics, flat: Metrics, repeat: bool) -> Goal | None:
        """Where a result should take its trial. They hear of each step only once."""
        if self._plan.stopper:
            self._consulted.add("stopper")
            if self._plan.stopper(trial.trial_id, result):
                return Goal.STOP
        if result["done"]:
            return Goal.STOP
        if repeat:
            return None
        hook = TrialScheduler.on_trial_result
        decision = self._ask("scheduler", hook, self._controller, trial, flat)
        if decision not in _GOALS:
            raise TuneError(
                f"{type(self._plan.scheduler).__name__}.on_trial_result() must return one of "
                f"{list(_GOALS)}, not {decision!r}."
            )
        if _GOALS[decision] is not Goal.STOP:
            self._ask("searcher", Searcher.on_trial_result, trial.trial_id, flat)
        return _GOALS[decision]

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
        if not trial.concluded:
            trial.concluded = True
            result = None if failed else flat or None
            hook = Searcher.on_trial_complete
            self._ask("searcher", hook, trial.trial_id, result=result, error=failed)
        self.announce("on_trial_error" if failed else "on_trial_complete", trial=trial)

    def announce(self, hook: str, **details: Any) -> None:
        self.call_back(hook, iteration=self.turn, trials=self._experiment.trials, **details)

    def call_back(self, hook: str, **arguments: Any) -> None:
        for index, callback in enumerate(self._plan.callbacks):
            if getattr(type(callback), hook) is not getattr(Callback, hook):
                self._consulted.add(f"callback {index}")
            getattr(callback, hook)(**arguments)

    def save(self) -> None:
        for name in self._consulted & self._holders.keys():
            try:
                with self._experiment.explained():
                    self._keeper.save(name, self._holders[name])
            except UnsavableError as error:
                self._notices.tell(
                    name,
                    f"Cannot save the state of {type(self._holders.pop(name)).__name__}: {error}. "
                    "A restore will find it as it was before. To fix that, give it get_state() "
                    "and set_state().",
                )
        self._consulted.clear()

    def _ask(self, name: str, hook: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call a hook. One that is left as in the base class changes no state worth saving."""
        method = getattr(getattr(self._plan, name), hook.__name__)
        if getattr(method, "__func__", None) is not hook:
            self._consulted.add(name)
        return method(*arguments, **keywords)
