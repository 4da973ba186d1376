"""Settings as Ray Train and Ray AIR spell them."""

import dataclasses
from typing import Any, TypeVar

T = TypeVar("T")

_UNSET = ("DEPRECATED", "DEPRECATED_VALUE")


def adopt(settings: Any, kind: type[T]) -> Any:
    """One of Ray's own settings objects as ours of the same name. Anything else stays as it is."""
    theirs = type(settings)
    if not (theirs.__module__.startswith("ray.") and theirs.__name__ == kind.__name__):
        return settings
    names = (field.name for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    values = {name: getattr(settings, name, None) for name in names}
    for name in ("storage_filesystem", "sync_config"):  # Ray fills these in unasked.
        values.pop(name, None)
    if "verbose" in values:
        values["verbose"] = getattr(values["verbose"], "value", values["verbose"])
    return kind(**{k: v for k, v in values.items() if v is not None and v not in _UNSET})


class SyncConfig:
    """Accepted and ignored, since trials write straight to `storage_path`."""

    def __init__(self, **options: Any) -> None:
        if options.get("upload_dir"):
            raise ValueError("tuneyard does not upload. Mount the storage and give storage_path.")
