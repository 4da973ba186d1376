"""Our search spaces in Optuna's terms."""

import random
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from tuneyard.common.nested import Config, flatten, lookup, path_name, replace, search
from tuneyard.search.domains import Categorical, Domain, Float, Function, Integer
from tuneyard.search.space import is_domain, refuse_grids, resolve

_STORABLE = (type(None), bool, int, float, str)


class _Native(Domain):
    """One of Optuna's own distributions, wrapped so that it counts as a variable of the space."""

    def __init__(self, distribution: BaseDistribution) -> None:
        self.distribution = distribution


class OptunaSpace:
    """A define-by-run function that does what a dict of distributions says."""

    def __init__(self, space: Config) -> None:
        refuse_grids(space, "Optuna")
        for path, native in list(search(space, lambda v: isinstance(v, BaseDistribution))):
            space = replace(space, path, _Native(native))
        self._space = space
        self._domains = dict(search(space, lambda v: is_domain(v) and not isinstance(v, Function)))
        self.distributions = {
            path_name(path): distribution(path_name(path), domain)
            for path, domain in self._domains.items()
        }

    def as_given(self) -> Config:
        space = self._space
        for path, native in search(self._space, lambda value: isinstance(value, _Native)):
            space = replace(space, path, native.distribution)
        return space

    def sample(self, trial: optuna.Trial) -> Config:
        def draw(name: str, domain: Domain, config: Any) -> Any:
            if isinstance(domain, Function):
                return domain.draw(random.Random(), config)
            value = _suggest(trial, name, distribution(name, domain))
            if isinstance(domain, Categorical):
                return domain.categories[_labels(domain).index(value)]
            return domain.snap(value) if isinstance(domain, Float | Integer) else value

        return resolve(self._space, draw)

    def parameters(self, point: Config) -> dict[str, Any]:
        """A config, or part of one, as Optuna's parameters."""
        flat = flatten(point)
        parameters = {}
        for path, domain in self._domains.items():
            name = path_name(path)
            try:
                value = flat[name] if name in flat else lookup(point, path)
            except (LookupError, TypeError):
                continue
            if isinstance(domain, Categorical):
                if value not in domain.categories:
                    raise ValueError(f"{value!r} is not among the choices for {name!r}.")
                value = _labels(domain)[domain.categories.index(value)]
            parameters[name] = value
        known = {str(key).partition("/")[0] for key in self._space}
        for key in point:
            if str(key).partition("/")[0] not in known:
                raise ValueError(f"points_to_evaluate names {key!r}, which is not in the space.")
        return parameters


def distribution(name: str, domain: Domain) -> BaseDistribution:
    if isinstance(domain, _Native):
        return domain.distribution
    if isinstance(domain, Categorical):
        return CategoricalDistribution(_labels(domain))
    if not isinstance(domain, Float | Integer):
        raise ValueError(f"Optuna needs bounds, and {name!r} has none. Use tune.uniform there.")
    # Optuna has no steps on a logarithmic scale. There, the value is rounded afterwards.
    step = None if domain.log else domain.q
    low, high = domain.snap(domain.lower), domain.snap(domain.upper)
    if isinstance(domain, Float):
        return FloatDistribution(low, high, log=domain.log, step=step)
    return IntDistribution(low, high - (domain.q is None), log=domain.log, step=step or 1)


def unflatten(parameters: dict[str, Any]) -> Config:
    config: Config = {}
    for name, value in parameters.items():
        *parents, last = name.split("/")
        level = config
        for parent in parents:
            level = level.setdefault(parent, {})
        level[last] = value
    return config


def _labels(domain: Categorical) -> list[Any]:
    """The choices themselves if Optuna can store them and tell them apart, else their places."""
    choices = list(domain.categories)
    storable = all(type(choice) in _STORABLE and choice == choice for choice in choices)
    return choices if storable and len(set(choices)) == len(choices) else [*range(len(choices))]


def _suggest(trial: optuna.Trial, name: str, wanted: BaseDistribution) -> Any:
    if isinstance(wanted, FloatDistribution):
        return trial.suggest_float(name, wanted.low, wanted.high, step=wanted.step, log=wanted.log)
    if isinstance(wanted, IntDistribution):
        return trial.suggest_int(name, wanted.low, wanted.high, step=wanted.step, log=wanted.log)
    assert isinstance(wanted, CategoricalDistribution)
    return trial.suggest_categorical(name, wanted.choices)
