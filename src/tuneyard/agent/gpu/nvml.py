"""The GPUs that this process may use, as NVML sees them."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import pynvml

from tuneyard.common.errors import TuneError

_MAX_SLACK = 2_000_000_000


@dataclass(frozen=True)
class Gpu:
    """A card, or a MIG instance of one."""

    id: str
    """What goes into `CUDA_VISIBLE_DEVICES`."""
    uuid: str | None = None
    """None where NVML does not know the card, or cannot tell which one `id` means."""
    exclusive: bool = False
    """Its compute mode admits only one process."""


def discover(declared: int | None) -> list[Gpu]:
    """The GPUs to schedule on. `declared` overrides their number, even if there are fewer."""
    mask = _inherited_mask()
    with nvml() as present:
        handles = _handles() if present else []
        found = _all_devices(handles) if mask is None else _devices_in_mask(mask, handles)
    if declared is None:
        return found
    if mask is not None and declared > len(mask):
        raise TuneError(
            f"num_gpus={declared}, but CUDA_VISIBLE_DEVICES={','.join(mask)} allows {len(mask)}. "
            "Declare fewer, or change the variable."
        )
    ids = mask or [str(index) for index in range(declared)]
    return found[:declared] + [Gpu(name) for name in ids[len(found) : declared]]


def visible() -> list[Gpu]:
    """The cards in `CUDA_VISIBLE_DEVICES`, including declared ones that NVML does not know."""
    mask = _inherited_mask()
    return discover(None if mask is None else len(mask))


@contextlib.contextmanager
def nvml() -> Iterator[bool]:
    """Yields whether this machine has a working NVIDIA driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield False
        return
    try:
        yield True
    finally:
        pynvml.nvmlShutdown()


def _inherited_mask() -> list[str] | None:
    """The entries of `CUDA_VISIBLE_DEVICES`, or None if it is not set."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    if mask is None:
        return None
    # As CUDA does, stop at the first entry that names no device, such as -1.
    entries = map(str.strip, mask.split(","))
    valid = takewhile(lambda entry: entry.isdigit() or entry.startswith(("GPU-", "MIG-")), entries)
    return list(dict.fromkeys(valid))


def _handles() -> list[Any]:
    handles = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        # A cgroup may hide the cards of other jobs.
        with contextlib.suppress(pynvml.NVMLError):
            handles.append(pynvml.nvmlDeviceGetHandleByIndex(index))
    return handles


def _all_devices(handles: list[Any]) -> list[Gpu]:
    return [_describe(unit) for card in handles for unit in _instances(card) or [card]]


def _devices_in_mask(mask: list[str], handles: list[Any]) -> list[Gpu]:
    known = _all_devices(handles)
    # NVML numbers cards by bus and CUDA by speed, so the two agree only if the cards are alike.
    same_order = (
        os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        or len({pynvml.nvmlDeviceGetName(card) for card in handles}) == 1
    )
    found = []
    for entry in mask:
        if not entry.isdigit():
            matches = [gpu for gpu in known if gpu.id.startswith(entry)]
        elif int(entry) < len(handles):
            matches = [_describe(handles[int(entry)]) if same_order else Gpu(entry)]
        else:
            matches = []
        if len(matches) != 1:
            break
        found.append(replace(matches[0], id=entry))
    return found


def _instances(card: Any) -> list[Any]:
    """The MIG instances that a card is split into, if it is."""
    instances = []
    with contextlib.suppress(pynvml.NVMLError):
        if pynvml.nvmlDeviceGetMigMode(card)[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with contextlib.suppress(pynvml.NVMLError):
                    instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index))
    return instances


def _describe(handle: Any) -> Gpu:
    uuid = pynvml.nvmlDeviceGetUUID(handle)
    mode = pynvml.NVML_COMPUTEMODE_DEFAULT
    with contextlib.suppress(pynvml.NVMLError):
        mode = pynvml.nvmlDeviceGetComputeMode(handle)
    return Gpu(uuid, uuid, exclusive=mode != pynvml.NVML_COMPUTEMODE_DEFAULT)


@dataclass(frozen=True)
class Reading:
    """One measurement of a card's memory, in bytes."""

    total: int
    used: int
    by_process: dict[int, int]
    """May be incomplete: in a container NVML can give the host's pids, or no amounts."""

    @property
    def slack(self) -> int:
        """How much can be in use on a card that still counts as free, as by a desktop."""
        return min(_MAX_SLACK, self.total // 10)


def read(uuid: str) -> Reading | None:
    """Measure a card, or return None if it cannot be read. Call this inside `nvml()`."""
    try:
        handle = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError:
        return None
    by_process = {}
    with contextlib.suppress(pynvml.NVMLError):
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
            if process.pid and process.usedGpuMemory:
                by_process[process.pid] = process.usedGpuMemory
    return Reading(memory.total, memory.used, by_process)
