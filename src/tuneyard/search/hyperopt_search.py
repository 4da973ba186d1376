"""HyperOpt's TPE, for scripts that were written around it."""

import math
import random
from collections.abc import Sequence
from typing import Any

from tuneyard.common.nested import (
    DEFAULT_METRIC,
    Config,
    Metrics,
    lookup,
    merge,
    merit,
    number,
    path_name,
    replace,
    search,
)
from tuneyard.common.state import Table
from tuneyard.search.domains import Categorical, Domain, Float, Function, Integer
from tuneyard.search.searcher import Searcher
from tuneyard.search.space import is_domain, refuse_grids
from tuneyard.search.variants import check_points

try:
    import hyperopt
except ImportError as error:
    raise ImportError("HyperOptSearch needs: pip install hyperopt") from error


class HyperOptSearch(Searcher):
    """Asks HyperOpt's TPE for each config.

    The space is the experiment's `param_space`, or `space`, which may use `hyperopt.hp` too.
    """

    def __init__(
        self,
        space: Config | None = None,
        metric: str | None = None,
        mode: str | None = None,
        points_to_evaluate: Sequence[Config] | None = None,
        n_initial_points: int = 20,
        random_state_seed: int | None = None,
        gamma: float = 0.25,
    ) -> None:
        super().__init__(metric, mode)
        self._own_space = space
        self._points = check_points(points_to_evaluate)
        self._options = {"n_startup_jobs": n_initial_points, "gamma": gamma}
        self._seed = random.getrandbits(32) if random_state_seed is None else random_state_seed
        self._documents: Table[str, Any] = Table()

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        super().set_search_properties(metric, mode, config)
        self._metric = self._metric or DEFAULT_METRIC
        if self._mode is None:
            raise ValueError(
                "HyperOptSearch needs a metric and a mode, of its own or TuneConfig's."
            )
        space = self._own_space or config
        refuse_grids(space, "HyperOpt")
        self._domains = dict(search(space, lambda v: is_domain(v) and not isinstance(v, Function)))
        natives = dict(search(space, lambda value: isinstance(value, hyperopt.pyll.Apply)))
        self._space = (
            space
            if self._own_space
            else {key: space[key] for key, *_ in (*self._domains, *natives)}
        )
        self._nodes = natives | {
            path: _node(path_name(path), d) for path, d in self._domains.items()
        }
        if not self._nodes:
            raise ValueError(
                "HyperOptSearch has nothing to search. Put distributions in param_space."
            )
        return True

    def suggest(self, trial_id: str) -> Config:
        count, expression = len(self._documents), list(self._nodes.values())
        trials = hyperopt.trials_from_docs(list(self._documents.values()), validate=False)
        seed = random.Random(f"{self._seed}/{count}").getrandbits(31)
        domain = hyperopt.Domain(lambda values: 0, expression)
        (document,) = hyperopt.tpe.suggest(
            [count], domain, trials, seed, verbose=False, **self._options
        )
        drawn = document["misc"]["vals"]
        point = self._points[count] if count < len(self._points) else {}
        for path in self._nodes:
            self._pin(drawn, path, point)
        self._documents[trial_id] = document
        config = self._space
        values = hyperopt.space_eval(expression, {label: v[0] for label, v in drawn.items() if v})
        for path, value in zip(self._nodes, values, strict=True):
            config = replace(config, path, _value(self._domains.get(path), value))
        return merge(config, point)

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        document, value = self._documents[trial_id], number((result or {}).get(self._metric))
        if error or value is None or not math.isfinite(value):
            document |= {"state": hyperopt.JOB_STATE_ERROR, "result": {"status": "fail"}}
        else:
            outcome = {"status": "ok", "loss": -merit(value, self._mode)}
            document |= {"state": hyperopt.JOB_STATE_DONE, "result": outcome}
        self._documents[trial_id] = document

    def get_state(self) -> Any:
        return self._seed, self._documents

    def set_state(self, state: Any) -> None:
        self._seed, self._documents = state

    def _arguments(self) -> dict[str, Any]:
        return {
            "space": self._own_space,
            "points_to_evaluate": self._points,
            "n_initial_points": self._options["n_startup_jobs"],
            "random_state_seed": self._seed,
            "gamma": self._options["gamma"],
        }

    def _pin(self, drawn: dict[str, list[Any]], path: tuple[Any, ...], point: Config) -> None:
        """Have the model see a hand-picked value where it had drawn one."""
        try:
            value = lookup(point, path)
        except LookupError:
            return
        node, domain = self._nodes[path], self._domains.get(path)
        label = (
            next(n for n in hyperopt.pyll.dfs(node) if n.name == "hyperopt_param").pos_args[0].obj
        )
        if isinstance(domain, Categorical):
            value = list(domain.categories).index(value)
        elif node.name == "switch":
            value = [getattr(option, "obj", None) for option in node.pos_args[1:]].index(value)
        drawn[label] = [value]


def _node(name: str, domain: Domain) -> Any:
    hp = hyperopt.hp
    if isinstance(domain, Categorical):
        return hp.choice(name, list(range(len(domain.categories))))
    if not isinstance(domain, Float | Integer):
        raise ValueError(f"HyperOpt needs bounds, and {name!r} has none. Use tune.uniform there.")
    if domain.log:
        return hp.loguniform(name, math.log(domain.lower), math.log(domain.upper))
    return hp.uniform(name, domain.lower, domain.upper)


def _value(domain: Domain | None, drawn: Any) -> Any:
    if isinstance(domain, Categorical):
        return domain.categories[drawn]
    if isinstance(domain, Integer):
        return domain.snap(min(math.floor(drawn), domain.upper - (domain.q is None)))
    return domain.snap(drawn) if isinstance(domain, Float) else drawn
