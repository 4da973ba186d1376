"""What Python does on its way out, without the cost of tearing down every module."""

import atexit
import contextlib
import gc
import io
import sys
import threading
from types import ModuleType
from typing import Any

from tuneyard.system import processes

_FILE = io.IOBase.__base__


def run_exit_handlers(main: ModuleType | None = None) -> None:
    """Join threads, run `atexit`, delete the globals of `main` and close files."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # In reverse, so that a destructor still finds the modules that the script has imported.
    while main and vars(main):
        vars(main).popitem()
    if main:
        gc.collect()
    # The template froze its objects, so these are only the trial's own.
    files = [found for found in gc.get_objects() if _FILE in type(found).__mro__]
    flush_output(*files)
    # Close plain files last, because a compressed file writes its trailer into one on close.
    for file in sorted(files, key=lambda file: type(file).__module__ == "_io"):
        with contextlib.suppress(Exception):
            file.close()


def flush_output(*others: Any) -> None:
    for file in [*others, sys.stdout, sys.stderr]:
        with contextlib.suppress(Exception):
            file.flush()
    processes.flush_c_streams()
