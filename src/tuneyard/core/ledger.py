"""What has been granted, what is booked, and where a request fits."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from tuneyard.core.resources import GPU, WHOLE, Grant, Request, Share, format_amount


@dataclass(slots=True)
class Stock:
    """A quantity of each resource and of each device of one node."""

    amounts: Counter[str] = field(default_factory=Counter)
    gpus: Counter[str] = field(default_factory=Counter)

    def add(self, share: Share, sign: int) -> None:
        for name, amount in share.amounts.items():
            self.amounts[name] += sign * amount
        for device, amount in share.gpus.items():
            self.gpus[device] += sign * amount


@dataclass(slots=True)
class Node:
    name: str
    total: Stock = field(default_factory=Stock)
    free: Stock = field(default_factory=Stock)
    exclusive: set[str] = field(default_factory=set)

    def fit(self, request: Request, stock: Stock) -> Share | None:
        if any(stock.amounts[name] < amount for name, amount in request.amounts.items()):
            return None
        gpus = self._pack(request.gpus, stock.gpus)
        return None if gpus is None else Share(self.name, request.amounts, gpus)

    def shortfall(self, request: Request, stock: Stock) -> tuple[str, str]:
        """What a request that does not fit needs, and what there is of that."""
        for name, amount in request.amounts.items():
            if stock.amounts[name] < amount:
                return format_amount(name, amount), format_amount(name, max(stock.amounts[name], 0))
        needed = format_amount(GPU, sum(request.gpus))
        there = format_amount(GPU, sum(max(room, 0) for room in stock.gpus.values()))
        if self.exclusive and min(request.gpus) < WHOLE:
            return needed, f"{there}, but a card in exclusive mode cannot be shared"
        if sum(stock.gpus.values()) >= sum(request.gpus):
            return needed, f"{there}, but not in large enough pieces"
        return needed, there

    def _pack(self, pieces: tuple[int, ...], room: Mapping[str, int]) -> dict[str, int] | None:
        """Put each piece on the fullest device that holds it, which keeps whole cards free."""
        taken: dict[str, int] = {}
        for piece in sorted(pieces, reverse=True):
            left = {
                device: amount - taken.get(device, 0)
                for device, amount in room.items()
                if amount - taken.get(device, 0) >= piece
                and (piece == WHOLE or device not in self.exclusive)
            }
            if not left:
                return None
            device = min(left, key=left.__getitem__)
            taken[device] = taken.get(device, 0) + piece
        return taken


class Ledger:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}

    def grant(self, grant: Grant) -> None:
        node = self.nodes.setdefault(grant.node, Node(grant.node))
        node.total.add(grant, +1)
        node.free.add(grant, +1)
        node.exclusive |= grant.exclusive

    def book(self, share: Share) -> None:
        self.nodes[share.node].free.add(share, -1)

    def release(self, share: Share) -> None:
        self.nodes[share.node].free.add(share, +1)

    def find(self, request: Request) -> Share | None:
        """A share that is free now."""
        for node in self.nodes.values():
            if (share := node.fit(request, node.free)) is not None:
                return share
        return None

    def why_not_now(self, request: Request) -> str:
        node = next(node for node in self.nodes.values() if node.fit(request, node.total))
        needed, there = node.shortfall(request, node.free)
        return f"needs {needed}; free on {node.name}: {there}"

    def why_never(self, request: Request) -> str | None:
        """Why a request would not fit even with nothing else running, or None if it would."""
        if any(node.fit(request, node.total) for node in self.nodes.values()):
            return None
        node = next(iter(self.nodes.values()))
        needed, there = node.shortfall(request, node.total)
        return f"it needs {needed} and this machine has {there}"

    def usage(self) -> dict[str, tuple[int, int]]:
        """The booked and the total amount of each resource, over all nodes."""
        total: Counter[str] = Counter()
        free: Counter[str] = Counter()
        for node in self.nodes.values():
            total.update({**node.total.amounts, GPU: node.total.gpus.total()})
            free.update({**node.free.amounts, GPU: node.free.gpus.total()})
        return {name: (amount - free[name], amount) for name, amount in total.items() if amount}
