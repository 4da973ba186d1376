"""One run of an experiment, from its first turn to its last. `decide` gives the order of a turn."""

import contextlib
import time
from collections.abc import Callable

from tuneyard.agent.messages import ForConsole
from tuneyard.common.errors import TuneError
from tuneyard.core import commands
from tuneyard.core.events import Stalled, Stopped
from tuneyard.core.reasons import EndReason
from tuneyard.driver import detach, restore, standalone_services
from tuneyard.driver.checkpoints import CheckpointReporter
from tuneyard.driver.console import Console
from tuneyard.driver.context import RunContext
from tuneyard.driver.controller import TrialController
from tuneyard.driver.deadlines import Deadlines
from tuneyard.driver.decisions import DecisionHandler
from tuneyard.driver.edits import LiveEdits
from tuneyard.driver.failure_check import FailureCheck
from tuneyard.driver.log_file import DriverLog
from tuneyard.driver.metric_check import MetricCheck
from tuneyard.driver.policy_caller import PolicyCaller
from tuneyard.driver.results import ResultRecorder
from tuneyard.driver.signals import GRACE, Interrupts
from tuneyard.driver.status_writer import StatusWriter
from tuneyard.driver.trial_resources import TrialResources
from tuneyard.driver.trial_submitter import TrialSubmitter
from tuneyard.driver.user_commands import UserCommandReader
from tuneyard.engines.base import EndRun, FromEngine, OutOfTimeError
from tuneyard.model.status import RunState
from tuneyard.model.trial import Trial
from tuneyard.store.bucket.waiting import GaveUpError
from tuneyard.system.slurm import JobId
from tuneyard.ui.reporters import Lines, Several, choose_reporter
from tuneyard.ui.summary import ProgressSummary

_TICK = 0.1
_NEW_TRIALS_PER_TURN = 64
_FAIL_FAST_GRACE = 2.0
_START_TIME, _START_TIME_IF_FAILING = 2.0, 10.0
"""Seconds after which `--detach` returns although no trial has reported."""
_ALREADY_STOPPED = (
    "No trial starts, since the time budget is spent or a stopper has ended the experiment. "
    "`tuneyard edit --time-budget` gives it more time."
)


class ExperimentRun:
    """Does what the loop cannot: it records what has happened, and consults the policies."""

    def __init__(self, context: RunContext, interrupts: Interrupts, log: DriverLog) -> None:
        plan, experiment = context.plan, context.experiment
        self._context = context
        self._core, self._loop = context.core, context.loop
        self._interrupts = interrupts
        self._stopped_by_stopper = False
        self._ended_by: TuneError | None = None
        self._stalled_since: float | None = None

        summary = ProgressSummary(
            experiment.storage, plan.trial_count, plan.metric, plan.mode, self._core.ledger.usage
        )
        # The console of a detached process is the log.
        on_console = choose_reporter(summary, 0 if detach.is_detached else plan.verbose)
        self._reporter = reporter = Several(on_console, Lines(summary, plan.verbose > 1, log.say))
        self._console = Console(self._loop, on_console)
        resources, checkpoints = TrialResources(context), CheckpointReporter(context)
        self._controller = controller = TrialController(context, resources, checkpoints)
        self._policies = policies = PolicyCaller(context, controller, resources.sizers())
        summary.total = plan.trial_count
        self._metrics = metrics = MetricCheck(plan, experiment.trials, context.notices)
        self._failures = FailureCheck(experiment.trials, applies=plan.runs_commands)
        self._submitter = TrialSubmitter(
            context, controller, policies, resources, checkpoints, summary
        )
        self._results = ResultRecorder(
            context, controller, policies, resources, checkpoints, metrics, reporter
        )
        self.decisions = DecisionHandler(
            context, controller, policies, resources, checkpoints, metrics, reporter, self._results
        )
        self._deadlines = Deadlines(context)
        self._status = StatusWriter(context, self._submitter, self._results.memory_use)
        self.edits = LiveEdits(context, policies, resources, self._status, summary)
        self._user_commands = UserCommandReader(context, controller, self._deadlines, self.edits)

    @property
    def was_stopped(self) -> bool:
        """By `tuneyard stop`."""
        return self._user_commands.has_stopped_run

    def hand_over(self, start: restore.NewOrRestored, submit: Callable[[], JobId]) -> JobId:
        """Store all that `run` would begin with, for a driver in a Slurm job to go on from."""
        with self._context.background.lock:
            self._submitter.restore(start)
        if self._context.experiment.trials:
            self._policies.states.save({"searcher", "scheduler", "stopper"})
        self._status.driver_job = job = submit()
        self._status.write(RunState.INTERRUPTED)
        self._context.experiment.commit()
        return job

    def run(self, start: restore.NewOrRestored) -> None:
        context, loop = self._context, self._loop
        requests = loop.service_requests
        requests.waiting = context.background.waiting
        try:
            with context.background.running(), standalone_services.replaced_by(requests):
                self._run_trials(start)
                self._policies.call_back("on_experiment_end", trials=context.experiment.trials)
                self._status.write(
                    RunState.INTERRUPTED if self._core.draining else RunState.FINISHED
                )
                self.commit()
                self._end_services()
                if self._ended_by and not self.was_stopped:
                    raise self._ended_by
        except (Exception, KeyboardInterrupt) as error:
            was_asked = isinstance(error, KeyboardInterrupt | GaveUpError | OutOfTimeError)
            ended = RunState.INTERRUPTED if was_asked else RunState.FAILED
            with contextlib.suppress(TuneError):
                context.experiment.abandon(ended, f"{type(error).__name__}: {error}"[:300])
            raise
        finally:
            loop.close()
            for trial in self._controller.get_live_trials():
                context.experiment.discard_staged(trial)
            for callback in context.plan.callbacks:
                callback._release_after_run()
        self._metrics.check(over=not self._core.draining)

    def begin(self) -> None:
        """Before the core hears of any exit, since the same signal may have caused that."""
        if self._interrupts.received:
            self._deadlines.drain(GRACE[self._interrupts.received])

    def decide(self) -> None:
        self._policies.begin_turn()
        self._catch_up()
        if self._user_commands.take():
            if self.was_stopped:  # Its job will not be requeued.
                self._status.driver_job = None
            self._status.write_soon()
        if self.decisions.first_failure:
            self._deadlines.drain(_FAIL_FAST_GRACE)
        if not self._stopped_by_stopper and self._policies.stop_all():
            self._stopped_by_stopper = True
            self._context.tell(Stopped(None, EndReason.CONDITION))
        self._deadlines.check()
        self._start_what_fits()
        if (capacity := self._loop.capacity).is_due():
            capacity.upcoming = self._submitter.upcoming()
            capacity.balance_if_due()
            self._start_what_fits()
        self._relieve_stall()
        self._policies.announce("on_step_end")
        self._status.write_if_due()

    def commit(self) -> None:
        with self._context.background:
            self._policies.states.save()
            self._context.experiment.commit()
        self._announce_starts()

    def _announce_starts(self) -> None:
        """After the commit, so that no folder is made for a trial that a crash could forget."""
        experiment = self._context.experiment
        for order in list(self._loop.outbox.orders):
            if isinstance(order, commands.Start):
                experiment.open_files(experiment.trials[order.trial])
                self._policies.starting(experiment.trials[order.trial])

    def _run_trials(self, start: restore.NewOrRestored) -> None:
        self._policies.set_up()
        self._reporter.open()
        try:
            self._status.mark_restore()
            self._submitter.restore(start)
            self._loop.turn(0, self)
            if self._stopped_by_stopper and isinstance(start, restore.RestoreOptions):
                self._context.notices.warn_once("stopped", _ALREADY_STOPPED)
            began = time.monotonic()
            while self._has_work():
                self._metrics.check(over=False)
                self._failures.check()
                if detach.is_awaited() and self._has_started(time.monotonic() - began):
                    detach.started()
                self._context.experiment.flush_files_if_due()
                self._console.tick()
                self._reporter.tick()
                self._loop.turn(0 if self._loop.backlog else _TICK, self)
        finally:
            self._console.close()
            self._reporter.close()

    def _has_started(self, seconds: float) -> bool:
        """Trials that fail at once, as for a misspelt script, are given time to end the run."""
        trials = self._context.experiment.trials
        if any(trial.step and trial.status == Trial.RUNNING for trial in trials):
            return True
        all_fail = 0 < self._reporter.summary.failed == self._reporter.summary.finished
        return seconds > (_START_TIME_IF_FAILING if all_fail else _START_TIME)

    def _end_services(self) -> None:
        loop = self._loop
        loop.capacity.upcoming = ()
        loop.services.end(None)
        while loop.children.alive:
            loop.turn(_TICK / 10)
        self._catch_up()  # Raises if a last save found the disk full.

    def _has_work(self) -> bool:
        if self._loop.backlog:
            return True
        if self._core.draining:
            return self._core.has_processes()
        return bool(self._core.trials) or not (self._stopped_by_stopper or self._controller.spent)

    def _catch_up(self) -> None:
        """Record the backlog, and pass on what the policies ask for as they hear of each item.

        Always call it just before `Core.decide`, which answers every report that has been heard.
        """
        backlog = self._loop.backlog
        while True:
            if self._controller.has_requests():
                self._controller.apply_requests()
            if not backlog:
                return
            item = backlog.popleft()
            if isinstance(item, EndRun):
                self._ended_by = item.error
                self._deadlines.drain_within(item.grace)
            elif isinstance(item, ForConsole):
                self._console.hear(item)
            elif isinstance(item, FromEngine):
                self._results.record(item)
            else:
                self.decisions.apply(item)

    def _decide_until_quiet(self) -> None:
        """Go on until neither the scheduler nor the core has more to say."""
        while True:
            self._catch_up()
            if self._controller.has_paused():
                self._policies.choose()
                self._catch_up()
            self._loop.route(decided := self._core.decide())
            self._catch_up()
            if not (self._core.needs_decision() or (decided and self._controller.has_paused())):
                return

    def _start_what_fits(self) -> None:
        """The searcher is asked last, so that it knows as many results as it can."""
        self._decide_until_quiet()
        for _ in range(_NEW_TRIALS_PER_TURN):
            if not (self._submitter.has_room() and self._create_trial()):
                return

    def _create_trial(self) -> bool:
        if created := self._submitter.create():
            # It was created for a free slot, so start it before the scheduler resumes another.
            self._catch_up()
            self._loop.route(self._core.decide())
        self._decide_until_quiet()
        return created

    def _relieve_stall(self) -> None:
        """When nothing will happen by itself, ask the scheduler first and then the core."""
        if not self._core.is_stalled(self._submitter.next_request):
            self._stalled_since = None
        elif self._policies.choose_when_stalled():
            self._stalled_since = None
            self._start_what_fits()
        else:
            self._stalled_since = self._stalled_since or time.monotonic()
            decided = self._core.handle(Stalled(time.monotonic() - self._stalled_since))
            self._loop.route(decided)
            if commands.TrialWanted() not in decided:
                self._decide_until_quiet()
            elif self._create_trial():
                self._stalled_since = None
