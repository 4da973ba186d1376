"""Telling trouble with storage, which is no trial's fault, from a trial's own errors."""

import contextlib
import errno
import os
import re
import tempfile

from tuneyard.common.errors import causes

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_BROKEN = (errno.EIO, errno.EROFS, errno.ESTALE)
"""These count only for the experiment's own storage. A trial's input files can cause them too."""

_WRITE_FAILURES = re.compile(
    # Libraries written in C++ or Rust give no error number, and some do not even give its text.
    r"No space left on device|Disk quota exceeded|Not enough free space"
    r"|PytorchStreamWriter failed writing|inline_container\.cc.*unexpected pos"  # torch.save
    r"|OSError: (problem writing element|\d+ requested and \d+ written)"  # numpy.save
    r"|database or disk is full"  # SQLite
    r"|Stream\.Write incomplete",  # XGBoost
    re.IGNORECASE,
)
_NOT_A_DISK = re.compile(r"</torch_|/dev/shm|shared memory|inotify", re.IGNORECASE)
"""These run out with the same error, and may do so for just one config, such as a large batch."""
_PROBE_SIZE = 1 << 16


def caused(error: BaseException, folder: str, saving: bool = False) -> bool:
    """Whether storage caused an error, however a library has wrapped it.

    `folder` is the process's own. `saving` says that the error came from writing a checkpoint.
    """
    for cause in causes(error):
        text = _text(cause)
        in_folder = saving or str(getattr(cause, "filename", "")).startswith(folder)
        if _NOT_A_DISK.search(text) and not in_folder:
            continue
        number = cause.errno if isinstance(cause, OSError) else None
        if number in _NO_SPACE or (number in _BROKEN and in_folder) or _WRITE_FAILURES.search(text):
            return True
    return probe(folder) is not None


def probe(folder: str) -> OSError | None:
    """The error, if any, that writing to `folder` or to the temporary directory gives now.

    This finds a full disk behind a failure that says nothing of it, such as a crash.
    """
    for directory, numbers in ((folder, _NO_SPACE + _BROKEN), (None, _NO_SPACE)):
        try:
            with tempfile.TemporaryFile(dir=directory) as file:
                file.write(os.urandom(_PROBE_SIZE))
                file.flush()
                os.fsync(file.fileno())  # NFS reports an exceeded quota no sooner.
        except OSError as error:
            if error.errno in numbers:
                return error
    return None


def _text(error: BaseException) -> str:
    with contextlib.suppress(Exception):  # A user's exception may have a broken __str__.
        notes = getattr(error, "__notes__", ())  # A service's or worker's traceback is there.
        return " ".join([f"{type(error).__name__}: {error}", *notes])
    return ""
