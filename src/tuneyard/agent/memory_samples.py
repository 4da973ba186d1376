"""What an agent tells the driver about memory: each trial's use, and that of other programs."""

import time
from collections.abc import Collection

from tuneyard.agent.attempt import Attempt
from tuneyard.agent.messages import ExternalMemory, FromAgent, MemorySample
from tuneyard.agent.monitor import Monitor
from tuneyard.core.resources import Share

FIRST_SAMPLE_DELAY = 0.5
_INTERVAL = 2.0
_PARKED_INTERVAL = 30.0
"""There may be hundreds of parked processes, and they hardly change."""


class MemorySampler:
    """Samples each attempt when it is due, and notices changes in the node's external memory."""

    def __init__(
        self,
        node: str,
        monitor: Monitor,
        attempts: Collection[Attempt],
        with_processes: Collection[Attempt],
    ) -> None:
        """Both collections are live views of the agent's. The second includes idle processes."""
        self._monitor = monitor
        self._attempts = attempts
        self._with_processes = with_processes
        self._external = Share(node)

    def sample(self, now: float) -> list[FromAgent]:
        news: list[FromAgent] = []
        for attempt in self._attempts:
            if attempt.tracker.measured:
                self._monitor.sample(attempt.tracker)
            if now >= attempt.next_sample and attempt.is_trial:
                attempt.next_sample = now + (_PARKED_INTERVAL if attempt.is_parked else _INTERVAL)
                news.append(MemorySample(*attempt.id, self._monitor.memory_use(attempt.tracker)))
        return news + self.check_external()

    def check_external(self) -> list[FromAgent]:
        external = self._monitor.external(each.tracker for each in self._with_processes)
        if external == self._external:
            return []
        self._external = external
        return [ExternalMemory(external)]

    def set_parked(self, attempt: Attempt, is_parked: bool) -> None:
        """Either way, its next sample comes as soon as a running attempt's would."""
        attempt.is_parked = is_parked
        attempt.next_sample = min(attempt.next_sample, time.monotonic() + _INTERVAL)
