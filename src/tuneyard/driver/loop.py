"""The driver's loop.

Each turn hears the agents, tells the core, commits, and only then passes on the core's orders.
So nothing is acknowledged, and no attempt starts, that a crash could make the journal forget.
"""

import math
import time
from collections import deque

from tuneyard.common.nested import flatten
from tuneyard.common.notices import Notices
from tuneyard.common.placement import as_request
from tuneyard.core.commands import Changed, Command, Order, Start
from tuneyard.core.events import Draining, Event, Exited, Reported, Steered, Submitted
from tuneyard.core.lifecycle import Goal, Outcome, Phase
from tuneyard.core.machine import Core
from tuneyard.core.resources import Request
from tuneyard.driver.advisors import Advisors
from tuneyard.driver.factory import TrialFactory
from tuneyard.driver.orders import for_agent
from tuneyard.driver.plan import Plan, Revival
from tuneyard.driver.signals import GRACE, Interrupts
from tuneyard.driver.watch import MetricWatch
from tuneyard.engines.base import Engine
from tuneyard.node.messages import FromAgent, Gone, Heard, Returned
from tuneyard.store import database
from tuneyard.store.experiment import Experiment
from tuneyard.store.trial import Failure, Trial
from tuneyard.ui.reporters import choose_reporter
from tuneyard.ui.tally import Tally
from tuneyard.worker.messages import DiskFull, Report

_TICK = 0.1
_NEW_TRIALS_PER_TURN = 64
_FAIL_FAST_GRACE = 2.0
_FAILURES_SHOWN = 10
_STATUSES = {
    Phase.QUEUED: Trial.PENDING,
    Phase.RUNNING: Trial.RUNNING,
    Phase.LEAVING: Trial.RUNNING,
    Phase.DONE: Trial.TERMINATED,
    Phase.FAILED: Trial.ERROR,
}


class Driver:
    def __init__(
        self, plan: Plan, experiment: Experiment, core: Core, engine: Engine, notices: Notices
    ) -> None:
        self._plan = plan
        self._experiment = experiment
        self._trials = experiment.trials
        self._core = core
        self._engine = engine
        self._notices = notices
        prefix = experiment.journal.meta()["prefix"].decode()
        self._factory = TrialFactory(plan, experiment.folder, prefix, self._trials)
        self._advisors = Advisors(plan, experiment, self, notices)
        self._watch = MetricWatch(plan, self._trials, notices)
        self._tally = Tally(
            experiment.folder, plan.trial_count, plan.metric, plan.mode, core.ledger.usage
        )
        self._reporter = choose_reporter(self._tally, plan.verbose)
        # Where resources depend on the config, the next trial is made early and waits its turn.
        self._next_request = Request() if callable(plan.resources) else as_request(plan.resources)
        self._steering: deque[Event] = deque()
        self._orders: list[Order] = []
        self._stopped = False
        self._deadline = math.inf
        self.first_failure: Trial | None = None

    # What schedulers may call. It takes effect when their own call has returned.

    def get_trials(self) -> list[Trial]:
        return self._trials

    def get_live_trials(self) -> list[Trial]:
        return [self._trials[number] for number in self._core.trials]

    def stop_trial(self, trial: Trial) -> None:
        if not trial.is_finished():
            self._mark_ending(trial)
            self._steering.append(Steered(trial.number, Goal.STOP))

    def run(self, revival: Revival, interrupts: Interrupts) -> None:
        plan = self._plan
        self._advisors.call_back(
            "setup",
            stop=plan.stopper,
            num_samples=plan.num_samples,
            total_num_samples=plan.trial_count,
        )
        self._reporter.open()
        try:
            for trial in self._trials:
                self._take_up(trial, revival)
            heard: list[FromAgent] = []
            while self._turn(heard, interrupts):
                if time.monotonic() < self._deadline:
                    heard = self._engine.poll(_TICK)
                else:
                    heard = self._engine.close()
        finally:
            self._engine.close()
            for trial in self.get_live_trials():
                self._experiment.discard_staged(trial)
            self._reporter.close()
        self._advisors.call_back("on_experiment_end", trials=self._trials)
        self._commit()
        self._watch.check(over=not self._core.draining)

    def _turn(self, heard: list[FromAgent], interrupts: Interrupts) -> bool:
        """Return whether there is more to do."""
        self._advisors.turn += 1
        self._advisors.announce("on_step_begin")
        for message in heard:
            self._hear(message)
        if interrupts.received:
            self._drain(GRACE[interrupts.received])
        if not self._stopped and self._advisors.stop_all():
            self._stopped = True
            for trial in self.get_live_trials():
                self.stop_trial(trial)
        self._fill()
        self._advisors.announce("on_step_end")
        self._commit()
        self._dispatch()
        self._watch.check(over=False)
        self._reporter.tick()
        if self._core.draining:
            return self._core.running > 0
        return bool(self._core.trials) or not (self._stopped or self._advisors.spent)

    def _take_up(self, trial: Trial, revival: Revival) -> None:
        """Hand a trial of an earlier run to the core, if it is to run again."""
        revived = trial.status == Trial.ERROR and (
            revival.resume_errored or revival.restart_errored
        )
        if trial.is_finished() and not revived:
            self._tally.update(trial)
            return
        self._experiment.repair(trial)
        if revived:
            trial.ending, trial.num_failures = False, 0
            if revival.restart_errored:
                trial.resume_from, trial.last_result, trial.scores = None, {}, {}
                self._experiment.cut_history(trial, 0)
            self._advisors.added(trial)
        trial.status = Trial.PENDING
        trial.placement_group_factory = self._plan.resources_for(trial.config)
        self._submit(trial)
        if trial.ending or not (revived or revival.resume_unfinished):
            self.stop_trial(trial)

    def _fill(self) -> None:
        """Start what fits. The searcher is asked last, and so knows all that it can."""
        for _ in range(_NEW_TRIALS_PER_TURN):
            while self._steering:
                self._tell(self._steering.popleft())
            self._apply(self._core.admit())
            if self._stopped or self._advisors.spent or not self._core.has_room(self._next_request):
                return
            suggestion = self._advisors.suggest(self._factory.next_id(), not self._core.trials)
            if suggestion is None:
                return
            trial = self._factory.make(suggestion)
            self._experiment.add(trial)
            self._advisors.added(trial)
            self._submit(trial)

    def _submit(self, trial: Trial) -> None:
        request = as_request(trial.placement_group_factory)
        self._tally.update(trial)
        self._tell(Submitted(trial.number, request, trial.attempt, trial.num_failures))

    def _hear(self, message: FromAgent) -> None:
        trial = self._trials[message.trial]
        match message:
            case Heard(message=Report() as report):
                if self._core.expects(trial.number, message.attempt):
                    self._reported(trial, report)
            case Heard(message=DiskFull(cause)):
                raise database.unwritable(self._experiment.folder, cause)
            case Returned():
                self._mark_ending(trial)
            case Gone():
                self._experiment.end_attempt(trial)
                if message.outcome is not Outcome.RETURNED:
                    self._experiment.discard_staged(trial)
                self._tell(Exited(trial.number, message.attempt, message.outcome), message.failure)

    def _reported(self, trial: Trial, report: Report) -> None:
        experiment, metrics, goal = self._experiment, report.metrics, None
        if report.staged:
            described = trial.last_metrics() if metrics is None else metrics
            staged = report.staged
            experiment.publish(trial, staged.name, staged.size, report.progress, described)
        if metrics is not None:
            result = {**metrics, "config": trial.config}
            flat = flatten(result)
            self._watch.see(trial, flat)
            goal = self._advisors.judge(trial, result, flat, report.progress.step <= trial.steps)
            metrics["done"] = goal is Goal.STOP
            experiment.add_result(trial, report.progress.step, metrics)
            self._advisors.announce("on_trial_result", trial=trial, result=trial.last_result)
            self._reporter.reported(trial)
        if report.staged:
            self._advisors.announce("on_checkpoint", trial=trial, checkpoint=trial.checkpoint)
            self._advisors.announce("on_trial_save", trial=trial)
            for stored in self._plan.retention.surplus(trial):
                experiment.drop(trial, stored)
        if report.last or goal is Goal.STOP:
            self._mark_ending(trial)
            goal = Goal.STOP
        self._tell(
            Reported(trial.number, trial.attempt, bool(report.staged), report.can_save, goal)
        )

    def _mark_ending(self, trial: Trial) -> None:
        if not trial.ending:
            trial.ending = True
            self._experiment.touch(trial)

    def _drain(self, grace: float) -> None:
        if not self._core.draining:
            self._deadline = time.monotonic() + grace
            self._tell(Draining())

    def _tell(self, event: Event, failure: Failure | None = None) -> None:
        self._apply(self._core.handle(event), failure)

    def _apply(self, commands: list[Command], failure: Failure | None = None) -> None:
        for command in commands:
            if isinstance(command, Changed):
                self._changed(self._trials[command.trial], command, failure)
            else:
                self._orders.append(command)
                if isinstance(command, Start):
                    self._trials[command.trial].attempt = command.attempt

    def _changed(self, trial: Trial, change: Changed, failure: Failure | None) -> None:
        was_running = trial.status == Trial.RUNNING or trial.ending
        trial.status = _STATUSES[change.phase]
        self._experiment.log(trial, change.phase.name.lower(), change.reason)
        self._tally.update(trial)
        if change.failed or change.phase is Phase.FAILED:
            trial.num_failures += change.failed
            self._failed(trial, failure or never_runs(f"Trial {trial}", change.reason))
        if change.phase is Phase.DONE:
            self._experiment.cut_history(trial, trial.step)
            if trial.last_result:
                trial.last_result["done"] = True
            self._watch.finished(trial)
        if trial.is_finished():
            self._advisors.concluded(trial, was_running)
            self._reporter.ended(trial)

    def _failed(self, trial: Trial, failure: Failure) -> None:
        self._experiment.add_failure(trial, failure)
        retried = trial.status != Trial.ERROR
        if self._tally.failed <= _FAILURES_SHOWN:
            then = " and will be retried" if retried else ""
            self._notices.tell(
                f"{trial.trial_id} {retried}",
                f"{trial} failed{then}: {failure.summary} ({trial.error_file})",
            )
        else:
            self._notices.tell("failures", "More trials fail. See error.txt in their folders.")
        if retried:
            self._advisors.announce("on_trial_recover", trial=trial)
        elif self._plan.fail_fast:
            self.first_failure = self.first_failure or trial
            self._drain(_FAIL_FAST_GRACE)

    def _commit(self) -> None:
        self._advisors.save()
        self._experiment.commit()

    def _dispatch(self) -> None:
        orders, self._orders = self._orders, []
        for order in orders:
            trial = self._trials[order.trial]
            if isinstance(order, Start):
                self._experiment.begin_attempt(trial)
                self._advisors.announce("on_trial_start", trial=trial)
                if trial.has_checkpoint():
                    self._advisors.announce("on_trial_restore", trial=trial)
            self._engine.send(for_agent(order, trial))


def never_runs(who: str, reason: str) -> Failure:
    return Failure(
        f"{who} can never run: {reason}. Ask for less in tune.with_resources(), or declare what "
        "there is with tuneyard.init()."
    )
