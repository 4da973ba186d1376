"""The state machine over all trials."""

from bisect import insort
from dataclasses import dataclass
from typing import assert_never

from tuneyard.core.commands import Changed, Command, Dismiss, Proceed, Save, Start, WantCheckpoint
from tuneyard.core.events import Draining, Event, Exited, Granted, Reported, Steered, Submitted
from tuneyard.core.ledger import Ledger
from tuneyard.core.lifecycle import Goal, Outcome, Phase, TrialState
from tuneyard.core.resources import Request


@dataclass(frozen=True)
class Rules:
    max_running: int | None = None
    max_failures: int = 0
    """How often a trial is retried; -1 for always."""
    save_at_end: bool = False


class Core:
    """Feed it events with `handle`, and call `admit` after each batch of them.

    Admission is a step of its own so that it sees all that the batch freed or asked for.
    """

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.ledger = Ledger()
        self.trials: dict[int, TrialState] = {}
        """Those not yet in a final phase, so that no cost grows with the finished ones."""
        self.draining = False
        self.running = 0
        self._queue: list[TrialState] = []
        self._commands: list[Command] = []

    def expects(self, trial: int, attempt: int) -> bool:
        """Whether a report from this attempt still counts."""
        state = self.trials.get(trial)
        return state is not None and state.attempt == attempt and state.phase is Phase.RUNNING

    def has_room(self, request: Request) -> bool:
        """Whether a new trial with this request would start at once."""
        return not self._queue and self._has_slot() and self.ledger.find(request) is not None

    def handle(self, event: Event) -> list[Command]:
        match event:
            case Reported():
                self._reported(event)
            case Exited():
                self._exited(event)
            case Submitted():
                self._submitted(event)
            case Steered():
                self._steered(event)
            case Granted():
                self.ledger.grant(event.grant)
            case Draining():
                self._drain()
            case _:
                assert_never(event)
        return self._take_commands()

    def admit(self) -> list[Command]:
        # Strictly in order: were small requests to pass a large one, it could wait for ever.
        while self._queue and self._has_slot():
            trial = self._queue[0]
            trial.share = self.ledger.find(trial.request)
            if trial.share is None:
                self._change(trial, Phase.QUEUED, self.ledger.why_not_now(trial.request))
                break
            del self._queue[0]
            self.ledger.book(trial.share)
            self.running += 1
            trial.attempt += 1
            self._change(trial, Phase.RUNNING, f"attempt {trial.attempt} has room")
            self._commands.append(Start(trial.number, trial.attempt, trial.share))
        return self._take_commands()

    def _has_slot(self) -> bool:
        cap = self.rules.max_running
        return not self.draining and (cap is None or self.running < cap)

    def _submitted(self, event: Submitted) -> None:
        trial = TrialState(event.trial, event.request, event.attempt, event.failures)
        self.trials[trial.number] = trial
        if reason := self.ledger.why_never(trial.request):
            self._change(trial, Phase.FAILED, reason)
        else:
            self._enqueue(trial)

    def _reported(self, event: Reported) -> None:
        if not self.expects(event.trial, event.attempt):
            return
        trial = self.trials[event.trial]
        trial.waiting, trial.saved, trial.can_save = True, event.saved, event.can_save
        if event.goal is not None and trial.goal is not Goal.STOP:
            trial.goal = event.goal
        self._answer(trial)

    def _steered(self, event: Steered) -> None:
        trial = self.trials.get(event.trial)
        if trial is None or trial.goal is Goal.STOP or event.goal is not Goal.STOP:
            return
        trial.goal = event.goal
        if trial.phase is Phase.QUEUED:
            self._queue.remove(trial)
            self._change(trial, Phase.DONE, "stopped")
        elif trial.phase is Phase.RUNNING:
            self._dismiss(trial, "stopped")

    def _exited(self, event: Exited) -> None:
        trial = self.trials.get(event.trial)
        if trial is None or trial.attempt != event.attempt or trial.share is None:
            return
        self.ledger.release(trial.share)
        self.running -= 1
        trial.share, trial.waiting = None, False
        # Whoever signals the driver to drain often signals every process under it too.
        excused = trial.phase is Phase.LEAVING or (self.draining and event.outcome is Outcome.DIED)
        if event.outcome is Outcome.RETURNED:
            self._change(trial, Phase.DONE, "finished")
        elif not excused:
            self._fail(trial)
        elif trial.goal is Goal.STOP:
            self._change(trial, Phase.DONE, "stopped")
        else:
            self._change(trial, Phase.QUEUED, "the experiment was interrupted")
            self._enqueue(trial)

    def _drain(self) -> None:
        self.draining = True
        for trial in self.trials.values():
            if trial.phase is Phase.RUNNING:
                self._commands.append(WantCheckpoint(trial.number, trial.attempt))

    def _answer(self, trial: TrialState) -> None:
        """Take a waiting trial one step towards its goal."""
        stopping = trial.goal is Goal.STOP
        wants_checkpoint = self.rules.save_at_end if stopping else self.draining
        if wants_checkpoint and trial.can_save and not trial.saved:
            self._commands.append(Save(trial.number, trial.attempt))
        elif stopping:
            self._dismiss(trial, "stopped")
        elif self.draining and trial.saved:
            self._dismiss(trial, "the experiment was interrupted")
        else:
            self._commands.append(Proceed(trial.number, trial.attempt))
        trial.waiting = False

    def _dismiss(self, trial: TrialState, reason: str) -> None:
        self._change(trial, Phase.LEAVING, reason)
        self._commands.append(Dismiss(trial.number, trial.attempt, trial.waiting))

    def _fail(self, trial: TrialState) -> None:
        trial.failures += 1
        allowed = self.rules.max_failures
        if trial.goal is not Goal.STOP and (allowed < 0 or trial.failures <= allowed):
            self._change(trial, Phase.QUEUED, f"retry after failure {trial.failures}", failed=True)
            self._enqueue(trial)
        else:
            self._change(trial, Phase.FAILED, f"failure {trial.failures}", failed=True)

    def _enqueue(self, trial: TrialState) -> None:
        insort(self._queue, trial, key=lambda queued: (queued.attempt == 0, queued.number))

    def _change(self, trial: TrialState, phase: Phase, reason: str, failed: bool = False) -> None:
        if (phase, reason) != (trial.phase, trial.reason):
            trial.phase, trial.reason = phase, reason
            self._commands.append(Changed(trial.number, phase, reason, failed))
        if phase in (Phase.DONE, Phase.FAILED):
            del self.trials[trial.number]

    def _take_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands
