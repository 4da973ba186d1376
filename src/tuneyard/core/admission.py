"""Who gets room next.

Trials are served in order, and one that does not fit earmarks what it needs. Those behind it can
have only what is left over, so they fill gaps but cannot starve it: the room under an earmark
only ever grows.
"""

from bisect import insort
from enum import IntEnum
from itertools import count

from tuneyard.core.ledger import Ledger
from tuneyard.core.lifecycle import TrialState
from tuneyard.core.resources import Request, Share

LOOKAHEAD = 32
"""How many blocked trials a pass looks beyond. It bounds the cost of a decision."""


class Rank(IntEnum):
    RESTARTED = 0
    """It gave up its place only because we changed its share or its config."""
    STARTED = 1
    NEW = 2


class Admission:
    def __init__(self, ledger: Ledger) -> None:
        self.blocked: tuple[TrialState, str] | None = None
        """The first trial that the last pass could not place, and why."""
        self._ledger = ledger
        self._queue: list[TrialState] = []
        self._places: dict[TrialState, tuple[Rank, int]] = {}
        self._tickets = count()
        self._growing: dict[TrialState, None] = {}
        self._earmarks: list[Share] = []

    def __len__(self) -> int:
        return len(self._queue)

    def enqueue(self, trial: TrialState, rank: Rank) -> None:
        if trial not in self._places:
            self._places[trial] = rank, next(self._tickets)
            insort(self._queue, trial, key=self._places.__getitem__)

    def withdraw(self, trial: TrialState) -> None:
        if self._places.pop(trial, None):
            self._queue.remove(trial)

    def grow(self, trial: TrialState) -> None:
        """Book more for a running trial when there is room. It runs on, so it cannot deadlock."""
        self._growing[trial] = None

    def has_room(self, request: Request, reclaimable: list[Share]) -> bool:
        """Whether a new trial would get past all who are waiting."""
        if len(self._queue) >= LOOKAHEAD or (self._queue and self._queue[-1].attempt == 0):
            return False
        with self._ledger.supposing(booked=self._earmarks, released=reclaimable):
            return self._ledger.find(request) is not None

    def fits(self, trial: TrialState) -> bool:
        return self._find(trial) is not None

    def run(
        self, slots: int | None, in_order: bool = True, parked_only: bool = False
    ) -> list[tuple[TrialState, Share]]:
        """Book for each trial that can run now, and list it with all that it then holds."""
        self.blocked, self._earmarks = None, []
        self._serve_growth()
        placed: list[tuple[TrialState, Share]] = []
        passed = 0
        for trial in self._queue:
            if len(placed) == slots or (in_order and passed == LOOKAHEAD):
                break
            if parked_only and trial.process is None:
                continue
            if (extra := self._find(trial)) is not None:
                self._ledger.book(extra)
                held = trial.process.held.union(trial.process.told) if trial.process else extra
                self._ledger.seat(held, +1)
                placed.append((trial, held))
                continue
            passed += 1
            self.blocked = self.blocked or (trial, self._why_not(trial))
            if in_order:
                self._earmark(_to_wake(trial) or self._ledger.likeliest(trial.request))
        for share in self._earmarks:
            self._ledger.release(share)
        for trial, _ in placed:
            self.withdraw(trial)
        return placed

    def _serve_growth(self) -> None:
        for trial in list(self._growing):
            process = trial.process
            if process and process.target and not (process.parked or process.dismissed):
                extra = process.target.beyond(process.held)
                if self._ledger.lacks(extra):
                    self._earmark(extra)
                    continue
                self._ledger.book(extra)
                process.held = process.held.union(process.target)
            del self._growing[trial]

    def _find(self, trial: TrialState) -> Share | None:
        if (extra := _to_wake(trial)) is None:
            return self._ledger.find(trial.request)
        return None if self._why_not_wake(extra) else extra

    def _why_not(self, trial: TrialState) -> str:
        extra = _to_wake(trial)
        return (extra and self._why_not_wake(extra)) or self._ledger.why_not_now(trial.request)

    def _why_not_wake(self, extra: Share) -> str | None:
        return self._ledger.lacks(extra) or self._ledger.lacks_seat(extra)

    def _earmark(self, share: Share) -> None:
        self._ledger.book(share)
        self._earmarks.append(share)


def _to_wake(trial: TrialState) -> Share | None:
    """What a parked process needs back. It cannot move to other devices."""
    return trial.process.told.beyond(trial.process.held) if trial.process else None
