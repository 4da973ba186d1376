"""Limiting the size of trials' logs. Trials write to the files themselves."""

import contextlib
import os
from pathlib import Path

MAX_SIZE = 10_000_000


def rotate(path: str) -> None:
    """If a log is too large, move its end to `NAME.1` and empty it. The writer is unaffected."""
    with contextlib.suppress(OSError):
        if os.stat(path).st_size > MAX_SIZE:
            kept = tail(path, MAX_SIZE)
            os.truncate(path, 0)
            Path(f"{path}.1").write_bytes(kept)


def tail(path: str, size: int) -> bytes:
    """The last `size` bytes of a file, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - size))
            return log.read(size)
    except OSError:
        return b""
