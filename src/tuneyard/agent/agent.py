"""The agent: it runs attempts on one machine, and relays messages between them and the driver."""

import math
import signal
import socket
import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from tuneyard.agent import environment, logs, messages
from tuneyard.agent.attempt import Attempt
from tuneyard.agent.footprints import Footprints
from tuneyard.agent.gpu.nvml import is_mig
from tuneyard.agent.gpu.suspender import Suspender, Verdict
from tuneyard.agent.gpu.watcher import CardWatcher
from tuneyard.agent.idle import IdleProcesses
from tuneyard.agent.lost_cards import LostCards
from tuneyard.agent.memory_samples import FIRST_SAMPLE_DELAY, MemorySampler
from tuneyard.agent.messages import FromAgent, ToAgent
from tuneyard.agent.monitor import Machine, Monitor, UsageTracker
from tuneyard.agent.start_queue import StartQueue
from tuneyard.agent.templates.manager import Templates
from tuneyard.agent.templates.messages import AttemptId
from tuneyard.common.notices import warn
from tuneyard.core.lifecycle import Footprint, Outcome
from tuneyard.core.resources import Share
from tuneyard.model.trial import Failure
from tuneyard.store.bucket.nodes import OUTAGE_TOPIC, outage_text
from tuneyard.system.memory import oom_kills
from tuneyard.transport.channel import Channel
from tuneyard.transport.selector import ChannelSelector
from tuneyard.trial import storage_errors
from tuneyard.trial.messages import (
    Continue,
    DiskFull,
    Ended,
    Exit,
    ForDriver,
    Imported,
    Importing,
    Outage,
    Prompt,
    Report,
    SetShare,
    ToTrial,
    TrialWarning,
    WorkerMessage,
    from_trial,
)
from tuneyard.trial.program import Program, log_paths

EXIT_GRACE = 5.0
"""Seconds for `atexit` handlers and leftover threads, once the trainable itself has ended."""

_CHECK_INTERVAL = 0.1
_CHECKS_PER_PARKED_CHECK = 10
"""There may be hundreds of parked processes, and they hardly print."""
_BUSY_INTERVAL = 0.01
_SIGTERM_DELAY = 0.5
"""Seconds by which an exit through SIGTERM is reported late.

A batch system signals every process of a job, and the driver should get its own signal first.
"""
_MEASURING_TIME_FRACTION = 0.05
"""The most of its time that the agent spends measuring. A large process takes milliseconds."""
_SEVERAL_MIG_INSTANCES = (
    "A process has been given several MIG instances. CUDA may show it only the first, and NCCL "
    "does not work on them. Ask for at most one GPU for each process."
)


class Agent:
    """Takes the driver's orders through `handle`, and returns what has happened from `poll`.

    It has no thread of its own. Any thread may call it, provided that only one does at a time.
    """

    def __init__(self, program: Program, machine: Machine, preload: bool) -> None:
        self._program = program
        self._machine = machine
        self._selector = ChannelSelector()
        self._idle = IdleProcesses(self._selector)
        self._start_queue = StartQueue(self._start, self._idle.blocks)
        self._templates = Templates(
            program, preload, self._selector, self._on_forked, self._on_lost, self._on_exited
        )
        self._cards = CardWatcher(machine.cards)
        self._monitor = Monitor(machine, self._cards, program.books_memory)
        self._suspender = Suspender(program.path)
        self._footprints = Footprints(
            machine,
            self._cards,
            self._monitor,
            self._suspender,
            on_known=self._send_footprint,
            on_lost=self._lose,
            on_moved=self._update_external_memory,
        )
        self._attempts: dict[AttemptId, Attempt] = {}
        self._by_process: dict[AttemptId, Attempt] = {}
        """Each process's latest attempt, which may have ended, by its `process_id`."""
        self._lost_cards = LostCards(
            machine.name, self._cards, self._attempts.values(), self._idle, on_lost=self._lose
        )
        self._sampler = MemorySampler(
            machine.name, self._monitor, self._attempts.values(), self._by_process.values()
        )
        self._outbox: list[FromAgent] = []
        self._delayed: deque[tuple[float, FromAgent]] = deque()
        self._next_check = self._next_measuring = 0.0
        self._checks = 0

    def start_template(self, share: Share) -> None:
        """Ahead of the first attempt, which is expected to have this share."""
        mask, inherited = self._cards.mask(list(share.gpus)), self._templates.environment
        self._templates.start(environment.for_share(share, mask, inherited))

    def set_program(self, program: Program) -> None:
        """For one that has been completed since, with its code or bucket. Before any attempt."""
        self._program = program
        self._templates.set_program(program)

    def handle(self, message: ToAgent) -> None:
        if isinstance(message, messages.Launch):
            self._launch(message)
        elif attempt := self._attempts.get((message.trial, message.attempt)):
            match message:
                case messages.ToProcess(message=order, kill_after=grace):
                    if isinstance(order, Continue | Exit):
                        attempt.thaw_command()
                    self._send(attempt, order)
                    if grace:
                        self._thaw(attempt)
                    if grace is not None:
                        self._kill_after(attempt, grace)
                case messages.Reshare(share=share, message=order):
                    attempt.tracker.share, attempt.resizing = share, True
                    threads = environment.thread_counts(share, self._templates.environment)
                    self._send(attempt, replace(self._with_caps(attempt, order), threads=threads))
                case messages.Examine(action="measure"):
                    attempt.freeze_command()
                    self._footprints.measure(attempt)
                case messages.Examine(action="freeze"):
                    attempt.frozen = True
                    self._templates.stop_following(attempt.process_id)
                    attempt.signal_if_frozen(signal.SIGSTOP)
                    self._footprints.measure(attempt)
                case messages.Thaw():
                    self._thaw(attempt)
                case messages.Examine(action=action):
                    self._footprints.move(attempt, action)

    def add_cards(self, uuids: Mapping[str, str | None]) -> None:
        """For a machine that has got more since the start."""
        self._machine.cards.update(uuids)
        self._cards.add(uuids)

    def wake_on(self, channel: Channel[Any]) -> None:
        """Have `poll` return early whenever a message arrives on this channel."""
        self._selector.add(channel, channel.receive)

    def poll(self, timeout: float) -> list[FromAgent]:
        is_following = self._templates.are_following
        longest = _BUSY_INTERVAL if self._suspender.busy or is_following else _CHECK_INTERVAL
        self._selector.wait(0 if self._outbox else min(timeout, longest))
        if is_following:
            self._templates.stop_following_quiet_ones()
        self._suspender.poll()
        self._start_queue.start_what_fits()
        if (now := time.monotonic()) >= self._next_check:
            self._next_check = now + _CHECK_INTERVAL
            self._run_periodic_checks(now)
        outbox, self._outbox = self._outbox, []
        return outbox

    def close(self) -> None:
        """Let idle processes clean up. Kill whatever still runs, and wait until it has exited."""
        try:
            while self._idle and not self._attempts:
                self._idle.dismiss_overdue(math.inf)
                for message in self.poll(_CHECK_INTERVAL):
                    if isinstance(message, messages.AgentWarning):  # No driver listens any more.
                        warn(message.text)
        finally:
            self._templates.close()
            self._suspender.close()
            self._cards.close()
            self._selector.close()
            self._start_queue.close()

    # Starting and ending attempts

    def _launch(self, launch: messages.Launch) -> None:
        if lost := self._cards.why_lost(launch.share.gpus):  # It has crossed with the news.
            exited = messages.ProcessExited(
                launch.trial, launch.attempt, Outcome.LOST, Failure(lost)
            )
            self._outbox.append(exited)
            return
        assignment = launch.assignment
        attempt = Attempt(
            (launch.trial, launch.attempt),
            assignment.folder,
            list(dict.fromkeys(log_paths(self._program, assignment))),
            UsageTracker(launch.share, assignment.measured),
            oom_kills() if assignment.measured else 0,
            launch.visible_gpus or list(launch.share.gpus),
            assignment.role,
            (launch.trial, launch.attempt),
            assignment.process_name,
            next_sample=time.monotonic() + FIRST_SAMPLE_DELAY,
        )
        if self._program.echo:
            attempt.followers = list(map(logs.LogFollower, attempt.logs))
        if last := self._idle.take(attempt):
            attempt.process_id, attempt.channel = last.process_id, last.channel
            attempt.mask, attempt.tracker.pid = last.mask, last.tracker.pid
        self._attempts[attempt.id] = self._by_process[attempt.process_id] = attempt
        uuids = [self._machine.cards.get(card) for card in attempt.visible_gpus]
        if len(uuids) > 1 and any(map(is_mig, uuids)):
            self._outbox.append(messages.AgentWarning(_SEVERAL_MIG_INSTANCES))
        share, machine = self._with_caps(attempt, assignment.share), self._machine
        self._send(attempt, replace(assignment, share=share, node=machine.name, host=machine.host))
        if attempt.channel is None:
            self._start_queue.add(attempt)

    def _start(self, attempt: Attempt, ours: socket.socket, theirs: socket.socket) -> None:
        attempt.channel = Channel(ours, from_trial)
        self._selector.add(attempt.channel, lambda: self._receive(self._by_process[attempt.id]))
        self._selector.send(attempt.channel, *attempt.unsent)
        attempt.unsent.clear()
        inherited = self._templates.environment
        attempt.mask = self._cards.mask(attempt.visible_gpus)
        self._templates.fork(
            attempt.id,
            environment.for_share(attempt.tracker.share, attempt.mask, inherited),
            environment.for_rank(attempt.role, inherited),
            theirs,
        )

    def _on_forked(self, process_id: AttemptId, pid: int) -> None:
        self._by_process[process_id].tracker.pid = pid
        self._by_process[process_id].signal_if_frozen(signal.SIGSTOP)

    def _on_lost(self, process_id: AttemptId, cause: str) -> None:
        if (attempt := self._by_process.get(process_id)) and not attempt.ended:
            attempt.lost_because = cause

    def _kill_after(self, attempt: Attempt, grace: float) -> None:
        if attempt.channel is None:  # It has no process yet, so it needs no time.
            self._start_queue.remove(attempt)
            self._on_exited(attempt.process_id, -signal.SIGKILL)
        else:
            attempt.deadline = min(attempt.deadline, time.monotonic() + grace)
            self._next_check = min(self._next_check, attempt.deadline)

    def _on_exited(self, process_id: AttemptId, code: int | None) -> None:
        if (attempt := self._by_process.pop(process_id, None)) is None:
            return  # It was given up.
        attempt.tracker.pid, attempt.frozen = None, False
        if attempt.channel:
            self._receive(attempt)  # Its last messages may still be in the socket.
            self._selector.remove(attempt.channel)
        if attempt.id in self._attempts:
            self._conclude(attempt, code)
        elif warning := self._idle.exited(attempt, code):
            self._outbox.append(messages.AgentWarning(warning, "cleanup"))

    def _conclude(self, attempt: Attempt, code: int | None) -> None:
        del self._attempts[attempt.id]
        self._outbox += attempt.new_output(is_last=True)
        if attempt.tracker.share.gpus and attempt.has_failed(code):
            self._outbox += self._lost_cards.check(failed=attempt)
        # Opening a log on a full disk, or writing to a memory map there, leaves no `Ended`.
        crashed = code and not attempt.ended and attempt.deadline == math.inf
        if crashed and (error := storage_errors.probe(attempt.folder)):
            self._forward(attempt, DiskFull(f"a process died, and writing fails with {error}"))
        if attempt.tracker.share.gpus:
            self._update_external_memory()
        if attempt.was_terminated(code):
            self._delayed.append((time.monotonic() + _SIGTERM_DELAY, attempt.exit_message(code)))
        else:
            self._outbox.append(attempt.exit_message(code))
        for log in attempt.logs:
            logs.rotate(log)

    # Messages to and from attempts

    def _send(self, attempt: Attempt, message: ToTrial) -> None:
        if attempt.is_parked:
            self._sampler.set_parked(attempt, False)
        # A message from one of its workers does not end a trial's wait for them.
        attempt.awaits_driver &= attempt.is_trial and isinstance(message, WorkerMessage)
        if attempt.channel:
            self._selector.send(attempt.channel, message)
        else:
            attempt.unsent.append(message)

    def _with_caps(self, attempt: Attempt, message: SetShare) -> SetShare:
        tracker = attempt.tracker
        devices = map(attempt.visible_gpus.index, tracker.share.gpus)
        caps = dict(zip(devices, self._monitor.caps(tracker), strict=True))
        return replace(message, gpus=dict(tracker.share.gpus), caps=caps)

    def _receive(self, attempt: Attempt) -> None:
        if (channel := attempt.channel) is None:
            return
        attempt.unprocessed += channel.receive()
        while attempt.unprocessed and not attempt.frozen and attempt.id in self._attempts:
            message = attempt.unprocessed.pop(0)
            if isinstance(message, Report | Ended) and message.usage:
                self._monitor.record_usage(attempt.tracker, message.usage)
            match message:
                case Imported():
                    self._templates.learn(message)
                case Importing():
                    self._templates.follow(attempt.process_id, message)
                case Outage(cause):
                    self._outbox.append(messages.AgentWarning(outage_text(cause), OUTAGE_TOPIC))
                case Prompt(text):
                    self._outbox += attempt.new_output(is_last=True)
                    self._outbox.append(messages.Prompted(*attempt.id, attempt.name, text))
                case Ended():
                    self._on_ended(attempt, message)
                case _:
                    self._forward(attempt, message)
        if channel.ended:
            self._selector.remove(channel)

    def _on_ended(self, attempt: Attempt, ended: Ended) -> None:
        attempt.ended = ended
        self._templates.stop_following(attempt.process_id)
        if ended.outcome is Outcome.RETURNED:
            self._outbox.append(messages.Returned(*attempt.id))
        if ended.stays and not attempt.lost_because and time.monotonic() < attempt.deadline:
            self._idle.add(attempt)
            self._conclude(attempt, 0)
        else:
            self._kill_after(attempt, 0 if ended.stays else EXIT_GRACE)

    def _forward(self, attempt: Attempt, message: ForDriver) -> None:
        self._templates.stop_following(attempt.process_id)
        if attempt.resizing:
            # Count the memory that it has not freed, before its old share is given away.
            attempt.resizing = False
            self._update_external_memory()
        if isinstance(message, DiskFull) and attempt.is_trial:
            attempt.lost_because = f"Storage failed: {message.cause}."
        if self._program.runs_commands and isinstance(message, Report) and not message.last:
            attempt.waiting_since = time.monotonic()
        attempt.awaits_driver = not isinstance(message, TrialWarning)
        self._outbox.append(messages.FromProcess(*attempt.id, message, {**attempt.tracker.peaks}))

    # Pausing attempts

    def _thaw(self, attempt: Attempt) -> None:
        if attempt.frozen:
            attempt.signal_if_frozen(signal.SIGCONT)
            attempt.frozen = attempt.command_frozen = False
            self._sampler.set_parked(attempt, False)
            self._receive(attempt)

    def _lose(self, attempt: Attempt, cause: str) -> None:
        attempt.lost_because = cause
        self._kill_after(attempt, 0)

    def _send_footprint(self, attempt: Attempt, footprint: Footprint, verdict: Verdict) -> None:
        if not verdict.worked:
            text = f"Paused trials cannot be suspended on the GPU: {verdict.cause}."
            self._outbox.append(
                messages.AgentWarning(f"{text} They will use their checkpoints instead.")
            )
        self._sampler.set_parked(attempt, attempt.awaits_driver or attempt.frozen)
        self._outbox.append(messages.Examined(*attempt.id, footprint))

    # Periodic work

    def _run_periodic_checks(self, now: float) -> None:
        attempts = self._attempts.values()
        self._checks += 1
        while self._delayed and self._delayed[0][0] <= now:
            self._outbox.append(self._delayed.popleft()[1])
        self._templates.check_supervisors()
        self._idle.dismiss_overdue(now)
        self._templates.kill(
            {key for key, each in self._by_process.items() if now >= each.deadline}
        )
        for attempt in self._lost_cards.stuck(now):
            self._on_exited(attempt.process_id, -signal.SIGKILL)
        if warning := self._start_queue.check(attempts):
            self._outbox.append(messages.AgentWarning(warning))
        for attempt in attempts:
            if now > attempt.waiting_since + _CHECK_INTERVAL:
                attempt.freeze_command()
            if attempt.is_parked and self._checks % _CHECKS_PER_PARKED_CHECK:
                continue
            self._outbox += attempt.new_output()
            for log in attempt.logs:
                logs.rotate(log)
        if now >= self._next_measuring:
            self._outbox += self._lost_cards.check()
            self._outbox += self._sampler.sample(now)
            self._next_measuring = now + (time.monotonic() - now) / _MEASURING_TIME_FRACTION

    def _update_external_memory(self) -> None:
        self._outbox += self._sampler.check_external()
