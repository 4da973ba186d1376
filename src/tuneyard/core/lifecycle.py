"""A trial's state: the values that it can take, and the moves between them.

docs/architecture.md draws `TRANSITIONS`. `State.move` is the one place that changes a state.
"""

from enum import Enum, Flag, auto

from msgspec import Struct

from tuneyard.core.reasons import Reason


class Phase(Enum):
    """What users see of a trial's state."""

    QUEUED = auto()
    RUNNING = auto()
    PAUSED = auto()
    DONE = auto()
    FAILED = auto()


class Outcome(Enum):
    """How an attempt's process ended."""

    RETURNED = auto()
    DISMISSED = auto()
    RAISED = auto()
    DIED = auto()
    LOST = auto()
    """Through no fault of its own, as when its node goes. It does not count as a failure."""


class Footprint(Struct, frozen=True):
    """The real memory of a halted process, in bytes."""

    host: int
    gpu: int = 0
    can_suspend: bool = False
    suspended: bool = False
    """Its GPU memory is in host memory for now."""


class Halt(Flag):
    """What a halted process waits in. A report or a request can cross with an order to freeze."""

    REPORT = auto()
    REQUEST = auto()
    """For workers or a service, in the middle of a step."""
    FREEZE = auto()


class Queued(Struct, frozen=True):
    """It has no process, and waits for room."""


class Stored(Struct, frozen=True):
    """It has no process, and is paused at its checkpoint."""


class Working(Struct, frozen=True):
    """Its process runs the user's code."""


class Halted(Struct, frozen=True):
    """Its process waits for our answer."""

    halt: Halt
    footprint: Footprint | None = None
    """Measured on the way to being parked."""


class Parked(Struct, frozen=True):
    """Its process has given back its CPUs and GPUs, and keeps its memory."""

    halt: Halt
    footprint: Footprint
    queued: bool = False
    """It may run again, and waits for room."""


class Busy(Struct, frozen=True):
    """Its process carries out an order, such as saving, and then waits again."""

    returns_to: Halted | Parked


class Exiting(Struct, frozen=True):
    """Its process is on its way out. The share stays booked until every descendant has gone."""

    phase: Phase
    """The one that it had, which users go on seeing until then."""
    reason: Reason
    loses_work: bool
    killed: bool = False


class Done(Struct, frozen=True):
    """It has finished, or has been stopped."""


class Failed(Struct, frozen=True):
    """It has failed, and is not retried."""


TrialState = Queued | Stored | Working | Halted | Parked | Busy | Exiting | Done | Failed

TRANSITIONS: dict[type[TrialState], tuple[type[TrialState], ...]] = {
    Queued: (Working, Stored, Done, Failed),
    Stored: (Queued, Done, Failed),
    Working: (Halted, Busy, Exiting),
    Halted: (Working, Busy, Parked, Exiting),
    Busy: (Halted, Parked, Exiting),
    Parked: (Halted, Busy, Exiting),
    Exiting: (Queued, Stored, Done, Failed),
    Done: (),
    Failed: (),
}


def check_move(old: TrialState, new: TrialState) -> None:
    """A state that is not final may also be replaced by one of its own kind, with new details."""
    allowed = TRANSITIONS[type(old)]
    if not (type(new) in allowed or (allowed and type(new) is type(old))):
        raise AssertionError(f"A trial cannot go from {old} to {new}.")


_PHASES = {
    Queued: Phase.QUEUED,
    Stored: Phase.PAUSED,
    Working: Phase.RUNNING,
    Halted: Phase.RUNNING,
    Done: Phase.DONE,
    Failed: Phase.FAILED,
}


def phase_of(state: TrialState) -> Phase:
    if type(state) is Busy:
        return phase_of(state.returns_to)
    if type(state) is Parked:
        return Phase.QUEUED if state.queued else Phase.PAUSED
    return state.phase if type(state) is Exiting else _PHASES[type(state)]
