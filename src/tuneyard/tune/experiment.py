"""The trial that schedulers and callbacks are handed."""

from tuneyard.model.trial import Trial

__all__ = ["Trial"]
