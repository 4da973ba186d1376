"""What happened in an experiment, for `tuneyard why` and the report."""

from typing import NamedTuple

from tuneyard.core.resources import Share

Reason = str
"""Why an event happened. The journal stores it as MessagePack, so any type of msgspec's will do."""


class Event(NamedTuple):
    trial: int
    time: float
    kind: str
    """A phase, or such as "resized" or "evicted". "restored" is of no trial, but of the run."""
    reason: Reason
    lost: float
    shares: list[Share]
    """What it holds from then on."""


class Sample(NamedTuple):
    """The memory of all trials, in bytes."""

    time: float
    reserved: int
    used: int
    gpu_reserved: int
    gpu_used: int
