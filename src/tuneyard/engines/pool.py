"""This machine, shared through a pool: the daemon grants, and our own agent runs the attempts."""

import contextlib
import functools
import math
import os
import socket
import time
from collections.abc import Sequence

from msgspec.structs import replace

from tuneyard.agent.agent import Agent
from tuneyard.agent.messages import ExternalMemory, ToAgent
from tuneyard.agent.monitor import Machine
from tuneyard.common.errors import TuneError
from tuneyard.core.events import Recall, Withheld
from tuneyard.core.reasons import Verbatim
from tuneyard.core.resources import CPU, MEMORY, Grant, Need, Request, Share
from tuneyard.engines.base import Borrowed, Capacity, CapacityDemand, Engine, FromEngine
from tuneyard.pool import protocol
from tuneyard.pool.protocol import Held, Lent, Position
from tuneyard.system import hardware
from tuneyard.trial.program import Program

_TICK = 0.02
_IDLE = 0.3
_RETRY = 0.2
_COST_GRAIN = 5


class PoolEngine(Engine):
    elastic = True

    def __init__(self, path: str, preload: bool, wait_for_memory: bool) -> None:
        self._path, self._preload, self._wait_for_memory = path, preload, wait_for_memory
        team = os.environ.get(protocol.TEAM_VARIABLE) or None
        self._join = protocol.Join(os.urandom(8).hex(), "", team)
        self._connection: socket.socket | None = None
        self._unread = b""
        self._agent: Agent | None = None
        self._pieces: dict[int, Lent] = {}
        self._seen = 0
        self._idle_since: dict[int, float] = {}
        self._on_loan: frozenset[int] = frozenset()
        self._said: Position | None = None
        self._told: Withheld | None = None
        self._news: list[FromEngine] = []
        self._retry_at = 0.0

    def grants(self) -> list[Grant]:
        try:
            connection, welcome = protocol.call(self._path, self._join)
        except OSError as error:
            raise protocol.unreachable(self._path, error) from error
        connection.close()
        assert isinstance(welcome, protocol.Welcome)
        server = self._server = welcome.server
        self._machine = Machine(server.node, hardware.memory(), welcome.uuids)
        # The pool does not deal in memory. What others hold of it is counted as any program's is.
        return [
            Grant(
                server.node,
                {**server.amounts, MEMORY: self._machine.memory},
                server.gpus,
                server.exclusive,
            )
        ]

    def start(self, program: Program) -> None:
        self._join = protocol.Join(
            os.urandom(8).hex(), program.experiment[:100] or "services", self._join.team
        )
        self._agent = Agent(program, self._machine, self._preload)

    def send(self, message: ToAgent) -> None:
        if self._agent:
            self._agent.handle(message)

    def poll(self, timeout: float) -> list[FromEngine]:
        assert self._agent
        said = self._agent.poll(min(timeout, _TICK))
        self._listen()
        news, self._news = self._news, []
        news += (
            each for each in said if self._wait_for_memory or not isinstance(each, ExternalMemory)
        )
        return [*news, *self._changes()]

    def balance(self, demand: CapacityDemand) -> list[Capacity]:
        self._give_back(demand)
        trials = self._match_trials(demand)
        borrowed = frozenset(
            t for n, lent in self._pieces.items() if lent.borrowed for t in trials[n]
        )
        if borrowed != self._on_loan:
            self._on_loan = borrowed
            self._news.append(Borrowed(borrowed))
        held = {
            number: Held(
                lent.share, sum(demand.at_risk[t][1] for t in trials[number]) // _COST_GRAIN
            )
            for number, lent in self._pieces.items()
        }
        needs = [need for need in map(_in_pool_terms, demand.needs) if need]
        self._say(Position(self._seen, held, needs[: protocol.MAX_NEEDS]))
        return self._changes()

    def close(self) -> None:
        agent, self._agent = self._agent, None
        if agent:
            agent.close()
            self._retry_at = 0
            self._listen()
            self._say(Position(2**62, {}, []))
        self._hang_up()

    def _give_back(self, demand: CapacityDemand) -> None:
        now, (spare,), (owed,) = time.monotonic(), demand.spare, demand.owed
        vacated = self._sum([lent for lent in self._pieces.values() if lent.recall]).beyond(owed)
        for number, lent in reversed(list(self._pieces.items())):
            if lent.recall:
                if vacated.covers(lent.share):
                    vacated = vacated.beyond(self._pieces.pop(number).share)
                continue
            used = lent.share.beyond(spare)
            spare = spare.beyond(lent.share)
            if used == lent.share:
                self._idle_since.pop(number, None)
            elif now - self._idle_since.setdefault(number, now) > _IDLE:
                self._pieces[number] = replace(lent, share=used)
                del self._idle_since[number]
                if not used:
                    del self._pieces[number]

    def _match_trials(self, demand: CapacityDemand) -> dict[int, list[int]]:
        """Pieces merge, so this is by GPU or, for CPUs alone, as a recall would choose."""
        trials: dict[int, list[int]] = {number: [] for number in self._pieces}
        room = {
            n: lent.share
            for n, lent in sorted(self._pieces.items(), key=lambda e: not e[1].borrowed)
        }
        for trial, (share, _) in sorted(demand.at_risk.items(), key=lambda entry: entry[1][1]):
            mark = Share(share.node, gpus=share.gpus) if share.gpus else share
            if (
                number := next((n for n, left in room.items() if left.overlaps(mark)), None)
            ) is not None:
                room[number] = room[number].beyond(share)
                trials[number].append(trial)
        return trials

    def _changes(self) -> list[Capacity]:
        recalled = [lent for lent in self._pieces.values() if lent.recall]
        deadlines = [lent.deadline for lent in recalled if lent.deadline is not None]
        recall = None
        if deadlines:
            overdue = min(deadlines) <= (moment := time.monotonic())
            horizon = moment if overdue else max(deadlines)
            later = [lent for lent in recalled if (lent.deadline or math.inf) > horizon]
            reason = next(lent.recall for lent in recalled if lent.deadline == min(deadlines))
            recall = Recall(Verbatim(reason), overdue=overdue, except_for=self._sum(later))
        kept = self._sum([lent for lent in self._pieces.values() if not lent.recall])
        if (now := Withheld(self._server.beyond(kept), recall)) == self._told:
            return []
        self._told = now
        return [Capacity(now)]

    def _sum(self, pieces: Sequence[Lent]) -> Share:
        return functools.reduce(
            Share.plus, (lent.share for lent in pieces), Share(self._server.node)
        )

    def _listen(self) -> None:
        """While the daemon is away, we keep what we have and get no more."""
        if self._connection is None and time.monotonic() >= self._retry_at:
            self._retry_at = time.monotonic() + _RETRY
            with contextlib.suppress(OSError):
                self._connection = protocol.call(self._path, self._join)[0]
                self._connection.setblocking(False)
        try:
            while self._connection and (data := self._connection.recv(protocol.MAX_LINE)):
                *lines, self._unread = (self._unread + data).split(b"\n")
                for line in lines:
                    self._hear(protocol.to_client.decode(line))
        except BlockingIOError:
            return
        except OSError:
            pass
        self._hang_up()

    def _hear(self, message: protocol.ToClient) -> None:
        if isinstance(message, protocol.Refusal):
            raise TuneError(f"The pool at {self._path} refuses: {message.reason}")
        assert isinstance(message, protocol.Pieces)
        if message.hopeless:
            raise TuneError(
                f"A trial can never run in this pool: {message.hopeless}. Ask for less."
            )
        for number in self._pieces.keys() - message.pieces.keys():
            forgotten = "the pool no longer knows of its grant"
            self._pieces[number] = replace(
                self._pieces[number], recall=forgotten, deadline=time.monotonic() + 30
            )
        for number, lent in message.pieces.items():
            if number in self._pieces:  # It may not yet have heard that we have shrunk it.
                self._pieces[number] = replace(lent, share=self._pieces[number].share)
            elif number > self._seen:
                self._pieces[number] = lent
        self._seen = max([self._seen, *message.pieces])

    def _say(self, position: Position) -> None:
        if self._connection and position != self._said:
            self._said = position
            try:
                self._connection.sendall(protocol.encode(position), socket.MSG_NOSIGNAL)
            except OSError:
                self._hang_up()

    def _hang_up(self) -> None:
        connection, self._connection, self._said, self._unread = self._connection, None, None, b""
        if connection:
            connection.close()


def _in_pool_terms(need: Need) -> Need | None:
    def cpu(part: Request | Share) -> dict[str, int]:
        return {CPU: part.amounts[CPU]} if part.amounts.get(CPU) else {}

    if need.requests:
        requests = tuple(Request(cpu(r), r.gpus) for r in need.requests if cpu(r) or r.gpus)
        return Need((), requests) if requests else None
    (share,) = need.shares
    return Need((pinned,)) if (pinned := Share(share.node, cpu(share), share.gpus)) else None
