"""Measuring what attempts really use, and what other programs hold."""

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
from tuneyard.system import processes
from tuneyard.trial.messages import Usage

CONTEXT = 500_000_000
"""GPU memory that a process takes outside its allocator, until we can measure that."""

DRIVER_RESERVE = 500_000_000
"""What the driver keeps of each card. Shares are fractions of the rest."""

_HOST_GRAIN = 50_000_000


@dataclass(frozen=True)
class Machine:
    name: str
    memory: int
    cards: Mapping[str, str | None]
    """Each device's UUID, if NVML knows it."""
    host: str = "127.0.0.1"


@dataclass(slots=True)
class UsageTracker:
    """One attempt's share and what it has been seen to use."""

    share: Share
    measured: bool
    pid: int | None = None
    usage: Usage | None = None
    peaks: dict[str, int] = field(default_factory=dict)
    shared: int = 0
    context: int = CONTEXT
    on_gpu: int = 0
    """Its GPU memory when it was last about to pause."""
    suspended: bool = False

    def family(self) -> list[int]:
        return processes.family(self.pid) if self.pid else []

    def note(self, name: str, amount: int) -> None:
        self.peaks[name] = max(amount, self.peaks.get(name, 0))


class Monitor:
    def __init__(self, machine: Machine, books_memory: bool) -> None:
        self._machine = machine
        self._books_memory = books_memory
        self._stack = contextlib.ExitStack()
        self._cards = {card: uuid for card, uuid in machine.cards.items() if uuid}
        if self._cards and not self._stack.enter_context(nvml.nvml()):
            self._cards = {}

    def close(self) -> None:
        self._stack.close()

    def caps(self, gauge: UsageTracker) -> list[float]:
        """For each of its cards, the fraction of the whole that is left for the allocator."""
        caps = []
        for card, amount in gauge.share.gpus.items():
            cap = amount / WHOLE
            if amount < WHOLE and (reading := self._read(card)):
                cap = max(cap / 2, (cap * _usable(reading) - gauge.context) / reading.total)
            caps.append(cap)
        return caps

    def sample(self, gauge: UsageTracker) -> None:
        """Bring the gauge's peaks up to date. What cannot be measured is left out."""
        family = gauge.family()
        total, shared = _host_memory(family)
        usage = gauge.usage
        gauge.shared = shared if total else gauge.shared
        # The kernel's high-water mark also counts pages that are the template's.
        if seen := max(total, usage.peak_resident - gauge.shared if usage else 0):
            gauge.note(MEMORY, seen)
        for card in gauge.share.gpus:
            if reading := self._read(card):
                seen = sum(reading.by_process.get(pid, 0) for pid in family)
                if usage and usage.torch_peak:
                    seen = max(seen, usage.torch_peak + gauge.context)
                if seen:
                    gauge.note(GPU, math.ceil(seen / _usable(reading) * WHOLE))

    def hear(self, gauge: UsageTracker, usage: Usage) -> None:
        """Take in what a waiting attempt says of itself. Only now does that agree with NVML."""
        first = usage.torch_now and not (gauge.usage and gauge.usage.torch_now)
        gauge.usage = usage
        card = next(iter(gauge.share.gpus), None)
        if first and card and gauge.pid and (reading := self._read(card)):
            gauge.context = max(CONTEXT, reading.by_process.get(gauge.pid, 0) - usage.torch_now)
        if gauge.measured:
            self.sample(gauge)

    def footprint(self, gauge: UsageTracker) -> tuple[Footprint, int | None]:
        """The footprint, and the one process to suspend if there is just one, on just one card."""
        family = gauge.family()
        readings = {card: self._read(card) for card in gauge.share.gpus}
        on_gpu = sum(_on_card(gauge, family, card, reading) for card, reading in readings.items())
        listed = {pid for reading in readings.values() if reading for pid in reading.by_process}
        holders = [
            pid for pid in family if readings and (pid in listed or processes.uses_cuda(pid))
        ]
        # A fork inherits its parent's descriptors, but no use of the GPU.
        holders = [pid for pid in holders if pid in listed] or holders[:1]
        alone = holders[0] if len(holders) == len(readings) == 1 else None
        return Footprint(_host_memory(family)[0], on_gpu), alone

    def use(self, gauge: UsageTracker) -> MemoryUse:
        family, used, reserved = gauge.family(), 0, 0
        for card, amount in gauge.share.gpus.items():
            if reading := self._read(card):
                used += _on_card(gauge, family, card, reading)
                reserved += amount * reading.total // WHOLE
        return MemoryUse(_host_memory(family)[0], used, reserved)

    def foreign(self, gauges: Iterable[UsageTracker]) -> Share:
        """The memory that is in use beyond what our attempts hold within their shares."""
        gauges = list(gauges)
        amounts, cards = {}, {}
        if self._books_memory and (host := self._foreign_on_host(gauges)):
            amounts[MEMORY] = host
        for card in self._cards:
            if amount := self._foreign_on_card(card, [g for g in gauges if card in g.share.gpus]):
                cards[card] = amount
        return Share(self._machine.name, amounts, cards)

    def _foreign_on_host(self, gauges: list[UsageTracker]) -> int:
        missing = self._machine.memory - psutil.virtual_memory().available
        for gauge in gauges:
            if missing > 0 and (booked := gauge.share.amounts.get(MEMORY)):
                missing -= min(booked, _host_memory(gauge.family())[0])
        return max(0, missing // _HOST_GRAIN * _HOST_GRAIN)

    def _foreign_on_card(self, card: str, gauges: list[UsageTracker]) -> int:
        if (reading := self._read(card)) is None:
            return 0
        # What the driver's own process holds will not go away while it waits.
        others, excess = reading.used - reading.by_process.get(os.getpid(), 0), 0.0
        for gauge in gauges:
            used = _on_card(gauge, gauge.family(), card, reading)
            others -= used
            excess += max(0, used - gauge.share.gpus[card] / WHOLE * reading.total)
        taken = excess + (others if others > reading.slack else 0)
        return min(WHOLE, math.ceil(taken / reading.total * 100) * WHOLE // 100)

    def _read(self, card: str) -> Reading | None:
        return nvml.read(self._cards[card]) if card in self._cards else None


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory, since it started."""
    with contextlib.suppress(OSError), open("/proc/vmstat") as counters:
        return next((int(line.split()[1]) for line in counters if line.startswith("oom_kill ")), 0)
    return 0


def _usable(reading: Reading) -> int:
    return reading.total - DRIVER_RESERVE


def _on_card(gauge: UsageTracker, family: list[int], card: str, reading: Reading | None) -> int:
    """An attempt's memory on one card, by the best evidence that there is."""
    if gauge.suspended:
        return 0
    if reading and (listed := sum(reading.by_process.get(pid, 0) for pid in family)):
        return listed
    if gauge.usage and gauge.usage.torch_peak:
        return gauge.usage.torch_now + gauge.context
    if any(map(processes.uses_cuda, family)):
        return gauge.share.gpus[card] * reading.total // WHOLE if reading else gauge.context
    return 0


def _host_memory(family: list[int]) -> tuple[int, int]:
    """Its proportional memory, and how much more than that the first process has resident."""
    total = shared = 0
    for pid in family:
        with contextlib.suppress(psutil.Error):
            memory = psutil.Process(pid).memory_full_info()
            total += memory.pss
            if pid == family[0]:
                shared = memory.rss - memory.pss
    return total, shared
