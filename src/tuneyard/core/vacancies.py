"""Which nodes may have room for each kind of request, so that a search skips the full ones."""

import heapq
from collections.abc import Callable, Hashable
from typing import TypeVar

T = TypeVar("T")

_MAX_KINDS = 32


class Vacancies:
    """A node that has no room is forgotten until something on it comes free."""

    def __init__(self) -> None:
        self._count = 0
        self._kinds: dict[Hashable, tuple[list[int], set[int]]] = {}

    def note(self, node: int) -> None:
        self._count = max(self._count, node + 1)
        for heap, members in self._kinds.values():
            if node not in members:
                members.add(node)
                heapq.heappush(heap, node)

    def first(self, kind: Hashable, fit: Callable[[int], T | None]) -> T | None:
        """What `fit` gives for the lowest node for which it gives anything."""
        if kind not in self._kinds:
            if len(self._kinds) == _MAX_KINDS:
                del self._kinds[next(iter(self._kinds))]
            self._kinds[kind] = list(range(self._count)), set(range(self._count))
        heap, members = self._kinds[kind]
        while heap:
            if (found := fit(heap[0])) is not None:
                return found
            members.remove(heapq.heappop(heap))
        return None
