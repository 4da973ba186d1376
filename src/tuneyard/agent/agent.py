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
from tuneyard.agent.monitor import Machine, Monitor, UsageTracker
from tuneyard.agent.templates.manager import Templates
from tuneyard.agent.templates.messages import AttemptId
from tuneyard.core.lifecycle import Footprint, Outcome
from tuneyard.core.resources import Share
from tuneyard.system import processes
from tuneyard.system.memory import oom_kills
from tuneyard.transport.channel import Channel
from tuneyard.transport.selector import ChannelSelector
from tuneyard.trial.messages import Ended, Imported, Report, SetShare, from_trial
from tuneyard.trial.program import Program, log_paths

EXIT_GRACE = 5.0
"""Seconds for `atexit` handlers and leftover threads, once the trainable itself is over."""

_CHECK_INTERVAL = 0.1
_SAMPLE_INTERVAL = 2.0
_HELPER_POLL = 0.01
_SIGTERM_DELAY = 0.5
"""How long a TERM that is sent to every process of a job may take to reach the driver as well."""
_MEASURING_TIME_FRACTION = 0.05
"""Of the agent's time. Reading a large process's memory takes milliseconds."""


class Agent:
    def __init__(self, program: Program, machine: Machine, preload: bool) -> None:
        self._program = program
        self._machine = machine
        self._selector = ChannelSelector()
        self._templates = Templates(program, preload, self._selector, self._on_forked, self._exited)
        self._monitor = Monitor(machine, program.books_memory)
        self._suspender = Suspender(program.path)
        self._attempts: dict[AttemptId, Attempt] = {}
        self._outbox: list[FromAgent] = []
        self._delayed: deque[tuple[float, FromAgent]] = deque()
        self._external = Share(machine.name)
        self._next_check = self._next_measuring = 0.0

    def handle(self, message: ToAgent) -> None:
        if isinstance(message, messages.Launch):
            self._launch(message)
        elif attempt := self._attempts.get((message.trial, message.attempt)):
            match message:
                case messages.ToProcess(message=order, kill_after=grace):
                    self._selector.send(attempt.channel, order)
                    if grace:
                        self._thaw(attempt)
                    if grace is not None:
                        attempt.deadline = min(attempt.deadline, time.monotonic() + grace)
                        self._next_check = min(self._next_check, attempt.deadline)
                case messages.Reshare(share=share, message=order):
                    attempt.tracker.share, attempt.resizing = share, True
                    self._selector.send(attempt.channel, self._with_caps(attempt, order))
                case messages.Examine(action="measure"):
                    self._measure(attempt)
                case messages.Examine(action="freeze"):
                    attempt.frozen = True
                    self._signal_if_frozen(attempt, signal.SIGSTOP)
                    self._measure(attempt)
                case messages.Thaw():
                    self._thaw(attempt)
                case messages.Examine(action=action):
                    self._move_gpu_memory(attempt, action)

    def wake_on(self, channel: Channel[Any]) -> None:
        """Have `poll` return when this rings."""
        self._selector.add(channel, channel.receive)

    def poll(self, timeout: float) -> list[FromAgent]:
        longest_wait = (
            0 if self._outbox else _HELPER_POLL if self._suspender.busy else _CHECK_INTERVAL
        )
        self._selector.wait(min(timeout, longest_wait))
        self._suspender.poll()
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + _CHECK_INTERVAL
            self._run_periodic_checks(now)
        return self._take_outbox()

    def close(self) -> None:
        """Kill what still runs."""
        self._templates.close()
        self._suspender.close()
        self._monitor.close()
        self._selector.close()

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
        attempt.next_sample = time.monotonic() + _SAMPLE_INTERVAL / 4
        self._attempts[attempt.id] = attempt
        self._selector.add(attempt.channel, functools.partial(self._receive, attempt))
        assignment = replace(
            assignment,
            share=self._with_caps(attempt, assignment.share),
            node=self._machine.name,
            host=self._machine.host,
        )
        self._selector.send(attempt.channel, assignment)
        self._templates.fork(attempt.id, launch.share, theirs)

    def _with_caps(self, attempt: Attempt, message: SetShare) -> SetShare:
        return replace(
            message, gpus=dict(attempt.tracker.share.gpus), caps=self._monitor.caps(attempt.tracker)
        )

    def _on_forked(self, attempt_id: AttemptId, pid: int) -> None:
        self._attempts[attempt_id].tracker.pid = pid
        self._signal_if_frozen(self._attempts[attempt_id], signal.SIGSTOP)

    def _signal_if_frozen(self, attempt: Attempt, number: int) -> None:
        if attempt.frozen and attempt.tracker.pid:
            processes.signal_tree(attempt.tracker.pid, number)

    def _thaw(self, attempt: Attempt) -> None:
        if attempt.frozen:
            self._signal_if_frozen(attempt, signal.SIGCONT)
            attempt.frozen = False
            self._receive(attempt)

    def _receive(self, attempt: Attempt) -> None:
        attempt.unprocessed += attempt.channel.receive()
        while attempt.unprocessed and not attempt.frozen:
            message = attempt.unprocessed.pop(0)
            if isinstance(message, Report | Ended) and message.usage:
                self._monitor.record_usage(attempt.tracker, message.usage)
            match message:
                case Imported():
                    self._templates.learn(message)
                case Ended():
                    attempt.ended = message
                    attempt.deadline = min(attempt.deadline, time.monotonic() + EXIT_GRACE)
                    if message.outcome is Outcome.RETURNED:
                        self._outbox.append(messages.Returned(*attempt.id))
                case _:
                    if attempt.resizing:
                        # Before its old share is given away, count what it has not let go of.
                        attempt.resizing = False
                        self._update_external_memory()
                    self._outbox.append(
                        messages.FromProcess(*attempt.id, message, {**attempt.tracker.peaks})
                    )
        if attempt.channel.ended:
            self._selector.remove(attempt.channel)

    def _exited(self, attempt_id: AttemptId, code: int | None) -> None:
        attempt = self._attempts.pop(attempt_id)
        attempt.tracker.pid, attempt.frozen = None, False
        self._receive(attempt)  # Its last words may still be in the socket.
        self._selector.remove(attempt.channel)
        if attempt.tracker.share.gpus:
            self._update_external_memory()
        if attempt.was_terminated(code):
            self._delayed.append((time.monotonic() + _SIGTERM_DELAY, attempt.exit_message(code)))
        else:
            self._outbox.append(attempt.exit_message(code))
        for log in attempt.logs:
            logs.rotate(log)

    def _measure(self, attempt: Attempt) -> None:
        footprint, attempt.gpu_pid = self._monitor.footprint(attempt.tracker)

        def probed(verdict: Verdict) -> None:
            self._send_footprint(attempt, replace(footprint, can_suspend=verdict.worked), verdict)

        if footprint.gpu and attempt.gpu_pid:
            attempt.tracker.on_gpu = footprint.gpu
            self._suspender.probe(next(iter(attempt.tracker.share.gpus)), probed)
        else:
            self._send_footprint(attempt, footprint, Verdict(worked=True))

    def _move_gpu_memory(self, attempt: Attempt, action: str) -> None:
        tracker = attempt.tracker

        def moved(verdict: Verdict) -> None:
            self._signal_if_frozen(attempt, signal.SIGSTOP)
            if not verdict.harmless:
                attempt.lost_because = f"Could not {action} its GPU memory: {verdict.cause}."
                attempt.deadline = self._next_check = 0
                return
            tracker.suspended = verdict.worked and action == "suspend"
            host = self._monitor.footprint(tracker)[0].host
            self._update_external_memory()
            footprint = Footprint(host, tracker.on_gpu, verdict.worked, tracker.suspended)
            self._send_footprint(attempt, footprint, verdict)

        assert attempt.gpu_pid
        self._signal_if_frozen(
            attempt, signal.SIGCONT
        )  # The driver's own threads in it do the work.
        self._suspender.move(action, next(iter(tracker.share.gpus)), attempt.gpu_pid, moved)

    def _send_footprint(self, attempt: Attempt, footprint: Footprint, verdict: Verdict) -> None:
        if not verdict.worked:
            text = f"Paused trials cannot be suspended on the GPU: {verdict.cause}."
            self._outbox.append(
                messages.AgentWarning(f"{text} They will use their checkpoints instead.")
            )
        self._outbox.append(messages.Examined(*attempt.id, footprint))

    def _run_periodic_checks(self, now: float) -> None:
        while self._delayed and self._delayed[0][0] <= now:
            self._outbox.append(self._delayed.popleft()[1])
        self._templates.check_supervisors()
        self._templates.kill({each.id for each in self._attempts.values() if now >= each.deadline})
        for attempt in self._attempts.values():
            for log in attempt.logs:
                logs.rotate(log)
        if now >= self._next_measuring:
            for attempt in self._attempts.values():
                if attempt.tracker.measured:
                    self._monitor.sample(attempt.tracker)
                if now >= attempt.next_sample and attempt.id[0] >= 0:
                    attempt.next_sample = now + _SAMPLE_INTERVAL
                    self._outbox.append(
                        messages.MemorySample(
                            *attempt.id, self._monitor.memory_use(attempt.tracker)
                        )
                    )
            self._update_external_memory()
            self._next_measuring = now + (time.monotonic() - now) / _MEASURING_TIME_FRACTION

    def _update_external_memory(self) -> None:
        external = self._monitor.external(attempt.tracker for attempt in self._attempts.values())
        if external != self._external:
            self._external = external
            self._outbox.append(messages.ExternalMemory(external))

    def _take_outbox(self) -> list[FromAgent]:
        outbox, self._outbox = self._outbox, []
        return outbox
