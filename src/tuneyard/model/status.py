"""What a driver notes about once a second for those who look on, and what they ask of it."""

from msgspec import Struct

from tuneyard.core.reasons import Reason
from tuneyard.core.resources import Grant, Share


class MemoryUse(Struct, frozen=True, array_like=True):
    """In bytes."""

    host: int = 0
    gpu: int = 0
    gpu_reserved: int = 0


class TrialSnapshot(Struct, frozen=True):
    share: Share | None
    use: MemoryUse | None
    waits_for: Reason | None
    borrowed: bool


class StatusSnapshot(Struct, frozen=True):
    time: float = 0.0
    ended: str = ""
    """How the run ended, if it got to say."""
    metric: str | None = None
    mode: str | None = None
    total: int | None = None
    nodes: list[Grant] = []
    booked: dict[str, tuple[int, int]] = {}
    paused_memory: tuple[int, int] = (0, 0)
    disk_budget: int | None = None
    next_waits_for: Reason | None = None
    trials: dict[int, TrialSnapshot] = {}
