"""The trials that ASHA has paused at its rungs, for when it promotes instead of stopping."""

import math
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Mapping

from tuneyard.common.state import Table
from tuneyard.model.trial import Trial
from tuneyard.policies.scheduler import Controller

Rung = tuple[int, int]
"""Its height, and its bracket."""


class Promotions:
    """Ranks the trials that wait at each rung, and resumes or stops them as results come in."""

    def __init__(self, waiting: Table[int, tuple[Rung, float]], reduction_factor: float) -> None:
        self._waiting = waiting
        self._reduction_factor = reduction_factor
        self._queues: defaultdict[Rung, list[tuple[float, int]]] = defaultdict(list)
        """Merit and trial number, the best last."""
        for number, (rung, merit) in waiting.items():
            insort(self._queues[rung], (merit, number))

    def __contains__(self, trial: Trial) -> bool:
        return trial.number in self._waiting

    def add(self, trial: Trial, rung: Rung, merit: float) -> None:
        self.remove(trial)
        self._waiting[trial.number] = rung, merit
        insort(self._queues[rung], (merit, trial.number))

    def remove(self, trial: Trial) -> None:
        if place := self._waiting.pop(trial.number, None):
            self._queues[place[0]].remove((place[1], trial.number))

    def review(
        self, controller: Controller, rung: Rung, ranked: list[float], total: int | None
    ) -> None:
        """Promote those in the rung's top part, and stop those that can never get there."""

        def beaten_by(entry: tuple[float, int]) -> int:
            return len(ranked) - bisect_right(ranked, entry[0])

        queue = self._queues[rung]
        while queue and beaten_by(queue[-1]) < self._places(len(ranked)):
            controller.resume_trial(self._take(controller, queue[-1]))
        while queue and total is not None and beaten_by(queue[0]) >= max(1, self._places(total)):
            controller.stop_trial(self._take(controller, queue[0]))

    def relieve(self, controller: Controller, resume_best: bool) -> None:
        """Unblock a stalled experiment: resume the best trial, or stop the worse half of a rung."""
        queues: Mapping[Rung, list[tuple[float, int]]] = {
            rung: queue for rung, queue in self._queues.items() if queue
        }
        if queues and resume_best:
            controller.resume_trial(self._take(controller, queues[max(queues)][-1]))
        elif queues:
            lowest = queues[min(queues)]
            for entry in lowest[: math.ceil(len(lowest) / 2)]:
                controller.stop_trial(self._take(controller, entry))

    def __len__(self) -> int:
        return len(self._waiting)

    def _places(self, entrants: int) -> int:
        return math.floor(entrants / self._reduction_factor + 1e-9)

    def _take(self, controller: Controller, entry: tuple[float, int]) -> Trial:
        trial = controller.get_trials()[entry[1]]
        self.remove(trial)
        return trial
