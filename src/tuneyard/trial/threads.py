"""Resizing the thread pools of a process whose number of CPUs has changed."""

import os
import sys
from collections.abc import Mapping

_FIXED_POOLS = ("tensorflow", "polars")
"""Libraries that size their thread pool once, and offer no way to change it."""


def resize(variables: Mapping[str, str]) -> None:
    """Take up new thread counts. A pool that the user has given another size is left alone."""
    old, new = os.environ.get("OMP_NUM_THREADS"), variables["OMP_NUM_THREADS"]
    if old == new:
        return
    import threadpoolctl

    os.environ.update(variables)  # For subprocesses, and for libraries that are imported later.
    if (torch := sys.modules.get("torch")) and str(torch.get_num_threads()) == old:
        torch.set_num_threads(int(new))
    for library in threadpoolctl.ThreadpoolController().lib_controllers:
        if str(library.num_threads) == old:
            library.set_num_threads(int(new))


def has_fixed_pool() -> bool:
    return any(name in sys.modules for name in _FIXED_POOLS)
