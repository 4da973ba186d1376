"""The model of BOHB (Falkner et al., 2018), on Optuna's multivariate TPE."""

import math
import random
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial

from tuneyard.common.errors import check_count, did_you_mean
from tuneyard.common.nested import DEFAULT_METRIC, Config, Metrics, merit, number
from tuneyard.common.state import Table
from tuneyard.search.optuna_search import quiet
from tuneyard.search.optuna_space import OptunaSpace
from tuneyard.search.searcher import Searcher
from tuneyard.search.space import variables
from tuneyard.search.variants import check_points

_DEFAULTS: dict[str, Any] = {
    "min_points_in_model": None,
    "num_samples": 64,
    "random_fraction": 1 / 3,
}


class TuneBOHB(Searcher):
    """Models the results of the highest HyperBand rung that has enough of them.

    `bohb_config` may set `min_points_in_model` (the number of hyperparameters plus 2),
    `num_samples` (64 candidates for each suggestion) and `random_fraction` (a third).
    """

    _saved = ("_seed", "_suggested", "_asked", "_results")

    def __init__(
        self,
        space: Config | None = None,
        bohb_config: dict[str, Any] | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Config] | None = None,
        seed: int | None = None,
        max_concurrent: int = 0,
    ) -> None:
        super().__init__(metric, mode)
        check_count("max_concurrent", max_concurrent, 0)
        if not isinstance(space, dict | None):
            raise TypeError(
                "TuneBOHB takes a dict of distributions such as tune.uniform, not a ConfigSpace."
            )
        for key in (bohb_config or {}).keys() - _DEFAULTS.keys():
            raise ValueError(
                f"bohb_config has no {key!r} here, where the model is Optuna's. It takes "
                f"{list(_DEFAULTS)}.{did_you_mean(key, _DEFAULTS)}"
            )
        self.max_concurrent = max_concurrent
        self._options = _DEFAULTS | (bohb_config or {})
        self._own_space = space
        self._space = OptunaSpace(space or {})
        self._points = check_points(points_to_evaluate)
        self._seed = random.getrandbits(64) if seed is None else seed
        self._suggested = 0
        self._asked: Table[str, tuple[dict[str, Any], dict[str, Any]]] = Table()
        """The parameters and distributions of the trials that have not finished."""
        self._results: Table[tuple[float, str], FrozenTrial] = Table()
        self._studies: dict[float, optuna.Study] = {}
        self._counts: Counter[float] = Counter()

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        self._metric = self._metric or DEFAULT_METRIC
        if self._mode is None:
            raise ValueError(
                "TuneBOHB needs a metric and a mode. Give them to it or to TuneConfig."
            )
        if self._own_space and variables(config):
            raise ValueError("Keep distributions in one place: TuneBOHB(space=...) or param_space.")
        self._space = OptunaSpace(self._own_space or config)
        if not self._space.distributions:
            raise ValueError("TuneBOHB has nothing to search. Put distributions in param_space.")
        for point in self._points:
            self._space.parameters(point)
        return True

    def suggest(self, trial_id: str) -> Config:
        rng = random.Random(f"{self._seed}/{self._suggested}")
        enough = self._options["min_points_in_model"] or len(self._space.distributions) + 2
        budget = max((b for b, count in self._counts.items() if count >= enough), default=None)
        given = self._suggested < len(self._points)
        if given or budget is None or rng.random() < self._options["random_fraction"]:
            study = _new_study()
            study.sampler = optuna.samplers.RandomSampler(rng.getrandbits(32))
        else:
            study = self._study(budget)
            study.sampler = self._model(rng.getrandbits(32))
        if given:
            study.enqueue_trial(self._space.parameters(self._points[self._suggested]))
        trial = study.ask()
        config = self._space.sample(trial)
        self._asked[trial_id] = trial.params, trial.distributions
        self._suggested += 1
        # `on_rung` adds this trial's results later. TPE would count an open trial as a bad result.
        with quiet():
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return config

    def on_rung(self, trial_id: str, budget: float, result: Metrics) -> None:
        value = number(result.get(self._metric))
        if value is None or trial_id not in self._asked or (budget, trial_id) in self._results:
            return
        params, distributions = self._asked[trial_id]
        known = optuna.trial.create_trial(
            params=params, distributions=distributions, value=merit(value, self._mode)
        )
        self._results[budget, trial_id] = known
        self._counts[budget] += 1
        if budget in self._studies:
            self._studies[budget].add_trial(known)

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        # Under a scheduler with no rungs, final results are all that there is to go by.
        if result and not error and self._counts.keys() <= {-math.inf}:
            self.on_rung(trial_id, -math.inf, result)
        if not error:
            self._asked.pop(trial_id, None)

    def get_state(self) -> Any:
        return {name: getattr(self, name) for name in self._saved}

    def set_state(self, state: Any) -> None:
        vars(self).update(state, _studies={})
        self._counts = Counter(budget for budget, _ in self._results)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_studies": {}}

    def _arguments(self) -> dict[str, Any]:
        return {
            "space": self._own_space,
            "bohb_config": self._options,
            "points_to_evaluate": self._points,
        }

    def _forget_trial(self, trial_id: str) -> None:
        for key in [key for key in self._results if key[1] == trial_id]:
            del self._results[key]
        self._studies, self._counts = {}, Counter(budget for budget, _ in self._results)

    def _study(self, budget: float) -> optuna.Study:
        if budget not in self._studies:
            study = self._studies[budget] = _new_study()
            study.add_trials(known for (at, _), known in self._results.items() if at == budget)
        return self._studies[budget]

    def _model(self, seed: int) -> optuna.samplers.TPESampler:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            return optuna.samplers.TPESampler(
                n_startup_trials=0,
                n_ei_candidates=self._options["num_samples"],
                multivariate=True,
                group=True,
                seed=seed,
            )


def _new_study() -> optuna.Study:
    with quiet():
        return optuna.create_study(direction="maximize")
