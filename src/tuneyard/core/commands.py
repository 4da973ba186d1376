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

    checkpoint_wanted: bool = False


class Answer(Order, frozen=True):
    """Let an attempt, or its workers, out of their requests."""


class Save(Order, frozen=True):
    """Answer a waiting attempt: write a checkpoint, then wait again."""


class Reshare(Order, frozen=True):
    """Answer a waiting attempt: take up this share, let go of what is beyond it, and wait again."""

    share: Share


class Measure(Order, frozen=True):
    """Find the footprint of a waiting attempt."""


class Freeze(Order, frozen=True):
    """Stop an attempt in the middle of its step, and find its footprint."""


class Thaw(Order, frozen=True):
    pass


class Suspend(Order, frozen=True):
    """Move a waiting attempt's GPU memory to the host."""


class Restore(Order, frozen=True):
    """Move it back."""


class Dismiss(Order, frozen=True):
    """Tell an attempt to exit. One that is not waiting hears this only if it reports soon."""

    waiting: bool
    at_once: bool = False
    """There is no time for its own clean-up, or that would block on the GPU."""


class WantCheckpoint(Order, frozen=True):
    """Let a running attempt know that a checkpoint would free it."""


class Changed(Struct, frozen=True):
    """A trial has entered a phase, or has a new reason to be in it."""

    trial: int
    phase: Phase
    reason: str
    failed: bool = False
    """Its last attempt counts as a failure."""


class Warned(Struct, frozen=True):
    """Something that the user should hear once for each topic. `text` follows the trial's name."""

    trial: int
    topic: str
    text: str


class Unpaused(Struct, frozen=True):
    """A pause has been lifted to break a deadlock."""

    trial: int


class Placed(Struct, frozen=True):
    """Start the processes of a claim."""

    claim: int
    shares: list[Share]


class Refused(Struct, frozen=True):
    """A claim can never fit. An `Answer` follows for those who wait."""

    claim: int
    reason: str


class Displaced(Struct, frozen=True):
    """The share of a service that lasts for the experiment has been recalled."""

    claim: int


class Evicted(Struct, frozen=True):
    """A trial has given way to a recall."""

    trial: int
    reason: str
    how: str
    lost_work: bool = False


Command = Evicted | Displaced | Order | Changed | Warned | Unpaused | Placed | Refused
