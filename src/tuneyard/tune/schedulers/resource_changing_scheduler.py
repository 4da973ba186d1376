"""Resizing trials while they run."""

from tuneyard.policies.resizing import DistributeResources, ResourceChangingScheduler

__all__ = ["DistributeResources", "ResourceChangingScheduler"]
