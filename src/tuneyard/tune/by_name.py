"""Making a searcher or a scheduler from its name."""

import importlib
import inspect
import warnings
from typing import Any

from tuneyard.common.errors import did_you_mean

_SEARCHERS = {
    "ax": "search.ax:AxSearch",
    "bayesopt": "search.bayesopt:BayesOptSearch",
    "bohb": "search.bohb:TuneBOHB",
    "hebo": "search.hebo:HEBOSearch",
    "hyperopt": "search.hyperopt:HyperOptSearch",
    "nevergrad": "search.nevergrad:NevergradSearch",
    "optuna": "search.optuna:OptunaSearch",
    "random": "search:BasicVariantGenerator",
    "variant_generator": "search:BasicVariantGenerator",
    "zoopt": "search.zoopt:ZOOptSearch",
}
_SCHEDULERS = {
    "asha": "schedulers:ASHAScheduler",
    "async_hyperband": "schedulers:ASHAScheduler",
    "asynchyperband": "schedulers:ASHAScheduler",
    "fifo": "schedulers:FIFOScheduler",
    "freeze_thaw": "schedulers:FreezeThawScheduler",
    "hb_bohb": "schedulers:HyperBandForBOHB",
    "hyperband": "schedulers:HyperBandScheduler",
    "median_stopping_rule": "schedulers:MedianStoppingRule",
    "medianstopping": "schedulers:MedianStoppingRule",
    "pb2": "schedulers.pb2:PB2",
    "pbt": "schedulers:PopulationBasedTraining",
    "pbt_replay": "schedulers:PopulationBasedTrainingReplay",
    "resource_changing": "schedulers:ResourceChangingScheduler",
}


def create_searcher(search_alg: str, **kwargs: Any) -> Any:
    """Keywords that this searcher does not take are dropped, so one call can serve every name."""
    return _create("searcher", _SEARCHERS, search_alg, kwargs)


def create_scheduler(scheduler: str, **kwargs: Any) -> Any:
    """Keywords that this scheduler does not take are dropped, so one call can serve every name."""
    return _create("scheduler", _SCHEDULERS, scheduler, kwargs)


def _create(what: str, homes: dict[str, str], name: str, options: dict[str, Any]) -> Any:
    if not isinstance(name, str) or name.lower() not in homes:
        advice = did_you_mean(str(name).lower(), homes)
        raise ValueError(f"There is no {what} {name!r}. tuneyard has {list(homes)}.{advice}")
    module, _, class_name = homes[name.lower()].partition(":")
    kind = getattr(importlib.import_module(f"tuneyard.tune.{module}"), class_name)
    taken = inspect.signature(kind).parameters
    if dropped := sorted(options.keys() - {*taken, "metric", "mode"}):
        warnings.warn(f"{class_name} does not take {dropped}, so it ignores them.", stacklevel=3)
    return kind(**{key: value for key, value in options.items() if key in taken})
