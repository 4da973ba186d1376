"""Trials' output. It goes straight to their files, so all there is to do is to bound it."""

import contextlib
import os
from pathlib import Path

MAX_SIZE = 10_000_000


def rotate(path: str) -> None:
    """Move the end of an overgrown log to `NAME.1`, and let the writer carry on from empty."""
    with contextlib.suppress(OSError):
        if os.stat(path).st_size > MAX_SIZE:
            kept = tail(path, MAX_SIZE)
            os.truncate(path, 0)
            Path(f"{path}.1").write_bytes(kept)


def tail(path: str, size: int) -> bytes:
    try:
        with open(path, "rb") as log:
            log.seek(max(0, os.fstat(log.fileno()).st_size - size))
            return log.read(size)
    except OSError:
        return b""
