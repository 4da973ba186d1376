"""Keeping hold of every descendant, whatever it does to get away.

A subreaper inherits the orphans below it. Each trial is one, so while it lives its daemons stay
its own. Its template is one too, so once the trial is dead they are the template's unknown
children, and are killed.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Container

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children() -> list[int]:
    pid = os.getpid()
    try:
        with open(f"/proc/{pid}/task/{pid}/children", "rb", buffering=0) as listing:
            return [int(child) for child in listing.read().split()]
    except FileNotFoundError:  # Not every kernel is built with that file.
        import psutil

        return [child.pid for child in psutil.Process().children()]


def kill_children(but: Container[int] = ()) -> list[int]:
    """Kill them, and return those that will now die. Their own children become ours next."""
    killed = []
    for pid in children():
        if pid not in but:
            with contextlib.suppress(PermissionError, ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                killed.append(pid)
    return killed


def reap() -> dict[int, int]:
    """The exit code, or the negated signal, of each child that has ended."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (found := os.waitpid(-1, os.WNOHANG))[0]:
            ended[found[0]] = os.waitstatus_to_exitcode(found[1])
    return ended


def _prctl(option: int, value: int) -> None:
    if _libc.prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
