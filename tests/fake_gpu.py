"""Stands in for the NVIDIA driver, at the boundaries of NVML and CUDA.

A card's memory is a folder with one file for each process that holds some. The CUDA side is in
`fake_cuda`, which processes find on their path.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pynvml

GB = 10**9
TOTAL = int(os.environ.get("FAKE_GPU_GB", 16)) * GB
CONTEXT = GB // 2
FOLDER = "FAKE_GPU_FOLDER"
CUDA_PATH = str(Path(__file__).with_name("fake_cuda"))


class OutOfMemoryError(RuntimeError):
    """Not in the fake `torch`, or unpickling it would import that into the tests' process."""


def holdings(card=None):
    """Each live process's entry."""
    found = {}
    for file in Path(os.environ[FOLDER]).glob("[0-9]*"):
        if is_alive(file.name):
            found[int(file.name)] = json.loads(file.read_text())
    return {pid: entry for pid, entry in found.items() if card in (None, entry["card"])}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def resident(card):
    return {pid: entry["size"] for pid, entry in holdings(card).items() if not entry["suspended"]}


def hold(pid, card, size, suspended=False):
    draft = Path(os.environ[FOLDER], f"draft-{pid}")
    draft.write_text(json.dumps({"card": card, "size": size, "suspended": suspended}))
    draft.replace(draft.with_name(str(pid)))


def fault(name):
    """Whether a test has asked for a CUDA call to fail."""
    return Path(os.environ[FOLDER], name).exists()


class FakeGpus:
    """Replaces the functions of `pynvml` with ones that describe fake cards."""

    def __init__(self, folder, count, exclusive=False, names=None, mig=0):
        self.folder = Path(folder)
        self.uuids = [f"GPU-{index:08d}-fake" for index in range(count)]
        self._exclusive, self._names, self._mig = exclusive, names, mig

    def install(self, set_attribute=setattr, set_variable=os.environ.__setitem__):
        self.folder.mkdir(exist_ok=True)
        set_variable(FOLDER, str(self.folder))
        set_attribute(sys, "path", [CUDA_PATH, *sys.path])
        for name in dir(self):
            if name.startswith("nvml"):
                set_attribute(pynvml, name, getattr(self, name))

    def break_call(self, name):
        (self.folder / name).touch()

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return uuid

    def nvmlDeviceGetMemoryInfo(self, handle):
        return SimpleNamespace(total=TOTAL, used=sum(resident(handle).values()))

    def nvmlDeviceGetComputeRunningProcesses(self, handle):
        return [SimpleNamespace(pid=pid, usedGpuMemory=n) for pid, n in resident(handle).items()]

    def nvmlInit(self):
        pass

    def nvmlShutdown(self):
        pass

    def nvmlDeviceGetCount(self):
        return len(self.uuids)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self.uuids[index]

    def nvmlDeviceGetUUID(self, handle):
        return handle

    def nvmlDeviceGetName(self, handle):
        return self._names[self.uuids.index(handle)] if self._names else "Fake"

    def nvmlDeviceGetComputeMode(self, handle):
        return pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if self._exclusive else 0

    def nvmlDeviceGetMigMode(self, handle):
        if not self._mig:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2

    def nvmlDeviceGetMaxMigDeviceCount(self, handle):
        return 7

    def nvmlDeviceGetMigDeviceHandleByIndex(self, handle, index):
        if index >= self._mig:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return f"MIG-{index}-of-{handle}"
