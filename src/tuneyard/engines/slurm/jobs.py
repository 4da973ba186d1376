"""Tracks the state of our Slurm jobs."""

import contextlib
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from tuneyard.common.errors import TuneError
from tuneyard.engines.slurm import commands
from tuneyard.engines.slurm.commands import QueueRow, UnreachableError

ENDED = frozenset(
    {
        "BOOT_FAIL",
        "CANCELLED",
        "COMPLETED",
        "DEADLINE",
        "FAILED",
        "NODE_FAIL",
        "OUT_OF_MEMORY",
        "PREEMPTED",
        "TIMEOUT",
    }
)

_MIN_POLL_INTERVAL, _MAX_POLL_INTERVAL = 1.0, 30.0
_MAX_OUTAGE = 600.0
_NEVER_STARTS = re.compile(
    r"PerJob|Invalid|NotAllowed|BadConstraints|QOSMin|Partition(Config|\w+Limit)|NeverSatisfied"
)
_OVER_LIMIT = re.compile(r"QOSMax\w+PerUser")


@dataclass(eq=False)
class Job:
    """One Slurm job. Its `state` is Slurm's, or "UNSENT" if sbatch could not reach Slurm."""

    submission: Future[str]
    submitted: float = field(default_factory=time.monotonic)
    id: str | None = None
    state: str = "PENDING"
    reason: str = ""
    cancelled_by_us: bool = False
    never_starts_reason: str = ""
    """Slurm's reason why it will never start."""
    polls_over_limit: int = 0


class Queue:
    """Submits, cancels and polls jobs on a thread, so a slow controller never blocks the driver."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread = ThreadPoolExecutor(1, "tuneyard-slurm")
        self._jobs: list[Job] = []
        self._listing: Future[list[QueueRow]] | None = None
        self._listed: list[Job] = []
        self._interval, self._due = _MIN_POLL_INTERVAL, 0.0
        self._last_answer = time.monotonic()

    def submit(self, arguments: list[str], script: str) -> Job:
        self._jobs.append(Job(self._thread.submit(commands.submit, arguments, script)))
        self.poll_soon()
        return self._jobs[-1]

    def cancel(self, job: Job) -> None:
        if job.id and not job.cancelled_by_us:
            job.cancelled_by_us = True
            self._thread.submit(commands.cancel, job.id)
            self.poll_soon()

    def poll_soon(self) -> None:
        self._interval, self._due = (
            _MIN_POLL_INTERVAL,
            min(self._due, time.monotonic() + _MIN_POLL_INTERVAL),
        )

    def poll(self) -> None:
        """Bring the jobs up to date. Raises if Slurm has refused one."""
        for job in self._jobs:
            if job.id is None and job.submission.done():
                job.state = "UNSENT"
                with self._tolerating_outage():
                    job.id, job.state = job.submission.result(), "PENDING"
        if self._listing and self._listing.done():
            listing, self._listing = self._listing, None
            with self._tolerating_outage():
                self._update_jobs(listing.result())
        self._jobs = [job for job in self._jobs if job.state not in ENDED | {"UNSENT"}]
        if self._listing is None and (now := time.monotonic()) >= self._due:
            self._listed = list(self._jobs)
            self._listing = self._thread.submit(commands.list_own)
            self._due, self._interval = (
                now + self._interval,
                min(_MAX_POLL_INTERVAL, self._interval * 1.5),
            )

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        with contextlib.suppress(TuneError):  # If this fails, agents find no driver and exit.
            commands.cancel(f"--name={self._name}")

    def _update_jobs(self, listing: list[QueueRow]) -> None:
        rows = {row.id: row for row in listing}
        in_use = {row.qos for row in listing if row.state not in ENDED | {"PENDING"}}
        for job in self._listed:
            row = rows.pop(job.id or "", None)
            job.state = row.state if row else "COMPLETED"
            if row and row.state == "PENDING":
                job.reason = row.reason
                # A per-user limit blocks a job for ever only if the job exceeds it on its own.
                alone = _OVER_LIMIT.match(row.reason) and row.qos not in in_use
                job.polls_over_limit = job.polls_over_limit + 1 if alone else 0
                if _NEVER_STARTS.search(row.reason) or job.polls_over_limit >= 4:
                    job.never_starts_reason = row.reason
                elif job.cancelled_by_us:
                    self._thread.submit(commands.cancel, row.id)
        known = {job.id for job in self._jobs}
        # Cancel strays: jobs of a driver that was killed, or whose sbatch only seemed to fail.
        for row in rows.values():
            if row.name == self._name and row.state not in ENDED and row.id not in known:
                self._thread.submit(commands.cancel, row.id)

    @contextlib.contextmanager
    def _tolerating_outage(self) -> Iterator[None]:
        """Ignore an unreachable controller, unless submitting has failed for a long time."""
        try:
            yield
        except UnreachableError:
            if time.monotonic() - self._last_answer > _MAX_OUTAGE and any(
                job.state == "UNSENT" for job in self._jobs
            ):
                raise
        else:
            self._last_answer = time.monotonic()
