"""Stands in for the NVIDIA driver, at the boundary of NVML."""

import pynvml


class FakeGpus:
    def __init__(self, folder, count, exclusive=False, names=None, mig=0):
        self.uuids = [f"GPU-{index:08d}-fake" for index in range(count)]
        self._exclusive, self._names, self._mig = exclusive, names, mig

    def install(self, set_attribute, set_variable):
        for name in dir(self):
            if name.startswith("nvml"):
                set_attribute(pynvml, name, getattr(self, name))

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
