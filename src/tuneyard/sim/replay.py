"""One trace under one policy."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tuneyard.core.resources import GPU, WHOLE, Grant, Request
from tuneyard.quotas.policy import Sharing
from tuneyard.quotas.teams import Member, Piece, Team, Want
from tuneyard.sim.eviction import Abilities, depart
from tuneyard.sim.traces import Job

WEEK = 7 * 86400.0


@dataclass(frozen=True)
class Assumptions:
    grace: float
    min_run: float
    restart_cost: float
    shared_slowdown: float


@dataclass
class Outcome:
    useful: Counter[int] = field(default_factory=Counter)
    """By week, the GPU-seconds of work that was kept."""
    owner_waits: list[float] = field(default_factory=list)
    """From when a job was next in its team and within quota."""
    waits: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    """From submission to the first start, by whether that was on borrowed GPUs."""
    evictions: int = 0
    lost: float = 0.0
    """GPU-seconds of work that was thrown away, or spent on pausing and resuming."""
    unfinished: int = 0


@dataclass(eq=False)
class _Run:
    job: Job
    left: float
    overhead: float = 0.0
    working_from: float = 0.0
    slowdown: float = 1.0
    started: bool = False
    departure: int = 0


class Replay:
    def __init__(
        self, teams: Sequence[Team], cards: int, abilities: Abilities, assumed: Assumptions
    ) -> None:
        server = Grant("cluster", gpus={str(card): WHOLE for card in range(cards)})
        self._sharing = Sharing(server, teams, assumed.grace, assumed.min_run, self._at_risk)
        self._members = {team.name: Member(team.name, team) for team in teams}
        self._sharing.members = dict.fromkeys(self._members.values())
        self._abilities, self._assumed = abilities, assumed
        self._waiting: dict[Want, _Run] = {}
        self._running: dict[Piece, _Run] = {}
        self._departures: list[tuple[float, int, Piece, float, str]] = []
        self._tickets = itertools.count(1)
        self._now = self._origin = 0.0
        self._outcome = Outcome()

    def run(self, jobs: Sequence[Job], origin: float, span: float) -> Outcome:
        """Useful work is counted for `span` seconds from `origin`."""
        self._origin, self._span = origin, span
        upcoming, departures = list(reversed(jobs)), self._departures
        while upcoming or departures:
            now = self._now = min(
                upcoming[-1].submit if upcoming else math.inf,
                departures[0][0] if departures else math.inf,
            )
            self._sharing.advance(now)
            while departures and departures[0][0] <= now:
                self._leave(*heapq.heappop(departures)[1:])
            while upcoming and upcoming[-1].submit <= now:
                job = upcoming.pop()
                self._members[job.team].wants.append(self._want(_Run(job, job.duration)))
            served, recalled = self._sharing.decide()
            for want, (piece,) in served:
                self._start(want, piece)
            for piece in recalled:
                self._evict(piece)
        self._outcome.unfinished = len(self._waiting)
        return self._outcome

    def _want(self, run: _Run) -> Want:
        gpus = run.job.gpus
        want = Want((Request(gpus=(WHOLE,) * (gpus // WHOLE) or (gpus,)),), self._now)
        self._waiting[want] = run
        return want

    def _start(self, want: Want, piece: Piece) -> None:
        run = self._running[piece] = self._waiting.pop(want)
        if want.owed_since is not None:
            self._outcome.owner_waits.append(self._now - want.owed_since)
        if not run.started:
            self._outcome.waits[want.owed_since is None].append(self._now - run.job.submit)
        card, amount = next(iter(piece.share.gpus.items()))
        shared = (
            self._sharing.ledger.nodes["cluster"].free.gpus[card] + amount < WHOLE
            and amount < WHOLE
        )
        run.started, run.slowdown = True, self._assumed.shared_slowdown if shared else 1.0
        run.working_from = self._now + run.overhead
        self._plan(piece, self._end(run), self._end(run), "finished")

    def _evict(self, piece: Piece) -> None:
        run, interval = self._running[piece], self._abilities.checkpoint_interval
        worked = self._now - run.working_from
        until_checkpoint = interval - worked % interval if worked > 0 else interval - worked
        after, more, how = depart(self._abilities, until_checkpoint, self._assumed.grace)
        if self._now + more < self._end(run):
            self._plan(piece, self._now + after, self._now + more, how)

    def _plan(self, piece: Piece, time: float, works_until: float, how: str) -> None:
        ticket = self._running[piece].departure = next(self._tickets)
        heapq.heappush(self._departures, (time, ticket, piece, works_until, how))

    def _leave(self, ticket: int, piece: Piece, works_until: float, how: str) -> None:
        if (run := self._running.get(piece)) is None or run.departure != ticket:
            return
        del self._running[piece]
        self._sharing.remove(piece)
        kept = max(0.0, works_until - run.working_from)
        if how == "killed":
            kept -= kept % self._abilities.checkpoint_interval
        size = piece.size[GPU] / WHOLE
        self._outcome.lost += size * (self._now - piece.since - kept)
        self._credit(run.working_from, kept, size / run.slowdown)
        if how != "finished":
            self._outcome.evictions += 1
            run.left -= kept / run.slowdown
            resumes = self._abilities.suspend_cost if how == "suspended" else None
            run.overhead = self._assumed.restart_cost if resumes is None else resumes
            piece.member.wants.appendleft(self._want(run))

    def _credit(self, start: float, length: float, rate: float) -> None:
        start -= self._origin
        length = max(0, min(length, self._span - start))
        for week in range(int(start // WEEK), int((start + length) // WEEK) + 1):
            overlap = min(start + length, (week + 1) * WEEK) - max(start, week * WEEK)
            self._outcome.useful[week] += round(overlap * rate)

    def _end(self, run: _Run) -> float:
        return run.working_from + run.left * run.slowdown

    def _at_risk(self, piece: Piece) -> float:
        run = self._running.get(piece)
        if run is None or self._abilities.suspend_cost is not None:
            return piece.size[GPU]
        return (
            max(0.0, self._now - run.working_from)
            % self._abilities.checkpoint_interval
            * piece.size[GPU]
        )
