"""Ray Tune's names."""

from tuneyard.common.errors import TuneError
from tuneyard.common.placement import PlacementGroupFactory
from tuneyard.policies.callback import Callback
from tuneyard.policies.stoppers import Stopper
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
from tuneyard.tune import experiment, schedulers, search, stopper
from tuneyard.tune.config import CheckpointConfig, FailureConfig, RunConfig, TuneConfig
from tuneyard.tune.result_grid import Result, ResultGrid
from tuneyard.tune.trainable import with_parameters, with_resources
from tuneyard.tune.tuner import Tuner
from tuneyard.worker.context import TuneContext, get_checkpoint, get_context, report
from tuneyard.worker.trainable import Trainable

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
    "experiment",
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
    "schedulers",
    "search",
    "stopper",
    "uniform",
    "with_parameters",
    "with_resources",
]
