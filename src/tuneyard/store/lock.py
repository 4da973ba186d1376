"""One driver at a time for each experiment."""

import errno
import fcntl
import os
import socket
import struct
import threading
from pathlib import Path

from tuneyard.common.errors import StorageError
from tuneyard.common.notices import Notices
from tuneyard.common.text import printable

# POSIX locks work on NFS and are not inherited by forks, but they belong to the whole process:
# a second driver in this one would be let in, and would drop the lock by closing its file.
_locked: set[tuple[int, Path]] = set()
_guard = threading.Lock()
_FLOCK = struct.Struct("hhqqi4x")


class DriverLock:
    def __init__(self, folder: Path) -> None:
        path = folder.resolve() / "driver.lock"
        self._key = (os.getpid(), path)
        holder = f"process {os.getpid()} on {socket.gethostname()}"
        with _guard:
            if self._key in _locked:
                raise _in_use(folder, holder)
            self._file = open(path, "a+")  # noqa: SIM115
            try:
                self._lock(folder)
                self._file.truncate(0)
                print(holder, file=self._file, flush=True)
            except BaseException:
                self._file.close()
                raise
            _locked.add(self._key)

    def release(self) -> None:
        with _guard:
            self._file.close()
            _locked.discard(self._key)

    def _lock(self, folder: Path) -> None:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                self._file.seek(0)
                raise _in_use(folder, self._file.read(200).strip() or "another process") from None
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            Notices().warn_once("lock", f"{folder} has no file locks. Start only one driver on it.")


def is_held(folder: Path) -> bool:
    path = folder.resolve() / "driver.lock"
    with _guard:
        if (os.getpid(), path) in _locked:
            return True
        try:
            with open(path, "rb") as file:
                question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
                return bool(
                    _FLOCK.unpack(fcntl.fcntl(file, fcntl.F_GETLK, question))[0] != fcntl.F_UNLCK
                )
        except OSError:
            return False


def _in_use(folder: Path, holder: str) -> StorageError:
    return StorageError(
        f"The experiment {folder} is already being run by {printable(holder)}. "
        "Wait for it to end, or choose another RunConfig(name=...)."
    )
