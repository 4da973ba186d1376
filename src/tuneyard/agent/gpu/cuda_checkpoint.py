"""Moves a process's GPU memory to the host and back: `probe`, `suspend PID` or `restore PID`.

This runs as a separate program, because the calls block and initialise CUDA in their caller. On
failure it prints the cause, and exits with REFUSED if the target process is unharmed.
"""

import ctypes
import os
import sys
from typing import Any

from tuneyard.system import processes

REFUSED = 3

_MIN_DRIVER = 12080
"""The CUDA version of driver 570."""
_LOCK_TIMEOUT_MS = 10_000
_PATTERN = 0x5A


class RefusedError(Exception):
    """The NVIDIA driver refused to suspend a process, and left it as it was."""


def main() -> None:
    action, *pids = sys.argv[1:]
    try:
        if action == "probe":
            probe()
        else:
            {"suspend": suspend, "restore": restore}[action](int(pids[0]))
    except Exception as error:
        print(error)
        sys.exit(REFUSED if isinstance(error, RefusedError) else 1)


def suspend(pid: int) -> None:
    try:
        _call("cuInit", 0)
        lock = _driver().CUcheckpointLockArgs()
        lock.timeoutMs = _LOCK_TIMEOUT_MS  # The default, 0, waits for ever.
        _call("cuCheckpointProcessLock", pid, lock)
    except Exception as error:
        raise RefusedError(error) from error
    try:
        _call("cuCheckpointProcessCheckpoint", pid, None)
    except RuntimeError as error:
        _call("cuCheckpointProcessUnlock", pid, None)
        raise RefusedError(error) from error


def restore(pid: int) -> None:
    _call("cuInit", 0)
    _call("cuCheckpointProcessRestore", pid, None)
    _call("cuCheckpointProcessUnlock", pid, None)


def probe() -> None:
    """Check that suspending and restoring work here, on a throwaway process."""
    _driver()
    ready, ready_writer = os.pipe()
    resume, resume_writer = os.pipe()
    if (pid := os.fork()) == 0:
        _run_test_process(ready_writer, resume)
    os.close(ready_writer)
    (version,) = _call("cuDriverGetVersion")
    if version < _MIN_DRIVER:
        raise RuntimeError("it needs NVIDIA driver 570 or later")
    if not os.read(ready, 1):
        raise RuntimeError("a test process could not use the card")
    suspend(pid)
    restore(pid)
    os.write(resume_writer, b".")
    if os.waitpid(pid, 0)[1]:
        raise RuntimeError("a test process did not get its memory back")


def _run_test_process(ready_writer: int, resume: int) -> None:
    """Put a byte on the GPU, wait to be suspended and restored, and check the byte."""
    intact = False
    try:
        processes.die_with_parent()
        _call("cuInit", 0)
        (context,) = _call("cuDevicePrimaryCtxRetain", *_call("cuDeviceGet", 0))
        _call("cuCtxSetCurrent", context)
        (memory,) = _call("cuMemAlloc", 1)
        _call("cuMemsetD8", memory, _PATTERN, 1)
        _call("cuCtxSynchronize")
        os.write(ready_writer, b".")
        os.read(resume, 1)
        byte = ctypes.c_ubyte()
        _call("cuMemcpyDtoH", ctypes.addressof(byte), memory, 1)
        intact = byte.value == _PATTERN
    finally:
        os._exit(not intact)


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise RuntimeError("it needs cuda-bindings, which the cuda extra installs") from error
    return driver


def _call(name: str, *arguments: Any) -> list[Any]:
    status, *values = getattr(_driver(), name)(*arguments)
    if int(status):
        raise RuntimeError(f"{name} returned {status!r}")
    return list(values)
