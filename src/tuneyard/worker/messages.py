"""What a trial's process and its agent say to each other."""

from msgspec import Struct, msgpack

from tuneyard.common.nested import Metrics
from tuneyard.core.lifecycle import Outcome
from tuneyard.store.trial import Failure, Progress


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class TakeShare(Message, frozen=True):
    bundles: list[dict[str, float]]
    gpus: dict[str, int]
    caps: list[float] = []
    """For each card, the fraction that PyTorch's allocator may take. The agent fills it in."""


class Assignment(Message, frozen=True):
    """The first message: all that sets this attempt apart from the experiment's others."""

    trial_id: str
    trial_name: str
    attempt: int
    folder: str
    config: bytes
    checkpoint: str | None
    progress: Progress
    measured: bool
    """Its share is sized by what it uses."""
    share: TakeShare


class GoOn(Message, frozen=True):
    checkpoint: str | None = None
    """Where the checkpoint that was just reported now lies."""
    checkpoint_wanted: bool = False


class SaveNow(Message, frozen=True):
    pass


class Leave(Message, frozen=True):
    pass


class CheckpointWanted(Message, frozen=True):
    pass


class DiskGranted(Message, frozen=True):
    pass


class Usage(Struct, frozen=True, array_like=True):
    """What only the process itself can know, in bytes. Polling from outside would miss peaks."""

    peak_resident: int
    torch_peak: int = 0
    torch_now: int = 0


class Staged(Struct, frozen=True, array_like=True):
    name: str
    size: int


class Report(Message, frozen=True):
    """A result, a checkpoint, or both. The trial then waits for an answer."""

    progress: Progress
    metrics: Metrics | None
    staged: Staged | None
    usage: Usage | None = None
    can_save: bool = False
    can_resume: bool = False
    """It has looked for a checkpoint, so a new attempt would go on from one."""
    last: bool = False
    """The trainable has returned, so there is nothing to go on with."""


class Imported(Message, frozen=True):
    """Libraries that later trials could find already loaded."""

    modules: list[str]
    unsafe: list[str]
    """Packages that it imported after changing its environment."""


class DiskWanted(Message, frozen=True):
    size: int | None
    """Of the checkpoint that it is about to write, where that is known beforehand."""


class DiskFull(Message, frozen=True):
    cause: str


class Ended(Message, frozen=True):
    """The trainable is over, and the process is about to exit."""

    outcome: Outcome
    failure: Failure | None = None
    usage: Usage | None = None
    ran_out_of: str | None = None
    terminated: bool = False
    """It was sent TERM, and handled that."""


ToTrial = Assignment | GoOn | SaveNow | TakeShare | DiskGranted | Leave | CheckpointWanted
FromTrial = Report | Imported | DiskWanted | DiskFull | Ended

to_trial: "msgpack.Decoder[ToTrial]" = msgpack.Decoder(ToTrial)
from_trial: "msgpack.Decoder[FromTrial]" = msgpack.Decoder(FromTrial)
