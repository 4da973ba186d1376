"""How population based training alters the config that a trial takes over."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tuneyard.common.nested import Config, merge
from tuneyard.search.domains import Categorical, Domain, Function


@dataclass(frozen=True)
class Mutations:
    """The `hyperparam_mutations` of PBT, with the options that say how to apply them."""

    rules: Mapping[str, Any]
    """For each key a list, a distribution, a function of no arguments, or a dict of such rules."""
    resample_probability: float
    factors: Sequence[float]

    def __post_init__(self) -> None:
        _check(self.rules)

    def complete(self, config: Config, rng: random.Random) -> Config:
        """The config, with a value drawn for each rule whose key it lacks."""
        return _complete(merge(config, {}), self.rules, rng)

    def explore(self, config: Config, rng: random.Random) -> Config:
        return self._explore(self.complete(config, rng), self.rules, rng)

    def _explore(self, config: Config, rules: Mapping[str, Any], rng: random.Random) -> Config:
        for key, rule in rules.items():
            if isinstance(rule, dict):
                self._explore(config[key], rule, rng)
            elif rng.random() < self.resample_probability:
                config[key] = _draw(rule, rng)
            else:
                config[key] = self._nudge(config[key], rule, rng)
        return config

    def _nudge(self, value: Any, rule: Any, rng: random.Random) -> Any:
        choices = rule.categories if isinstance(rule, Categorical) else rule
        if isinstance(choices, Sequence):
            if value not in choices:
                return _draw(rule, rng)
            place = choices.index(value) + rng.choice((-1, 1))
            return choices[min(max(place, 0), len(choices) - 1)]
        if isinstance(value, bool) or not isinstance(value, int | float):
            return _draw(rule, rng)
        scaled = value * rng.choice(self.factors)
        return round(scaled) if isinstance(value, int) else scaled


def _complete(config: Config, rules: Mapping[str, Any], rng: random.Random) -> Config:
    for key, rule in rules.items():
        if isinstance(rule, dict):
            _complete(config.setdefault(key, {}), rule, rng)
        elif key not in config:
            config[key] = _draw(rule, rng)
    return config


def _draw(rule: Any, rng: random.Random) -> Any:
    if isinstance(rule, Domain):
        return rule.draw(rng, {})
    return rule() if callable(rule) else rng.choice(rule)


def _check(rules: Mapping[str, Any]) -> None:
    for key, rule in rules.items():
        if isinstance(rule, dict):
            _check(rule)
        elif isinstance(rule, Function) or not (
            isinstance(rule, Domain) or callable(rule) or (isinstance(rule, list | tuple) and rule)
        ):
            raise TypeError(
                f"hyperparam_mutations[{key!r}] must be a list of values, a distribution such as "
                f"tune.uniform, or a function of no arguments, not {rule!r}."
            )
