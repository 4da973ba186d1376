"""A scheduler for hyperparameter sweeps on shared GPUs, behind Ray Tune's API."""

from typing import TYPE_CHECKING

from tuneyard.common.lazy import on_first_use

if TYPE_CHECKING:
    from tuneyard import tune
    from tuneyard.driver.runtime import init
    from tuneyard.worker.context import should_checkpoint

__version__ = "0.1.0"
__all__ = ["init", "should_checkpoint", "tune"]

# Every helper process imports this package, and needs none of these.
__getattr__ = on_first_use(
    __name__,
    {
        "init": "tuneyard.driver.runtime",
        "should_checkpoint": "tuneyard.worker.context",
        "tune": "tuneyard.tune",
    },
)
