"""Teams, their experiments, and what those hold of a shared server."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tuneyard.core.resources import GPU, Request, Share

Amounts = Mapping[str, int]


@dataclass(eq=False)
class Team:
    name: str
    quota: Amounts
    weight: float = 1.0
    borrow_limit: Amounts = field(default_factory=dict)
    max_borrow_time: float | None = None
    use: Counter[str] = field(default_factory=Counter)
    """Without the pieces that have been recalled."""
    pieces: dict["Piece", None] = field(default_factory=dict)
    """Likewise."""
    recent: float = 0.0
    """Its borrowing over time, with the past fading."""
    gpu_seconds: float = 0.0

    def owns(self, more: Amounts) -> bool:
        return all(self.use[name] + amount <= self.quota[name] for name, amount in more.items())

    def may_borrow(self, more: Amounts) -> bool:
        return all(
            self.use[name] + more.get(name, 0) <= self.quota[name] + limit
            for name, limit in self.borrow_limit.items()
        )

    def borrows(self, names: Sequence[str]) -> bool:
        return any(self.use[name] > self.quota[name] for name in names)

    def standing(self, total: Amounts, more: Amounts, sign: int = 1) -> float:
        """The largest part of the server that it would borrow with this change, over its weight."""
        most = 0.0
        for name, amount in total.items():
            most = max(
                most, (self.use[name] + sign * more.get(name, 0) - self.quota[name]) / amount
            )
        return most / self.weight


@dataclass(eq=False)
class Want:
    """Requests to be granted together, or one very share."""

    requests: tuple[Request, ...] | Share
    since: float
    size: Counter[str] = field(init=False)
    owed_since: float | None = None
    """From when it has been first in its line and within quota."""
    has_evicted: bool = False

    def __post_init__(self) -> None:
        self.size = size_of([self.requests] if isinstance(self.requests, Share) else self.requests)


@dataclass(eq=False)
class Member:
    """One experiment. Its wants are served in order."""

    name: str
    team: Team
    wants: deque[Want] = field(default_factory=deque)
    pieces: dict["Piece", None] = field(default_factory=dict)
    use: Counter[str] = field(default_factory=Counter)


@dataclass(eq=False)
class Piece:
    number: int
    member: Member
    share: Share
    since: float
    size: Counter[str] = field(init=False)
    recall: str = ""
    deadline: float | None = None
    """None for a recall that waits until the work on it has ended."""

    def __post_init__(self) -> None:
        self.size = size_of([self.share])


def size_of(parts: Sequence[Request | Share]) -> Counter[str]:
    size: Counter[str] = Counter()
    for part in parts:
        size.update(part.amounts)
        size[GPU] += sum(part.gpus.values() if isinstance(part, Share) else part.gpus)
    return +size
