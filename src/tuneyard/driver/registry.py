"""Keeping the trials in step with the core: what it is told, and what follows from its answers."""

import os
import time
from collections.abc import Container, Iterable

from tuneyard.common.notices import Notices
from tuneyard.common.placement import as_request
from tuneyard.core.commands import (
    Answer,
    Changed,
    Command,
    Displaced,
    Evicted,
    Order,
    Placed,
    Refused,
    Reshare,
    Start,
    Unpaused,
    Warned,
)
from tuneyard.core.events import Event, Outdated, Submitted
from tuneyard.core.lifecycle import Goal, Phase
from tuneyard.core.machine import Core
from tuneyard.driver import restore, standalone_services
from tuneyard.driver.children.router import ChildRouter
from tuneyard.driver.controller import TrialController
from tuneyard.driver.disk import DiskBudget
from tuneyard.driver.metric_check import MetricCheck
from tuneyard.driver.plan import Plan
from tuneyard.driver.policy_caller import PolicyCaller
from tuneyard.driver.trial_resources import TrialResources
from tuneyard.model.status import MemoryUse
from tuneyard.model.trial import EndReason, Failure, Trial
from tuneyard.store.experiment import Experiment
from tuneyard.ui.reporters import choose_reporter
from tuneyard.ui.summary import ProgressSummary

_FAILURES_SHOWN = 10
_CAUSES = {
    EndReason.RETURNED: "it had returned",
    EndReason.CONDITION: "a stop condition was met",
    EndReason.SCHEDULER: "by its scheduler",
    EndReason.USER: "by the user",
    EndReason.ABANDONED: "its scheduler left it paused",
}
_STATUSES = {
    Phase.QUEUED: Trial.PENDING,
    Phase.RUNNING: Trial.RUNNING,
    Phase.PAUSED: Trial.PAUSED,
    Phase.DONE: Trial.TERMINATED,
    Phase.FAILED: Trial.ERROR,
}


class Registry:
    def __init__(self, plan: Plan, experiment: Experiment, core: Core, notices: Notices) -> None:
        self.plan = plan
        self.experiment = experiment
        self.core = core
        self.notices = notices
        self.control = TrialController(experiment, core, notices)
        self.shares = TrialResources(plan, core, notices)
        self.disk = DiskBudget(plan, experiment, notices)
        sizers = {f"sizer {name}": sizer for name, sizer in self.shares.sizers.items()}
        self.advisors = PolicyCaller(plan, experiment, self.control, notices, sizers)
        self.prefix = experiment.prefix
        folder = experiment.folder / f"services_{self.prefix}"
        self.nesting = ChildRouter(
            core, self.tell, folder, os.urandom(4).hex(), standalone_services.look_up
        )
        self.watch = MetricCheck(plan, experiment.trials, notices)
        self._summary = ProgressSummary(
            experiment.folder, plan.trial_count, plan.metric, plan.mode, core.ledger.usage
        )
        self.reporter = choose_reporter(self._summary, plan.verbose)
        self.orders: list[Order] = []
        """They go out after the next commit."""
        self.uses: dict[int, MemoryUse] = {}
        self.first_failure: Trial | None = None
        self._resting: set[Trial] = set()
        """Those that the searcher knows to be paused."""

    def add(self, trial: Trial) -> None:
        self.experiment.add(trial)
        self.advisors.added(trial)
        self.experiment.save_config(trial)
        self._submit(trial)
        if self.disk.lacks_a_size:
            self.control.save_trial(trial)
        # It was made for room that is there now. The scheduler must not give that to another.
        self.grant_wishes()
        self._apply(self.core.decide())

    def take_up(self, trial: Trial, start: restore.Start) -> None:
        """Hand a trial of an earlier run to the core, if it is to run again."""
        if not restore.prepare(trial, self.experiment, start, self.notices):
            self._summary.update(trial)
            return
        if trial.status == Trial.PAUSED:
            self._resting.add(trial)
        if trial.status == Trial.ERROR:
            self.advisors.added(trial)
        trial.status = Trial.PENDING
        trial.resized &= not self.core.ledger.why_never(as_request(trial.placement_group_factory))
        if not trial.resized:
            trial.placement_group_factory = self.plan.resources_for(trial.config)
        self.control.mark_paused(trial, trial.paused and not trial.ending)
        self._submit(trial)

    def tell(self, event: Event, failure: Failure | None = None) -> None:
        self._apply(self.core.handle(event), failure)

    def tell_all(self, events: Iterable[Event]) -> None:
        for event in events:
            self.tell(event)

    def grant_wishes(self) -> None:
        edits = self.experiment.edits
        while self.control.has_wishes:
            self.tell_all(self.control.take_wishes())
            while edits:
                number, what = edits.pop()
                trial = self.experiment.trials[number]
                if what == "config":
                    self.experiment.save_config(trial)
                    self.disk.trim(trial)
                    self.tell(Outdated(number))
                else:
                    self.experiment.touch(trial)
                self.tell_all(self.shares.edited(trial))

    def mark_borrowed(self, numbers: Container[int]) -> None:
        for state in self.core.running:
            trial = self.experiment.trials[state.number]
            if trial.borrowed != (state.number in numbers):
                trial.borrowed = not trial.borrowed
                self.log(trial, "borrowing" if trial.borrowed else "owning", "")
                self.reporter.lent(trial)

    def place_claims(self) -> None:
        self._apply(self.core.place_claims())

    def decide(self) -> None:
        """Go on until neither the scheduler nor the core has more to say."""
        while True:
            self.grant_wishes()
            if self.control.paused:
                self.advisors.choose()
                self.grant_wishes()
            commands = self.core.decide()
            self._apply(commands)
            if not (self.control.has_wishes or (commands and self.control.paused)):
                return

    def _submit(self, trial: Trial) -> None:
        goal = Goal.STOP if trial.ending else Goal.PAUSE if trial.paused else Goal.RUN
        self._summary.update(trial)
        request = self.shares.enrol(trial)
        self.tell(Submitted(trial.number, request, trial.attempt, trial.num_failures, goal))

    def _apply(self, commands: list[Command], failure: Failure | None = None) -> None:
        for command in commands:
            if isinstance(command, Placed | Refused | Displaced | Answer):
                self.nesting.obey(command)
                self._note_nested(command)
                continue
            trial = self.experiment.trials[command.trial]
            if isinstance(command, Changed):
                self._changed(trial, command, failure)
            elif isinstance(command, Warned):
                self.notices.warn_once(command.topic, f"{trial} {command.text}")
            elif isinstance(command, Evicted):
                self._evicted(trial, command)
            elif isinstance(command, Unpaused):
                self.control.mark_paused(trial, False)
            else:
                self.orders.append(command)
            if isinstance(command, Reshare):
                cause = (
                    "to fit its measured peak"
                    if trial.placement_group_factory.auto
                    else "by its scheduler"
                )
                self.experiment.log(trial, "resized", cause, [command.share])
            if isinstance(command, Start):
                trial.attempt = command.attempt
                if trial.has_new_config():
                    trial.take_up_config()
                    self.experiment.save_config(trial)

    def _changed(self, trial: Trial, change: Changed, failure: Failure | None) -> None:
        was_running = trial.status == Trial.RUNNING or trial.ending is EndReason.RETURNED
        trial.status = _STATUSES.get(change.phase, trial.status)
        lost = trial.work_at_risk() if change.failed and not trial.is_finished() else 0.0
        why = f" ({_CAUSES[trial.ending]})" if trial.ending and change.reason == "stopped" else ""
        if change.phase is Phase.PAUSED:
            why = f" (by {'the user' if trial.held else 'its scheduler'})"
        self.log(trial, change.phase.name.lower(), change.reason + why, lost)
        self._summary.update(trial)
        if change.phase is Phase.RUNNING:
            trial.heard_at = time.time()
        if trial.status != Trial.RUNNING:
            trial.borrowed = False
            self.experiment.close_files(trial)
            self.shares.left(trial)
        if (trial.status == Trial.PAUSED) != (trial in self._resting):
            self._resting ^= {trial}
            if not trial.is_finished():
                self.advisors.paused(trial, trial in self._resting)
        if change.failed or change.phase is Phase.FAILED:
            trial.num_failures += change.failed
            self._failed(trial, failure or never_runs(f"Trial {trial}", change.reason))
        if change.phase is Phase.DONE:
            self.experiment.cut_history(trial, trial.step)
            self.experiment.undo_unused_config(trial)
            if trial.last_result:
                trial.last_result["done"] = True
            self.watch.finished(trial)
        if trial.is_finished():
            self.control.mark_paused(trial, False)
            self.advisors.concluded(trial, was_running)
            self.reporter.ended(trial)

    def _note_nested(self, command: Command) -> None:
        if isinstance(command, Placed) and (owner := self.core.owner_of(command.claim)) is not None:
            self.log(self.experiment.trials[owner], "workers", "its workers or service got room")
        elif isinstance(command, Answer):
            self.log(self.experiment.trials[command.trial], "workers", "its request was answered")

    def log(self, trial: Trial, kind: str, reason: str, lost: float = 0.0) -> None:
        state = self.core.trials.get(trial.number)
        shares = state.process.holdings() if state and state.process else []
        self.experiment.log(trial, kind, reason, shares, lost)

    def _evicted(self, trial: Trial, eviction: Evicted) -> None:
        lost = trial.work_at_risk() if eviction.lost_work else 0.0
        self.log(trial, "evicted", f"{eviction.how}: {eviction.reason}", lost)
        fate = f"was {eviction.how}, and lost " + (
            f"{lost:.1f} s of work" if eviction.lost_work else "no work"
        )
        if eviction.how == "stored" and trial.resume_point and not trial.resume_point.size:
            fate = "has left"  # As a job's command does. What it saved, we cannot know.
        text = f"{trial} {fate}: {eviction.reason}. It resumes first."
        self.notices.warn_once(f"evicted {trial} {time.time()}", text)

    def _failed(self, trial: Trial, failure: Failure) -> None:
        self.experiment.add_failure(trial, failure)
        retried = trial.status != Trial.ERROR
        if self._summary.failed <= _FAILURES_SHOWN:
            then = " and will be retried" if retried else ""
            self.notices.warn_once(
                f"{trial.trial_id} {retried}",
                f"{trial} failed{then}: {failure.summary} ({trial.error_file})",
            )
        else:
            self.notices.warn_once("failures", "More trials fail. See error.txt in their folders.")
        if retried:
            self.advisors.announce("on_trial_recover", trial=trial)
        elif self.plan.fail_fast:
            self.first_failure = self.first_failure or trial


def never_runs(who: str, reason: str) -> Failure:
    return Failure(
        f"{who} can never run: {reason}. Ask for less in tune.with_resources(), or declare what "
        "there is with tuneyard.init()."
    )
