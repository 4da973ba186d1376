"""Schedulers."""

from tuneyard.policies.asha import ASHAScheduler, AsyncHyperBandScheduler
from tuneyard.policies.freeze_thaw.scheduler import FreezeThawScheduler
from tuneyard.policies.hyperband import HyperBandForBOHB, HyperBandScheduler
from tuneyard.policies.median import MedianStoppingRule
from tuneyard.policies.pbt import PopulationBasedTraining
from tuneyard.policies.pbt_policy import PopulationBasedTrainingReplay
from tuneyard.policies.resizing import ResourceChangingScheduler
from tuneyard.policies.scheduler import FIFOScheduler, TrialScheduler
from tuneyard.tune.by_name import create_scheduler

__all__ = [
    "ASHAScheduler",
    "AsyncHyperBandScheduler",
    "FIFOScheduler",
    "FreezeThawScheduler",
    "HyperBandForBOHB",
    "HyperBandScheduler",
    "MedianStoppingRule",
    "PopulationBasedTraining",
    "PopulationBasedTrainingReplay",
    "ResourceChangingScheduler",
    "TrialScheduler",
    "create_scheduler",
]
