"""The daemon's record of each client. A client is a process, so it survives a lost connection."""

import contextlib
import time
from dataclasses import dataclass, field

import psutil

from tuneyard.agent.gpu import nvml
from tuneyard.core.resources import CPU, WHOLE, Grant, Need, Request, Share
from tuneyard.quotas.teams import Allocation, Member, QueuedRequest
from tuneyard.system import processes

_MAX_WORKERS = 1024


class ProtocolError(Exception):
    """The daemon refuses a client. The text follows "The pool refuses:" on the user's screen."""


@dataclass(frozen=True)
class Identity:
    """Identifies one experiment of one process, across connections and restarts of the daemon."""

    uid: int
    pid: int
    started: float
    """The process's start time, so that a reused pid is not mistaken for the client."""
    key: str

    @classmethod
    def of(cls, uid: int, pid: int, key: str) -> "Identity":
        if (started := processes.start_time(pid)) is None:
            raise ProtocolError("it cannot see your process. Join from outside any container.")
        return cls(uid, pid, started, key)

    def is_alive(self) -> bool:
        return processes.start_time(self.pid) == self.started


@dataclass(eq=False)
class Client:
    """One experiment that has joined the pool, and what the daemon knows about its process."""

    identity: Identity
    member: Member
    newest_allocation: int = 0
    costs: dict[int, float] = field(default_factory=dict)
    """By allocation number, the work that an eviction would lose, as the client reports it."""
    returned: dict[Allocation, None] = field(default_factory=dict)
    """Allocations that it gave back or left by dying, whose GPUs may still have a process."""
    killed: list[psutil.Process] = field(default_factory=list)
    died_at: float | None = None
    cannot_be_killed: bool = False

    def set_needs(self, needs: list[Need], server: Grant) -> None:
        """Replace the client's queue. A request that was already in it keeps its waiting time."""
        earlier, now = list(self.member.queue), time.monotonic()
        wanted = [_checked_need(need, server) for need in needs]
        self.member.queue.clear()
        for parts in wanted:
            if same := next((request for request in earlier if request.parts == parts), None):
                earlier.remove(same)
            self.member.queue.append(same or QueuedRequest(parts, now))

    def kill(self) -> None:
        """Kill the client's process and all its descendants, if the daemon has permission."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.identity.is_alive():
                process = psutil.Process(self.identity.pid)
                self.killed = [process, *process.children(recursive=True)]
        for process in self.killed:
            try:
                process.kill()
            except psutil.AccessDenied:
                self.cannot_be_killed = True
            except psutil.NoSuchProcess:
                pass

    def leftover_processes(self, uuid: str) -> list[int]:
        """Processes on a GPU that may be this client's: the same user's, and started after it."""
        reading, found = nvml.read(uuid), []
        for pid in reading.by_process if reading else ():
            with contextlib.suppress(psutil.Error):
                younger = (
                    processes.start_time(pid) or 0
                ) >= self.identity.started and pid != self.identity.pid
                if younger and psutil.Process(pid).uids().real == self.identity.uid:
                    found.append(pid)
        return found

    def has_survivors(self) -> bool:
        """Whether any process that `kill` signalled is still running."""
        return any(
            process.is_running() and processes.start_time(process.pid) for process in self.killed
        )


def check_share(share: Share, within: Share) -> None:
    positive = all(amount > 0 for amount in (*share.amounts.values(), *share.gpus.values()))
    if not (positive and share.node == within.node and within.covers(share)):
        raise ProtocolError("that share is not part of the server, or of what was granted.")


def _checked_need(need: Need, server: Grant) -> tuple[Request, ...] | Share:
    if not need.requests:
        if len(need.shares) != 1 or not need.shares[0]:
            raise ProtocolError("a need must have either one share, or one or more requests.")
        check_share(need.shares[0], server)
        return need.shares[0]
    gpus = [amount for request in need.requests for amount in request.gpus]
    well_formed = all(
        request.amounts.keys() <= {CPU}
        and request.amounts.get(CPU, 1) > 0
        and (request.amounts or request.gpus)
        for request in need.requests
    )
    if (
        not (well_formed and all(0 < amount <= WHOLE for amount in gpus))
        or len(need.requests) + len(gpus) > 2 * _MAX_WORKERS
    ):
        raise ProtocolError("a request may ask only for CPUs and GPUs, in amounts above zero.")
    if any(request.amounts.get(CPU, 0) > server.amounts[CPU] for request in need.requests):
        raise ProtocolError("a request asks for more CPUs than the server has.")
    return need.requests
