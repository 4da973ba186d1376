"""What the model expects of each trial and of new configs, given the curves so far."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tuneyard.common.nested import Config
from tuneyard.model.trial import Trial
from tuneyard.policies.freeze_thaw.curves import RUNGS, Curve
from tuneyard.policies.freeze_thaw.features import Features
from tuneyard.policies.freeze_thaw.model import CurveModel, Observation
from tuneyard.search.space import draw_config

_CANDIDATES = 10
"""Few, since a model of so few curves is a poor guide, and a thorough search of it gets trapped."""


class Outlook:
    """One fit of the model. A gain is the logarithm of an expected improvement on the best loss."""

    def __init__(
        self,
        curves: Mapping[Trial, Curve],
        progress: Callable[[float], float],
        features: Features,
        kernel: Sequence[float],
        rng: random.Random,
    ) -> None:
        self._features = features
        self._rows = {trial: row for row, trial in enumerate(curves)}
        self._configs = features.of_trials(list(curves))
        points = [
            Observation(row, time, loss)
            for row, curve in enumerate(curves.values())
            for time, loss in dict(_points(curve, progress)).items()
        ]
        self._model = CurveModel(self._configs, points, kernel, rng)
        self.kernel = self._model.parameters
        # A margin that varies favours now the safe trials and now the uncertain ones.
        self._margin = 10 ** rng.uniform(-2, 0)
        typical = features.sample[rng.sample(range(len(features.sample)), _CANDIDATES)]
        forecast = self._model.forecast(typical)
        self._gains: list[float] = forecast.expected_improvement(self._margin).tolist()
        self._chances: list[float] = forecast.chance_to_improve().tolist()

    def gain(self, trial: Trial | None) -> float:
        """None stands for a new trial."""
        if trial is None:
            return max(self._gains[len(self._rows) :])
        return self._gains[self._rows[trial]] if trial in self._rows else -math.inf

    def chance(self, trial: Trial) -> float:
        """That it would end better than the best so far."""
        return self._chances[self._rows[trial]] if trial in self._rows else 0.0

    def propose(self, space: Config, rng: random.Random) -> Config:
        """The best of a few random configs. One that has been tried comes last."""
        configs = [draw_config(space, rng) for _ in range(_CANDIDATES)]
        vectors = self._features.of(configs)
        gains = self._model.forecast(vectors).expected_improvement(self._margin)[-len(configs) :]
        is_new = ~(vectors[:, None] == self._configs).all(axis=2).any(axis=1)
        return configs[int(np.lexsort((gains, is_new))[-1])]


def _points(curve: Curve, progress: Callable[[float], float]) -> Iterator[tuple[float, float]]:
    yield from ((rung / RUNGS, loss) for rung, loss in enumerate(curve.at_rungs))
    if curve.step:
        yield max(0, progress(curve.step)), curve.loss
    if curve.is_final:
        yield 1.0, curve.loss
