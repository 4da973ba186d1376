"""What a driver notes about once a second for those who look on, and what they ask of it."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from tuneyard.core.resources import Grant, Share

_ORDERS = "orders"


class Use(Struct, frozen=True, array_like=True):
    """In bytes."""

    host: int = 0
    gpu: int = 0
    gpu_reserved: int = 0


class Sight(Struct, frozen=True):
    share: Share | None
    use: Use | None
    waits_for: str
    borrowed: bool


class Outlook(Struct, frozen=True):
    time: float = 0.0
    ended: str = ""
    """How the run ended, if it got to say."""
    metric: str | None = None
    mode: str | None = None
    total: int | None = None
    nodes: list[Grant] = []
    booked: dict[str, tuple[int, int]] = {}
    paused_memory: tuple[int, int] = (0, 0)
    disk_budget: int | None = None
    next_waits_for: str = ""
    trials: dict[int, Sight] = {}


class Order(Struct, frozen=True):
    verb: Literal["pause", "resume", "stop"]
    trial: int | None


def post(folder: Path, order: Order) -> Path:
    """Leave it as a file, which works from any machine. The driver deletes what it has taken."""
    (folder / _ORDERS).mkdir(exist_ok=True)
    draft = folder / f".order-{os.urandom(6).hex()}"
    draft.write_bytes(msgspec.json.encode(order))
    return draft.replace(folder / _ORDERS / draft.name[1:])


def take_orders(folder: Path) -> Iterator[Order]:
    with contextlib.suppress(OSError):
        for path in sorted((folder / _ORDERS).iterdir(), key=os.path.getmtime):
            text = path.read_bytes()
            path.unlink()
            with contextlib.suppress(msgspec.DecodeError):
                yield msgspec.json.decode(text, type=Order)
