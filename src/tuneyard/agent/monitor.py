"""Measuring the host and GPU memory that attempts use, and that other programs hold."""

import contextlib
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import psutil

from tuneyard.agent.gpu import nvml
from tuneyard.agent.gpu.nvml import Reading
from tuneyard.core.lifecycle import Footprint
from tuneyard.core.resources import GPU, MEMORY, WHOLE, Share
from tuneyard.model.status import MemoryUse
from tuneyard.system import memory, processes
from tuneyard.trial.messages import Usage

CONTEXT = 500_000_000
"""The GPU memory of a process's CUDA context. This estimate is used until it can be measured."""

DRIVER_RESERVE = 500_000_000
"""The memory of each card that the NVIDIA driver keeps. Shares are fractions of the rest."""

_HOST_GRANULARITY = 50_000_000


@dataclass(frozen=True)
class Machine:
    """The node that an agent runs on."""

    name: str
    memory: int
    cards: Mapping[str, str | None]
    """Each device's UUID, if NVML knows it."""
    host: str = "127.0.0.1"


@dataclass(slots=True)
class UsageTracker:
    """One attempt's share, and the memory that it has been seen to use."""

    share: Share
    measured: bool
    pid: int | None = None
    usage: Usage | None = None
    peaks: dict[str, int] = field(default_factory=dict)
    shared: int = 0
    """How much of its resident memory is other processes' part of shared pages."""
    context: int = CONTEXT
    """Its GPU memory outside PyTorch's allocator."""
    on_gpu: int = 0
    """Its GPU memory when it was last about to pause."""
    suspended: bool = False

    def process_tree(self) -> list[int]:
        return processes.process_tree(self.pid) if self.pid else []

    def record_peak(self, name: str, amount: int) -> None:
        self.peaks[name] = max(amount, self.peaks.get(name, 0))


class Monitor:
    """Measures memory on one machine, through the kernel and NVML."""

    def __init__(self, machine: Machine, books_memory: bool) -> None:
        self._machine = machine
        self._books_memory = books_memory
        self._stack = contextlib.ExitStack()
        self._cards = {card: uuid for card, uuid in machine.cards.items() if uuid}
        if self._cards and not self._stack.enter_context(nvml.nvml()):
            self._cards = {}

    def close(self) -> None:
        self._stack.close()

    def caps(self, tracker: UsageTracker) -> list[float]:
        """For each of an attempt's cards, the fraction that PyTorch's allocator may take."""
        caps = []
        for card, amount in tracker.share.gpus.items():
            cap = amount / WHOLE
            if amount < WHOLE and (reading := self._read(card)):
                cap = max(cap / 2, (cap * _usable(reading) - tracker.context) / reading.total)
            caps.append(cap)
        return caps

    def sample(self, tracker: UsageTracker) -> None:
        """Update the tracker's peaks. What cannot be measured is left out."""
        process_tree = tracker.process_tree()
        total, shared = memory.used_by(process_tree)
        usage = tracker.usage
        tracker.shared = shared if total else tracker.shared
        # The kernel's peak includes the pages that the process shares with its template.
        if seen := max(total, usage.peak_resident - tracker.shared if usage else 0):
            tracker.record_peak(MEMORY, seen)
        for card in tracker.share.gpus:
            if reading := self._read(card):
                seen = sum(reading.by_process.get(pid, 0) for pid in process_tree)
                if usage and usage.torch_peak:
                    seen = max(seen, usage.torch_peak + tracker.context)
                if seen:
                    tracker.record_peak(GPU, math.ceil(seen / _usable(reading) * WHOLE))

    def record_usage(self, tracker: UsageTracker, usage: Usage) -> None:
        """Record the usage that an attempt has sent.

        The attempt is waiting, so this is the moment when its figures can be compared with NVML's.
        """
        first = usage.torch_now and not (tracker.usage and tracker.usage.torch_now)
        tracker.usage = usage
        card = next(iter(tracker.share.gpus), None)
        if first and card and tracker.pid and (reading := self._read(card)):
            tracker.context = max(CONTEXT, reading.by_process.get(tracker.pid, 0) - usage.torch_now)
        if tracker.measured:
            self.sample(tracker)

    def footprint(self, tracker: UsageTracker) -> tuple[Footprint, int | None]:
        """The memory that an attempt holds, and the process whose GPU memory could be suspended.

        Suspending is possible only if exactly one process uses exactly one card.
        """
        process_tree = tracker.process_tree()
        readings = {card: self._read(card) for card in tracker.share.gpus}
        on_gpu = sum(
            _on_card(tracker, process_tree, card, reading) for card, reading in readings.items()
        )
        listed = {pid for reading in readings.values() if reading for pid in reading.by_process}
        gpu_pids = [
            pid for pid in process_tree if readings and (pid in listed or processes.uses_cuda(pid))
        ]
        # A forked child inherits the open CUDA device without using the GPU, so prefer NVML's list.
        gpu_pids = [pid for pid in gpu_pids if pid in listed] or gpu_pids[:1]
        alone = gpu_pids[0] if len(gpu_pids) == len(readings) == 1 else None
        return Footprint(memory.used_by(process_tree)[0], on_gpu), alone

    def memory_use(self, tracker: UsageTracker) -> MemoryUse:
        process_tree, used, reserved = tracker.process_tree(), 0, 0
        for card, amount in tracker.share.gpus.items():
            if reading := self._read(card):
                used += _on_card(tracker, process_tree, card, reading)
                reserved += amount * reading.total // WHOLE
        return MemoryUse(memory.used_by(process_tree)[0], used, reserved)

    def external(self, trackers: Iterable[UsageTracker]) -> Share:
        """The memory that other programs hold, plus any that attempts hold beyond their shares."""
        trackers = list(trackers)
        amounts, cards = {}, {}
        if self._books_memory and (host := self._external_on_host(trackers)):
            amounts[MEMORY] = host
        for card in self._cards:
            if amount := self._external_on_card(
                card, [g for g in trackers if card in g.share.gpus]
            ):
                cards[card] = amount
        return Share(self._machine.name, amounts, cards)

    def _external_on_host(self, trackers: list[UsageTracker]) -> int:
        missing = self._machine.memory - psutil.virtual_memory().available
        for tracker in trackers:
            if missing > 0 and (booked := tracker.share.amounts.get(MEMORY)):
                missing -= min(booked, memory.used_by(tracker.process_tree())[0])
        return max(0, missing // _HOST_GRANULARITY * _HOST_GRANULARITY)

    def _external_on_card(self, card: str, trackers: list[UsageTracker]) -> int:
        if (reading := self._read(card)) is None:
            return 0
        # Leave out this process's own memory, since waiting for it to be freed would never end.
        others, excess = reading.used - reading.by_process.get(os.getpid(), 0), 0.0
        for tracker in trackers:
            used = _on_card(tracker, tracker.process_tree(), card, reading)
            others -= used
            excess += max(0, used - tracker.share.gpus[card] / WHOLE * reading.total)
        taken = excess + (others if others > reading.slack else 0)
        return min(WHOLE, math.ceil(taken / reading.total * 100) * WHOLE // 100)

    def _read(self, card: str) -> Reading | None:
        return nvml.read(self._cards[card]) if card in self._cards else None


def _usable(reading: Reading) -> int:
    return reading.total - DRIVER_RESERVE


def _on_card(
    tracker: UsageTracker, process_tree: list[int], card: str, reading: Reading | None
) -> int:
    """An attempt's memory on one card: from NVML, else from PyTorch, else its whole share."""
    if tracker.suspended:
        return 0
    if reading and (listed := sum(reading.by_process.get(pid, 0) for pid in process_tree)):
        return listed
    if tracker.usage and tracker.usage.torch_peak:
        return tracker.usage.torch_now + tracker.context
    if any(map(processes.uses_cuda, process_tree)):
        return tracker.share.gpus[card] * reading.total // WHOLE if reading else tracker.context
    return 0
