"""A Gaussian process over config and time, which forecasts each trial's loss at `max_t`."""

import contextlib
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import sklearn
from scipy.special import ndtr
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Kernel, Matern
from threadpoolctl import ThreadpoolController

from tuneyard.policies.freeze_thaw.features import Vectors

_PRIOR = (1.0, 0.5, 0.3, 1.0, 0.5, 0.5, 0.01)
"""The medians of the kernel's weights, in the order in which `_CurveKernel` unpacks them."""
_STEP_SIZE = 0.5
_THREADS = ThreadpoolController()


class Observation(NamedTuple):
    """One point of a curve. Time is on a logarithmic scale, from 0 to 1 at `max_t`."""

    trial: int
    time: float
    loss: float


class Forecast(NamedTuple):
    """Of the loss at `max_t`, in standard deviations above the best loss that has been seen."""

    mean: Vectors
    std: Vectors

    def expected_improvement(self, margin: float) -> Vectors:
        """Its logarithm, for an improvement by more than `margin`."""
        z = np.maximum((-margin - self.mean) / self.std, -30)
        density = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
        return np.log(self.std * (z * ndtr(z) + density) + 1e-300)  # type: ignore[no-any-return]

    def chance_to_improve(self) -> Vectors:
        return ndtr(-self.mean / self.std)  # type: ignore[no-any-return]


class CurveModel:
    """Fitted to the curves of the trials whose configs are the rows of `configs`.

    So few points cannot settle the kernel's parameters, and the likeliest ones are overconfident.
    So they are sampled instead: each model takes one Metropolis step from those of the last.
    """

    def __init__(
        self,
        configs: Vectors,
        points: Sequence[Observation],
        parameters: Sequence[float],
        rng: random.Random,
    ) -> None:
        """`parameters` are logarithms, relative to the prior's medians."""
        self._configs = configs
        seen = np.array(points)
        self._inputs, self._losses = seen[:, :2], _standardised(seen[:, 2])
        count = len(_PRIOR) + configs.shape[1]
        last = list(parameters) if len(parameters) == count else [0.0] * count
        moved = [each + (rng.random() < 3 / count) * rng.gauss(0, _STEP_SIZE) for each in last]
        (old, old_score), (new, new_score) = self._fit(last), self._fit(moved)
        is_accepted = new_score - old_score > -rng.expovariate(1)
        self.parameters: list[float] = moved if is_accepted else last
        self._process = new if is_accepted else old

    def forecast(self, new_configs: Vectors) -> Forecast:
        """For the known trials, and then for a new trial with each of these configs."""
        configs = np.vstack([self._configs, new_configs])
        self._process.kernel_ = _CurveKernel(configs, self.parameters)
        at_the_end = np.column_stack([np.arange(len(configs)), np.ones(len(configs))])
        with _cheaply():
            mean, std = self._process.predict(at_the_end, return_std=True)
        return Forecast(mean - self._losses.min(), np.maximum(std, 1e-6))

    def _fit(self, parameters: list[float]) -> tuple[Any, float]:
        process = _Regressor(
            _CurveKernel(self._configs, parameters),
            alpha=1e-6 + _PRIOR[-1] * math.exp(parameters[len(_PRIOR) - 1]),
            optimizer=None,
        )
        with _cheaply():
            process.fit(self._inputs, self._losses)
        log_prior = -sum(each**2 for each in parameters) / 2
        log_likelihood = -self._losses @ process.alpha_ / 2 - np.log(process.L_.diagonal()).sum()
        return process, log_likelihood + log_prior


class _Regressor(GaussianProcessRegressor):  # type: ignore[misc]
    """Its `fit` factors the kernel once, and not again for a likelihood that follows from that."""

    def log_marginal_likelihood(self, *_: Any, **__: Any) -> float:
        return math.nan


class _CurveKernel(Kernel):  # type: ignore[misc]
    """A curve is the sum of three: one for all trials, one for similar configs, and its own.

    The last two each have a level, whose effect grows with time, and a random walk. An input is a
    trial's row in `configs`, and a time.
    """

    def __init__(self, configs: Vectors, parameters: Sequence[float]) -> None:
        self.configs, self.parameters = configs, parameters
        weights = _PRIOR * np.exp(parameters[: len(_PRIOR)])
        self._shared, similar, own, self._growth, similar_walk, own_walk, _ = weights
        lengths = 0.6 * math.sqrt(configs.shape[1] / 2) * np.exp(parameters[len(_PRIOR) :])
        # Between each pair of trials.
        alike, same = similar * Matern(nu=1.5)(configs / lengths), own * np.eye(len(configs))
        self._levels = alike + same
        self._walks = self._shared + similar_walk * alike + own_walk * same

    def __call__(self, X: Vectors, Y: Vectors | None = None, eval_gradient: bool = False) -> Any:
        (i, s), (j, t) = _rows_and_times(X), _rows_and_times(X if Y is None else Y)
        # In place, since at this size a new array costs more than the arithmetic.
        total = self._walks[:, j][i]
        total *= np.minimum.outer(s, t)
        total += (self._levels[:, j] * self._effect(t))[i] * self._effect(s)[:, None]
        total += np.outer(self._shared * s, t)
        total += self._shared
        return total

    def diag(self, X: Vectors) -> Any:
        i, s = _rows_and_times(X)
        levels, walks = self._levels[i, i], self._walks[i, i]
        return walks * s + levels * self._effect(s) ** 2 + self._shared * (s * s + 1)

    def is_stationary(self) -> bool:
        return False

    def __sklearn_clone__(self) -> "_CurveKernel":
        return self

    def _effect(self, times: Vectors) -> Any:
        """Of a level, at these times."""
        return (1 + self._growth * times) / (1 + self._growth / 2)


@contextlib.contextmanager
def _cheaply() -> Iterator[None]:
    """On one thread, since the other CPUs belong to the trials, and without checks of the input."""
    unchecked = sklearn.config_context(assume_finite=True, skip_parameter_validation=True)
    with _THREADS.limit(limits=1), unchecked:
        yield


def _rows_and_times(inputs: Vectors) -> tuple[Any, Vectors]:
    return inputs[:, 0].astype(int), inputs[:, 1].copy()


def _standardised(losses: Vectors) -> Vectors:
    """How bad the bad ones are does not matter, and would swamp the differences among the good."""
    finite = losses[np.isfinite(losses)].clip(-1e100, 1e100)
    if not finite.size:
        return np.zeros_like(losses)
    best, good, bad, worst = np.quantile(finite, [0, 0.3, 0.7, 1])
    limits = (min(bad, best + 3 * abs(good)), bad, worst, best + 1)
    clipped = losses.clip(best, next((limit for limit in limits if limit > best), best))
    # A first small step away from chance says much, and the power makes it count for more.
    warped = -((clipped.max() - clipped) ** 0.6)
    return (warped - warped.mean()) / (warped.std() or 1)  # type: ignore[no-any-return]
