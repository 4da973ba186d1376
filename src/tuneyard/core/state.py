"""The core's books, and the few changes to them that all of its decisions are made of."""

from collections.abc import Callable
from dataclasses import dataclass

from tuneyard.core.admission import Admission, Rank
from tuneyard.core.commands import Changed, Command, Dismiss, Order
from tuneyard.core.events import Recall
from tuneyard.core.ledger import Ledger
from tuneyard.core.lifecycle import Claim, Goal, Phase, Process, TrialState
from tuneyard.core.paused_memory import Parking
from tuneyard.core.resources import Share


@dataclass(frozen=True)
class Rules:
    max_running: int | None = None
    max_failures: int = 0
    """How often a trial is retried; -1 for always."""
    save_at_end: bool = False
    paused_memory: int | None = None
    """None for a tenth of the memory that has been granted."""


class State:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self.ledger = Ledger()
        self.admission = Admission(self.ledger)
        self.parking = Parking(rules.paused_memory or 0)
        self.trials: dict[int, TrialState] = {}
        """Those not yet in a final phase, so that no cost grows with the finished ones."""
        self.running: dict[TrialState, Process] = {}
        """The processes that are not parked."""
        self.claims: dict[int, Claim] = {}
        self.unsettled: dict[TrialState, None] = {}
        """Trials that the next decision must look at."""
        self.awaiting_parking: dict[TrialState, None] = {}
        self.stirred = False
        """Whether admission could come out otherwise than it last did."""
        self.recalls: dict[str, Recall] = {}
        self.starved = False
        self.draining = False
        self.commands: list[Command] = []

    def slots(self) -> int | None:
        cap = self.rules.max_running
        return None if cap is None else cap - len(self.running)

    def processes(self) -> list[tuple[TrialState, Process]]:
        trials = dict.fromkeys([*self.running, *self.parking])
        return [(trial, trial.process) for trial in trials if trial.process]

    def is_still(self) -> bool:
        """Whether no process is doing anything, so that no event is on its way."""
        return not self.running and self.parking.is_still()

    def engine_may_help(self, fits: Callable[[], object]) -> bool:
        """Whether something that is blocked could still be given more by the engine."""
        if self.starved or not (withheld := self.ledger.withheld()):
            return False
        with self.ledger.supposing(released=withheld):
            return bool(fits())

    def revisit_waiting(self) -> None:
        """Have another look at those that wait for room in `paused_memory`."""
        self.unsettled.update(self.awaiting_parking)
        self.awaiting_parking.clear()

    def change(self, trial: TrialState, phase: Phase, reason: str, failed: bool = False) -> None:
        if trial.phase is Phase.QUEUED and phase is not Phase.QUEUED:
            self.admission.withdraw(trial)
            self.stirred |= phase is not Phase.RUNNING
        if (phase, reason) != (trial.phase, trial.reason):
            trial.phase, trial.reason = phase, reason
            self.commands.append(Changed(trial.number, phase, reason, failed))
        if phase in (Phase.DONE, Phase.FAILED):
            del self.trials[trial.number]
            self.unsettled.pop(trial, None)

    def rest(
        self, trial: TrialState, reason: str, rank: Rank = Rank.STARTED, failed: bool = False
    ) -> None:
        """Put a trial that is not running where its goal says."""
        if trial.process is None and (never := self.ledger.why_never(trial.request)):
            self.change(trial, Phase.FAILED, never, failed)
        # While draining, a parked trial is woken in the hope that it will save.
        elif trial.goal is Goal.RUN or (self.draining and trial.process):
            self.change(trial, Phase.QUEUED, reason, failed)
            self.admission.enqueue(trial, rank if trial.attempt else Rank.NEW)
            self.stirred = True
        else:
            self.change(trial, Phase.PAUSED, reason, failed)

    def stop_running(self, trial: TrialState) -> None:
        if process := self.running.pop(trial, None):
            self.ledger.seat(process.told, -1)

    def rebook(self, process: Process, share: Share) -> None:
        self.ledger.release(process.held)
        self.ledger.book(share)
        process.held = share
        self.stirred = True

    def order(self, process: Process, order: Order) -> None:
        """Give a waiting process something to do, after which it will wait again."""
        process.waiting, process.busy = False, True
        self.commands.append(order)

    def dismiss(
        self, trial: TrialState, process: Process, reason: str, at_once: bool = False
    ) -> None:
        self.change(trial, Phase.LEAVING, reason)
        self.commands.append(
            Dismiss(
                trial.number,
                trial.attempt,
                process.waiting and not process.mid_step,
                at_once or process.suspended,
            )
        )
        process.dismissed_waiting = process.waiting
        process.waiting, process.dismissed = False, True

    def evict(self, trial: TrialState, process: Process, reason: str) -> None:
        process.unwanted = reason
        self.unsettled[trial] = None
