"""A template: a process that imports libraries once, and forks a child for each attempt."""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from tuneyard.agent.templates.messages import (
    AttemptId,
    Declined,
    Fork,
    Forked,
    Preload,
    Preloaded,
    Reaped,
    SetProgram,
    UnsafeImport,
    to_template,
)
from tuneyard.agent.templates.randomness import Generators
from tuneyard.system import files, processes
from tuneyard.transport.channel import Channel
from tuneyard.trial import interpreter, late_variables, process
from tuneyard.trial.libraries import ImportWatch, library_folders
from tuneyard.trial.program import DEFAULT_PATH, Program

_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}


def main(control: int, default_path: list[str]) -> NoReturn:
    DEFAULT_PATH[:] = default_path
    try:
        Template(socket.socket(fileno=control)).serve()
        processes.kill_descendants()  # The supervisor may have been killed along with the agent.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class Template:
    """Carries out the agent's orders to import and to fork, and reports each attempt's exit."""

    _program: Program
    _imports: ImportWatch

    def __init__(self, control: socket.socket) -> None:
        control.set_inheritable(False)
        self._channel = Channel(control, to_template)
        self._attempts: dict[int, AttemptId] = {}
        self._unreported_exits: list[Reaped] = []
        self._unsafe_to_fork = False
        self._first_environment = dict(os.environ)
        self._generators = Generators()
        self._signal_reader, self._signal_writer = files.nonblocking_pipe()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)
        processes.adopt_orphans()
        # Trials inherit this. If one is killed, its log still has every line that it printed.
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def serve(self) -> None:
        poll = select.poll()
        poll.register(self._channel.socket, select.POLLIN)
        poll.register(self._signal_reader, select.POLLIN)
        while not self._channel.ended:
            if self._signal_reader in dict(poll.poll()):
                os.read(self._signal_reader, 4096)
                self._reap()
            for message in self._channel.receive():
                match message:
                    case Fork():
                        self._fork(message, self._channel.fds.popleft())
                    case Preload():
                        self._preload(message.modules)
                        self._channel.send(Preloaded())
                    case SetProgram():
                        self._program = message.program
                        with self._generators.watching():
                            self._program.adopt()
                        interpreter.prepare(self._program)
                        self._prepare_for_forks()
                        gc.enable()

    def _preload(self, modules: list[str]) -> None:
        for name in modules:
            if self._unsafe_to_fork or name in sys.modules:
                continue
            package = name.partition(".")[0]
            is_needed = package in sys.modules or name in self._program.libraries
            if not (is_needed or package in sys.stdlib_module_names):
                late_variables.learned_packages.add(package)
            # An import that fails here fails again in the trial, whose log gets the traceback.
            with (
                self._generators.watching(),
                _noting_variables_read(late_variables.variables_read),
                contextlib.suppress(Exception, SystemExit),
            ):
                importlib.import_module(name)
            gc.freeze()  # So that the next import's objects are the only ones to search.
            if not self._is_safe_to_fork():
                self._unsafe_to_fork = True
                self._channel.send(UnsafeImport(name))
        self._prepare_for_forks()

    def _prepare_for_forks(self) -> None:
        """Do once, after imports, what every child would otherwise have to do."""
        library_folders()
        self._imports = ImportWatch(self._program.own_package, interpreter.warn)
        # Otherwise the first trial to exit deletes the temporary files that imports have made.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        # A garbage collection writes to every object, which would copy every shared page.
        gc.freeze()

    def _is_safe_to_fork(self) -> bool:
        """Whether the imports have left no thread, child, CUDA context or shared random state."""
        if not self._generators.can_reseed:
            return False
        if _threads():
            # OpenBLAS starts threads on import, but ends them before a fork. Let it do so.
            if (probe := os.fork()) == 0:
                os._exit(0)
            os.waitpid(probe, 0)
        # Orphans of attempts are in other sessions, so a child in this one is from an import.
        unknown = set(processes.children()) - self._attempts.keys()
        has_child = os.getsid(0) in map(processes.session_of, unknown)
        return not (has_child or _threads() or processes.uses_cuda(os.getpid()))

    def _fork(self, order: Fork, fd: int) -> None:
        attempt = order.attempt
        too_late = {
            name: value
            for name, value in order.variables.items()
            if name in late_variables.variables_read and self._first_environment.get(name) != value
        }
        with socket.socket(fileno=fd) as connection:
            if self._unsafe_to_fork or too_late:
                self._channel.send(Declined(attempt, too_late))
                return
            sys.stdout.flush()
            if (pid := os.fork()) == 0:
                os.environ.update(order.variables)
                self._become_attempt(order, connection)
        self._attempts[pid] = attempt

    def _become_attempt(self, order: Fork, connection: socket.socket) -> NoReturn:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._signal_reader)
        os.close(self._signal_writer)
        self._channel.send(Forked(order.attempt, os.getpid()))
        self._channel.close()
        # In its own session, a trial that signals its whole process group hits no other trial.
        os.setsid()
        processes.adopt_orphans()
        processes.die_with_parent()
        self._generators.reseed()
        process.main(connection, self._program, self._imports, order.is_followed)

    def _reap(self) -> None:
        for pid, code in processes.reap().items():
            if attempt := self._attempts.pop(pid, None):
                self._unreported_exits.append(Reaped(attempt, code))
        # An exit is reported only when no orphan is left: a data loader can still hold GPU memory.
        if self._unreported_exits and not processes.kill_children(keep=self._attempts):
            # New attempts write to this socket too, and only a short write is never interleaved.
            for reaped in self._unreported_exits:
                self._channel.send(reaped)
            self._unreported_exits.clear()


@contextlib.contextmanager
def _noting_variables_read(names: set[str]) -> Iterator[None]:
    """Lightning, for one, reads RANK on import, and so would make every worker rank 0."""
    kind = type(os.environ)
    read = kind.__getitem__

    def noted(environ: Any, name: str) -> Any:
        names.add(name)
        return read(environ, name)

    kind.__getitem__ = noted  # type: ignore[method-assign]
    try:
        yield
    finally:
        kind.__getitem__ = read  # type: ignore[method-assign]


def _threads() -> list[str]:
    """The threads that a forked child would miss."""
    return [name for name in processes.other_threads() if name not in _FORK_SAFE_THREADS]
