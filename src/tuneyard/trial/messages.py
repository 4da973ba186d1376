"""What a trial's process and its agent say to each other."""

from msgspec import Struct, msgpack

from tuneyard.common import big_ints
from tuneyard.common.nested import Metrics
from tuneyard.core.lifecycle import Outcome
from tuneyard.core.resources import Request
from tuneyard.model.trial import Failure, Progress


class Message(Struct, frozen=True, tag=True, array_like=True):
    pass


class SetShare(Message, frozen=True):
    bundles: list[dict[str, float]]
    gpus: dict[str, int]
    caps: list[float] = []
    """For each card, the fraction that PyTorch's allocator may take. The agent fills it in."""


class AsWorker(Message, frozen=True):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    folder: str
    """Holds the function, and takes the results."""


class AsService(Message, frozen=True):
    instance: str
    socket: str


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
    share: SetShare
    role: AsWorker | AsService | None = None
    node: str = ""
    host: str = "127.0.0.1"
    """Where other nodes reach this one. The agent fills both in."""


class Continue(Message, frozen=True):
    checkpoint: str | None = None
    """Where the checkpoint that was just reported now lies."""
    checkpoint_wanted: bool = False


class SaveNow(Message, frozen=True):
    pass


class Exit(Message, frozen=True):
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


class DiskRequest(Message, frozen=True):
    size: int | None
    """Of the checkpoint that it is about to write, where that is known beforehand."""


class TrialWarning(Message, frozen=True):
    """Something for the user to hear, once. It follows the trial's name."""

    text: str


class DiskFull(Message, frozen=True):
    cause: str


class ResourceSpec(Struct, frozen=True, array_like=True):
    request: Request
    bundles: list[dict[str, float]]


class WorkersRequest(Message, frozen=True):
    demands: list[ResourceSpec]
    folder: str | None
    """None asks only for the room, since Ray itself will start the processes."""


class StopWorkers(Message, frozen=True):
    """End whichever workers are left. The answer comes when the trial has its CPU back."""


class ServiceRequest(Message, frozen=True):
    name: str
    scope: str
    kind: str | None = None
    """Its class, with `demand`. A handle that has lost its connection names `instance` instead."""
    demand: ResourceSpec | None = None
    payload: str | None = None
    """The file with its class and arguments. It is written only once the service proves absent."""
    instance: str | None = None


class Address(Struct, frozen=True, array_like=True):
    instance: str
    socket: str
    node: str
    remote: tuple[str, int] | None = None


class ServiceReady(Message, frozen=True):
    """A service is made, and takes calls."""

    address: Address
    saves: bool


class Answer(Message, frozen=True):
    """To a request. For a service, neither field means that it is absent."""

    address: Address | None = None
    failure: Failure | None = None


class WorkerReady(Message, frozen=True):
    """From each worker with its own host and a free port; then to all, with those of rank 0."""

    host: str
    port: int


class WorkerReported(Message, frozen=True):
    metrics: Metrics | None
    size: int | None
    """Of its part of a checkpoint, if it has one."""
    can_resume: bool


class StagePart(Message, frozen=True):
    """To a worker with the folder for its part, and back once that is written."""

    folder: str


class WorkerExited(Message, frozen=True):
    failure: Failure | None


class WorkerMessage(Message, frozen=True):
    """Between a trial and its worker of this rank."""

    rank: int
    body: WorkerReady | WorkerReported | StagePart | WorkerExited | Continue


class Ended(Message, frozen=True):
    """The trainable is over, and the process is about to exit."""

    outcome: Outcome
    failure: Failure | None = None
    usage: Usage | None = None
    ran_out_of: str | None = None
    terminated: bool = False
    """It was sent TERM, and handled that."""


ToTrial = (
    Assignment
    | Continue
    | SaveNow
    | SetShare
    | DiskGranted
    | Exit
    | CheckpointWanted
    | Answer
    | WorkerMessage
)
ForDriver = (
    Report
    | DiskRequest
    | DiskFull
    | TrialWarning
    | WorkersRequest
    | StopWorkers
    | ServiceRequest
    | ServiceReady
    | WorkerMessage
)
FromTrial = ForDriver | Imported | Ended

to_trial: "msgpack.Decoder[ToTrial]" = msgpack.Decoder(ToTrial, ext_hook=big_ints.ext_hook)
from_trial: "msgpack.Decoder[FromTrial]" = msgpack.Decoder(FromTrial, ext_hook=big_ints.ext_hook)
