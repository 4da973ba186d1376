"""What the core is told."""

from msgspec import Struct

from tuneyard.core.lifecycle import Goal, Outcome
from tuneyard.core.resources import Grant, Request


class Granted(Struct, frozen=True):
    grant: Grant


class Submitted(Struct, frozen=True):
    """A new trial or, with its past attempts and failures, a restored one."""

    trial: int
    request: Request
    attempt: int = 0
    failures: int = 0


class Reported(Struct, frozen=True):
    """An attempt has sent a result or a checkpoint, and waits for an answer."""

    trial: int
    attempt: int
    saved: bool = False
    can_save: bool = False
    goal: Goal | None = None


class Steered(Struct, frozen=True):
    """A trial has a new goal, wherever it is."""

    trial: int
    goal: Goal


class Exited(Struct, frozen=True):
    """An attempt's process and all of its descendants are gone."""

    trial: int
    attempt: int
    outcome: Outcome


class Draining(Struct, frozen=True):
    """Start nothing more, and let each trial go at its next checkpoint."""


Event = Granted | Submitted | Reported | Steered | Exited | Draining
