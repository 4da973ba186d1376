"""A process that imports libraries, runs nothing, and forks one child for each attempt."""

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
from typing import NoReturn

from tuneyard.agent.templates.messages import (
    AttemptId,
    Fork,
    Forked,
    Kill,
    Preload,
    Reaped,
    SetProgram,
    UnsafeImport,
    to_template,
)
from tuneyard.system import files, processes
from tuneyard.transport.channel import Channel
from tuneyard.trial import process
from tuneyard.trial.libraries import ImportWatch, library_folders
from tuneyard.trial.program import Program

_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}


def main(control: int) -> NoReturn:
    try:
        Template(socket.socket(fileno=control)).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


class Template:
    _program: Program
    _imports: ImportWatch

    def __init__(self, control: socket.socket) -> None:
        control.set_inheritable(False)
        self._channel = Channel(control, to_template)
        self._attempts: dict[int, AttemptId] = {}
        self._dead: list[Reaped] = []
        self._unsafe_to_fork = False
        self._wake, self._waker = files.nonblocking_pipe()
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        processes.adopt_orphans()
        # A trial that is killed should leave in its log all that it printed.
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def serve(self) -> None:
        poll = select.poll()
        poll.register(self._channel.socket, select.POLLIN)
        poll.register(self._wake, select.POLLIN)
        while not self._channel.ended:
            if self._wake in dict(poll.poll()):
                os.read(self._wake, 4096)
                self._reap()
            for message in self._channel.receive():
                match message:
                    case Fork():
                        self._fork(message, self._channel.fds.popleft())
                    case Kill():
                        self._kill(message.attempt)
                    case Preload():
                        self._preload(message.modules)
                    case SetProgram():
                        self._program = message.program
                        self._program.adopt()
                        self._prepare_for_forks()

    def _preload(self, modules: list[str]) -> None:
        for name in modules:
            if self._unsafe_to_fork or name in sys.modules:
                continue
            # If it fails here, it fails in the trial that needs it, with the traceback in place.
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
            if not self._is_safe_to_fork():
                self._unsafe_to_fork = True
                self._channel.send(UnsafeImport(name))
        self._prepare_for_forks()

    def _prepare_for_forks(self) -> None:
        """Do once what every fork would otherwise pay for, or get wrong."""
        library_folders()
        self._imports = ImportWatch(self._program.own_package)
        # The first trial to exit would delete the temporary files that libraries made on import.
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        # A collection writes to every object, and so would copy every shared page.
        gc.freeze()

    def _is_safe_to_fork(self) -> bool:
        if _threads():
            # OpenBLAS starts a pool on import, but is careful to end it before a fork.
            if (probe := os.fork()) == 0:
                os._exit(0)
            os.waitpid(probe, 0)
        unknown = set(processes.children()) - self._attempts.keys()
        return not (
            _threads() or processes.uses_cuda(os.getpid()) or any(map(_in_our_session, unknown))
        )

    def _fork(self, order: Fork, fd: int) -> None:
        with socket.socket(fileno=fd) as connection:
            if self._unsafe_to_fork:
                return
            sys.stdout.flush()
            if (pid := os.fork()) == 0:
                self._become_trial(connection)
        self._attempts[pid] = order.attempt
        self._channel.send(Forked(order.attempt, pid))

    def _become_trial(self, connection: socket.socket) -> NoReturn:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._wake)
        os.close(self._waker)
        self._channel.close()
        # A session of its own, so that a trial which signals its whole group hits no other.
        os.setsid()
        processes.adopt_orphans()
        processes.die_with_parent()
        process.main(connection, self._program, self._imports)

    def _kill(self, attempt: AttemptId) -> None:
        for pid, running in self._attempts.items():
            if running == attempt:
                os.kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        for pid, code in processes.reap().items():
            if attempt := self._attempts.pop(pid, None):
                self._dead.append(Reaped(attempt, code))
        # Not before the last stray has gone: a loader child can still hold GPU memory.
        if self._dead and not processes.kill_children(keep=self._attempts):
            self._channel.send(*self._dead)
            self._dead.clear()


def _threads() -> list[str]:
    """The names of the other threads of this process, none of which a fork would inherit."""
    return [name for name in processes.other_threads() if name not in _FORK_SAFE_THREADS]


def _in_our_session(pid: int) -> bool:
    """Tells a child that an import started from one that a dead trial left."""
    return processes.session_of(pid) == os.getsid(0)
