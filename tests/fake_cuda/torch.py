"""The part of PyTorch that faces CUDA: a caching allocator with a cap, on a fake card."""

import os

from fake_gpu import CONTEXT, TOTAL, OutOfMemoryError, hold, resident


class _Cuda:
    """Stands in for `torch.cuda`."""

    def __init__(self):
        self.fraction = 1.0
        self._card = None
        self._queued = []
        self._allocated = self._reserved = self._peak = 0

    def use(self, size):
        """Have this many bytes of tensors from now on."""
        if self._card is None:
            self._card = os.environ["CUDA_VISIBLE_DEVICES"]
            self._reserve(0)
            for call in self._queued:
                call()
        assert os.getpid() in resident(self._card), "it runs while it is suspended"
        free = TOTAL - sum(resident(self._card).values())
        if size > self._reserved and (size > self.fraction * TOTAL or size - self._reserved > free):
            raise OutOfMemoryError("CUDA out of memory.")
        self._allocated = size
        self._reserve(max(size, self._reserved))

    def neighbours(self):
        return len(resident(self._card))

    def _reserve(self, size):
        self._reserved, self._peak = size, max(size, self._peak)
        hold(os.getpid(), self._card, CONTEXT + size)

    def _lazy_call(self, call):
        self._queued.append(call)

    def is_initialized(self):
        return self._card is not None

    def set_per_process_memory_fraction(self, fraction, device):
        assert isinstance(fraction, float)
        self.fraction = fraction

    def empty_cache(self):
        self._reserve(self._allocated)

    def memory_reserved(self, device):
        return self._reserved

    def max_memory_reserved(self, device):
        return self._peak


cuda = _Cuda()
