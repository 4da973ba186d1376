"""Noticing that a trial sets a variable for a library that its template has already imported.

A template leaves out what trials import after they change the environment. But it learns that from
the first ones, and a later config may be the first to make the change.
"""

import builtins
import os
import re
import sys
from collections.abc import Callable
from typing import Any

_READ_BY_C_CODE = re.compile(r"(OMP|KMP|MKL)_.*|.*_THREADS")

variables_read: set[str] = set()
"""By the Python code of the template's imports."""
learned_packages: set[str] = set()
"""Those that the template has only because an earlier trial imported them."""


class LateVariables:
    """Warns if the user's code sets a variable that imports read, and then imports one of those."""

    def __init__(self, is_library: Callable[[str], bool], warn: Callable[[str], None]) -> None:
        self._is_library = is_library
        self._warn = warn
        self._import = builtins.__import__
        self._variable = ""
        self._is_watching = True

    def setting(self, name: str, value: str) -> None:
        is_read = name in variables_read or _READ_BY_C_CODE.fullmatch(name)
        if self._is_watching and learned_packages and is_read and os.environ.get(name) != value:
            if not self._variable:
                self._import, builtins.__import__ = builtins.__import__, self._checked_import
            self._variable = name

    def stop(self) -> None:
        self._is_watching = False
        if builtins.__import__ == self._checked_import:
            builtins.__import__ = self._import

    def _checked_import(self, name: str, *args: Any, **kwargs: Any) -> Any:
        package, importer = name.partition(".")[0], sys._getframe(1).f_globals.get("__name__", "")
        if self._is_watching and package in learned_packages and not self._is_library(importer):
            self.stop()
            self._warn(
                f"sets {self._variable} and then imports {package}, which was imported ahead of "
                "it and so has not seen that. If it should, set the variable in every trial, or "
                "turn preloading off: tuneyard.init(preload=False), or --fresh for a command."
            )
        return self._import(name, *args, **kwargs)
