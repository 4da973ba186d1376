"""A scheduler for hyperparameter sweeps on shared GPUs, behind Ray Tune's API."""

from typing import TYPE_CHECKING

from tuneyard.common import old_names
from tuneyard.common.lazy import on_first_use

if TYPE_CHECKING:
    from tuneyard import tune
    from tuneyard.driver.engine_choice import init
    from tuneyard.engines.slurm.settings import Slurm
    from tuneyard.services import service
    from tuneyard.trial.context import should_checkpoint
    from tuneyard.trial.run_workers import run_workers

__version__ = "0.1.0"
__all__ = ["Slurm", "init", "run_workers", "service", "should_checkpoint", "tune"]

# Loaded on first use, because templates and agents import this package and need none of them.
__getattr__ = on_first_use(
    __name__,
    {
        "Slurm": "tuneyard.engines.slurm.settings",
        "init": "tuneyard.driver.engine_choice",
        "run_workers": "tuneyard.trial.run_workers",
        "service": "tuneyard.services",
        "should_checkpoint": "tuneyard.trial.context",
        "tune": "tuneyard.tune",
    },
)
old_names.install()
