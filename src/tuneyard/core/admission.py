"""Who gets room next.

Trials are served in order, and one that does not fit earmarks what it needs. Those behind it can
have only what is left over, so they fill gaps but cannot starve it: the room under an earmark
only ever grows. What running trials ask for comes before the queue.
"""

from bisect import insort
from collections.abc import Iterator
from enum import IntEnum
from itertools import count
from typing import NamedTuple

from tuneyard.core import gangs
from tuneyard.core.ledger import Ledger
from tuneyard.core.lifecycle import Claim, Process, Purpose, TrialState
from tuneyard.core.resources import CPU, Request, Share

LOOKAHEAD = 32
"""How many blocked trials a pass looks beyond. It bounds the cost of a decision."""


class Rank(IntEnum):
    RESTARTED = 0
    """It gave up its place only because we changed its share or its config."""
    STARTED = 1
    NEW = 2


class Booking(NamedTuple):
    share: Share
    """All that a new process needs, or what a parked one needs back."""
    reserved: list[tuple[Request, Share]]


class Admission:
    def __init__(self, ledger: Ledger) -> None:
        self.blocked: tuple[TrialState, str] | None = None
        """The first trial that the last pass could not place, and why."""
        self.claims: list[Claim] = []
        """Those that are pending."""
        self.nested: tuple[Request, ...] = ()
        """What a trial had asked for when it had to restart. Later ones are taken to be like it."""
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

    def __iter__(self) -> Iterator[TrialState]:
        return iter(self._queue)

    def withdraw(self, trial: TrialState) -> None:
        if self._places.pop(trial, None):
            self._queue.remove(trial)

    def grow(self, trial: TrialState) -> None:
        """Book more for a running trial when there is room. It runs on, so it cannot deadlock."""
        self._growing[trial] = None

    def has_room(self, request: Request, reclaimable: list[Share]) -> bool:
        """Whether a new trial would get past all who are waiting."""
        queue = self._queue
        if self.claims or len(queue) >= LOOKAHEAD or (queue and queue[-1].attempt == 0):
            return False
        if not (self._earmarks or reclaimable):
            return self._find_with_nested(request, self.nested) is not None
        with self._ledger.supposing(booked=self._earmarks, released=reclaimable):
            return self._find_with_nested(request, self.nested) is not None

    def fits(self, trial: TrialState) -> bool:
        return self._find(trial, whole=False) is not None

    def contenders(self) -> list[Claim]:
        """The claims that could be used now: the experiment's, then by the age of their trials."""
        usable = (c for c in self.claims if not (c.owner and _is_out(c.owner.process)))
        return sorted(usable, key=lambda claim: claim.owner.number if claim.owner else -1)

    def find_claim(self, claim: Claim) -> list[Share] | None:
        if claim.purpose is not Purpose.RETURN:
            return gangs.find(self._ledger, claim.requests, kept_for(claim))
        return None if self._ledger.lacks(_lent(claim)) else [_lent(claim)]

    def run(
        self, slots: int | None, in_order: bool = True, parked_only: bool = False
    ) -> tuple[list[Claim], list[tuple[TrialState, Booking]]]:
        """Book for each claim and each trial that can be served now."""
        self.blocked, self._earmarks = None, []
        claims = self._serve_claims(in_order) if self.claims else []
        self._serve_growth()
        placed: list[tuple[TrialState, Booking]] = []
        passed = 0
        for trial in self._queue:
            if len(placed) == slots or (in_order and passed == LOOKAHEAD):
                break
            if (parked_only and trial.process is None) or (
                trial.yields_to and trial.yields_to.pending
            ):
                continue
            if (booking := self._find(trial, whole=in_order)) is not None:
                for share in (booking.share, *(share for _, share in booking.reserved)):
                    self._ledger.book(share)
                self._ledger.seat(booking.share, +1)
                placed.append((trial, booking))
                continue
            passed += 1
            self.blocked = self.blocked or (trial, self._why_not(trial))
            if in_order:
                self._earmark(*self._likeliest(trial))
        for share in self._earmarks:
            self._ledger.release(share)
        for trial, _ in placed:
            self.withdraw(trial)
        return claims, placed

    def _serve_claims(self, in_order: bool) -> list[Claim]:
        served = []
        for claim in self.contenders():
            if (shares := self.find_claim(claim)) is not None:
                claim.shares = shares
                for share in shares:
                    self._ledger.book(share)
                served.append(claim)
            elif claim.purpose is Purpose.RETURN and in_order:
                self._earmark(_lent(claim))
            elif in_order:
                self._earmark(*gangs.plan(self._ledger, claim.requests, kept_for(claim)) or ())
        return served

    def _serve_growth(self) -> None:
        for trial in list(self._growing):
            process = trial.process
            if process and (process.asking or process.has_workers):
                continue
            if process and process.target and not _is_out(process):
                extra = process.target.beyond(process.held)
                if self._ledger.lacks(extra):
                    self._earmark(extra)
                    continue
                self._ledger.book(extra)
                process.held = process.held.union(process.target)
            del self._growing[trial]

    def _find(self, trial: TrialState, whole: bool) -> Booking | None:
        if (extra := _to_wake(trial)) is None:
            nested = trial.nested or self.nested
            return self._find_with_nested(trial.request, nested if whole else ())
        return None if self._why_not_wake(extra) else Booking(extra, [])

    def _find_with_nested(self, request: Request, nested: tuple[Request, ...]) -> Booking | None:
        if (share := self._ledger.find(request)) is None:
            return None
        kept = [share.without_cpu()]
        if not nested or gangs.plan(self._ledger, nested, kept) is None:
            return Booking(share, [])
        with self._ledger.supposing(booked=kept):
            shares = gangs.find(self._ledger, nested)
        if shares is None:
            return None
        lent, reserved = share.amounts.get(CPU, 0), []
        for wanted, part in zip(nested, shares, strict=True):
            covered = min(lent, part.amounts.get(CPU, 0)) if part.node == share.node else 0
            lent -= covered
            reserved.append((wanted, part.beyond(Share(part.node, {CPU: covered}))))
        return Booking(share, reserved)

    def _likeliest(self, trial: TrialState) -> list[Share]:
        if (extra := _to_wake(trial)) is not None:
            return [extra]
        share, nested = self._ledger.likeliest(trial.request), trial.nested or self.nested
        return [share, *(gangs.plan(self._ledger, nested, [share.without_cpu()]) or ())]

    def _why_not(self, trial: TrialState) -> str:
        if (extra := _to_wake(trial)) is not None:
            return self._why_not_wake(extra) or ""
        if self._ledger.find(trial.request) is not None:
            return "needs room for its workers and services as well"
        return self._ledger.why_not_now(trial.request)

    def _why_not_wake(self, extra: Share) -> str | None:
        return self._ledger.lacks(extra) or self._ledger.lacks_seat(extra)

    def _earmark(self, *shares: Share) -> None:
        for share in shares:
            self._ledger.book(share)
            self._earmarks.append(share)


def kept_for(claim: Claim) -> list[Share]:
    """What the asker needs beside its claim, now or when it has its CPU back."""
    process = claim.asker
    if process is None:
        return []
    below = [share for owned in process.owned for share in owned.shares]
    if claim.purpose is Purpose.WORKERS:
        return [process.told.without_cpu(), *below]
    workers = (
        s for owned in process.owned if owned.purpose is Purpose.WORKERS for s in owned.shares
    )
    lent = sum(share.amounts.get(CPU, 0) for share in workers if share.node == process.told.node)
    return [process.told.beyond(Share(process.told.node, {CPU: lent})), *below]


def _is_out(process: Process | None) -> bool:
    """Whether it is paused, leaving, or in the middle of getting there or back."""
    if process is None or process.parked or process.dismissed:
        return True
    return process.asking and (
        process.busy or process.frozen or process.suspended or bool(process.giving_way)
    )


def _lent(claim: Claim) -> Share:
    assert claim.owner
    assert claim.owner.process
    return claim.owner.process.told.beyond(claim.owner.process.held)


def _to_wake(trial: TrialState) -> Share | None:
    """What a parked process needs back. It cannot move to other devices."""
    return trial.process.told.beyond(trial.process.held) if trial.process else None
