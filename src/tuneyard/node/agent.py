"""Runs attempts on this machine, and carries messages between them and the driver."""

import functools
import math
import os
import signal
import socket
import time
from dataclasses import dataclass

from tuneyard.common.channel import Channel
from tuneyard.core.lifecycle import Outcome
from tuneyard.node import logs
from tuneyard.node.messages import FromAgent, Gone, Heard, Launch, Returned, Tell, ToAgent
from tuneyard.node.switchboard import Switchboard
from tuneyard.node.template_messages import AttemptId, Fork
from tuneyard.node.templates import Templates
from tuneyard.store.trial import Failure
from tuneyard.worker.messages import Ended, FromTrial, Imported, from_trial
from tuneyard.worker.program import Program

EXIT_GRACE = 5.0
"""Seconds for `atexit` handlers and leftover threads, once the trainable itself is over."""

_ROUND = 0.1


@dataclass(slots=True)
class _Attempt:
    id: AttemptId
    channel: Channel[FromTrial]
    logs: list[str]
    ended: Ended | None = None
    deadline: float = math.inf


class Agent:
    def __init__(self, program: Program, preload: bool) -> None:
        self._program = program
        self._switchboard = Switchboard()
        self._templates = Templates(program, preload, self._switchboard, self._gone)
        self._attempts: dict[AttemptId, _Attempt] = {}
        self._outbox: list[FromAgent] = []
        self._next_round = 0.0

    def handle(self, message: ToAgent) -> None:
        match message:
            case Launch():
                self._launch(message)
            case Tell() if attempt := self._attempts.get((message.trial, message.attempt)):
                self._switchboard.send(attempt.channel, message.message)
                if message.kill_after is not None:
                    attempt.deadline = min(attempt.deadline, time.monotonic() + message.kill_after)

    def poll(self, timeout: float) -> list[FromAgent]:
        self._switchboard.wait(min(timeout, _ROUND))
        if (now := time.monotonic()) >= self._next_round:
            self._next_round = now + _ROUND
            self._make_round(now)
        return self._take_outbox()

    def close(self) -> list[FromAgent]:
        """Kill what still runs. The messages say how each of those attempts ended."""
        self._templates.close()
        for attempt in self._attempts.values():
            self._outbox.append(self._verdict(attempt, -signal.SIGKILL))
        self._attempts.clear()
        self._switchboard.close()
        return self._take_outbox()

    def _launch(self, launch: Launch) -> None:
        ours, theirs = socket.socketpair()
        folder = launch.assignment.folder
        attempt = _Attempt(
            (launch.trial, launch.attempt),
            Channel(ours, from_trial),
            [os.path.join(folder, name) for name in dict.fromkeys(self._program.logs)],
        )
        self._attempts[attempt.id] = attempt
        self._switchboard.add(attempt.channel, functools.partial(self._hear, attempt))
        self._switchboard.send(attempt.channel, launch.assignment)
        self._templates.fork(Fork(attempt.id), launch.share, theirs)

    def _hear(self, attempt: _Attempt) -> None:
        for message in attempt.channel.receive():
            match message:
                case Imported():
                    self._templates.learn(message.modules)
                case Ended():
                    attempt.ended = message
                    attempt.deadline = time.monotonic() + EXIT_GRACE
                    if message.outcome is Outcome.RETURNED:
                        self._outbox.append(Returned(*attempt.id))
                case _:
                    self._outbox.append(Heard(*attempt.id, message))
        if attempt.channel.ended:
            self._switchboard.remove(attempt.channel)

    def _gone(self, attempt_id: AttemptId, code: int | None) -> None:
        attempt = self._attempts.pop(attempt_id)
        self._hear(attempt)  # Its last words may still be in the socket.
        self._switchboard.remove(attempt.channel)
        self._outbox.append(self._verdict(attempt, code))
        for log in attempt.logs:
            logs.rotate(log)

    def _verdict(self, attempt: _Attempt, code: int | None) -> Gone:
        if attempt.ended:
            return Gone(*attempt.id, attempt.ended.outcome, attempt.ended.failure)
        if code == 0:
            return Gone(*attempt.id, Outcome.RETURNED)
        summary = f"The trial's process {_fate(code)}."
        output = logs.tail(attempt.logs[-1], 4000).decode(errors="replace")
        details = f"{summary} Its log ends:\n{output}" if output else summary
        return Gone(*attempt.id, Outcome.DIED, Failure(summary, details))

    def _make_round(self, now: float) -> None:
        for attempt in self._attempts.values():
            if now >= attempt.deadline:
                self._templates.kill(attempt.id)
                attempt.deadline = now + 1
            for log in attempt.logs:
                logs.rotate(log)

    def _take_outbox(self) -> list[FromAgent]:
        outbox, self._outbox = self._outbox, []
        return outbox


def _fate(code: int | None) -> str:
    if code is None:
        return "was killed, because the template that it was forked from died"
    if code > 0:
        return f"exited with status {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, which is also what the system sends when memory runs out"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
