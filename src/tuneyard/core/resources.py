"""Amounts of resources. All are integers: bytes of memory, thousandths of anything else."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

CPU = "CPU"
GPU = "GPU"
MEMORY = "memory"

WHOLE = 1000
"""One CPU, one GPU or one unit of a custom resource."""


class Request(Struct, frozen=True):
    """What a trial needs on one node."""

    amounts: Mapping[str, int] = {}
    gpus: tuple[int, ...] = ()
    """Pieces of at most one GPU. Each must fit on a single device."""
    safe: bool = False
    """It has lost work to a preemption, and must not go on a revocable node again."""


class Share(Struct, frozen=True):
    """What a trial holds: a request that has been given a node and devices."""

    node: str
    amounts: Mapping[str, int] = {}
    gpus: Mapping[str, int] = {}

    def beyond(self, other: "Share") -> "Share":
        """The part of this share that the other lacks."""
        amounts, gpus = Counter(self.amounts), Counter(self.gpus)
        return Share(self.node, amounts - Counter(other.amounts), gpus - Counter(other.gpus))

    def covers(self, other: "Share") -> bool:
        return not other.beyond(self)

    def union(self, other: "Share") -> "Share":
        amounts, gpus = Counter(self.amounts), Counter(self.gpus)
        return Share(self.node, amounts | Counter(other.amounts), gpus | Counter(other.gpus))

    def without_cpu(self) -> "Share":
        return Share(self.node, {k: n for k, n in self.amounts.items() if k != CPU}, self.gpus)

    def plus(self, other: "Share") -> "Share":
        amounts, gpus = Counter(self.amounts), Counter(self.gpus)
        return Share(self.node, amounts + Counter(other.amounts), gpus + Counter(other.gpus))

    def overlaps(self, other: "Share") -> bool:
        shared = self.amounts.keys() & other.amounts.keys() or self.gpus.keys() & other.gpus.keys()
        return self.node == other.node and bool(shared)

    def __bool__(self) -> bool:
        return bool(self.amounts or self.gpus)

    def resized(self, request: Request) -> "Share | None":
        """The request on this share's devices, if a running process can take that up.

        It cannot change its devices, which CUDA reads once and for all.
        """
        if sum(request.gpus) == sum(self.gpus.values()) and len(request.gpus) >= len(self.gpus):
            return Share(self.node, request.amounts, self.gpus)
        if len(request.gpus) != len(self.gpus):
            return None
        return Share(self.node, request.amounts, dict(zip(self.gpus, request.gpus, strict=True)))


class Grant(Share, frozen=True):
    """Capacity that an engine has handed over. Grants on one node add up."""

    exclusive: frozenset[str] = frozenset()
    """Devices that admit a single process, and so cannot be split."""
    revocable: bool = False
    """Others can take the node away at short notice."""


class Need(Struct, frozen=True):
    """Capacity that an engine could supply, and that something would use at once."""

    shares: tuple[Share, ...]
    """All are needed together. Each lies where it would fit if no one else used the engine."""
    requests: tuple[Request, ...] = ()
    """The same, for anywhere. Empty if only those very nodes and devices will do."""


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def format_amount(name: str, amount: int) -> str:
    if name == MEMORY:
        return f"{format_bytes(amount)} of memory"
    return f"{amount / WHOLE:g} {name}"
