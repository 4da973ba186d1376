"""Which modules a template may import ahead of its trials.

Only installed libraries qualify. The user's own modules run afresh in every trial, so that their
seeds, globals and side effects are what they would be in a new run of the program.
"""

import functools
import os
import site
import sys
import sysconfig
from collections.abc import Iterable
from types import FrameType, FunctionType, ModuleType
from typing import Any

from tuneyard.trial.messages import Imported


@functools.cache
def library_folders() -> tuple[str, ...]:
    """The folders whose modules count as installed libraries."""
    folders = [
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        *(entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))),
        os.path.dirname(os.path.dirname(__file__)),
    ]
    return tuple(os.path.join(folder, "") for folder in folders)


def is_library(name: str, own_package: str) -> bool:
    """Whether an imported module is installed, and outside the trainable's own package."""
    package = name.partition(".")[0]
    if package in (own_package, "__main__") or name.endswith(".__main__"):
        return False
    try:
        # Not getattr, which would make a lazily loaded module load.
        spec = object.__getattribute__(sys.modules[name], "__spec__")
    except (KeyError, AttributeError):
        return False
    return bool(spec and spec.name == name and (spec.origin or "").startswith(library_folders()))


def libraries_behind(modules: Iterable[str], own_package: str) -> list[str]:
    """The libraries among these modules, and those that the user's modules among them use."""
    libraries = []
    names = list(modules)
    seen = {"__main__"}
    for name in names:
        if name in seen:
            continue
        seen.add(name)
        if is_library(name, own_package):
            libraries.append(name)
        elif name.partition(".")[0] not in sys.stdlib_module_names and name in sys.modules:
            names += filter(None, map(_defining_module, list(vars(sys.modules[name]).values())))
    return libraries


def _defining_module(value: Any) -> str | None:
    """The module that a global was imported from."""
    if issubclass(type(value), ModuleType):
        name = object.__getattribute__(value, "__dict__").get("__name__")
    else:
        name = value.__module__ if issubclass(type(value), type | FunctionType) else None
    return name if isinstance(name, str) else None


class ImportWatch:
    """Notes what a trial imports, up to the moment when its own code changes the environment.

    A library that is imported later may read the changed variable, which it would not see if it
    were preloaded in the template.
    """

    def __init__(self, own_package: str) -> None:
        self._own_package = own_package
        self._known = set(sys.modules)
        self._before_change: set[str] | None = None

    def start(self) -> None:
        putenv = os.putenv

        def watched_putenv(key: Any, value: Any) -> None:
            if self._before_change is None and not self._by_library_import(sys._getframe(1)):
                self._before_change = set(sys.modules)
            putenv(key, value)

        os.putenv = watched_putenv

    def new_imports(self) -> Imported | None:
        """The libraries that have been imported since the last call, if there are any."""
        if len(sys.modules) == len(self._known):
            return None
        names = [name for name in list(sys.modules) if name not in self._known]
        self._known.update(names)
        libraries = [name for name in names if is_library(name, self._own_package)]
        early = self._before_change or self._known
        return Imported(
            [name for name in libraries if name in early],
            [name for name in libraries if name not in early and "." not in name],
        )

    def _by_library_import(self, frame: FrameType | None) -> bool:
        """Whether a library's import makes the change, and so would make it in the template too."""
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return bool(frame and is_library(frame.f_globals.get("__name__", ""), self._own_package))
