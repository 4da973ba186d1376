"""A scheduler for hyperparameter sweeps on shared GPUs, behind Ray Tune's API."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tuneyard import tune
    from tuneyard.driver.runtime import init
    from tuneyard.worker.context import should_checkpoint

__version__ = "0.1.0"
__all__ = ["init", "should_checkpoint", "tune"]

_HOMES = {"init": "driver.runtime", "should_checkpoint": "worker.context"}


def __getattr__(name: str) -> Any:
    # On first use, because every helper process imports this package and needs none of them.
    if name == "tune":
        return importlib.import_module("tuneyard.tune")
    if name in _HOMES:
        return getattr(importlib.import_module(f"tuneyard.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'tuneyard' has no attribute {name!r}")
