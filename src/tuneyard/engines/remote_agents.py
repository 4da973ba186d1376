"""Remote agents, for the engines that have them: routing, and noticing that one is lost."""

import contextlib
import queue
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import msgpack
from msgspec.structs import replace

from tuneyard.agent.messages import (
    ExternalMemory,
    FromAgent,
    FromProcess,
    Launch,
    ProcessExited,
    ToAgent,
)
from tuneyard.agent.remote.main import Boot, Hello, Quit, Serve, Terminated, from_remote
from tuneyard.common import big_ints
from tuneyard.common.errors import StorageError
from tuneyard.core.lifecycle import Outcome
from tuneyard.core.resources import Share
from tuneyard.model.trial import Failure
from tuneyard.transport import tls
from tuneyard.transport.link import DRIVER_PATIENCE, LinkServer
from tuneyard.trial.messages import Report, Staged
from tuneyard.trial.program import Program

_CLOSING = 10.0


@dataclass
class Remote:
    name: str
    node: str
    cards: list[str] | None = None
    """None until it has said hello."""
    warning: str = ""
    """The signal that told it that its node is going."""
    attempts: dict[tuple[int, int], float] = field(default_factory=dict)
    """Each with the time of its start or its latest checkpoint."""


class RemoteAgents:
    def __init__(
        self,
        host: str,
        program: Program,
        preload: bool,
        wait_for_memory: bool,
        bind: str | None = None,
    ) -> None:
        self.stretches: deque[float] = deque(maxlen=16)
        """How long recent attempts took to get to a checkpoint, or to their end."""
        self.remotes: dict[str, Remote] = {}
        """By node."""
        self._host, self._secret = host, tls.own_secret()
        self._serve = Serve(replace(program, secret=self._secret), preload, wait_for_memory)
        self._hub = LinkServer(host if bind is None else bind, self._secret)
        self._by_name: dict[str, Remote] = {}
        self._homes: dict[tuple[int, int], Remote] = {}
        self._news: list[FromAgent] = []
        self._enlisted = 0

    def enlist(self, node: str, gpus: int, host: str = "") -> Boot:
        self._enlisted += 1
        remote = Remote(f"{node}/{self._enlisted}", node)
        self.remotes[node] = self._by_name[remote.name] = remote
        self._hub.expect(remote.name)
        self._hub.send(remote.name, msgpack.encode(self._serve))
        return Boot((self._host, self._hub.port), self._secret, remote.name, gpus, host)

    def send(self, message: ToAgent) -> None:
        attempt = message.trial, message.attempt
        if isinstance(message, Launch):
            if (remote := self.remotes.get(message.share.node)) is None:
                self._news.append(ProcessExited(*attempt, Outcome.LOST))
                return
            self._homes[attempt] = remote
            remote.attempts[attempt] = time.monotonic()
        if home := self._homes.get(attempt):
            self._hub.send(home.name, big_ints.encode(message))

    def poll(self, timeout: float) -> list[FromAgent]:
        for name, payload in self._arrivals(0 if self._news else timeout):
            if remote := self._by_name.get(name):
                self._hear(remote, payload)
        for remote in list(self.remotes.values()):
            silence = time.monotonic() - self._hub.lines[remote.name].heard_at
            if remote.cards is not None and silence > DRIVER_PATIENCE:
                self.lose(remote.node, f"The agent on {remote.node} fell silent.")
        news, self._news = self._news, []
        return news

    def dismiss(self, node: str) -> None:
        self._hub.send(self.remotes[node].name, msgpack.encode(Quit()))

    def lose(self, node: str, why: str, outcome: Outcome = Outcome.LOST) -> None:
        """Call only once nothing can be running there."""
        if remote := self.remotes.pop(node, None):
            del self._by_name[remote.name]
            self._hub.forget(remote.name)
            self._news.append(ExternalMemory(Share(node)))
            # Workers and services first, since a trial's exit waits for theirs.
            for attempt in sorted(remote.attempts):
                del self._homes[attempt]
                self._news.append(ProcessExited(*attempt, outcome, Failure(why)))

    def close(self) -> None:
        for node in self.remotes:
            self.dismiss(node)
        deadline = time.monotonic() + _CLOSING
        with contextlib.suppress(StorageError):
            while time.monotonic() < deadline and any(
                r.cards is not None for r in self.remotes.values()
            ):
                self.poll(0.1)
        self._hub.close()

    def _arrivals(self, timeout: float) -> Iterator[tuple[str, bytes]]:
        with contextlib.suppress(queue.Empty):
            yield self._hub.inbox.get(timeout=timeout)
            for _ in range(self._hub.inbox.qsize()):
                yield self._hub.inbox.get_nowait()

    def _hear(self, remote: Remote, payload: bytes) -> None:
        match message := from_remote.decode(payload):
            case Hello(trouble=trouble) if trouble:
                folder = self._serve.program.payload.rpartition("/")[0]
                raise StorageError(
                    f"Every node needs {folder}, and {remote.node} cannot use it: {trouble}. "
                    "Choose a RunConfig(storage_path=...) that all nodes mount at the same path."
                )
            case Hello():
                remote.cards = message.cards
            case Terminated():
                remote.warning = message.signal
            case Quit():
                self.lose(remote.node, f"The agent on {remote.node} has ended.")
            case ExternalMemory(share):
                self._news.append(ExternalMemory(replace(share, node=remote.node)))
            case FromProcess(message=Report(staged=Staged())) | ProcessExited():
                attempt, now = (message.trial, message.attempt), time.monotonic()
                if message.trial >= 0:
                    self.stretches.append(now - remote.attempts[attempt])
                remote.attempts[attempt] = now
                if isinstance(message, ProcessExited):
                    del remote.attempts[attempt], self._homes[attempt]
                self._news.append(message)
            case _:
                self._news.append(message)
