"""Resources as `run_workers` and `service` take them."""

from collections.abc import Mapping
from typing import Any

from tuneyard.common.placement import as_placement, as_request
from tuneyard.core.resources import Request
from tuneyard.trial.messages import ResourceSpec


def as_resource_spec(resources: Any) -> ResourceSpec:
    """Check and convert a request. Unlike a trial, a worker or service may reserve nothing."""
    if isinstance(resources, Mapping) and not any(resources.values()):
        return ResourceSpec(Request(), [])
    placement = as_placement(resources)
    if placement.auto:
        raise ValueError('Only a trial\'s own share can be "auto". Give an amount.')
    return ResourceSpec(as_request(placement), placement.bundles)
