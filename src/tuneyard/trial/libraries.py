"""Which modules a template may import ahead of its trials.

Only installed libraries qualify. The user's own modules run afresh in every trial, so that their
seeds, globals and side effects are what they would be in a new run of the program.
"""

import functools
import itertools
import os
import site
import socket
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import FrameType, FunctionType, ModuleType
from typing import Any

from tuneyard.transport.channel import Channel
from tuneyard.trial.late_variables import LateVariables
from tuneyard.trial.messages import Imported, Importing, ToTrial, to_trial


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
    try:
        # Not getattr, which would make a lazily loaded module load.
        spec = object.__getattribute__(sys.modules[name], "__spec__")
    except (KeyError, AttributeError):
        return False
    return _is_library_spec(name, spec, own_package)


def _is_library_spec(name: str, spec: ModuleSpec | None, own_package: str) -> bool:
    if name.partition(".")[0] in (own_package, "__main__") or name.endswith(".__main__"):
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

    def __init__(self, own_package: str, warn: Callable[[str], None]) -> None:
        self._own_package = own_package
        self._late = LateVariables(functools.partial(is_library, own_package=own_package), warn)
        self._known = set(sys.modules)
        self._before_change: set[str] | None = None
        self._announcer: _Announcer | None = None

    def start(self, follower: socket.socket | None = None) -> None:
        """Until `new_imports` is called, tell the `follower` of each import as it begins."""
        if follower:
            self._announcer = _Announcer(self._own_package, Channel(follower, to_trial))
            sys.meta_path.insert(0, self._announcer)
            Channel(follower, to_trial).send(Importing(None))
        putenv = os.putenv

        def watched_putenv(key: Any, value: Any) -> None:
            if not self._by_library_import(sys._getframe(1)):
                self._before_change = self._before_change or set(sys.modules)
                self._stop_announcing()
                self._late.setting(os.fsdecode(key), os.fsdecode(value))
            putenv(key, value)

        os.putenv = watched_putenv

    def new_imports(self) -> Imported | None:
        """The libraries that have been imported since the last call, if there are any."""
        self._stop_announcing()
        self._late.stop()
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

    def _stop_announcing(self) -> None:
        if self._announcer:
            # A new list, since an import on another thread may be going through the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self._announcer]
            self._announcer = None

    def _by_library_import(self, frame: FrameType | None) -> bool:
        """Whether a library's import makes the change, and so would make it in the template too."""
        while frame and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return bool(frame and is_library(frame.f_globals.get("__name__", ""), self._own_package))


class _Announcer:
    """A finder that finds nothing itself. It tells of each library that the user's code imports."""

    def __init__(self, own_package: str, channel: Channel[ToTrial]) -> None:
        self._own_package = own_package
        self._channel = channel
        self._thread = os.getpid(), threading.get_ident()
        self._is_in_library = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if self._is_in_library or self._thread != (os.getpid(), threading.get_ident()):
            return None
        later = itertools.dropwhile(lambda finder: finder is not self, sys.meta_path)
        finders = [each for each in later if each is not self and hasattr(each, "find_spec")]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in finders)), None)
        loader: Any = spec and spec.loader
        is_own_loader = type(loader) is SourceFileLoader  # Other kinds may serve many modules.
        if is_own_loader and _is_library_spec(name, spec, self._own_package):
            loader.exec_module = functools.partial(self._execute, loader, loader.exec_module)
        return spec

    def _execute(self, loader: Any, execute: Callable[[Any], None], module: ModuleType) -> None:
        del loader.exec_module
        self._is_in_library = True
        self._channel.send(Importing(module.__name__))
        try:
            execute(module)
        finally:
            self._is_in_library = False
            self._channel.send(Importing(None))
