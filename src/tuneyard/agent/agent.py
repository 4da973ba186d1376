"""Runs attempts on this machine, and carries messages between them and the driver."""

import functools
import signal
import socket
import time
from collections import deque
from typing import Any

from msgspec.structs import replace

from tuneyard.agent import logs, messages
from tuneyard.agent.attempt import Attempt
from tuneyard.agent.gpu.suspender import Suspender, Verdict
from tuneyard.agent.messages import FromAgent, ToAgent
from tuneyard.agent.monitor import Machine, Monitor, UsageTracker, oom_kills
from tuneyard.agent.templates.manager import Templates
from tuneyard.agent.templates.messages import AttemptId, Fork
from tuneyard.core.lifecycle import Footprint, Outcome
from tuneyard.core.resources import Share
from tuneyard.system import processes
from tuneyard.transport.channel import Channel
from tuneyard.transport.selector import ChannelSelector
from tuneyard.trial.messages import Ended, Imported, Report, SetShare, from_trial
from tuneyard.trial.program import Program, log_paths

EXIT_GRACE = 5.0
"""Seconds for `atexit` handlers and leftover threads, once the trainable itself is over."""

_ROUND = 0.1
_LOOK = 2.0
_HELPER_POLL = 0.01
_TERM_SPREAD = 0.5
"""How long a TERM that is sent to every process of a job may take to reach the driver as well."""
_MEASURING_SHARE = 0.05
"""Of the agent's time. Reading a large process's memory takes milliseconds."""


class Agent:
    def __init__(self, program: Program, machine: Machine, preload: bool) -> None:
        self._program = program
        self._machine = machine
        self._switchboard = ChannelSelector()
        self._templates = Templates(program, preload, self._switchboard, self._forked, self._gone)
        self._monitor = Monitor(machine, program.books_memory)
        self._suspender = Suspender(program.path)
        self._attempts: dict[AttemptId, Attempt] = {}
        self._outbox: list[FromAgent] = []
        self._held_back: deque[tuple[float, FromAgent]] = deque()
        self._foreign = Share(machine.name)
        self._next_round = self._next_measuring = 0.0

    def handle(self, message: ToAgent) -> None:
        if isinstance(message, messages.Launch):
            self._launch(message)
        elif attempt := self._attempts.get((message.trial, message.attempt)):
            match message:
                case messages.ToProcess(message=told, kill_after=grace):
                    self._switchboard.send(attempt.channel, told)
                    if grace:
                        self._thaw(attempt)
                    if grace is not None:
                        attempt.deadline = min(attempt.deadline, time.monotonic() + grace)
                        self._next_round = min(self._next_round, attempt.deadline)
                case messages.Reshare(share=share, message=told):
                    attempt.gauge.share, attempt.resharing = share, True
                    self._switchboard.send(attempt.channel, self._with_caps(attempt, told))
                case messages.Examine(action="measure"):
                    self._measure(attempt)
                case messages.Examine(action="freeze"):
                    attempt.frozen = True
                    self._signal(attempt, signal.SIGSTOP)
                    self._measure(attempt)
                case messages.Thaw():
                    self._thaw(attempt)
                case messages.Examine(action=action):
                    self._move(attempt, action)

    def wake_on(self, bell: Channel[Any]) -> None:
        """Have `poll` return when this rings."""
        self._switchboard.add(bell, bell.receive)

    def poll(self, timeout: float) -> list[FromAgent]:
        patience = 0 if self._outbox else _HELPER_POLL if self._suspender.busy else _ROUND
        self._switchboard.wait(min(timeout, patience))
        self._suspender.poll()
        if (now := time.monotonic()) >= self._next_round:
            self._next_round = now + _ROUND
            self._make_round(now)
        return self._take_outbox()

    def close(self) -> None:
        """Kill what still runs."""
        self._templates.close()
        self._suspender.close()
        self._monitor.close()
        self._switchboard.close()

    def _launch(self, launch: messages.Launch) -> None:
        ours, theirs = socket.socketpair()
        assignment = launch.assignment
        attempt = Attempt(
            (launch.trial, launch.attempt),
            Channel(ours, from_trial),
            list(dict.fromkeys(log_paths(self._program, assignment))),
            UsageTracker(launch.share, assignment.measured),
            oom_kills() if assignment.measured else 0,
        )
        attempt.next_look = time.monotonic() + _LOOK / 4
        self._attempts[attempt.id] = attempt
        self._switchboard.add(attempt.channel, functools.partial(self._hear, attempt))
        assignment = replace(
            assignment,
            share=self._with_caps(attempt, assignment.share),
            node=self._machine.name,
            host=self._machine.host,
        )
        self._switchboard.send(attempt.channel, assignment)
        self._templates.fork(Fork(attempt.id), launch.share, theirs)

    def _with_caps(self, attempt: Attempt, message: SetShare) -> SetShare:
        return replace(
            message, gpus=dict(attempt.gauge.share.gpus), caps=self._monitor.caps(attempt.gauge)
        )

    def _forked(self, attempt_id: AttemptId, pid: int) -> None:
        self._attempts[attempt_id].gauge.pid = pid
        self._signal(self._attempts[attempt_id], signal.SIGSTOP)

    def _signal(self, attempt: Attempt, number: int) -> None:
        if attempt.frozen and attempt.gauge.pid:
            processes.signal_family(attempt.gauge.pid, number)

    def _thaw(self, attempt: Attempt) -> None:
        if attempt.frozen:
            self._signal(attempt, signal.SIGCONT)
            attempt.frozen = False
            self._hear(attempt)

    def _hear(self, attempt: Attempt) -> None:
        attempt.unheard += attempt.channel.receive()
        while attempt.unheard and not attempt.frozen:
            message = attempt.unheard.pop(0)
            if isinstance(message, Report | Ended) and message.usage:
                self._monitor.hear(attempt.gauge, message.usage)
            match message:
                case Imported():
                    self._templates.learn(message)
                case Ended():
                    attempt.ended = message
                    attempt.deadline = time.monotonic() + EXIT_GRACE
                    if message.outcome is Outcome.RETURNED:
                        self._outbox.append(messages.Returned(*attempt.id))
                case _:
                    if attempt.resharing:
                        # Before its old share is given away, count what it has not let go of.
                        attempt.resharing = False
                        self._count_foreign()
                    self._outbox.append(
                        messages.FromProcess(*attempt.id, message, {**attempt.gauge.peaks})
                    )
        if attempt.channel.ended:
            self._switchboard.remove(attempt.channel)

    def _gone(self, attempt_id: AttemptId, code: int | None) -> None:
        attempt = self._attempts.pop(attempt_id)
        attempt.gauge.pid, attempt.frozen = None, False
        self._hear(attempt)  # Its last words may still be in the socket.
        self._switchboard.remove(attempt.channel)
        if attempt.gauge.share.gpus:
            self._count_foreign()
        if attempt.was_terminated(code):
            self._held_back.append((time.monotonic() + _TERM_SPREAD, attempt.verdict(code)))
        else:
            self._outbox.append(attempt.verdict(code))
        for log in attempt.logs:
            logs.rotate(log)

    def _measure(self, attempt: Attempt) -> None:
        footprint, attempt.gpu_holder = self._monitor.footprint(attempt.gauge)

        def probed(verdict: Verdict) -> None:
            self._examined(attempt, replace(footprint, can_suspend=verdict.worked), verdict)

        if footprint.gpu and attempt.gpu_holder:
            attempt.gauge.on_gpu = footprint.gpu
            self._suspender.probe(next(iter(attempt.gauge.share.gpus)), probed)
        else:
            self._examined(attempt, footprint, Verdict(worked=True))

    def _move(self, attempt: Attempt, action: str) -> None:
        gauge = attempt.gauge

        def moved(verdict: Verdict) -> None:
            self._signal(attempt, signal.SIGSTOP)
            if not verdict.harmless:
                attempt.broken = f"Could not {action} its GPU memory: {verdict.cause}."
                attempt.deadline = self._next_round = 0
                return
            gauge.suspended = verdict.worked and action == "suspend"
            host = self._monitor.footprint(gauge)[0].host
            self._count_foreign()
            footprint = Footprint(host, gauge.on_gpu, verdict.worked, gauge.suspended)
            self._examined(attempt, footprint, verdict)

        assert attempt.gpu_holder
        self._signal(attempt, signal.SIGCONT)  # The driver's own threads in it do the work.
        self._suspender.move(action, next(iter(gauge.share.gpus)), attempt.gpu_holder, moved)

    def _examined(self, attempt: Attempt, footprint: Footprint, verdict: Verdict) -> None:
        if not verdict.worked:
            text = f"Paused trials cannot be suspended on the GPU: {verdict.cause}."
            self._outbox.append(
                messages.AgentWarning(f"{text} They will use their checkpoints instead.")
            )
        self._outbox.append(messages.Examined(*attempt.id, footprint))

    def _make_round(self, now: float) -> None:
        while self._held_back and self._held_back[0][0] <= now:
            self._outbox.append(self._held_back.popleft()[1])
        for attempt in self._attempts.values():
            if now >= attempt.deadline:
                self._templates.kill(attempt.id)
                attempt.deadline = now + 1
            for log in attempt.logs:
                logs.rotate(log)
        if now >= self._next_measuring:
            for attempt in self._attempts.values():
                if attempt.gauge.measured:
                    self._monitor.sample(attempt.gauge)
                if now >= attempt.next_look and attempt.id[0] >= 0:
                    attempt.next_look = now + _LOOK
                    self._outbox.append(
                        messages.MemorySample(*attempt.id, self._monitor.use(attempt.gauge))
                    )
            self._count_foreign()
            self._next_measuring = now + (time.monotonic() - now) / _MEASURING_SHARE

    def _count_foreign(self) -> None:
        foreign = self._monitor.foreign(attempt.gauge for attempt in self._attempts.values())
        if foreign != self._foreign:
            self._foreign = foreign
            self._outbox.append(messages.ExternalMemory(foreign))

    def _take_outbox(self) -> list[FromAgent]:
        outbox, self._outbox = self._outbox, []
        return outbox
