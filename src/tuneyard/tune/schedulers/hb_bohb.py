"""The scheduler of BOHB."""

from tuneyard.policies.hyperband import HyperBandForBOHB

__all__ = ["HyperBandForBOHB"]
