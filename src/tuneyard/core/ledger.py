"""What has been granted, what is booked, and where a request fits."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain

from tuneyard.core.resources import CPU, GPU, WHOLE, Grant, Request, Share, format_amount
from tuneyard.core.vacancies import Vacancies

_FULL = "one more trial on the card would add no throughput"


@dataclass(slots=True)
class Stock:
    """A quantity of each resource and of each device of one node."""

    amounts: Counter[str] = field(default_factory=Counter)
    gpus: Counter[str] = field(default_factory=Counter)
    _by_amount: dict[int, dict[str, None]] | None = field(default=None, compare=False)

    def add(self, share: Share, sign: int) -> None:
        for name, amount in share.amounts.items():
            self.amounts[name] += sign * amount
        for device, amount in share.gpus.items():
            before = self.gpus[device]
            after = self.gpus[device] = before + sign * amount
            if (index := self._by_amount) is not None:
                index.get(before, {}).pop(device, None)
                if not index.get(before, True):
                    del index[before]
                index.setdefault(after, {})[device] = None

    def cards_with(self, least: int) -> Iterator[str]:
        """Those with at least this much, the fullest first, at a cost that ignores the others."""
        if self._by_amount is None:
            self._by_amount = {}
            for device, amount in self.gpus.items():
                self._by_amount.setdefault(amount, {})[device] = None
        for amount in sorted(self._by_amount):
            if amount >= least:
                yield from self._by_amount[amount]

    def copy(self) -> "Stock":
        return Stock(self.amounts.copy(), self.gpus.copy())


@dataclass(slots=True)
class Node:
    name: str
    index: int
    total: Stock = field(default_factory=Stock)
    free: Stock = field(default_factory=Stock)
    exclusive: set[str] = field(default_factory=set)
    foreign: Share | None = None
    """Memory that other programs hold. It is booked like any share."""
    revocable: bool = False
    late: bool = False
    tenants: Counter[str] = field(default_factory=Counter)
    """How many processes run on each card."""
    seats: dict[str, int] = field(default_factory=dict)
    """How many may, on the cards where more would add no throughput."""

    def is_full(self, card: str) -> bool:
        return card in self.seats and self.tenants[card] >= self.seats[card]

    def fit(self, request: Request, stock: Stock) -> Share | None:
        if any(stock.amounts[name] < amount for name, amount in request.amounts.items()):
            return None
        if request.safe and self.revocable:
            return None
        gpus = self._pack(request.gpus, stock, seated=bool(self.seats) and stock is self.free)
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
        if stock is self.free and self._pack(request.gpus, stock, seated=False):
            return needed, f"{there}, but {_FULL}"
        if sum(stock.gpus.values()) >= sum(request.gpus):
            return needed, f"{there}, but not in large enough pieces"
        return needed, there

    def _pack(self, pieces: tuple[int, ...], stock: Stock, seated: bool) -> dict[str, int] | None:
        """Put each piece on the fullest device that holds it, which keeps whole cards free."""
        taken: dict[str, int] = {}
        for piece in sorted(pieces, reverse=True):
            for card in chain(taken if piece < WHOLE else (), stock.cards_with(piece)):
                shareable = piece == WHOLE or card not in self.exclusive
                fits = stock.gpus[card] - taken.get(card, 0) >= piece
                if fits and shareable and not (seated and self.is_full(card)):
                    taken[card] = taken.get(card, 0) + piece
                    break
            else:
                return None
        return taken


class Ledger:
    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self._in_order: list[Node] = []
        self._vacancies = Vacancies()
        self._withheld: dict[str, Share] = {}

    @property
    def place(self) -> str:
        return "this machine" if len(self.nodes) == 1 else "the cluster"

    def grant(self, grant: Grant) -> None:
        if grant.node not in self.nodes:
            self._in_order.append(Node(grant.node, len(self.nodes)))
            self.nodes[grant.node] = self._in_order[-1]
        node = self.nodes[grant.node]
        node.total.add(grant, +1)
        self.release(grant)
        node.exclusive |= grant.exclusive
        node.revocable = grant.revocable

    def book(self, share: Share) -> None:
        self.nodes[share.node].free.add(share, -1)

    def release(self, share: Share) -> None:
        node = self.nodes[share.node]
        node.free.add(share, +1)
        self._vacancies.note(node.index)

    def set_seats(self, node: str, card: str, seats: int) -> None:
        self.nodes[node].seats[card] = seats
        self._vacancies.note(self.nodes[node].index)

    def seat(self, share: Share, sign: int) -> None:
        """Count a process that starts, or stops, running on the share's cards."""
        for card in share.gpus:
            self.nodes[share.node].tenants[card] += sign
        if sign < 0:
            self._vacancies.note(self.nodes[share.node].index)

    def lacks_seat(self, share: Share) -> str | None:
        return _FULL if any(map(self.nodes[share.node].is_full, share.gpus)) else None

    def find(self, request: Request) -> Share | None:
        """A share that is free now."""
        nodes, kind = self._in_order, (*request.amounts.items(), request.gpus, request.safe)
        return self._vacancies.first(kind, lambda n: nodes[n].fit(request, nodes[n].free))

    def set_aside(self, share: Share, sign: int) -> None:
        """Count a booked share as no part of the machine, since no trial can outwait it."""
        self.nodes[share.node].total.add(share, -sign)

    def occupy(self, share: Share) -> None:
        node = self.nodes[share.node]
        if node.foreign is not None:
            self.release(node.foreign)
        node.foreign = share
        self.book(share)

    def withhold(self, share: Share) -> None:
        """Book the part of a node that the engine has not granted, or has recalled."""
        self.release(self._withheld.pop(share.node, Share(share.node)))
        if share:
            self._withheld[share.node] = share
            self.book(share)

    def withheld(self) -> list[Share]:
        return list(self._withheld.values())

    @contextmanager
    def supposing(
        self, booked: Sequence[Share] = (), released: Sequence[Share] = ()
    ) -> Iterator[None]:
        self._exchange(booked, released)
        try:
            yield
        finally:
            self._exchange(released, booked)

    def _exchange(self, booked: Sequence[Share], released: Sequence[Share]) -> None:
        for share in booked:
            self.book(share)
        for share in released:
            self.release(share)

    def lacks(self, share: Share) -> str | None:
        """Why this very share is not free, or None if it is."""
        free = self.nodes[share.node].free
        needs = [(name, amount, free.amounts[name]) for name, amount in share.amounts.items()]
        needs += [(GPU, amount, free.gpus[device]) for device, amount in share.gpus.items()]
        for name, amount, room in needs:
            if room < amount:
                there = format_amount(name, max(room, 0))
                return f"needs {format_amount(name, amount)}; free where it is parked: {there}"
        return None

    def allows(self, share: Share) -> bool:
        node = self.nodes[share.node]
        whole_cards = all(share.gpus[card] == WHOLE for card in node.exclusive & set(share.gpus))
        return whole_cards and Share(node.name, node.total.amounts, node.total.gpus).covers(share)

    def likeliest(self, request: Request) -> Share:
        """Where a request that does not fit now is closest to fitting."""
        node = next(
            node for node in self.nodes.values() if node.fit(request, node.total) is not None
        )
        taken: Counter[str] = Counter()
        for piece in sorted(request.gpus, reverse=True):
            cards = (c for c in node.total.gpus if piece == WHOLE or c not in node.exclusive)
            taken[max(cards, key=lambda card: node.free.gpus[card] - taken[card])] += piece
        return Share(node.name, request.amounts, taken)

    def ceiling(self, name: str) -> int:
        """The most memory, or the most of one GPU, that other programs leave to a trial."""
        most = 0
        for node in self.nodes.values():
            foreign = node.foreign or Share(node.name)
            if name == GPU:
                most = max(
                    [most, *(n - foreign.gpus.get(c, 0) for c, n in node.total.gpus.items())]
                )
            else:
                most = max(most, node.total.amounts[name] - foreign.amounts.get(name, 0))
        return most

    def why_not_now(self, request: Request) -> str:
        node = next(
            node for node in self.nodes.values() if node.fit(request, node.total) is not None
        )
        needed, there = node.shortfall(request, node.free)
        return f"needs {needed}; free on {node.name}: {there}"

    def why_never(self, request: Request) -> str | None:
        """Why a request would not fit even with nothing else running, or None if it would."""
        if any(node.fit(request, node.total) is not None for node in self.nodes.values()):
            return None
        node = max(
            self.nodes.values(),
            key=lambda n: (n.total.gpus.total() * bool(request.gpus), n.total.amounts[CPU]),
        )
        needed, there = node.shortfall(request, node.total)
        place = self.place if len(self.nodes) == 1 else "the largest node"
        return f"it needs {needed} and {place} has {there}"

    def usage(self) -> dict[str, tuple[int, int]]:
        """The booked and the total amount of each resource, over all nodes."""
        total: Counter[str] = Counter()
        free: Counter[str] = Counter()
        for node in self.nodes.values():
            total.update({**node.total.amounts, GPU: node.total.gpus.total()})
            free.update({**node.free.amounts, GPU: node.free.gpus.total()})
        for share in self.withheld():
            free.update({**share.amounts, GPU: sum(share.gpus.values())})
        return {name: (amount - free[name], amount) for name, amount in total.items() if amount}
