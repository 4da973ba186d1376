"""The messages between the process of a trial, worker or service and its agent."""

import os
from collections.abc import Mapping

from msgspec import Struct, msgpack

from tuneyard.common import big_ints
from tuneyard.common.nested import Metrics
from tuneyard.core.lifecycle import Outcome
from tuneyard.core.resources import Request
from tuneyard.model.trial import Failure, Progress
from tuneyard.trial.reported_objects import PickledObject


class Message(Struct, frozen=True, tag=True, array_like=True):
    """The base of all messages. Each is encoded as its class name and then its fields."""


class SetShare(Message, frozen=True):
    """The resources that the process may use from now on."""

    bundles: list[dict[str, float]]
    gpus: dict[str, int]
    caps: dict[int, float] = {}
    """For each card, by its CUDA device number, the fraction that PyTorch's allocator may take.
    The agent fills it in."""
    threads: dict[str, str] = {}
    """After a resize, the new values of OMP_NUM_THREADS and its like. The agent fills them in."""


class AsWorker(Message, frozen=True):
    """Makes a process one of a trial's workers."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    num_nodes: int
    folder: str
    """Within the trial's folder, where the worker reads its function and writes its result."""


class AsService(Message, frozen=True):
    """Makes a process a service, which listens on the local socket of this name."""

    instance: str
    socket: str


class Assignment(Message, frozen=True):
    """The first message to a process: which trial it runs, and from where."""

    trial_id: str
    trial_name: str
    attempt: int
    folder: str
    config: bytes
    checkpoint: str | None
    progress: Progress
    measured: bool
    """Its share is "auto", so its use of memory is measured."""
    share: SetShare
    role: AsWorker | AsService | None = None
    next_checkpoint: int = 0
    node: str = ""
    host: str = "127.0.0.1"
    """The address at which other nodes reach this one. The agent fills in `node` and `host`."""
    spellings: Mapping[str, Mapping[str, str]] = {}

    @property
    def process_name(self) -> str:
        if isinstance(self.role, AsService):
            return os.path.basename(self.folder)
        rank = f" worker {self.role.rank}" if isinstance(self.role, AsWorker) else ""
        return f"{self.trial_name}{rank}"


class Continue(Message, frozen=True):
    """The answer to a report: it is stored, and training goes on."""

    checkpoint: str | None = None
    """The final path of the checkpoint that was just reported."""
    checkpoint_wanted: bool = False


class SaveNow(Message, frozen=True):
    """Asks a class trainable that is waiting in a report to write a checkpoint."""


class Exit(Message, frozen=True):
    """Tells the process to unwind its code and exit."""

    may_stay: bool = False
    """With `reuse_actors`, it may wait for another trial instead."""


class CheckpointWanted(Message, frozen=True):
    """Makes `should_checkpoint()` true, because the trial's resources are needed elsewhere."""


class DiskGranted(Message, frozen=True):
    """The answer to a `DiskRequest`: the checkpoint may be written."""


class Prompt(Message, frozen=True):
    """A debugger has printed this, and waits for the user to type a line."""

    text: str


class Typed(Message, frozen=True):
    """The answer to a `Prompt`. It is empty at the end of the input."""

    line: str


class Usage(Struct, frozen=True, array_like=True):
    """Memory use in bytes, as the process itself sees it. Polling from outside misses peaks."""

    peak_resident: int
    torch_peak: int = 0
    torch_now: int = 0


class Staged(Struct, frozen=True, array_like=True):
    """A checkpoint that is whole in the trial's folder, and counts once the driver publishes it."""

    name: str
    size: int


class Report(Message, frozen=True):
    """A result, a checkpoint, or both. The trial then waits for an answer."""

    progress: Progress
    metrics: Metrics | None
    staged: Staged | None
    usage: Usage | None = None
    can_save: bool = False
    """It writes a checkpoint when it is sent `SaveNow`."""
    can_resume: bool = False
    """It has looked for a checkpoint to load, so a new attempt would resume from one."""
    last: bool = False
    """This is the trainable's return value, so the trial does not wait for an answer."""
    uses_old_cpus: bool = False
    """Its number of CPUs has changed, and only a new process would make use of that."""
    objects: list[PickledObject] = []
    """Those for which `metrics` has only the text."""
    interrupted: bool = False
    """Asked for a checkpoint, it has ended its command. It waits to be dismissed."""


class Imported(Message, frozen=True):
    """The libraries that a trial has imported, which a template can preload for later trials."""

    modules: list[str]
    unsafe: list[str]
    """Packages not to preload, because the trial changed its environment before importing them."""


class Importing(Message, frozen=True):
    """A template's first trial has begun to import a library or, with None, is importing none."""

    module: str | None


class DiskRequest(Message, frozen=True):
    """Asks for room in the disk budget before a checkpoint is written."""

    size: int | None
    """The checkpoint's size in bytes, if that is known beforehand."""


class TrialWarning(Message, frozen=True):
    """A warning to show the user once. The text continues a sentence that names the sender."""

    text: str


class DiskFull(Message, frozen=True):
    """Storage is full or broken. The driver ends the run, and counts no trial as failed."""

    cause: str


class Outage(Message, frozen=True):
    """The experiment's bucket does not answer, and the process waits for it."""

    cause: str


class ResourceSpec(Struct, frozen=True, array_like=True):
    """What a worker or service asks for: in the core's units, and as the user wrote it."""

    request: Request
    bundles: list[dict[str, float]]


class WorkersRequest(Message, frozen=True):
    """Asks for a group of workers that start together, one for each entry of `demands`."""

    demands: list[ResourceSpec]
    folder: str | None
    """Holds their function. None asks only for the resources, since Ray starts the processes."""
    sees_group: bool = False
    """Each worker sees the GPUs of all the workers on its node, and not just its own."""


class StopWorkers(Message, frozen=True):
    """Ends whichever workers are left. The answer comes when the trial has its CPU back."""


class ServiceRequest(Message, frozen=True):
    """Asks for a service's address, and for the service to be started if it is not running."""

    name: str
    scope: str
    kind: str | None = None
    """The name of its class. A handle that has lost its connection gives `instance` instead."""
    demand: ResourceSpec | None = None
    payload: str | None = None
    """A file with its class and arguments. It is sent only after an answer that there is none."""
    instance: str | None = None


class Address(Struct, frozen=True, array_like=True):
    """Where a service listens: a socket for its own node, and a host and port for other nodes."""

    instance: str
    socket: str
    node: str
    remote: tuple[str, int] | None = None


class ServiceReady(Message, frozen=True):
    """A service's constructor has returned, and it takes calls."""

    address: Address
    saves: bool
    """It has `save_checkpoint` and `load_checkpoint`, so it can be restarted."""


class Answer(Message, frozen=True):
    """The answer to a request for workers or a service. With no address, the service is absent."""

    address: Address | None = None
    failure: Failure | None = None


class WorkerReady(Message, frozen=True):
    """Each worker sends its host and a free port. Then the trial sends rank 0's to all of them."""

    host: str
    port: int


class WorkerReported(Message, frozen=True):
    """A worker has called `report()`, and waits."""

    metrics: Metrics | None
    part: dict[bytes, int] | None
    """The names and sizes of the files in its part of a checkpoint, if it has one."""
    can_resume: bool


class StagePart(Message, frozen=True):
    """Tells a worker where to write its part of a checkpoint. It sends this back when done."""

    name: str
    skip: list[bytes]
    """The files that a lower rank writes."""


class WorkerExited(Message, frozen=True):
    """The driver tells a trial that one of its workers has exited."""

    failure: Failure | None


class WorkerMessage(Message, frozen=True):
    """A message between a trial and its worker of this rank, which the driver relays."""

    rank: int
    body: WorkerReady | WorkerReported | StagePart | WorkerExited | Continue


class Ended(Message, frozen=True):
    """The user's code has ended."""

    outcome: Outcome
    failure: Failure | None = None
    usage: Usage | None = None
    ran_out_of: str | None = None
    terminated: bool = False
    """It was sent SIGTERM, which a handler of the user's caught."""
    stays: bool = False
    """It waits for another `Assignment`, and exits when its socket is closed."""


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
    | Typed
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
FromTrial = ForDriver | Imported | Importing | Outage | Prompt | Ended

to_trial: "msgpack.Decoder[ToTrial]" = msgpack.Decoder(ToTrial, ext_hook=big_ints.ext_hook)
from_trial: "msgpack.Decoder[FromTrial]" = msgpack.Decoder(FromTrial, ext_hook=big_ints.ext_hook)
