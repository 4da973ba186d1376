"""Ctrl-C and TERM, turned into a request that the loop takes up when it is ready."""

import signal
import threading
from types import FrameType
from typing import Any, Self

GRACE = {signal.SIGINT: 2.0, signal.SIGTERM: 20.0}
"""Seconds that trials get to reach a checkpoint. Batch systems tend to follow TERM after 30."""

_DEFAULTS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}


class Interrupts:
    """Catches Ctrl-C and TERM during a run, unless the user's program handles them itself."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._taken: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number, default in _DEFAULTS.items():
                if signal.getsignal(number) == default:
                    self._taken[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._taken.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received is None:
            self.received = signal.Signals(number)
        elif number == signal.SIGINT:  # A batch system may send TERM twice, which means no more.
            raise KeyboardInterrupt
