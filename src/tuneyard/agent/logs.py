"""Following trials' logs and limiting their size. Trials write to the files themselves."""

import contextlib
import os
import time
from pathlib import Path

MAX_SIZE = 10_000_000

_BURST = 64_000
_BYTES_PER_SECOND = 8_000


class LogFollower:
    """Reads the lines that are added to a log, at a bounded cost however many there are."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = _size(path)
        self._allowed: float = _BURST
        self._read_at = time.monotonic()

    def read(self, is_last: bool = False) -> tuple[bytes, int]:
        """The new lines, and how many bytes before them have been passed over."""
        size, now = _size(self._path), time.monotonic()
        if size < self._offset:  # It has been rotated.
            self._offset = 0
        if size == self._offset:
            return b"", 0
        self._allowed = min(_BURST, self._allowed + (now - self._read_at) * _BYTES_PER_SECOND)
        self._read_at, allowed = now, int(self._allowed) + is_last * _BYTES_PER_SECOND
        if allowed < min(size - self._offset, _BYTES_PER_SECOND):
            return b"", 0
        start = max(self._offset, size - allowed)
        data = _read(self._path, start, size - start)
        if start > self._offset:  # Begin with a whole line.
            cut = data.find(b"\n") + 1
            start, data = start + cut, data[cut:]
        lines = data if is_last else data[: data.rfind(b"\n") + 1]
        # Of a progress bar that is still being drawn, only the newest frame is worth keeping.
        used = max(len(lines), data.rfind(b"\r", 0, -1))
        skipped, self._offset = start - self._offset, start + used
        self._allowed -= used
        return lines, skipped


def rotate(path: str) -> None:
    """If a log is too large, move its end to `NAME.1` and empty it. The writer is unaffected."""
    with contextlib.suppress(OSError):
        if os.stat(path).st_size > MAX_SIZE:
            kept = tail(path, MAX_SIZE)
            os.truncate(path, 0)
            Path(f"{path}.1").write_bytes(kept)


def tail(path: str, size: int) -> bytes:
    """The last `size` bytes of a file, or nothing if it cannot be read."""
    return _read(path, max(0, _size(path) - size), size)


def last_words(path: str) -> str:
    """The end of a dead process's log, and all of what `faulthandler` wrote as it crashed.

    That begins with the Python stack, and goes on for pages about C frames and loaded modules.
    """
    text = tail(path, _BURST).decode(errors="replace")
    crash = text.rfind("Fatal Python error:")
    return text[max(0, (len(text) if crash < 0 else crash) - 4000) :]


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


def _read(path: str, start: int, size: int) -> bytes:
    try:
        with open(path, "rb") as log:
            log.seek(start)
            return log.read(size)
    except OSError:
        return b""
