"""The learning curves that the search remembers, each cut down to a few points."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tuneyard.common.state import Table
from tuneyard.model.trial import Trial

RUNGS = 4
"""They divide the logarithm of time evenly, from a trial's first step to `max_t`."""

_RIVALS = 30


class Curve(NamedTuple):
    """A trial's best loss so far. A metric that is better high counts as its negative."""

    at_rungs: tuple[float, ...] = ()
    step: float = 0
    loss: float = math.inf
    due: float = 0
    """The step up to which it has been told to run."""
    misses: int = 0
    """How many of its latest results were NaN or infinite."""
    is_final: bool = False
    """It has ended by itself, at `max_t` or by diverging, so its loss would get no lower."""

    def extended(self, step: float, loss: float, progress: float) -> "Curve":
        """`progress` is the logarithm of time, scaled from 0 to 1."""
        misses = 0 if math.isfinite(loss) else self.misses + 1
        best = self.loss if misses else min(self.loss, loss)
        reached = min(RUNGS, math.floor(progress * RUNGS + 1e-9) + 1)
        at_rungs = (*self.at_rungs, *[best] * (reached - len(self.at_rungs)))
        return Curve(at_rungs, step, best, self.due, misses)


_EMPTY = Curve()


class Curves:
    """The curves by trial, the oldest first. The journal stores each as a plain tuple."""

    def __init__(self, table: Table[Trial, tuple[object, ...]]) -> None:
        self._table = table
        self._curves = {trial: Curve._make(row) for trial, row in table.items()}

    def __getitem__(self, trial: Trial) -> Curve:
        return self._curves.get(trial, _EMPTY)

    def __setitem__(self, trial: Trial, curve: Curve) -> None:
        self._curves[trial], self._table[trial] = curve, tuple(curve)

    def __iter__(self) -> Iterator[Trial]:
        return iter(self._curves)

    def forget(self, trial: Trial) -> None:
        if self._curves.pop(trial, None):
            del self._table[trial]

    def is_promising(self, trial: Trial) -> bool:
        """Whether it was in the best third at its last rung, of those that came there lately."""
        own = self[trial].at_rungs
        if not own:
            return True
        there = (each.at_rungs for each in reversed(self._curves.values()))
        rivals = [losses[len(own) - 1] for losses in there if len(losses) >= len(own)][:_RIVALS]
        return sum(loss < own[-1] for loss in rivals) < len(rivals) / 3

    def leader(self) -> Trial | None:
        """The best of those that have finished well, or still may."""

        def is_sound(trial: Trial) -> bool:
            has_finished = self[trial].is_final and not self[trial].misses
            return trial.status != Trial.ERROR and (has_finished or not trial.ending)

        return min(filter(is_sound, self), key=lambda trial: self[trial].loss, default=None)

    def leads(self, trial: Trial, leader: Trial | None) -> bool:
        """Whether it is the leader, or did better than that at the last rung that both reached."""
        pairs = (
            list(zip(self[trial].at_rungs, self[leader].at_rungs, strict=False)) if leader else []
        )
        return trial is leader or any(own < other for own, other in pairs[-1:])

    def least_useful(self, trials: list[Trial]) -> Trial:
        """The oldest in the worse half, so that both the best and the latest are remembered."""
        ranked = sorted(trials, key=lambda trial: self[trial].loss)
        return min(ranked[len(ranked) // 2 :], key=lambda trial: trial.number)
