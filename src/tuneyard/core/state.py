"""All that the core knows, and the few changes to it that its decisions are made of."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from tuneyard.core import reasons
from tuneyard.core.admission import Admission, Rank
from tuneyard.core.checkpoints import Checkpoints
from tuneyard.core.commands import Changed, Command, Dismiss, Freeze, Kill, Order
from tuneyard.core.events import Recall
from tuneyard.core.ledger import Ledger
from tuneyard.core.lifecycle import (
    Busy,
    Done,
    Exiting,
    Failed,
    Halt,
    Halted,
    Parked,
    Phase,
    Queued,
    Stored,
    TrialState,
    Working,
    check_move,
    phase_of,
)
from tuneyard.core.lost_cards import LostCards
from tuneyard.core.paused_memory import PausedMemory
from tuneyard.core.reasons import Reason
from tuneyard.core.records import Claim, Holder, PausedBy, Process, TrialRecord
from tuneyard.core.resources import Share


@dataclass(frozen=True)
class Rules:
    """The experiment's settings that the core goes by."""

    max_running: int | None = None
    max_failures: int = 0
    """How often a trial is retried; -1 for always."""
    save_at_end: bool = False
    paused_memory: int | None = None
    """None for a tenth of each node's memory."""
    num_to_keep: int | None = None
    max_total_size: int | None = None
    rerun: bool = True
    """If False, a trial that loses work with its process fails, and does not repeat that work."""
    freeze_to_pause: bool = False
    """For commands, which cannot wait in `report()`."""


class State:
    """The trials, the claims and the ledger. The other modules of the core are functions of it."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.max_running = rules.max_running
        self.ledger = Ledger()
        self.lost_cards = LostCards(self.ledger)
        self.admission = Admission(self.ledger)
        self.paused_memory = PausedMemory(rules.paused_memory)
        self.trials: dict[int, TrialRecord] = {}
        """Only the unfinished ones, so that no cost grows with those that have finished."""
        self.checkpoints = Checkpoints(rules.num_to_keep, rules.max_total_size, self.trials)
        self.running: dict[TrialRecord, Process] = {}
        """The processes that are not parked."""
        self.claims: dict[int, Claim] = {}
        self.recalls: dict[str, Recall] = {}
        self.engine_waits_for: Reason | None = None
        """Why the engine withholds what we need, if it has said."""
        self.commands: list[Command] = []

        self.to_advance: dict[TrialRecord, None] = {}
        """The trials whose process the next decision must look at."""
        self.waiting_to_park: dict[TrialRecord, None] = {}
        self.held: dict[TrialRecord, reasons.Why] = {}
        """Those that wait in `report()` because their card is over its limit."""
        self.postponed: dict[TrialRecord, None] | None = None
        """During `Core.decide_urgent` and until the next full decision: those not to go on yet."""
        self.needs_admission = False
        """Whether admission could come out otherwise than it last did."""

        self.starved = False
        self.draining = False
        self.no_new_trials: reasons.Why | None = None

    def slots(self) -> int | None:
        """How many more trials may run, or None if there is no limit."""
        limit = self.max_running
        return None if limit is None else max(0, limit - len(self.running))

    def processes(self) -> list[Holder]:
        trials = dict.fromkeys([*self.running, *self.paused_memory])
        return [(trial, trial.process) for trial in trials if trial.process]

    def is_quiet(self) -> bool:
        """Whether no process is doing anything, so that no event is on its way."""
        return not self.running and self.paused_memory.is_quiet()

    def engine_may_help(self, fits: Callable[[], object]) -> bool:
        """Whether something that is blocked could still be given more by the engine."""
        if self.starved or not (withheld := self.ledger.withheld()):
            return False
        with self.ledger.supposing(released=withheld):
            return bool(fits())

    def retry_parking(self) -> None:
        """Have another look at the trials that wait for room in `paused_memory`."""
        self.to_advance.update(self.waiting_to_park)
        self.waiting_to_park.clear()

    def move(
        self,
        trial: TrialRecord,
        new: TrialState,
        reason: Reason | None = None,
        rank: Rank = Rank.STARTED,
    ) -> None:
        """Change a trial's state, and keep the queue in step. A move with a reason is recorded."""
        old = trial.state
        check_move(old, new)
        trial.state = new
        if type(new) is Queued or (type(new) is Parked and new.queued):
            self.needs_admission |= self.admission.enqueue(
                trial, rank if trial.attempt else Rank.NEW
            )
        elif self.admission.withdraw(trial):
            self.needs_admission = True
        if reason is not None:
            self._record(trial, old, reason)
        if type(new) in (Done, Failed):
            del self.trials[trial.number]
            self.to_advance.pop(trial, None)
            self.checkpoints.finished(trial.number, failed=type(new) is Failed)

    def queue_or_store(
        self, trial: TrialRecord, reason: Reason | None, rank: Rank = Rank.STARTED
    ) -> None:
        """Put a trial that has no process where it is wanted."""
        if trial.end_reason:
            self.move(trial, Done(), reasons.Stopped(trial.end_reason))
        elif never := self.ledger.why_never(trial.request):
            self.move(trial, Failed(), never)
        elif trial.paused_by:
            self.move(trial, Stored(), reason or _paused(trial, None))
        else:
            self.move(trial, Queued(), reason, rank)

    def wants_to_run(self, trial: TrialRecord) -> bool:
        """For a parked trial. In a drain it is woken, in the hope that it will save."""
        return self.draining or not trial.paused_by

    def halt(self, trial: TrialRecord, halt: Halt) -> None:
        """Add to what the trial's process waits in. A busy process stays busy until it replies."""
        halted = trial.halted
        halted = replace(halted, halt=halted.halt | halt) if halted else Halted(halt)
        self.move(trial, Busy(halted) if type(trial.state) is Busy else halted)
        self.to_advance[trial] = None

    def unhalt(self, trial: TrialRecord, halt: Halt) -> None:
        """End one of a halted process's waits. It works again if that was its only one."""
        assert isinstance(trial.state, Halted)
        if rest := trial.state.halt & ~halt:
            self.move(trial, Halted(rest))
            self.to_advance[trial] = None
        else:
            self.move(trial, Working())

    def order(self, trial: TrialRecord, order: Order) -> None:
        """Give a halted or parked process something to do, after which it will wait again."""
        assert isinstance(trial.state, Halted | Parked)
        self.move(trial, Busy(trial.state))
        self.commands.append(order)

    def freeze(self, trial: TrialRecord, process: Process) -> None:
        """Stop a working process in the middle of its step, unless it could not be parked."""
        if not self.paused_memory.is_enabled(process):
            process.obstacle = reasons.Why.NO_PAUSED_MEMORY
        elif process.has_workers or process.bundles:
            process.obstacle = (
                reasons.Why.HAS_WORKERS if process.has_workers else reasons.Why.HAS_BUNDLES
            )
        elif type(trial.state) is Working and not self.draining:
            self.move(trial, Busy(Halted(Halt.FREEZE)))
            self.commands.append(Freeze(trial.number, trial.attempt))

    def dismiss(self, trial: TrialRecord, reason: Reason) -> None:
        """Tell a process to exit, whether or not that loses work."""
        state = trial.state
        waiting = isinstance(state, Halted | Parked) and state.halt is not Halt.FREEZE
        is_recalled = trial.process and trial.process.recall
        may_stay = trial in self.running and not (is_recalled or self.draining)
        order = Dismiss(trial.number, trial.attempt, waiting, trial.is_suspended, may_stay)
        self.move(trial, Exiting(trial.phase, reason, loses_work=not trial.is_saved), reason)
        self.commands.append(order)

    def kill(self, trial: TrialRecord, reason: Reason) -> None:
        """End a process now. One that is exiting already keeps its first reason."""
        state = trial.state
        if not isinstance(state, Exiting):
            self.move(trial, Exiting(trial.phase, reason, not trial.is_saved, killed=True), reason)
        elif state.killed:
            return
        else:
            self.move(trial, replace(state, killed=True))
        self.commands.append(Kill(trial.number, trial.attempt))

    def exit_when_saved(self, trial: TrialRecord, process: Process, reason: Reason) -> None:
        """Have a process exit as soon as that loses no work."""
        if process.exit_for != reason and not trial.is_exiting:
            process.exit_for = reason
            self.to_advance[trial] = None

    def uncount_running(self, trial: TrialRecord) -> None:
        if process := self.running.pop(trial, None):
            self.ledger.cards.remove(trial.number, process.assigned)

    def rebook(self, process: Process, share: Share) -> None:
        self.ledger.release(process.booked)
        self.ledger.book(share)
        process.booked = share
        self.needs_admission = True

    def _record(self, trial: TrialRecord, old: TrialState, reason: Reason) -> None:
        previous, phase, exiting = phase_of(old), phase_of(trial.state), trial.is_exiting
        failed = type(reason) is reasons.Failed
        if phase is Phase.PAUSED and not exiting:
            reason = _paused(trial, reason)
        if reason != trial.reason or phase is not previous or type(trial.state) is not type(old):
            trial.reason = reason
            self.commands.append(Changed(trial.number, previous, phase, reason, exiting, failed))


def _paused(trial: TrialRecord, how: Reason | None) -> reasons.Paused:
    if isinstance(how, reasons.Paused):
        how = how.how
    return reasons.Paused(PausedBy.USER in trial.paused_by, how)
