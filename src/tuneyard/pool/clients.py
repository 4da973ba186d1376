"""A client as the daemon knows it: by its process, which outlasts any one connection."""

import contextlib
import time
from dataclasses import dataclass, field

import psutil

from tuneyard.agent.gpu import nvml
from tuneyard.core.resources import CPU, WHOLE, Grant, Need, Request, Share
from tuneyard.quotas.teams import Member, Piece, Want

_MAX_GANG = 1024


class ProtocolError(Exception):
    pass


@dataclass(frozen=True)
class Identity:
    uid: int
    pid: int
    started: float
    """Since the machine's boot. With it, a reused pid is not mistaken for the client."""
    key: str

    @classmethod
    def of(cls, uid: int, pid: int, key: str) -> "Identity":
        if (started := _start_of(pid)) is None:
            raise ProtocolError("it cannot see your process. Join from outside any container.")
        return cls(uid, pid, started, key)

    def is_alive(self) -> bool:
        return _start_of(self.pid) == self.started


@dataclass(eq=False)
class Client:
    identity: Identity
    member: Member
    newest: int = 0
    costs: dict[int, float] = field(default_factory=dict)
    returned: dict[Piece, None] = field(default_factory=dict)
    """Given back, or left by its death, but not yet seen to be free."""
    doomed: list[psutil.Process] = field(default_factory=list)
    died_at: float | None = None
    immune: bool = False

    def want(self, needs: list[Need], server: Grant) -> None:
        """Needs that it has listed before keep their place in time."""
        earlier, now = list(self.member.wants), time.monotonic()
        wanted = [_checked(need, server) for need in needs]
        self.member.wants.clear()
        for requests in wanted:
            if same := next((want for want in earlier if want.requests == requests), None):
                earlier.remove(same)
            self.member.wants.append(same or Want(requests, now))

    def end(self) -> None:
        """Kill it and all below it, if we have the right."""
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.identity.is_alive():
                process = psutil.Process(self.identity.pid)
                self.doomed = [process, *process.children(recursive=True)]
        for process in self.doomed:
            try:
                process.kill()
            except psutil.AccessDenied:
                self.immune = True
            except psutil.NoSuchProcess:
                pass

    def squatters(self, uuid: str) -> list[int]:
        """Processes on a card that are, or were, this client's: its user's, and younger than it."""
        reading, found = nvml.read(uuid), []
        for pid in reading.by_process if reading else ():
            with contextlib.suppress(psutil.Error):
                younger = (
                    _start_of(pid) or 0
                ) >= self.identity.started and pid != self.identity.pid
                if younger and psutil.Process(pid).uids().real == self.identity.uid:
                    found.append(pid)
        return found

    def has_doomed_left(self) -> bool:
        return any(process.is_running() and _start_of(process.pid) for process in self.doomed)


def check_share(share: Share, within: Share) -> None:
    positive = all(amount > 0 for amount in (*share.amounts.values(), *share.gpus.values()))
    if not (positive and share.node == within.node and within.covers(share)):
        raise ProtocolError("that is not a part of what it could hold.")


def _checked(need: Need, server: Grant) -> tuple[Request, ...] | Share:
    if not need.requests:
        if len(need.shares) != 1 or not need.shares[0]:
            raise ProtocolError("a need is one share, or some requests.")
        check_share(need.shares[0], server)
        return need.shares[0]
    pieces = [piece for request in need.requests for piece in request.gpus]
    sound = all(
        request.amounts.keys() <= {CPU}
        and request.amounts.get(CPU, 1) > 0
        and (request.amounts or request.gpus)
        for request in need.requests
    )
    if (
        not (sound and all(0 < piece <= WHOLE for piece in pieces))
        or len(need.requests) + len(pieces) > 2 * _MAX_GANG
    ):
        raise ProtocolError("a request is for CPUs and pieces of GPUs.")
    if any(request.amounts.get(CPU, 0) > server.amounts[CPU] for request in need.requests):
        raise ProtocolError("a request is larger than the server.")
    return need.requests


def _start_of(pid: int) -> float | None:
    """None for a process that is gone, or is a zombie."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return None
    return None if fields[0] == b"Z" else float(fields[19])
