"""Running Python code in a forked process, as if Python had just been started for it."""

import builtins
import gc
import importlib
import io
import itertools
import os
import runpy
import signal
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import NoReturn

from tuneyard.common.lazy import after_import
from tuneyard.trial import exiting
from tuneyard.trial.command import hooks
from tuneyard.trial.command.python import PythonProgram
from tuneyard.trial.libraries import ImportWatch
from tuneyard.trial.messages import Imported
from tuneyard.trial.program import DEFAULT_PATH

SEND_IMPORTS = signal.SIGURG
"""Has the process say what it has imported. Any program that it may have become ignores this."""


def run(main: Callable[[], object], own_package: str) -> NoReturn:
    """Call `main`, and exit as Python would after it."""
    gc.freeze()  # What exists now is the trial's, and must not be closed on exit.
    _reopen_streams()
    hooks.install(after_import)
    imports, pid = ImportWatch(own_package, hooks.warn), os.getpid()
    imports.start()

    def send_imports() -> None:
        if os.getpid() == pid:
            new = imports.new_imports() or Imported([], [])
            hooks.call("imported", new.modules, new.unsafe, wait=False)

    def answer_once(*_: object) -> None:
        if next(requests) == 0:  # A repeat must not interrupt the answer with an empty one.
            send_imports()

    requests = itertools.count()
    signal.signal(SEND_IMPORTS, answer_once)
    signal.siginterrupt(SEND_IMPORTS, False)
    status = _exit_status(main)
    send_imports()
    exiting.run_exit_handlers(sys.modules["__main__"])
    if status < 0:
        signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


def run_program(program: PythonProgram) -> None:
    sys.path[:] = [program.folder] * (not sys.flags.safe_path) + DEFAULT_PATH
    importlib.invalidate_caches()
    run_main(program)


def run_main(program: PythonProgram) -> None:
    target = ["-m", program.target] if program.is_module else [program.target]
    sys.orig_argv = [sys.executable, *target, *program.arguments]
    sys.argv[:] = [target[0], *program.arguments]
    if program.is_module:
        _new_main()
        runpy._run_module_as_main(program.target)  # type: ignore[attr-defined]
    else:
        _run_script(program.target)


def _run_script(script: str) -> None:
    main, file = _new_main(), os.path.join(os.getcwd(), script)
    loader = SourceFileLoader("__main__", file)
    vars(main).update(__file__=file, __loader__=loader)
    if sys.version_info < (3, 15):
        vars(main).update(__cached__=None)
    exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


def show_error(error: BaseException) -> None:
    """Print the traceback from where the user's code begins."""
    frames: TracebackType | None = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("tuneyard."):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def _new_main() -> ModuleType:
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    if sys.version_info < (3, 14):
        vars(main).update(__annotations__={})
    return main


def _exit_status(main: Callable[[], object]) -> int:
    try:
        main()
    except SystemExit as end:
        if isinstance(end.code, int | None):
            return (end.code or 0) & 0xFF
        print(end.code, file=sys.stderr)
        return 1
    except BaseException as error:
        show_error(error)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _reopen_streams() -> None:
    """The template's objects remember that they wrote to a file, in which they could seek."""
    for number, name in enumerate(("stdout", "stderr"), start=1):
        old, raw = getattr(sys, f"__{name}__"), io.FileIO(number, "w", closefd=False)
        raw.name = f"<{name}>"
        new = io.TextIOWrapper(io.BufferedWriter(raw), old.encoding, old.errors, None, True)
        new.mode = "w"  # type: ignore[misc]
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
