"""What the core knows about one trial."""

from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct

from tuneyard.core.resources import Request, Share


class Phase(Enum):
    """Where a trial is."""

    QUEUED = auto()
    """It may run, and waits for room. Like a paused one, it may have a parked process."""
    RUNNING = auto()
    PAUSED = auto()
    LEAVING = auto()
    """On its way out. Its share stays booked until the agent has seen every descendant go."""
    DONE = auto()
    FAILED = auto()


class Goal(Enum):
    """Where a trial is wanted. It gets there at the next moment that loses no work."""

    RUN = auto()
    PAUSE = auto()
    STOP = auto()


class Outcome(Enum):
    """How an attempt ended."""

    RETURNED = auto()
    DISMISSED = auto()
    RAISED = auto()
    DIED = auto()
    LOST = auto()
    """Through our doing, such as a share that we made too small. It is not a failure."""


class Footprint(Struct, frozen=True):
    """The real memory of a waiting attempt, in bytes."""

    host: int
    gpu: int = 0
    can_suspend: bool = False
    suspended: bool = False
    """Its GPU memory is in host memory for now."""


class Purpose(Enum):
    """What a claim is for."""

    WORKERS = auto()
    TRIAL_SERVICE = auto()
    SERVICE = auto()
    """One that lasts for the experiment."""
    RETURN = auto()
    """The CPU that a trial lent while it waited."""


@dataclass(slots=True, eq=False)
class Claim:
    """A request for more, made by something that may already hold a share."""

    number: int
    purpose: Purpose
    requests: tuple[Request, ...]
    owner: "TrialState | None"
    asker: "Process | None"
    """The first to ask, for as long as it lives."""
    shares: list[Share] = field(default_factory=list)
    pending: bool = True
    displaced: bool = False


@dataclass(slots=True)
class Process:
    """The attempt that a trial has alive."""

    held: Share
    """What the ledger has booked for it."""
    told: Share
    """What the process takes its share to be."""
    target: Share | None
    """The trial's request on these devices, or None if that takes a restart."""
    waiting: bool = False
    """It is blocked until we answer."""
    busy: bool = False
    """It is carrying out an order, after which it will wait again."""
    parked: bool = False
    dismissed: bool = False
    dismissed_waiting: bool = False
    killed: bool = False
    saved: bool = False
    """The trial's checkpoint holds all of its work."""
    can_save: bool = False
    """It writes a checkpoint when asked, as a class trainable does."""
    save_wanted: bool = False
    knows_checkpoint_is_wanted: bool = False
    unwanted: str = ""
    """Why it should exit as soon as that loses no work."""
    footprint: Footprint | None = None
    asking: bool = False
    """It waits in a request, not in `report()`, and so is in the middle of a step."""
    awaited: list[Claim] = field(default_factory=list)
    """The claims for which it, or one of its workers, waits."""
    owned: list[Claim] = field(default_factory=list)
    """Its workers and its own services, once they are placed."""
    reserved: list[tuple[Request, Share]] = field(default_factory=list)
    """Booked for what it is known to ask for later."""
    giving_way: str = ""
    """Why it should pause, whatever its goal."""
    recalled: str = ""
    """The reason of the recall to which it gives way. That cannot wait for its next report."""
    frozen: bool = False
    mid_step: bool = False
    """It was frozen before it had reported, so it expects no answer."""
    at_risk: float = 0.0

    @property
    def has_workers(self) -> bool:
        return any(claim.purpose is Purpose.WORKERS for claim in self.owned)

    def holdings(self) -> list[Share]:
        """All that its exit would free."""
        below = (share for claim in self.owned for share in claim.shares)
        return list(filter(None, [self.held, *below, *(share for _, share in self.reserved)]))

    @property
    def suspended(self) -> bool:
        return self.footprint is not None and self.footprint.suspended

    @property
    def savable(self) -> bool:
        """Whether asking it to save would work, and would add something."""
        return self.can_save and not self.saved and not self.suspended

    @property
    def storable(self) -> bool:
        return self.saved or self.savable

    @property
    def due_out(self) -> bool:
        return self.dismissed or (bool(self.unwanted) and self.storable)


@dataclass(slots=True, eq=False)
class TrialState:
    number: int
    request: Request
    attempt: int
    failures: int
    goal: Goal
    phase: Phase = Phase.QUEUED
    process: Process | None = None
    reason: str = ""
    has_saved: bool = False
    fruitless: int = 0
    """Attempts in a row whose node ran out of time before they had saved."""
    nested: tuple[Request, ...] = ()
    """What it will ask for once it runs. It starts only with room for that too."""
    yields_to: Claim | None = None
    """It gave way for this claim, and stays out until that is placed."""
