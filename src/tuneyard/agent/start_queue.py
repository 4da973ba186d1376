"""Attempts that wait to start because the agent's process may open no more files."""

import math
import socket
import time
from collections.abc import Callable, Collection

from tuneyard.agent.attempt import Attempt
from tuneyard.common.errors import TuneError
from tuneyard.system import open_files

STALL_TIMEOUT = 30.0
"""Seconds for which every process may wait for a queued attempt before that is an error."""

_FOR_TRIALS = 0.6
_FOR_WORKERS_AND_SERVICES = 0.75
"""The fractions of the limit that sockets may fill. The rest is for the driver and the user.

Workers and services get more, because trials that have filled their part may be waiting for them.
"""


class StartQueue:
    """Gives each attempt its socket to the agent, as soon as the limit on open files allows."""

    def __init__(
        self,
        start: Callable[[Attempt, socket.socket, socket.socket], None],
        is_blocked: Callable[[Attempt], bool],
    ) -> None:
        """`is_blocked` holds an attempt back for another reason, which soon passes."""
        self._start = start
        self._is_blocked = is_blocked
        self._limit = open_files.OpenFileLimit()
        self._queued: list[Attempt] = []
        self._stalled_since = math.inf
        self._has_warned = False

    def add(self, attempt: Attempt) -> None:
        self._queued.append(attempt)
        self._queued.sort(key=lambda each: each.is_trial)
        self.start_what_fits()

    def remove(self, attempt: Attempt) -> None:
        self._queued.remove(attempt)

    def start_what_fits(self) -> None:
        while self._is_due():
            fraction = _FOR_TRIALS if self._queued[0].is_trial else _FOR_WORKERS_AND_SERVICES
            if (pair := self._limit.socket_pair(fraction)) is None:
                return
            self._start(self._queued.pop(0), *pair)

    def check(self, attempts: Collection[Attempt]) -> str | None:
        """Warn, once, that the limit delays attempts. Raise if it would delay them for ever."""
        started = [attempt for attempt in attempts if attempt.channel] if self._queued else []
        # An attempt that is still being forked holds descriptors that it is about to free.
        limited = self._is_due() and all(attempt.tracker.pid for attempt in started)
        stalled = limited and all(attempt.awaits_driver or attempt.frozen for attempt in started)
        now = time.monotonic()
        self._stalled_since = min(self._stalled_since, now) if stalled else math.inf
        if not limited:
            return None
        cause = f"The hard limit of {open_files.limits()[1]:,} open files"
        way_out = "Raise it (see `ulimit -Hn`), or lower max_concurrent_trials or paused_memory."
        if now - self._stalled_since > STALL_TIMEOUT:
            raise TuneError(
                f"{cause} allows only {len(started)} processes, and they are all paused or waiting "
                f"for {len(self._queued)} more to start. {way_out} Then use Tuner.restore()."
            )
        if self._has_warned:
            return None
        self._has_warned = True
        return f"{cause} is too low for this many trials at once, so some start later. {way_out}"

    def close(self) -> None:
        self._limit.restore()

    def _is_due(self) -> bool:
        return bool(self._queued) and not self._is_blocked(self._queued[0])
