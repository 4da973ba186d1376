"""The CUDA driver calls that suspending needs, on a fake card. Each returns a status first."""

import ctypes
import os
import time
from pathlib import Path
from types import SimpleNamespace

from fake_gpu import CONTEXT, FOLDER, fault, hold, holdings

CUcheckpointLockArgs = SimpleNamespace
NOT_SUPPORTED = 801
_memory = {}


def cuInit(flags):
    while fault("stall"):
        Path(os.environ[FOLDER], "stalled").touch()
        time.sleep(0.01)
    return (0,)


def cuDriverGetVersion():
    return 0, 12040 if fault("old driver") else 12080


def cuDeviceGet(ordinal):
    return 0, ordinal


def cuDevicePrimaryCtxRetain(device):
    hold(os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], CONTEXT)
    return 0, "context"


def cuCtxSetCurrent(context):
    return (0,)


def cuCtxSynchronize():
    return (0,)


def cuMemAlloc(size):
    return 0, "address"


def cuMemsetD8(address, value, count):
    _memory[address] = value
    return (0,)


def cuMemcpyDtoH(target, address, count):
    ctypes.memset(target, _memory[address], count)
    return (0,)


def cuCheckpointProcessLock(pid, arguments):
    assert arguments.timeoutMs > 0
    return (0,)


def cuCheckpointProcessUnlock(pid, arguments):
    return (0,)


def cuCheckpointProcessCheckpoint(pid, arguments):
    return _move(pid, suspended=True, failing="checkpoint")


def cuCheckpointProcessRestore(pid, arguments):
    return _move(pid, suspended=False, failing="restore")


def _move(pid, suspended, failing):
    entry = holdings()[pid]
    if fault(failing) and entry["size"] > CONTEXT:  # The probe's small process gets through.
        return (NOT_SUPPORTED,)
    hold(pid, entry["card"], entry["size"], suspended)
    return (0,)
