"""Results and checkpoints from a Lightning trainer."""

import functools
import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from tuneyard.model.checkpoint import Checkpoint
from tuneyard.trial.context import report
from tuneyard.tune.integration._metrics import Wanted, select

__all__ = ["TuneReportCallback", "TuneReportCheckpointCallback"]

_older = "pytorch_lightning" in sys.modules or importlib.util.find_spec("lightning") is None
_Callback: Any = importlib.import_module(
    "pytorch_lightning" if _older else "lightning.pytorch"
).Callback


class TuneReportCheckpointCallback(_Callback):  # type: ignore[misc]
    """Reports at each of the hooks in `on`, which are named without their "on_"."""

    def __init__(
        self,
        metrics: Wanted = None,
        filename: str = "checkpoint",
        save_checkpoints: bool = True,
        on: str | Sequence[str] = "validation_end",
    ) -> None:
        self._metrics, self._filename, self._save = metrics, filename, save_checkpoints
        for hook in [on] if isinstance(on, str) else on:
            if not hasattr(_Callback, f"on_{hook}"):
                raise ValueError(f'Lightning has no hook {hook!r}. One is "train_epoch_end".')
            setattr(self, f"on_{hook}", functools.partial(type(self)._report, self))

    def _report(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if trainer.sanity_checking or not (
            metrics := select(trainer.callback_metrics, self._metrics)
        ):
            return
        with tempfile.TemporaryDirectory() as folder:
            if self._save:
                trainer.save_checkpoint(os.path.join(folder, self._filename))
            if trainer.is_global_zero or "RANK" in os.environ:
                report(metrics, checkpoint=Checkpoint(folder) if self._save else None)


class TuneReportCallback(TuneReportCheckpointCallback):
    """Reports metrics, and saves no checkpoints."""

    def __init__(self, metrics: Wanted = None, on: str | Sequence[str] = "validation_end") -> None:
        super().__init__(metrics, save_checkpoints=False, on=on)
