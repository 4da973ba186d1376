"""The trial that schedulers and callbacks are handed."""

from tuneyard.store.trial import Trial

__all__ = ["Trial"]
