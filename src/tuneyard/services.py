"""`tuneyard.service`, which works in trials, in workers and in the driver's own process."""

from collections.abc import Mapping, Sequence
from typing import Any

from tuneyard.trial.service_client import ServiceHandle, find_service, own_directory


def service(
    cls: type,
    name: str,
    resources: Mapping[str, Any] | None = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    scope: str = "experiment",
) -> ServiceHandle:
    """Get the service of this name, which is made as `cls(*args, **kwargs)` if there is none.

    It runs in a process of its own, with `resources` as its own share. It lasts for the
    experiment, or with `scope="trial"` for the calling trial. One that is made outside any
    experiment lasts for the program.
    """
    if (directory := own_directory()) is None:
        from tuneyard.driver import standalone_services

        directory = standalone_services.service_requests()
    return find_service(directory, cls, name, resources, args, kwargs, scope)
