"""Calling the user's searcher, scheduler, stopper and callbacks."""

import time
from collections.abc import Mapping
from typing import Any

from tuneyard.common.errors import TuneError
from tuneyard.common.nested import Config, Metrics, flatten
from tuneyard.common.state import Stateful
from tuneyard.core.reasons import EndReason
from tuneyard.driver.context import RunContext
from tuneyard.driver.controller import TrialController
from tuneyard.driver.policy_states import PolicyStates
from tuneyard.model.trial import Trial
from tuneyard.policies.callback import Callback
from tuneyard.policies.scheduler import TrialScheduler
from tuneyard.search.searcher import Searcher

SEARCHER_PATIENCE = 30.0
"""Seconds that a searcher may go on having no suggestion, when no trial is left to wait for."""

_DECISIONS = [
    TrialScheduler.CONTINUE,
    TrialScheduler.PAUSE,
    TrialScheduler.STOP,
    TrialScheduler.NOOP,
]


class PolicyCaller:
    """Makes every call to a policy, checks its answer, and has its state saved with the commit.

    Any of these calls may be slow, so the loop may turn in the background meanwhile.
    """

    def __init__(
        self, context: RunContext, controller: TrialController, sizers: Mapping[str, Stateful]
    ) -> None:
        self._plan = context.plan
        self._trials = context.experiment.trials
        self._notices = context.notices
        self._background = context.background
        self._controller = controller
        self._sizers = sizers
        self.states = PolicyStates(
            self._plan, context.experiment, controller, self._notices, sizers
        )
        self._turn = 0
        self._added_so_far = sum(trial.is_added for trial in self._trials)
        self._searcher_finished = False
        self._silent_since: float | None = None
        self._plan.count_trials()  # The searcher's stored state may bear on that.
        if self._plan.trial_count:
            self._plan.scheduler._set_trial_count(self._plan.trial_count)
        self._note_if_spent()

    def edited(self) -> None:
        """The plan has been changed, and perhaps the searcher and the stopper with it."""
        self.states.touch("searcher")
        if self._plan.stopper:
            self.states.replace("stopper", self._plan.stopper)
        self.states.save({"searcher", "stopper"})  # In the same transaction as the edit.
        self._searcher_finished = False
        self._note_if_spent()

    def next_added(self) -> Config | None:
        """The config that the user has chosen to run next, if there is one."""
        return next(iter(self._plan.added[self._added_so_far :]), None)

    def set_up(self) -> None:
        plan = self._plan
        self.call_back(
            "setup",
            stop=plan.stopper,
            num_samples=plan.num_samples,
            total_num_samples=plan.trial_count,
        )

    def begin_turn(self) -> None:
        self._turn += 1
        self.announce("on_step_begin")

    def suggest(self, trial_id: str, idle: bool) -> Config | None:
        """`idle` says that no trial is left whose result could change the searcher's mind."""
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
        return self._let_scheduler_propose(suggestion) if isinstance(suggestion, dict) else None

    def added(self, trial: Trial, is_new: bool = True) -> None:
        self._added_so_far += is_new and trial.is_added
        self._note_if_spent()
        self._ask("scheduler", TrialScheduler.on_trial_add, self._controller, trial)

    def starting(self, trial: Trial) -> None:
        self.announce("on_trial_start", trial=trial)
        if trial.has_checkpoint():
            self.announce("on_trial_restore", trial=trial)

    def judge(self, trial: Trial, result: Metrics, flat: Metrics, repeat: bool) -> None:
        """Let a result decide whether its trial goes on. Only the stopper sees a repeated step."""
        controller = self._controller
        if self._should_stop(trial, result) or result["done"]:
            controller.end_trial(trial, EndReason.CONDITION)
        if repeat or trial.ending:
            return
        decision = self._ask("scheduler", TrialScheduler.on_trial_result, controller, trial, flat)
        if decision not in _DECISIONS:
            raise TuneError(
                f"{type(self._plan.scheduler).__name__}.on_trial_result() must return one of "
                f"{_DECISIONS}, not {decision!r}."
            )
        if decision == TrialScheduler.STOP:
            controller.stop_trial(trial)
        elif decision == TrialScheduler.PAUSE:
            controller.pause_trial(trial)
        if not (trial.ending or trial.is_added):
            self._ask("searcher", Searcher.on_trial_result, trial.trial_id, flat)

    def choose(self) -> bool:
        """Resume the paused trials that the scheduler names. Say whether it asked for anything."""
        controller = self._controller
        with self._background:
            while controller.has_paused():
                trial = self._plan.scheduler.choose_trial_to_run(controller)
                if trial is None or not trial.paused:
                    break
                controller.resume_trial(trial)
        # It is asked on every turn, and mostly has nothing to say that is worth a save.
        if has_requests := controller.has_requests():
            self.states.touch("scheduler")
        return has_requests

    def choose_when_stalled(self) -> bool:
        self._controller.stalled = True
        has_requests = self.choose()
        self._controller.stalled = False
        return has_requests

    def paused(self, trial: Trial, paused: bool) -> None:
        if not trial.is_added:
            hook = Searcher.on_pause if paused else Searcher.on_unpause
            self._ask("searcher", hook, trial.trial_id)

    def sizers_changed(self) -> None:
        for name in self._sizers:
            self.states.touch(name)

    def stop_all(self) -> bool:
        if self._plan.stopper is None:
            return False
        self.states.touch("stopper")
        with self._background:
            return self._plan.stopper.stop_all()

    def concluded(self, trial: Trial, was_running: bool) -> None:
        """Tell all policies that a trial has finished or failed."""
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
        if not trial.is_added:
            self._ask(
                "searcher", Searcher.on_trial_complete, trial.trial_id, result=result, error=failed
            )
        self._ask("searcher", Searcher._trial_ended, trial)
        self.announce("on_trial_error" if failed else "on_trial_complete", trial=trial)

    def announce(self, hook: str, **details: Any) -> None:
        """Call a hook of the callbacks that takes `iteration` and `trials`, as most do."""
        if self._plan.callbacks:
            self.call_back(hook, iteration=self._turn, trials=self._trials, **details)

    def call_back(self, hook: str, **arguments: Any) -> None:
        with self._background:
            for index, callback in enumerate(self._plan.callbacks):
                if getattr(type(callback), hook) is not getattr(Callback, hook):
                    self.states.touch(f"callback {index}")
                getattr(callback, hook)(**arguments)

    def _let_scheduler_propose(self, drawn: Config) -> Config:
        if (chance := self._plan.searcher._left_to_chance()) is None:
            return drawn
        (space, seed), hook = chance, TrialScheduler._propose
        config: Config = self._ask("scheduler", hook, self._controller, space, drawn, seed)
        return config

    def _should_stop(self, trial: Trial, result: Metrics) -> bool:
        if self._plan.stopper is None:
            return False
        self.states.touch("stopper")
        with self._background:
            return self._plan.stopper(trial.trial_id, result)

    def _note_if_spent(self) -> None:
        total, created = self._plan.trial_count, len(self._trials)
        has_all = self._searcher_finished or (total is not None and created >= total)
        self._controller.spent = has_all and self.next_added() is None

    def _ask(self, name: str, hook: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call a hook. One that is left as in the base class is quick, and changes no state."""
        method = getattr(getattr(self._plan, name), hook.__name__)
        if getattr(method, "__func__", None) is hook:
            return method(*arguments, **keywords)
        self.states.touch(name)
        with self._background:
            answer = method(*arguments, **keywords)
        while self._controller.rungs:
            self._ask("searcher", Searcher.on_rung, *self._controller.rungs.popleft())
        return answer
