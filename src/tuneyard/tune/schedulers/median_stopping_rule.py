"""The median stopping rule."""

from tuneyard.policies.median import MedianStoppingRule

__all__ = ["MedianStoppingRule"]
