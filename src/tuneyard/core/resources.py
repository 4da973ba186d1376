"""Amounts of resources. All are integers: bytes of memory, thousandths of anything else."""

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


class Share(Struct, frozen=True):
    """What a trial holds: a request that has been given a node and devices."""

    node: str
    amounts: Mapping[str, int] = {}
    gpus: Mapping[str, int] = {}


class Grant(Share, frozen=True):
    """Capacity that an engine has handed over. Grants on one node add up."""

    exclusive: frozenset[str] = frozenset()
    """Devices that admit a single process, and so cannot be split."""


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
