"""Model-based search, by Optuna."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optuna
from optuna.trial import FrozenTrial, TrialState

from tuneyard.common.errors import check_type
from tuneyard.common.nested import DEFAULT_METRIC, Config, Metrics, merge, number
from tuneyard.common.state import Table
from tuneyard.search.optuna_space import OptunaSpace, unflatten
from tuneyard.search.searcher import Searcher, as_list
from tuneyard.search.space import variables
from tuneyard.search.variants import check_points

DefineByRun = Callable[[optuna.Trial], Config | None]


class OptunaSearch(Searcher):
    """Asks an Optuna study for each config.

    The space is the experiment's `param_space`, or else `space`: a dict of our distributions or
    Optuna's, or a function that calls `trial.suggest_*` and may return a dict of constants.
    Lists for `metric` and `mode` make the study multi-objective.
    """

    _saved = (
        "_sampler",
        "_history",
        "_study_attrs",
        "_numbers",
        "_failed",
        "_primed",
        "_exhausted",
        "_points_used",
    )

    def __init__(
        self,
        space: Config | DefineByRun | None = None,
        metric: str | list[str] | None = None,
        mode: str | list[str] | None = None,
        points_to_evaluate: Sequence[Config] | None = None,
        sampler: optuna.samplers.BaseSampler | None = None,
        study_name: str | None = None,
        storage: optuna.storages.BaseStorage | str | None = None,
        seed: int | None = None,
        evaluated_rewards: Sequence[Any] | None = None,
    ) -> None:
        super().__init__(metric, mode)
        check_type("sampler", sampler, optuna.samplers.BaseSampler)
        if sampler is not None and seed is not None:
            raise ValueError("seed applies to the default sampler. Seed your own sampler instead.")
        if not (space is None or isinstance(space, dict) or callable(space)):
            raise TypeError(f"space must be a dict or a function of a trial, not {space!r}.")
        self._points = check_points(points_to_evaluate)
        self._rewards = list(evaluated_rewards or ())
        if self._rewards and len(self._rewards) != len(self._points):
            raise ValueError("evaluated_rewards needs one entry for each of points_to_evaluate.")
        self._has_own_space = bool(space)
        self._space = OptunaSpace(space) if isinstance(space, dict) else space
        self._sampler = sampler or optuna.samplers.TPESampler(seed=seed)
        self._study_name = study_name or "optuna"
        self._storage = storage
        self._study: optuna.Study | None = None
        self._history: Table[int, FrozenTrial] = Table()
        self._study_attrs: Table[str, Any] = Table()
        """What samplers keep in the study itself, such as QMC's place in its sequence."""
        self._memory: optuna.storages.InMemoryStorage | None = None
        self._numbers: dict[str, int] = {}
        self._asked: dict[str, optuna.Trial] = {}
        self._failed: Table[str, int] = Table()
        self._primed = self._exhausted = False
        self._points_used = 0

    @property
    def study(self) -> optuna.Study:
        """The Optuna study, for its plots and its Pareto front."""
        if self._study is None:
            self._study = self._open_study()
        return self._study

    _ot_study = study

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        self._metric = self._metric or DEFAULT_METRIC
        if len(as_list(self._mode)) != len(as_list(self._metric)):
            raise ValueError(
                f"{type(self).__name__} needs a mode for each metric. Give metric and mode to it "
                "or to TuneConfig."
            )
        if not self._has_own_space:
            self._space = OptunaSpace(config)
            if not self._space.distributions:
                raise ValueError(
                    f"{type(self).__name__} has nothing to search. Put a distribution such as "
                    "tune.uniform in param_space."
                )
        elif variables(config):
            raise ValueError(
                f"Both {type(self).__name__}(space=...) and param_space hold distributions. "
                "Keep them in one place; param_space may still hold constants."
            )
        for point in self._points:
            self._parameters(point)
        return True

    def suggest(self, trial_id: str) -> Config | str:
        if self._exhausted:
            return Searcher.FINISHED
        self._prime()
        if not self._rewards and self._points_used < len(self._points):
            self.study.enqueue_trial(self._parameters(self._points[self._points_used]))
            self._points_used += 1
        trial = self._asked[trial_id] = self.study.ask()
        config = self._sample(trial)
        self._numbers[trial_id] = trial.number
        self._history[trial.number] = copy.copy(self.study.get_trials(deepcopy=False)[trial.number])
        self._note_study_attrs()
        return config

    def on_trial_result(self, trial_id: str, result: Metrics) -> None:
        trial = self._asked.get(trial_id)
        if trial and isinstance(self._metric, str):
            value, step = number(result.get(self._metric)), number(result.get("training_iteration"))
            if value is not None and step is not None:
                trial.report(value, int(step))

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        self._asked.pop(trial_id, None)
        reported = [number((result or {}).get(metric)) for metric in as_list(self._metric)]
        values = [value for value in reported if value is not None and not math.isnan(value)]
        scored = not error and len(values) == len(reported)
        if (asked := self._numbers.pop(trial_id, None)) is not None:
            self._tell(asked, values if scored else None)
            if error:
                self._failed[trial_id] = asked
        elif scored and trial_id in self._failed:  # A restore has given it another chance.
            failed = self._history[self._failed.pop(trial_id)]
            self._add(
                optuna.trial.create_trial(
                    params=failed.params, distributions=failed.distributions, values=values
                )
            )

    def add_evaluated_point(self, parameters: Config, value: float | Sequence[float]) -> None:
        """Teach the study a result that was found elsewhere."""
        if not isinstance(self._space, OptunaSpace):
            raise TypeError("Known results need a space that is a dict, not a function.")
        known = self._space.parameters(parameters)
        trial = optuna.trial.create_trial(
            params=known,
            distributions={name: self._space.distributions[name] for name in known},
            values=as_list(value),
        )
        self._add(trial)

    def get_state(self) -> Any:
        return {name: getattr(self, name) for name in self._saved}

    def set_state(self, state: Any) -> None:
        vars(self).update(state, _study=None, _asked={})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_study": None, "_memory": None, "_asked": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_study_attrs": Table(), **state})  # Format 1 did not have it.

    def _arguments(self) -> dict[str, Any]:
        space = self._space.as_given() if isinstance(self._space, OptunaSpace) else self._space
        return {
            "space": space if self._has_own_space else None,
            "points_to_evaluate": self._points,
            "seed": None,  # The sampler has it.
            "evaluated_rewards": self._rewards,
        }

    def _add(self, trial: FrozenTrial) -> None:
        self.study.add_trial(trial)
        self._history[len(self.study.get_trials(deepcopy=False)) - 1] = trial

    def _tell(self, asked: int, values: list[float] | None) -> None:
        state = TrialState.FAIL if values is None else TrialState.COMPLETE
        # A sampler calls stop() once it has tried everything, which raises outside optimize().
        self.study.stop = functools.partial(setattr, self, "_exhausted", True)  # type: ignore[method-assign]
        with quiet():
            self._history[asked] = self.study.tell(asked, values, state, skip_if_finished=True)

    def _open_study(self) -> optuna.Study:
        self._memory = None if self._storage else optuna.storages.InMemoryStorage()
        with quiet():
            study = optuna.create_study(
                storage=self._storage or self._memory,
                sampler=self._sampler,
                study_name=self._study_name,
                directions=[
                    "minimize" if mode == "min" else "maximize" for mode in as_list(self._mode)
                ],
                load_if_exists=True,
            )
        # A storage of the user's has kept its own trials. Otherwise they come from our history.
        present = len(study.get_trials(deepcopy=False))
        study.add_trials(trial for asked, trial in self._history.items() if asked >= present)
        if self._memory:
            study_id = self._memory.get_study_id_from_name(self._study_name)
            for key, value in self._study_attrs.items():
                self._memory.set_study_system_attr(study_id, key, value)
        return study

    def _note_study_attrs(self) -> None:
        if self._memory:
            study_id = self._memory.get_study_id_from_name(self._study_name)
            for key, value in self._memory.get_study_system_attrs(study_id).items():
                if self._study_attrs.get(key) != value:
                    self._study_attrs[key] = value

    def _prime(self) -> None:
        if not self._primed:
            self._primed = True
            for point, reward in zip(self._points, self._rewards, strict=False):
                self.add_evaluated_point(point, reward)

    def _parameters(self, point: Config) -> dict[str, Any]:
        return self._space.parameters(point) if isinstance(self._space, OptunaSpace) else point

    def _sample(self, trial: optuna.Trial) -> Config:
        if isinstance(self._space, OptunaSpace):
            return self._space.sample(trial)
        if self._space is None:
            raise ValueError("OptunaSearch has no space: give it one, or hand it to a Tuner.")
        constants = self._space(trial)
        if not isinstance(constants, dict | None):
            raise TypeError(f"A space function may return a dict or None, not {constants!r}.")
        return merge(unflatten(trial.params), constants or {})


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Optuna logs each trial and study, which our own progress output already covers."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(max(level, optuna.logging.WARNING))
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)
