"""What a trial needs of the user's program: the pickled trainable, `sys.path`, and the like."""

import importlib
import mmap
import os
import pickle
import struct
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from msgspec import Struct

from tuneyard.common import pickling
from tuneyard.store.bucket.nodes import BucketAccess
from tuneyard.transport import tls
from tuneyard.trial.messages import Assignment, AsWorker

_ALIGNMENT = 64
_SMALL_BUFFER = 1 << 16
_OFFSET = struct.Struct("!Q")

SET_UP: list[str] = []
"""Modules whose `install()` this process has run, and which its trials must run too."""

DEFAULT_PATH: list[str] = []
"""In a template and its forks, the `sys.path` that Python itself had set up."""


class Program(Struct, frozen=True, kw_only=True):
    """What all the attempts of one experiment have in common."""

    payload: str
    """The file that holds the pickled trainable."""
    experiment: str = ""
    libraries: list[str] = []
    """Installed modules that the trainable is known to need."""
    own_package: str = ""
    """The trainable's package, which is never preloaded, even if it is installed."""
    follows_imports: bool = False
    """More trials will come, so a template imports each library while its first trial does."""
    reuses_processes: bool = False
    start_in_trial_folder: bool = False
    logs: tuple[str, str] = ("output.log", "output.log")
    checkpoint_frequency: int = 0
    asks_for_disk: bool = False
    """Checkpoints have a disk budget, so a trial must ask before it writes one."""
    books_memory: bool = False
    """Trials reserve host memory, so the agent measures how much other programs hold."""
    nodes: dict[str, dict[str, float]] = {}
    """The capacity of each node at the start, for `ray.nodes()` and its like."""
    bucket: BucketAccess | None = None
    """If the experiment is in one. Each node then has its own folder, which holds `payload`."""
    environment: dict[str, str] = {}
    secret: bytes | None = None
    """The certificate and key with which processes on different nodes authenticate."""
    set_up: list[str] = []
    """Modules whose `install()` every interpreter of this program runs first."""
    runs_commands: bool = False
    """The work is done by a trial's children, which do not wait when the trial does."""
    metrics: list[str] = []
    """The names that the experiment goes by, its objective first."""
    code: str = ""
    """The name of the archive beside `payload` that has the user's source code, if one does."""
    echo: bool = False
    """What processes print is sent to the driver, for its console."""
    has_terminal: bool = False
    """The driver has one, on which a debugger can prompt."""
    launch_folder: str
    argv: list[str]
    path: list[str]
    main_file: str | None
    main_module: str | None

    @property
    def archive(self) -> str:
        return self.code and os.path.join(os.path.dirname(self.payload), self.code)

    def adopt(self) -> None:
        """Make this interpreter look like the one that started the experiment."""
        sys.argv[:], sys.path[:] = self.argv, self.path
        main = pickling.TrialMain("__main__")
        if self.main_file:
            main.__file__ = self.main_file
        if self.main_module:
            main.__spec__ = ModuleSpec(self.main_module, None)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main
        tls.secret = self.secret
        for module in self.set_up:
            importlib.import_module(module).install()


def log_paths(program: Program, assignment: Assignment) -> list[str]:
    """Where standard output and standard error go."""
    role, names = assignment.role, program.logs
    if isinstance(role, AsWorker):
        names = (f"worker_{role.rank}.log",) * 2
    return [os.path.join(assignment.folder, name) for name in names]


def launch_setting(set_up: Sequence[str] = ()) -> dict[str, Any]:
    """The fields of a `Program` that describe this process."""
    main = sys.modules.get("__main__")
    file = getattr(main, "__file__", None)
    return {
        "launch_folder": os.getcwd(),
        "set_up": [*SET_UP, *set_up],
        "argv": list(sys.argv),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "main_file": os.path.abspath(file) if file and os.path.isfile(file) else None,
        "main_module": getattr(getattr(main, "__spec__", None), "name", None),
    }


def write_payload(
    value: Any, what: str, path: Path, pickler: type[pickling.Packer] = pickling.Packer
) -> list[str]:
    """Pickle a value once for all its processes, and return the modules that it refers to.

    Large arrays are stored raw after the pickle, so that trials can map them and share the memory.
    """
    buffers: list[memoryview] = []
    with path.open("wb") as file:
        packer = pickler(file, pickling.setting_aside(buffers, _SMALL_BUFFER))
        advice = "It goes to another process: create that object there instead."
        with pickling.blaming(value, what, advice):
            packer.dump_with_names(value)
        spans = []
        for buffer in buffers:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append((file.tell(), file.tell() + file.write(buffer)))
        index = file.tell()
        file.write(pickle.dumps(spans) + _OFFSET.pack(index))
    return [module for module in packer.modules if module]


def read_payload(path: str) -> Any:
    """Load what `write_payload` wrote. Its large arrays are mapped copy-on-write."""
    with open(path, "rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    (index,) = _OFFSET.unpack(view[-_OFFSET.size :])
    return pickling.unpack_as_main(view, [view[a:b] for a, b in pickle.loads(view[index:])])
