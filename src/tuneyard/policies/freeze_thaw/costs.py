"""Measuring what it costs to switch from one trial to another."""

import statistics
import time
from collections import deque
from enum import Enum, auto

from tuneyard.model.trial import Trial

_REMEMBERED = 15
_NEGLIGIBLE = 0.1
"""Seconds of a switch that count as nothing, so that a busy machine changes no choice."""
_SHORTEST_STEP = 0.02


class Switch(Enum):
    """To what kind of trial."""

    NEW = auto()
    PARKED = auto()
    STORED = auto()


class SwitchCosts:
    """Times each switch from the decision to the next result, and sets that against a plain step.

    So it counts all that there is: saving, suspending, starting a process and loading data.
    """

    def __init__(self) -> None:
        self._seconds = {kind: deque[tuple[float, float]](maxlen=_REMEMBERED) for kind in Switch}
        """Each with the steps that were taken in that time."""
        self._step_seconds = deque[float](maxlen=_REMEMBERED)
        self._began: dict[Trial, tuple[Switch | None, float]] = {}
        self._pauses: dict[Trial, float] = {}
        """When each trial was paused whose place has yet to be taken."""

    def in_steps(self, kind: Switch) -> float:
        # A stored trial starts a process as a new one does, and so costs as much until we know.
        is_unknown = kind is Switch.STORED and not self._seconds[kind]
        samples = self._seconds[Switch.NEW if is_unknown else kind]
        if not (samples and self._step_seconds):
            return 0.0
        step = statistics.median(self._step_seconds)
        lost = statistics.median(seconds - steps * step for seconds, steps in samples)
        return max(0.0, lost - _NEGLIGIBLE) / max(step, _SHORTEST_STEP)

    def going_on(self, trial: Trial) -> None:
        self._began[trial] = None, time.monotonic()

    def making_room(self, trial: Trial) -> None:
        self._pauses[trial] = time.monotonic()

    def left_idle(self) -> None:
        self._pauses.clear()

    def added(self, trial: Trial) -> None:
        """One that takes no other's place is not timed: it may wait for imports, or for a node."""
        if self._pauses:
            self._began[trial] = Switch.NEW, self._pauses.popitem()[1]

    def resumed(self, trial: Trial, kind: Switch, is_typical: bool) -> None:
        began = self._pauses.popitem()[1] if self._pauses else time.monotonic()
        if is_typical:
            self._began[trial] = kind, began

    def reported(self, trial: Trial, steps: float) -> None:
        if steps > 0 and (began := self._began.pop(trial, None)):
            kind, seconds = began[0], time.monotonic() - began[1]
            if kind:
                self._seconds[kind].append((seconds, steps))
            else:
                self._step_seconds.append(seconds / steps)

    def forget(self, trial: Trial) -> None:
        self._began.pop(trial, None)
        self._pauses.pop(trial, None)
