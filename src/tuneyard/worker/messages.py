"""What a trial's process and its agent say to each other."""

from msgspec import Struct, msgpack

from tuneyard.common.nested import Metrics
from tuneyard.core.lifecycle import Outcome
from tuneyard.store.trial import Failure, Progress


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class Assignment(Message, frozen=True):
    """The first message: all that sets this attempt apart from the experiment's others."""

    trial_id: str
    trial_name: str
    attempt: int
    folder: str
    config: bytes
    bundles: list[dict[str, float]]
    checkpoint: str | None
    progress: Progress


class GoOn(Message, frozen=True):
    checkpoint: str | None = None
    """Where the checkpoint that was just reported now lies."""


class SaveNow(Message, frozen=True):
    pass


class Leave(Message, frozen=True):
    pass


class CheckpointWanted(Message, frozen=True):
    pass


class Staged(Struct, frozen=True, array_like=True):
    name: str
    size: int


class Report(Message, frozen=True):
    """A result, a checkpoint, or both. The trial then waits for an answer."""

    progress: Progress
    metrics: Metrics | None
    staged: Staged | None
    can_save: bool = False
    last: bool = False
    """The trainable has returned, so there is nothing to go on with."""


class Imported(Message, frozen=True):
    """Libraries that later trials could find already loaded."""

    modules: list[str]


class DiskFull(Message, frozen=True):
    cause: str


class Ended(Message, frozen=True):
    """The trainable is over, and the process is about to exit."""

    outcome: Outcome
    failure: Failure | None = None


ToTrial = Assignment | GoOn | SaveNow | Leave | CheckpointWanted
FromTrial = Report | Imported | DiskFull | Ended

to_trial: "msgpack.Decoder[ToTrial]" = msgpack.Decoder(ToTrial)
from_trial: "msgpack.Decoder[FromTrial]" = msgpack.Decoder(FromTrial)
