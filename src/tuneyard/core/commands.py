"""What the core asks for: orders to attempts, decisions about claims, and updates to record."""

from msgspec import Struct

from tuneyard.core import reasons
from tuneyard.core.lifecycle import Phase
from tuneyard.core.reasons import EndReason, NeverFits, Reason
from tuneyard.core.resources import Share
from tuneyard.core.warnings import TrialWarning


class Order(Struct, frozen=True):
    """Something for one attempt to do."""

    trial: int
    attempt: int


class Start(Order, frozen=True):
    """Start a process."""

    share: Share
    bundles: tuple[Share, ...] = ()


class Proceed(Order, frozen=True):
    """Return from `report()`."""

    checkpoint_wanted: bool = False


class AnswerRequest(Order, frozen=True):
    """Let the attempt, or its workers, return from their requests."""


class AllowWrite(Order, frozen=True):
    """Write the checkpoint for which it has asked for room."""


class Save(Order, frozen=True):
    """Write a checkpoint, then wait again."""


class Reshare(Order, frozen=True):
    """Take up this share, let go of what is beyond it, and wait again."""

    share: Share


class Measure(Order, frozen=True):
    """Find the footprint of a halted attempt."""


class Freeze(Order, frozen=True):
    """Stop an attempt in the middle of its step, and find its footprint."""


class Thaw(Order, frozen=True):
    """Let a frozen attempt go on."""


class Suspend(Order, frozen=True):
    """Move a halted attempt's GPU memory to the host."""


class Unsuspend(Order, frozen=True):
    """Move it back."""


class WantCheckpoint(Order, frozen=True):
    """Make `should_checkpoint()` true in a working attempt."""


class Dismiss(Order, frozen=True):
    """Exit. An attempt that is not waiting hears this only if it reports soon."""

    waiting: bool
    at_once: bool = False
    """Skip its own clean-up, which would block on a suspended GPU."""
    may_stay: bool = False
    """Nobody waits for its memory, so the process may go on to run another trial."""


class Kill(Order, frozen=True):
    """End an attempt now, with its workers and its own services."""


class Cancel(Order, frozen=True):
    """Drop the attempt's unsent orders. The reply to `Delayed`."""


class ClaimDecision(Struct, frozen=True):
    """What becomes of a request for workers or a service."""

    claim: int


class Placed(ClaimDecision, frozen=True):
    """Start its processes."""

    shares: list[Share]
    owner: int | None


class Refused(ClaimDecision, frozen=True):
    """It can never fit. An `AnswerRequest` follows for those who wait."""

    reason: NeverFits


class ServiceRecalled(ClaimDecision, frozen=True):
    """Tell the service's process to exit, since its share has been recalled."""


class ServiceRestarts(ClaimDecision, frozen=True):
    """Start its process again on the same share, from its last save."""


class ServiceMoves(ClaimDecision, frozen=True):
    """Its share is released. It starts again, wherever there is room, when it is next called."""


class ServiceFails(ClaimDecision, frozen=True):
    """Its share is released, and its callers get an error."""


class Changed(Struct, frozen=True):
    """A trial has a new phase, or a new reason to be in it."""

    trial: int
    previous: Phase
    phase: Phase
    reason: Reason
    exiting: bool = False
    """Its process has been told to exit. The phase stays until it has."""
    failed: bool = False
    """Its last attempt counts as a failure."""


class Evicted(Struct, frozen=True):
    """A trial has given way to a recall. One that was parked may later be stored or killed too."""

    trial: int
    how: reasons.Evicted
    gpus: int
    """How much it held, with its workers and services."""
    resumes: bool = True


class Recovered(Struct, frozen=True):
    """A trial that a recall had parked works again, from where it was."""

    trial: int
    how: reasons.Evicted


class Ended(Struct, frozen=True):
    """A trial's work is over. A restore must not run it again, even if its process is yet to go."""

    trial: int
    reason: EndReason


class Unpaused(Struct, frozen=True):
    """The scheduler's pause has been lifted to break a deadlock."""

    trial: int


class Enlarged(Struct, frozen=True):
    """A trial has run out of memory, and is retried with more of this resource."""

    trial: int
    resource: str
    had: int
    gets: int


class Warned(Struct, frozen=True):
    """Something that the user should hear, once for each kind."""

    trial: int
    warning: TrialWarning


class DropCheckpoint(Struct, frozen=True):
    """Delete a checkpoint."""

    trial: int
    number: int


class OutOfDisk(Struct, frozen=True):
    """End the run: every trial waits for room in `max_total_size`, and none can be made."""

    trial: int
    needed: int
    kept: int
    """The bytes of resume points and of the best trial's checkpoints."""
    enough: int
    """A budget with which the run could go on."""


class TrialWanted(Struct, frozen=True):
    """Create one more trial although it has no room, since the others are all paused."""


class Abandoned(Struct, frozen=True):
    """The scheduler has left this many trials paused for too long, and they have been stopped."""

    trials: int
    seconds: float


Update = (
    Changed
    | Evicted
    | Recovered
    | Ended
    | Unpaused
    | Enlarged
    | Warned
    | DropCheckpoint
    | OutOfDisk
    | TrialWanted
    | Abandoned
)
Command = Order | ClaimDecision | Update
