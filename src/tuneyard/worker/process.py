"""The life of a forked process: made to look newly started, and ended as a program ends."""

import atexit
import contextlib
import ctypes
import faulthandler
import gc
import io
import os
import signal
import socket
import sys
import threading
import traceback
from typing import NoReturn

from tuneyard.common.channel import Channel
from tuneyard.core.lifecycle import Outcome
from tuneyard.worker import messages, runner
from tuneyard.worker.libraries import ImportWatch
from tuneyard.worker.program import Program
from tuneyard.worker.session import Session

_FILE = io.IOBase.__base__
_flush_c_streams = ctypes.CDLL(None).fflush


def main(connection: socket.socket, program: Program, imports: ImportWatch) -> NoReturn:
    status = 1
    try:
        session = Session(Channel(connection, messages.to_trial), program, imports)
        _freshen(program, session.assignment.folder)
        Session.current = session
        ended = runner.run(session)
        # A child that the trainable forked comes through here too, if it falls off the end.
        if os.getpid() == session.pid:
            session.send(ended)
        status = int(ended.outcome is Outcome.RAISED)
        _wind_down()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _freshen(program: Program, folder: str) -> None:
    for target, name in enumerate(program.logs, start=1):
        if os.sep in name:
            os.makedirs(os.path.join(folder, os.path.dirname(name)), exist_ok=True)
        log = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, target)
        os.close(log)
    if program.start_in_trial_folder:
        os.chdir(folder)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable()
    # Python reseeds `random` on a fork. These two would give every trial the same numbers.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _wind_down() -> None:
    """Do what a program relies on at exit, without the cost of tearing down every module."""
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    # The template froze its objects, so these are only the trial's own.
    files = [found for found in gc.get_objects() if _FILE in type(found).__mro__]
    for file in [*files, sys.stdout, sys.stderr]:
        with contextlib.suppress(Exception):
            file.flush()
    # A compressed file writes its ending on close, into a plain file that must still be open.
    for file in sorted(files, key=lambda file: type(file).__module__ == "_io"):
        with contextlib.suppress(Exception):
            file.close()
    _flush_c_streams(None)
