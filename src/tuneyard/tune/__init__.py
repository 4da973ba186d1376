"""Ray Tune's names. Those that only a driver needs load on first use, so trials start lighter."""

from typing import TYPE_CHECKING

from tuneyard.common.errors import TuneError
from tuneyard.common.lazy import on_first_use
from tuneyard.common.placement import PlacementGroupFactory
from tuneyard.search.domains import (
    choice,
    grid_search,
    lograndint,
    loguniform,
    qlograndint,
    qloguniform,
    qrandint,
    qrandn,
    quniform,
    randint,
    randn,
    sample_from,
    uniform,
)
from tuneyard.store.checkpoint import Checkpoint
from tuneyard.tune.trainable import with_parameters, with_resources
from tuneyard.worker.context import TuneContext, get_checkpoint, get_context, report
from tuneyard.worker.trainable import Trainable

if TYPE_CHECKING:
    from tuneyard.policies.callback import Callback
    from tuneyard.policies.stoppers import Stopper
    from tuneyard.tune.config import CheckpointConfig, FailureConfig, RunConfig, TuneConfig
    from tuneyard.tune.result_grid import Result, ResultGrid
    from tuneyard.tune.tuner import Tuner

__all__ = [
    "Callback",
    "Checkpoint",
    "CheckpointConfig",
    "FailureConfig",
    "PlacementGroupFactory",
    "Result",
    "ResultGrid",
    "RunConfig",
    "Stopper",
    "Trainable",
    "TuneConfig",
    "TuneContext",
    "TuneError",
    "Tuner",
    "choice",
    "get_checkpoint",
    "get_context",
    "grid_search",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "report",
    "sample_from",
    "uniform",
    "with_parameters",
    "with_resources",
]

_CONFIGS = ("CheckpointConfig", "FailureConfig", "RunConfig", "TuneConfig")
_SUBMODULES = ("error", "experiment", "schedulers", "search", "stopper", "utils")

__getattr__ = on_first_use(
    __name__,
    {
        "Callback": "tuneyard.policies.callback",
        "Stopper": "tuneyard.policies.stoppers",
        "Result": "tuneyard.tune.result_grid",
        "ResultGrid": "tuneyard.tune.result_grid",
        "Tuner": "tuneyard.tune.tuner",
        **dict.fromkeys(_CONFIGS, "tuneyard.tune.config"),
        **{name: f"tuneyard.tune.{name}" for name in _SUBMODULES},
    },
)
