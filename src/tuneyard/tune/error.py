"""Exceptions."""

from tuneyard.common.errors import ServiceError, StorageError, TrialError, TuneError

__all__ = ["ServiceError", "StorageError", "TrialError", "TuneError"]
