"""Our jobs in the queue. Slurm's commands run on a thread, so a slow controller stops nothing."""

import contextlib
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from tuneyard.common.errors import TuneError
from tuneyard.engines.slurm import commands
from tuneyard.engines.slurm.commands import Listed, UnreachableError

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

_QUICKEST, _SLOWEST = 1.0, 30.0
_OUTAGE = 600.0
_NEVER = re.compile(
    r"PerJob|Invalid|NotAllowed|BadConstraints|QOSMin|Partition(Config|\w+Limit)|NeverSatisfied"
)
_OVER_LIMIT = re.compile(r"QOSMax\w+PerUser")


@dataclass(eq=False)
class Job:
    submission: Future[str]
    submitted: float = field(default_factory=time.monotonic)
    id: str | None = None
    state: str = "PENDING"
    reason: str = ""
    cancelled_by_us: bool = False
    hopeless: str = ""
    """Slurm's reason why it will never start."""
    sightings_over_limit: int = 0


class Queue:
    def __init__(self, name: str) -> None:
        self._name = name
        self._thread = ThreadPoolExecutor(1, "tuneyard-slurm")
        self._jobs: list[Job] = []
        self._listing: Future[list[Listed]] | None = None
        self._listed: list[Job] = []
        self._interval, self._due = _QUICKEST, 0.0
        self._reached = time.monotonic()

    def submit(self, arguments: list[str], script: str) -> Job:
        self._jobs.append(Job(self._thread.submit(commands.submit, arguments, script)))
        self.look_soon()
        return self._jobs[-1]

    def cancel(self, job: Job) -> None:
        if job.id and not job.cancelled_by_us:
            job.cancelled_by_us = True
            self._thread.submit(commands.cancel, job.id)
            self.look_soon()

    def look_soon(self) -> None:
        self._interval, self._due = _QUICKEST, min(self._due, time.monotonic() + _QUICKEST)

    def follow(self) -> None:
        """Bring the jobs up to date. Raises if Slurm has refused one."""
        for job in self._jobs:
            if job.id is None and job.submission.done():
                job.state = "UNSENT"
                with self._riding_out():
                    job.id, job.state = job.submission.result(), "PENDING"
        if self._listing and self._listing.done():
            listing, self._listing = self._listing, None
            with self._riding_out():
                self._read(listing.result())
        self._jobs = [job for job in self._jobs if job.state not in ENDED | {"UNSENT"}]
        if self._listing is None and (now := time.monotonic()) >= self._due:
            self._listed = list(self._jobs)
            self._listing = self._thread.submit(commands.list_own)
            self._due, self._interval = now + self._interval, min(_SLOWEST, self._interval * 1.5)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        with contextlib.suppress(TuneError):  # An agent that starts finds no driver, and exits.
            commands.cancel(f"--name={self._name}")

    def _read(self, listing: list[Listed]) -> None:
        rows = {row.id: row for row in listing}
        in_use = {row.qos for row in listing if row.state not in ENDED | {"PENDING"}}
        for job in self._listed:
            row = rows.pop(job.id or "", None)
            job.state = row.state if row else "COMPLETED"
            if row and row.state == "PENDING":
                job.reason = row.reason
                # A limit for each user is hopeless only if the job breaks it all by itself.
                alone = _OVER_LIMIT.match(row.reason) and row.qos not in in_use
                job.sightings_over_limit = job.sightings_over_limit + 1 if alone else 0
                if _NEVER.search(row.reason) or job.sightings_over_limit >= 4:
                    job.hopeless = row.reason
                elif job.cancelled_by_us:
                    self._thread.submit(commands.cancel, row.id)
        known = {job.id for job in self._jobs}
        for row in rows.values():  # Of a killed driver, or of a submission that seemed to fail.
            if row.name == self._name and row.state not in ENDED and row.id not in known:
                self._thread.submit(commands.cancel, row.id)

    @contextlib.contextmanager
    def _riding_out(self) -> Iterator[None]:
        try:
            yield
        except UnreachableError:
            if time.monotonic() - self._reached > _OUTAGE and any(
                job.state == "UNSENT" for job in self._jobs
            ):
                raise
        else:
            self._reached = time.monotonic()
