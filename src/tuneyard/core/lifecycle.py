"""What the core knows about one trial."""

from dataclasses import dataclass
from enum import Enum, auto

from tuneyard.core.resources import Request, Share


class Phase(Enum):
    """Where a trial is."""

    QUEUED = auto()
    RUNNING = auto()
    LEAVING = auto()
    """Told to exit. Its share stays booked until the agent has seen every descendant go."""
    DONE = auto()
    FAILED = auto()


class Goal(Enum):
    """Where a trial is wanted. It gets there at the next moment that loses no work."""

    RUN = auto()
    STOP = auto()


class Outcome(Enum):
    """How an attempt ended."""

    RETURNED = auto()
    DISMISSED = auto()
    RAISED = auto()
    DIED = auto()


@dataclass(slots=True)
class TrialState:
    number: int
    request: Request
    attempt: int
    failures: int
    phase: Phase = Phase.QUEUED
    goal: Goal = Goal.RUN
    share: Share | None = None
    waiting: bool = False
    """Its process is blocked until we answer."""
    saved: bool = False
    """Its newest checkpoint holds all of its work."""
    can_save: bool = False
    """It writes a checkpoint when asked, as a class trainable does."""
    reason: str = ""
