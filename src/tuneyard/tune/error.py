"""Exceptions."""

from tuneyard.common.errors import StorageError, TrialError, TuneError

__all__ = ["StorageError", "TrialError", "TuneError"]
