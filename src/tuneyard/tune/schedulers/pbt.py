"""Population based training."""

from tuneyard.policies.pbt import PopulationBasedTraining

__all__ = ["PopulationBasedTraining"]
