"""What the core asks for."""

from msgspec import Struct

from tuneyard.core.lifecycle import Phase
from tuneyard.core.resources import Share


class Order(Struct, frozen=True):
    """Something for one attempt to do."""

    trial: int
    attempt: int


class Start(Order, frozen=True):
    share: Share


class Proceed(Order, frozen=True):
    """Answer a waiting attempt: go on."""


class Save(Order, frozen=True):
    """Answer a waiting attempt: write a checkpoint, then wait again."""


class Dismiss(Order, frozen=True):
    """Tell an attempt to exit. One that is not waiting hears this only if it reports soon."""

    waiting: bool


class WantCheckpoint(Order, frozen=True):
    """Let a running attempt know that a checkpoint would free it."""


class Changed(Struct, frozen=True):
    """A trial has entered a phase, or has a new reason to be in it."""

    trial: int
    phase: Phase
    reason: str
    failed: bool = False
    """Its last attempt counts as a failure."""


Command = Order | Changed
