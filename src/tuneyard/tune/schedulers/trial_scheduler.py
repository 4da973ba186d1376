"""The base of all schedulers."""

from tuneyard.policies.scheduler import FIFOScheduler, TrialScheduler

__all__ = ["FIFOScheduler", "TrialScheduler"]
