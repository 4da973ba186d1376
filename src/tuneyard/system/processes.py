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

_KERNEL_LISTS_CHILDREN = os.path.exists("/proc/thread-self/children")

_libc = ctypes.CDLL(None, use_errno=True)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children(pid: int | None = None) -> list[int]:
    pid = pid or os.getpid()
    if not _KERNEL_LISTS_CHILDREN:
        import psutil

        with contextlib.suppress(psutil.Error):
            return [child.pid for child in psutil.Process(pid).children()]
    found: list[int] = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with open(f"/proc/{pid}/task/{thread}/children", "rb", buffering=0) as listing:
                found += map(int, listing.read().split())
    return found


def process_tree(pid: int) -> list[int]:
    """A process and all of its descendants."""
    found = [pid]
    for parent in found:
        found += children(parent)
    return found


def signal_tree(pid: int, number: int) -> None:
    """Go round until no new process shows, since one may fork before it is stopped."""
    done: set[int] = set()
    while new := [process for process in process_tree(pid) if process not in done]:
        for process in new:
            with contextlib.suppress(PermissionError, ProcessLookupError):
                os.kill(process, number)
        done.update(new)
        if number != signal.SIGSTOP:
            break


def uses_cuda(pid: int) -> bool:
    """Whether a process has initialised CUDA. NVML, which is harmless, opens other devices."""
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/fd/{fd}") == "/dev/nvidia-uvm":
                    return True
    return False


def kill_children(keep: Container[int] = ()) -> list[int]:
    """Kill them, and return those that will now die. Their own children become ours next."""
    killed = []
    for pid in children():
        if pid not in keep:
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
