"""The user's program as a trial needs it: the trainable, and the setting it was started in."""

import importlib
import mmap
import os
import pickle
import struct
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from msgspec import Struct

from tuneyard.common import pickling
from tuneyard.transport import tls
from tuneyard.trial.messages import Assignment, AsWorker

_ALIGNMENT = 64
_SMALL_BUFFER = 1 << 16
_OFFSET = struct.Struct("!Q")

SET_UP: list[str] = []
"""What this process has installed that its trials need as well."""


class Program(Struct, frozen=True, kw_only=True):
    payload: str
    """The file that holds the pickled trainable."""
    experiment: str = ""
    libraries: list[str] = []
    """Installed modules that the trainable is known to need."""
    own_package: str = ""
    start_in_trial_folder: bool = False
    logs: tuple[str, str] = ("output.log", "output.log")
    checkpoint_frequency: int = 0
    asks_for_disk: bool = False
    """Checkpoints have a budget, so a trial needs leave to write one."""
    books_memory: bool = False
    environment: dict[str, str] = {}
    secret: bytes | None = None
    """The certificate and key by which processes on different nodes know each other."""
    set_up: list[str] = []
    """Modules whose `install()` every interpreter of this program runs first."""
    launch_folder: str
    argv: list[str]
    path: list[str]
    main_file: str | None
    main_module: str | None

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


def launch_setting() -> dict[str, Any]:
    """The fields of a `Program` that describe this process."""
    main = sys.modules.get("__main__")
    file = getattr(main, "__file__", None)
    return {
        "launch_folder": os.getcwd(),
        "set_up": list(SET_UP),
        "argv": list(sys.argv),
        "path": [os.path.abspath(entry) for entry in sys.path],
        "main_file": os.path.abspath(file) if file and os.path.isfile(file) else None,
        "main_module": getattr(getattr(main, "__spec__", None), "name", None),
    }


def write_payload(
    value: Any, what: str, path: Path, pickler: type[pickling.Packer] = pickling.Packer
) -> list[str]:
    """Pickle a value once for all its processes, and return the modules that it refers to.

    Large arrays follow the pickle as they are, so that trials map them and share their memory.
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
    with open(path, "rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    (index,) = _OFFSET.unpack(view[-_OFFSET.size :])
    return pickling.unpack_as_main(view, [view[a:b] for a, b in pickle.loads(view[index:])])
