"""Memory from inside a trial: measuring peaks, capping PyTorch, and recognising out-of-memory."""

import contextlib
import gc
import re
import sys
from collections.abc import Mapping
from typing import Any

from tuneyard.common.errors import causes
from tuneyard.common.lazy import after_import
from tuneyard.core.resources import GPU, MEMORY
from tuneyard.system.memory import peak_resident
from tuneyard.trial.messages import Usage

_GPU_EXHAUSTED = re.compile(
    r"OutOfMemoryError|ResourceExhaustedError|RESOURCE_EXHAUSTED|CUDA[\w :]*out.of.memory"
    r"|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED",
    re.IGNORECASE,
)


def usage(device: int) -> Usage:
    peak = peak_resident()
    if (cuda := _running_cuda()) is None:
        return Usage(peak)
    return Usage(peak, cuda.max_memory_reserved(device), cuda.memory_reserved(device))


def release_gpu_cache() -> None:
    """Between two trials of one process. A model is often part of a reference cycle."""
    gc.collect()
    if cuda := _running_cuda():
        cuda.empty_cache()


def ran_out_of(error: BaseException) -> str | None:
    """The resource whose lack caused an error, however a framework has wrapped it."""
    for cause in causes(error):
        with contextlib.suppress(Exception):
            text = f"{type(cause).__name__}: {cause}"
            if "DefaultCPUAllocator" not in text and _GPU_EXHAUSTED.search(text):
                return GPU
            if isinstance(cause, MemoryError) or "DefaultCPUAllocator" in text:
                return MEMORY
    return None


class Allocator:
    """Limits PyTorch's CUDA allocator to the share, without importing torch or starting CUDA."""

    def __init__(self) -> None:
        self._caps: Mapping[int, float] = {}
        self._hooked = False

    def cap(self, caps: Mapping[int, float]) -> None:
        self._caps = caps
        if cuda := _running_cuda():
            self._apply()
            cuda.empty_cache()  # Lowering the cap frees no memory by itself.
        elif not self._hooked and any(cap < 1 for cap in caps.values()):
            self._hooked = True
            after_import("torch", lambda torch: torch.cuda._lazy_call(self._apply))

    def _apply(self) -> None:
        for device, cap in self._caps.items():
            sys.modules["torch"].cuda.set_per_process_memory_fraction(float(cap), device)


def _running_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda and cuda.is_initialized() else None
