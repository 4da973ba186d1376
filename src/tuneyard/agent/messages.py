"""What a driver and an agent say to each other."""

from typing import Literal

from tuneyard.core.lifecycle import Footprint, Outcome
from tuneyard.core.resources import Share
from tuneyard.model.status import Use
from tuneyard.model.trial import Failure
from tuneyard.trial.messages import (
    Assignment,
    ForDriver,
    Message,
    TakeShare,
    ToTrial,
)


class About(Message, frozen=True):
    trial: int
    """Workers and services are numbered from -1 downwards."""
    attempt: int


class Launch(About, frozen=True):
    share: Share
    assignment: Assignment


class Tell(About, frozen=True):
    message: ToTrial
    kill_after: float | None = None


class Reshare(About, frozen=True):
    share: Share
    message: TakeShare


class Examine(About, frozen=True):
    """Find a waiting attempt's footprint, after moving its GPU memory if so asked."""

    action: Literal["measure", "freeze", "suspend", "restore"]


class Thaw(About, frozen=True):
    pass


class Examined(About, frozen=True):
    footprint: Footprint


class Heard(About, frozen=True):
    message: ForDriver
    peaks: dict[str, int] = {}
    """The most that a measured attempt has used of each resource, in the core's units."""


class Foreign(Message, frozen=True):
    """The memory that other programs hold on the agent's node."""

    share: Share


class Using(About, frozen=True):
    use: Use


class Notice(Message, frozen=True):
    """Something for the user to hear, once."""

    text: str


class Returned(About, frozen=True):
    """The trainable has run to its end, though its process may take a while yet."""


class Gone(About, frozen=True):
    """The attempt's process and all of its descendants have exited."""

    outcome: Outcome
    failure: Failure | None = None
    peaks: dict[str, int] = {}
    ran_out_of: str | None = None


ToAgent = Launch | Tell | Reshare | Examine | Thaw
FromAgent = Heard | Examined | Returned | Gone | Foreign | Using | Notice
