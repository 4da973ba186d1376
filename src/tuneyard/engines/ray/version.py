"""Checks the version of Ray. The engine uses private parts of Ray, which any release may change."""

import importlib.metadata

from tuneyard.common.errors import TuneError

SUPPORTED = "2.61"


def check() -> None:
    try:
        found = importlib.metadata.version("ray")
    except importlib.metadata.PackageNotFoundError:
        raise TuneError("The Ray engine needs Ray, which tuneyard's ray extra installs.") from None
    if not found.startswith(f"{SUPPORTED}."):
        raise TuneError(
            f"The Ray engine supports Ray {SUPPORTED}, and this is {found}. Install that version, "
            'or run on this machine with tuneyard.init(engine="local").'
        )
