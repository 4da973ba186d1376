"""Replays one trace under one policy."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from tuneyard.core.resources import GPU, WHOLE, Grant, Request
from tuneyard.quotas.policy import QuotaPolicy
from tuneyard.quotas.teams import Allocation, Member, QueuedRequest, Team
from tuneyard.sim.eviction import Abilities, Exit, simulate_recall
from tuneyard.sim.traces import Job

WEEK = 7 * 86400.0


@dataclass(frozen=True)
class Assumptions:
    """The settings and costs that a trace does not record. Times are in seconds."""

    grace: float
    min_run: float
    restart_cost: float
    shared_slowdown: float


@dataclass
class Outcome:
    """The raw measurements of one replay."""

    useful: Counter[int] = field(default_factory=Counter)
    """By week, the GPU-seconds of work that was kept."""
    owner_waits: list[float] = field(default_factory=list)
    """How long each job waited once it was next in its team's queue and within the quota."""
    waits: dict[bool, list[float]] = field(default_factory=lambda: {False: [], True: []})
    """Each job's wait from submission to first start, by whether it started on borrowed GPUs."""
    evictions: int = 0
    lost: float = 0.0
    """GPU-seconds of work that was thrown away, or spent on pausing and resuming."""
    unfinished: int = 0


@dataclass(eq=False)
class _JobState:
    """One job's progress, which lasts across evictions."""

    job: Job
    work_left: float
    overhead: float = 0.0
    """Seconds that its next start will spend on restarting or resuming."""
    working_from: float = 0.0
    slowdown: float = 1.0
    started: bool = False
    exit_id: int = 0


class Replay:
    """A discrete-event simulation that feeds job arrivals and exits to a `QuotaPolicy`."""

    def __init__(
        self, teams: Sequence[Team], cards: int, abilities: Abilities, assumed: Assumptions
    ) -> None:
        server = Grant("cluster", gpus={str(card): WHOLE for card in range(cards)})
        self._policy = QuotaPolicy(
            server, teams, assumed.grace, assumed.min_run, self._work_at_risk
        )
        self._members = {team.name: Member(team.name, team) for team in teams}
        self._policy.members = dict.fromkeys(self._members.values())
        self._abilities, self._assumed = abilities, assumed
        self._waiting: dict[QueuedRequest, _JobState] = {}
        self._running: dict[Allocation, _JobState] = {}
        self._exits: list[tuple[float, int, Allocation, float, Exit]] = []
        self._exit_ids = itertools.count(1)
        self._now = self._origin = 0.0
        self._outcome = Outcome()

    def run(self, jobs: Sequence[Job], origin: float, span: float) -> Outcome:
        """Run every job. Only work in the `span` seconds after `origin` counts as utilisation."""
        self._origin, self._span = origin, span
        upcoming, exits = list(reversed(jobs)), self._exits
        while upcoming or exits:
            now = self._now = min(
                upcoming[-1].submit if upcoming else math.inf,
                exits[0][0] if exits else math.inf,
            )
            self._policy.advance(now)
            while exits and exits[0][0] <= now:
                self._exit(*heapq.heappop(exits)[1:])
            while upcoming and upcoming[-1].submit <= now:
                job = upcoming.pop()
                self._members[job.team].queue.append(
                    self._new_request(_JobState(job, job.duration))
                )
            served, recalled = self._policy.decide()
            for request, (allocation,) in served:
                self._start(request, allocation)
            for allocation in recalled:
                self._evict(allocation)
        self._outcome.unfinished = len(self._waiting)
        return self._outcome

    def _new_request(self, run: _JobState) -> QueuedRequest:
        gpus = run.job.gpus
        request = QueuedRequest((Request(gpus=(WHOLE,) * (gpus // WHOLE) or (gpus,)),), self._now)
        self._waiting[request] = run
        return request

    def _start(self, request: QueuedRequest, allocation: Allocation) -> None:
        run = self._running[allocation] = self._waiting.pop(request)
        if request.in_quota_since is not None:
            self._outcome.owner_waits.append(self._now - request.in_quota_since)
        if not run.started:
            self._outcome.waits[request.in_quota_since is None].append(self._now - run.job.submit)
        card, amount = next(iter(allocation.share.gpus.items()))
        shared = (
            self._policy.ledger.nodes["cluster"].free.gpus[card] + amount < WHOLE and amount < WHOLE
        )
        run.started, run.slowdown = True, self._assumed.shared_slowdown if shared else 1.0
        run.working_from = self._now + run.overhead
        self._schedule_exit(allocation, self._end(run), self._end(run), Exit.FINISHED)

    def _evict(self, allocation: Allocation) -> None:
        run, interval = self._running[allocation], self._abilities.checkpoint_interval
        worked = self._now - run.working_from
        until_checkpoint = interval - worked % interval if worked > 0 else interval - worked
        after, more, how = simulate_recall(self._abilities, until_checkpoint, self._assumed.grace)
        if self._now + more < self._end(run):
            self._schedule_exit(allocation, self._now + after, self._now + more, how)

    def _schedule_exit(
        self, allocation: Allocation, time: float, works_until: float, how: Exit
    ) -> None:
        """Set when and how a running job will exit, replacing any exit that was set before."""
        exit_id = self._running[allocation].exit_id = next(self._exit_ids)
        heapq.heappush(self._exits, (time, exit_id, allocation, works_until, how))

    def _exit(self, exit_id: int, allocation: Allocation, works_until: float, how: Exit) -> None:
        if (run := self._running.get(allocation)) is None or run.exit_id != exit_id:
            return
        del self._running[allocation]
        self._policy.remove(allocation)
        kept = max(0.0, works_until - run.working_from)
        if how is Exit.KILLED:
            kept -= kept % self._abilities.checkpoint_interval
        size = allocation.size[GPU] / WHOLE
        self._outcome.lost += size * (self._now - allocation.since - kept)
        self._count_useful_work(run.working_from, kept, size / run.slowdown)
        if how is not Exit.FINISHED:
            self._outcome.evictions += 1
            run.work_left -= kept / run.slowdown
            resumes = self._abilities.suspend_cost if how is Exit.SUSPENDED else None
            run.overhead = self._assumed.restart_cost if resumes is None else resumes
            allocation.member.queue.appendleft(self._new_request(run))

    def _count_useful_work(self, start: float, length: float, rate: float) -> None:
        start -= self._origin
        length = max(0, min(length, self._span - start))
        for week in range(int(start // WEEK), int((start + length) // WEEK) + 1):
            overlap = min(start + length, (week + 1) * WEEK) - max(start, week * WEEK)
            self._outcome.useful[week] += round(overlap * rate)

    def _end(self, run: _JobState) -> float:
        return run.working_from + run.work_left * run.slowdown

    def _work_at_risk(self, allocation: Allocation) -> float:
        run = self._running.get(allocation)
        if run is None or self._abilities.suspend_cost is not None:
            return allocation.size[GPU]
        return (
            max(0.0, self._now - run.working_from)
            % self._abilities.checkpoint_interval
            * allocation.size[GPU]
        )
