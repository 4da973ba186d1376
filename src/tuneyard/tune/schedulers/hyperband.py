"""HyperBand."""

from tuneyard.policies.hyperband import HyperBandScheduler

__all__ = ["HyperBandScheduler"]
