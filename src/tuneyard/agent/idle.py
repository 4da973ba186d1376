"""With `reuse_actors`, the processes that have ended a trial and wait for another."""

import time

from tuneyard.agent.attempt import Attempt
from tuneyard.transport.selector import ChannelSelector

_PATIENCE = 2.0
"""Seconds for which one waits. Its share is no longer booked, although it may hold memory."""
_CLEANUP_GRACE = 30.0


class IdleProcesses:
    """Knows each process by the attempt that it ran last, until it is reused or has exited."""

    def __init__(self, selector: ChannelSelector) -> None:
        self._selector = selector
        self._waiting: dict[Attempt, float] = {}
        """Each with the time at which it is dismissed."""
        self._leaving: set[Attempt] = set()

    def __bool__(self) -> bool:
        return bool(self._waiting or self._leaving)

    def add(self, last: Attempt) -> None:
        last.deadline = time.monotonic() + _PATIENCE + _CLEANUP_GRACE
        self._waiting[last] = time.monotonic() + _PATIENCE

    def take(self, new: Attempt) -> Attempt | None:
        """One that suits the new attempt. If there is none, make room for a new process."""
        for last in self._waiting:
            is_alive = last.channel and not last.channel.ended
            if is_alive and last.tracker.share == new.tracker.share and new.can_reuse():
                del self._waiting[last]
                return last
        for index, last in enumerate(list(self._waiting)):
            if index == 0 or last.shares_card_with(new):
                self._dismiss(last)
        return None

    def blocks(self, new: Attempt) -> bool:
        """Whether a process that is on its way out may still hold memory on the attempt's cards."""
        return any(last.shares_card_with(new) for last in self._leaving)

    def dismiss_overdue(self, now: float) -> None:
        for last in [last for last, until in self._waiting.items() if now >= until]:
            self._dismiss(last)

    def exited(self, last: Attempt, code: int | None) -> str | None:
        """Returns a warning if it did not end well. Its trial is over, and so does not fail."""
        if was_waiting := last in self._waiting:
            self._dismiss(last)
        self._leaving.remove(last)
        if was_waiting or not code:
            return None
        how = "took too long" if time.monotonic() >= last.deadline else "failed"
        return f"The last cleanup of a reused process {how}. See {last.logs[-1]}."

    def _dismiss(self, last: Attempt) -> None:
        del self._waiting[last]
        self._leaving.add(last)
        if last.channel:
            self._selector.remove(last.channel)
