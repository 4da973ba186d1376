"""`tune.run(export_formats=...)`."""

import sys
from collections.abc import Sequence
from typing import Any

from tuneyard.trial.session import Session
from tuneyard.trial.trainable import Trainable


class ExportFormat:
    """The formats that a `Trainable` can be asked to export its model in."""

    CHECKPOINT = "checkpoint"
    MODEL = "model"
    ONNX = "onnx"
    H5 = "h5"

    @staticmethod
    def validate(formats: list[str]) -> None:
        """Check the names, and put them in lower case in place."""
        formats[:] = [each.strip().lower() for each in formats]
        known = [value for name, value in vars(ExportFormat).items() if name.isupper()]
        for unknown in set(formats).difference(known):
            raise ValueError(f"There is no export format {unknown!r}. There are {known}.")


def exporting(trainable: Any, formats: Sequence[str]) -> Any:
    """The trainable, made to export its model whenever an attempt ends without an error.

    A paused trial may be stopped while it has no process, so no attempt knows that it is the last.
    """
    if not formats:
        return trainable
    if not isinstance(trainable, type):
        raise ValueError(
            "export_formats needs a Trainable class with _export_model(). A function can save its "
            "model in a checkpoint."
        )
    base: Any = trainable

    def cleanup(self: Any) -> None:
        try:
            if Session.current and not isinstance(sys.exception(), Exception):
                self.export_model(list(formats))
        finally:
            base.cleanup(self)

    # An instance that was kept for the next trial would have no clean-up in which to export.
    methods = {"cleanup": cleanup, "reset_config": Trainable.reset_config}
    return type(base)(base.__name__, (base,), {"__module__": base.__module__, **methods})
