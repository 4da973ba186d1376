"""What a driver and an agent say to each other."""

from typing import Literal

from tuneyard.core.lifecycle import Footprint, Outcome
from tuneyard.core.resources import Share
from tuneyard.model.status import MemoryUse
from tuneyard.model.trial import Failure
from tuneyard.trial.messages import (
    Assignment,
    ForDriver,
    Message,
    SetShare,
    ToTrial,
)


class AttemptMessage(Message, frozen=True):
    trial: int
    """Workers and services are numbered from -1 downwards."""
    attempt: int


class Launch(AttemptMessage, frozen=True):
    share: Share
    assignment: Assignment


class ToProcess(AttemptMessage, frozen=True):
    message: ToTrial
    kill_after: float | None = None


class Reshare(AttemptMessage, frozen=True):
    share: Share
    message: SetShare


class Examine(AttemptMessage, frozen=True):
    """Find a waiting attempt's footprint, after moving its GPU memory if so asked."""

    action: Literal["measure", "freeze", "suspend", "restore"]


class Thaw(AttemptMessage, frozen=True):
    pass


class Examined(AttemptMessage, frozen=True):
    footprint: Footprint


class FromProcess(AttemptMessage, frozen=True):
    message: ForDriver
    peaks: dict[str, int] = {}
    """The most that a measured attempt has used of each resource, in the core's units."""


class ExternalMemory(Message, frozen=True):
    """The memory that other programs hold on the agent's node."""

    share: Share


class MemorySample(AttemptMessage, frozen=True):
    use: MemoryUse


class AgentWarning(Message, frozen=True):
    """Something for the user to hear, once."""

    text: str


class Returned(AttemptMessage, frozen=True):
    """The trainable has run to its end, though its process may take a while yet."""


class ProcessExited(AttemptMessage, frozen=True):
    """The attempt's process and all of its descendants have exited."""

    outcome: Outcome
    failure: Failure | None = None
    peaks: dict[str, int] = {}
    ran_out_of: str | None = None


ToAgent = Launch | ToProcess | Reshare | Examine | Thaw
FromAgent = (
    FromProcess | Examined | Returned | ProcessExited | ExternalMemory | MemorySample | AgentWarning
)
