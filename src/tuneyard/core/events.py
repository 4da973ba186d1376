"""What the core is told."""

from msgspec import Struct

from tuneyard.core.lifecycle import Footprint, Goal, Outcome, Purpose
from tuneyard.core.resources import Grant, Request, Share


class Granted(Struct, frozen=True):
    grant: Grant


class Occupied(Struct, frozen=True):
    """What other programs now hold on one node."""

    share: Share


class Recall(Struct, frozen=True):
    reason: str
    whole_node: bool = False
    """The node itself is going, so a process cannot stay parked on it."""
    overdue: bool = False
    """Its deadline has come, and work may be thrown away."""
    except_for: Share | None = None
    """What is withheld as well, but is in no such hurry."""


class Withheld(Struct, frozen=True):
    """The part of a node that is not ours now. What runs on it stays, unless there is a recall."""

    share: Share
    recall: Recall | None = None
    late: bool = False
    """It has been asked for and is slow to come, so other nodes are better to ask for."""


class Idle(Struct, frozen=True):
    """Only parked processes keep the engine from giving this node back."""

    node: str


class Starved(Struct, frozen=True):
    """Whether the engine has left our needs unmet for so long that we must make do."""

    starved: bool


class Seated(Struct, frozen=True):
    """How many trials may run on one card from now on. Those already there stay."""

    node: str
    card: str
    seats: int


class Submitted(Struct, frozen=True):
    """A new trial or, with its past attempts and failures, a restored one."""

    trial: int
    request: Request
    attempt: int = 0
    failures: int = 0
    goal: Goal = Goal.RUN


class Reported(Struct, frozen=True):
    """An attempt has sent a result, or has saved or taken up a share as told. It waits."""

    trial: int
    attempt: int
    saved: bool = False
    can_save: bool = False
    at_risk: float = 0.0
    """Seconds of work that its checkpoint lacks."""


class Measured(Struct, frozen=True):
    """The agent's reply to `Measure`, `Suspend` and `Restore`. The attempt is still waiting."""

    trial: int
    attempt: int
    footprint: Footprint


class Steered(Struct, frozen=True):
    """A trial has a new goal, wherever it is."""

    trial: int
    goal: Goal


class Resized(Struct, frozen=True):
    trial: int
    request: Request


class Outdated(Struct, frozen=True):
    """A trial's config has changed, so its process must make way for a new one."""

    trial: int
    replaced: bool = False
    """It has a new checkpoint as well, so the process holds nothing worth saving."""


class SaveWanted(Struct, frozen=True):
    trial: int


class Claimed(Struct, frozen=True):
    """An attempt, one of its workers, or the driver waits for this claim, which may be known."""

    claim: int
    purpose: Purpose
    requests: tuple[Request, ...]
    asker: tuple[int, int] | None = None
    """A trial and its attempt."""


class Released(Struct, frozen=True):
    """The processes of a claim are gone. A trial whose workers they were waits for an answer."""

    claim: int


class Exited(Struct, frozen=True):
    """An attempt's process, its workers, its own services and all their descendants are gone."""

    trial: int
    attempt: int
    outcome: Outcome


class Draining(Struct, frozen=True):
    """Start nothing more, and let each trial go at its next checkpoint."""


Event = (
    Granted
    | Occupied
    | Withheld
    | Idle
    | Starved
    | Seated
    | Submitted
    | Reported
    | Measured
    | Steered
    | Resized
    | Outdated
    | SaveWanted
    | Claimed
    | Released
    | Exited
    | Draining
)
