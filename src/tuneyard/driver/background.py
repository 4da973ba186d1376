"""Keeping the loop turning while the user's code runs, so that it delays no recall."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tuneyard.driver.loop import Loop

_SLOW = 0.05
"""Seconds after which a call counts as slow."""
_PACE = 0.01


class BackgroundTurns:
    """Use as `with background:` around a call that may be slow and does not touch the core.

    The driver's own thread holds `lock` at all other times. If the call does last, a second thread
    takes the lock and turns the loop. It leaves trials and journal alone, so the user's code sees
    nothing change under it, and stays on the thread that called `fit()`.
    """

    def __init__(self, loop: Loop) -> None:
        self.lock = threading.RLock()
        self._loop = loop
        self._owner = threading.current_thread()
        self._depth = 0
        self._slow_at = math.inf
        self._error: BaseException | None = None
        self._wake = threading.Event()
        self._stopping = False

    @contextmanager
    def running(self) -> Iterator[None]:
        self.lock.acquire()
        thread = threading.Thread(target=self._turn_when_needed, name="tuneyard", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._wake.set()
            thread.join()
            with suppress(RuntimeError):  # A second Ctrl-C may have come before it was taken back.
                self.lock.release()

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._slow_at = time.monotonic() + _SLOW
            self.lock.release()

    def __exit__(self, *exception: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._slow_at = math.inf
            self.lock.acquire()
            if self._error:
                raise self._error

    @contextmanager
    def waiting(self) -> Iterator[bool]:
        """Around a wait for the loop. It gives True if that holds up the driver's own thread."""
        if threading.current_thread() is not self._owner:
            yield False
            return
        with self:
            self._slow_at = 0
            self._wake.set()
            yield True

    def _turn_when_needed(self) -> None:
        while not self._stopping:
            is_slow = time.monotonic() >= self._slow_at
            if is_slow and self.lock.acquire(blocking=False):
                try:
                    self._loop.turn(0)
                except BaseException as error:
                    self._error = error
                    self._loop.service_requests.close()
                    return
                finally:
                    self.lock.release()
            if self._wake.wait(_PACE if is_slow else _SLOW):
                self._wake.clear()
