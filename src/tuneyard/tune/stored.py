"""Lasting names for the classes and functions that stored experiments refer to.

Nothing here is meant to be imported by hand. `common/public_names.py` has the list.
"""

import pkgutil
from typing import Any

from tuneyard.common.public_names import UNEXPORTED


def __getattr__(name: str) -> Any:
    if name not in UNEXPORTED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(UNEXPORTED[name])
