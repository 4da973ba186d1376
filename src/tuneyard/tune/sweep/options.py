"""The options that `tuneyard sweep` and the Hydra sweeper share, and the `Tuner` that they make."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from tuneyard import tune
from tuneyard.common.errors import check_count, check_mode, did_you_mean
from tuneyard.common.nested import Config, merge, replace, search
from tuneyard.common.placement import AUTO
from tuneyard.common.user_files import parse_seconds
from tuneyard.policies.scheduler import TrialScheduler
from tuneyard.search.searcher import Searcher, introduce
from tuneyard.search.space import grid_values, is_grid, is_variable
from tuneyard.tune.sweep.wandb_policies import LimitedSearch
from tuneyard.tune.sweep.wandb_spaces import WandbDistribution

MODEL_FREE = ("random", "grid")
SEARCHES = (*MODEL_FREE, "optuna", "bayes", "hyperopt", "bohb")
SCHEDULERS = ("fifo", "asha", "asha-promote", "hyperband", "bohb", "median", "pbt", "freeze-thaw")

_NEED_MAX_STEPS = ("asha-promote", "hyperband", "bohb", "pbt", "freeze-thaw")
_ENDLESS = 2**40
_PBT_INTERVALS = 5


@dataclass(kw_only=True)
class SweepOptions:
    """What to search for, how, and on what. Each field is an option of `tuneyard sweep`."""

    space: Config = field(default_factory=dict)
    metric: str | None = None
    mode: str | None = None
    samples: int = 1
    search: str | None = None
    scheduler: str | TrialScheduler = "fifo"
    max_steps: int | None = None
    cpus: float = 1
    gpus: float | str = 0
    max_concurrent: int | None = None
    time_budget: str | float | None = None
    seed: int | None = None
    name: str | None = None
    storage_path: str | None = None
    run_cap: int | None = None
    target: float | None = None
    """This and `run_cap` come only from a W&B sweep file."""

    def __post_init__(self) -> None:
        self.search = self.search or ("bohb" if self.scheduler == "bohb" else "random")
        _check_name("search", self.search, SEARCHES)
        if isinstance(self.scheduler, str):
            _check_name("scheduler", self.scheduler, SCHEDULERS)
        check_mode(self.mode)
        check_count("samples", self.samples, 1 if self.samples != -1 else -1)
        for name in ("max_steps", "max_concurrent"):
            if getattr(self, name) is not None:
                check_count(name.replace("_", "-"), getattr(self, name), 1)
        if self.metric and not self.mode:
            raise ValueError(f"Say whether {self.metric} is better low or high: mode min or max.")
        if not self.mode and self.compares_trials:
            scheduler = self.scheduler if isinstance(self.scheduler, str) else "early_terminate"
            policy = scheduler if self.search in MODEL_FREE else self.search
            raise ValueError(f"{policy} compares trials, so it needs a metric and a mode.")
        if self.scheduler in _NEED_MAX_STEPS and not self.max_steps:
            raise ValueError(f"{self.scheduler} plans ahead, so it needs max-steps.")
        if self.scheduler == "pbt" and not _mutations(self.space):
            raise ValueError("pbt alters parameters, so it needs one that has several values.")
        if self.search == "bohb" != self.scheduler:
            raise ValueError("The search bohb learns from the scheduler bohb. Name that too.")

    @property
    def compares_trials(self) -> bool:
        return self.search not in MODEL_FREE or self.scheduler != "fifo"

    def tuner(self, trainable: Any) -> "tune.Tuner":
        budget = None if self.time_budget is None else parse_seconds(self.time_budget)
        # Each checkpoint is a copy of all that the program has saved so far.
        keep = 1 if getattr(trainable, "saves", False) else None
        return tune.Tuner(
            self._with_resources(trainable),
            param_space=self._space(),
            tune_config=tune.TuneConfig(
                metric=self.metric,
                mode=self.mode,
                search_alg=self._searcher(),
                scheduler=self._scheduler(),
                num_samples=self.samples,
                max_concurrent_trials=self.max_concurrent,
                time_budget_s=budget,
            ),
            run_config=tune.RunConfig(
                name=self.name,
                storage_path=self.storage_path,
                stop={"training_iteration": self.max_steps} if self.max_steps else None,
                checkpoint_config=tune.CheckpointConfig(num_to_keep=keep),
            ),
        )

    def _with_resources(self, trainable: Any) -> Any:
        try:
            gpus = self.gpus if self.gpus == AUTO else float(self.gpus)
        except ValueError:
            raise ValueError(f"gpus must be a number or auto, not {self.gpus!r}.") from None
        return tune.with_resources(trainable, {"cpu": self.cpus, "gpu": gpus})

    def configs(self) -> tuple[Iterator[Config], int | None]:
        """Those that the search gives before it has heard any result, and how many it will give."""
        space, searcher = self._space(), self._searcher()
        introduce(searcher, self.metric, self.mode, space)
        count = searcher._trial_count(self.samples)
        numbers = itertools.count() if count is None else range(count)
        suggestions: Iterator[Any] = (searcher.suggest(str(number)) for number in numbers)
        given = itertools.takewhile(lambda each: isinstance(each, dict), suggestions)
        return (merge(space, suggestion) for suggestion in given), count

    def _space(self) -> Config:
        """A model has no use for a grid, and chooses among its values instead."""
        space = self.space
        if self.search not in MODEL_FREE:
            for path, found in list(search(space, is_variable)):
                if isinstance(found, WandbDistribution):
                    space = replace(space, path, found.for_model())
                elif is_grid(found):
                    space = replace(space, path, tune.choice(grid_values(found)))
        return space

    def _searcher(self) -> Searcher:
        name, seed_keyword = {
            "random": ("random", "random_state"),
            "grid": ("random", "random_state"),
            "optuna": ("optuna", "seed"),
            "bayes": ("optuna", "seed"),
            "hyperopt": ("hyperopt", "random_state_seed"),
            "bohb": ("bohb", "seed"),
        }[self.search or ""]
        try:
            searcher: Searcher = tune.create_searcher(name, **{seed_keyword: self.seed})
        except ImportError as error:
            raise ValueError(f"The search {self.search} cannot be used: {error}") from None
        if self.run_cap is None and self.target is None:
            return searcher
        return LimitedSearch(searcher, self.run_cap, self.target)

    def _scheduler(self) -> TrialScheduler:
        from tuneyard.tune import schedulers

        max_t, by_step = self.max_steps or _ENDLESS, "training_iteration"
        match self.scheduler:
            case "asha" | "asha-promote":
                return schedulers.ASHAScheduler(max_t=max_t, promote=self.scheduler != "asha")
            case "hyperband":
                return schedulers.HyperBandScheduler(max_t=max_t)
            case "bohb":
                return schedulers.HyperBandForBOHB(max_t=max_t)
            case "freeze-thaw":  # It takes its seed from the random search.
                return schedulers.FreezeThawScheduler(max_t)
            case "median":
                return schedulers.MedianStoppingRule(by_step, grace_period=1)
            case "pbt":
                pbt = schedulers.PopulationBasedTraining(
                    by_step,
                    perturbation_interval=max(1, max_t // _PBT_INTERVALS),
                    hyperparam_mutations=_mutations(self._space()),
                )
                pbt._seed = pbt._seed if self.seed is None else self.seed
                return pbt
            case str():
                return schedulers.FIFOScheduler()
        return self.scheduler


def _mutations(space: Config) -> Config:
    rules = {}
    for name, value in space.items():
        if is_variable(value):
            rules[name] = list(grid_values(value)) if is_grid(value) else value
        elif isinstance(value, dict) and (inner := _mutations(value)):
            rules[name] = inner
    return rules


def _check_name(what: str, name: str, known: tuple[str, ...]) -> None:
    if name not in known:
        advice = did_you_mean(name.lower(), known)
        raise ValueError(f"There is no {what} {name!r}. Use one of {', '.join(known)}.{advice}")
