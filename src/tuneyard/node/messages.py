"""What a driver and an agent say to each other."""

from tuneyard.core.lifecycle import Outcome
from tuneyard.core.resources import Share
from tuneyard.store.trial import Failure
from tuneyard.worker.messages import Assignment, DiskFull, Message, Report, ToTrial


class About(Message, frozen=True):
    trial: int
    attempt: int


class Launch(About, frozen=True):
    share: Share
    assignment: Assignment


class Tell(About, frozen=True):
    message: ToTrial
    kill_after: float | None = None


class Heard(About, frozen=True):
    message: Report | DiskFull


class Returned(About, frozen=True):
    """The trainable has run to its end, though its process may take a while yet."""


class Gone(About, frozen=True):
    """The attempt's process and all of its descendants have exited."""

    outcome: Outcome
    failure: Failure | None = None


ToAgent = Launch | Tell
FromAgent = Heard | Returned | Gone
