"""Schedulers."""

from tuneyard.policies.asha import ASHAScheduler, AsyncHyperBandScheduler
from tuneyard.policies.scheduler import FIFOScheduler, TrialScheduler

__all__ = ["ASHAScheduler", "AsyncHyperBandScheduler", "FIFOScheduler", "TrialScheduler"]
