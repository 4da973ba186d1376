"""What we hold of a Ray cluster: one placement group for each request, in which nothing runs."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group

from tuneyard.common.placement import from_units
from tuneyard.core.resources import GPU, WHOLE, Need, Request, Share

_IDLE = 0.5
_PREFERENCE = 2.0
"""Seconds for which a group of workers waits for the nodes that would keep it together."""

_Key = tuple[tuple[tuple[str, int], ...], tuple[int, ...], str | None]
"""A request's amounts and pieces of GPUs, and its node if that matters."""


@dataclass(eq=False)
class _Piece:
    key: _Key
    group: Any
    awaited: list[Any]
    """References that are ready when it is placed, and then when its cards are known."""
    node: str | None = None
    share: Share | None = None
    idle_since: float | None = None


@dataclass
class Reservations:
    node_ids: dict[str, str]
    """Ray's id for each of our names."""
    cards_of: Callable[[str], list[str] | None]
    _pieces: list[_Piece] = field(default_factory=list)
    _ceded: dict[int, Sequence[Share]] = field(default_factory=dict)
    _gangs_since: float | None = None

    def held(self, node: str) -> Share:
        shares = [piece.share for piece in self._pieces if piece.share]
        shares += (share for ceded in self._ceded.values() for share in ceded)
        return functools.reduce(Share.plus, (s for s in shares if s.node == node), Share(node))

    def ask_for(self, needs: Sequence[Need]) -> None:
        now = time.monotonic()
        has_gang = any(len(need.shares) > 1 for need in needs)
        self._gangs_since = (self._gangs_since or now) if has_gang else None
        wanted: Counter[_Key] = Counter()
        for need in needs:
            together = len(need.shares) > 1 and now < (self._gangs_since or 0) + _PREFERENCE
            for share, request in zip(
                need.shares, need.requests or map(_request, need.shares), strict=True
            ):
                pinned = not need.requests or (together and share.node in self.node_ids)
                wanted[_key(request, share.node if pinned else None)] += 1
        for piece in [piece for piece in self._pieces if piece.share is None]:
            wanted[piece.key] -= 1
            if wanted[piece.key] < 0:
                self._remove(piece)
        for key in wanted.elements():
            self._create(key)

    def give_back(self, spare: Sequence[Share], needs: Sequence[Need]) -> None:
        # Ray chooses the card. Keeping a wrong one makes it choose another next time.
        picky = {need.shares[0].node for need in needs if not need.requests and need.shares[0].gpus}
        left, now = {share.node: share for share in spare}, time.monotonic()
        for piece in reversed(self._pieces):
            if (share := piece.share) is None:
                continue
            if not left[share.node].covers(share) or (share.gpus and share.node in picky):
                piece.idle_since = None
                continue
            left[share.node] = left[share.node].beyond(share)
            piece.idle_since = piece.idle_since or now
            if now - piece.idle_since > _IDLE:
                self._remove(piece)

    def hand_over(self, claim: int, shares: Sequence[Share]) -> None:
        """Give up pieces that cover the shares, and go on counting those as ours."""
        if not shares:  # The core still takes them for ours, so they are reserved again.
            for share in filter(None, self._ceded.pop(claim, ())):
                self._create(_key(_request(share), share.node)).share = share
            return
        self._ceded[claim], kept = shares, []
        for owed in shares:
            for piece in sorted(self._pieces, key=lambda p: not (p.share and owed.covers(p.share))):
                if piece.share and piece.share.overlaps(owed):
                    rest, owed = piece.share.beyond(owed), owed.beyond(piece.share)
                    if rest:  # Asked for first, so that it is next in line for what comes free.
                        (successor := self._create(_key(_request(rest), rest.node))).share = rest
                        kept += successor.awaited
                    self._remove(piece)
        if kept:  # Or the trial's own tasks could take what it still uses.
            ray.wait(kept, num_returns=len(kept), timeout=_PREFERENCE)

    def follow(self) -> None:
        """Take in the groups that Ray has placed."""
        waiting = [piece for piece in self._pieces if piece.share is None]
        references = [reference for piece in waiting for reference in piece.awaited]
        ready = (
            set(ray.wait(references, num_returns=len(references), timeout=0)[0])
            if references
            else set()
        )
        for piece in waiting:
            if ready.issuperset(piece.awaited):
                try:
                    self._advance(piece)
                except ray.exceptions.RayError:
                    self._remove(piece)

    def lose(self, node: str) -> None:
        for piece in list(self._pieces):
            if node in (piece.node, piece.key[2]):
                self._remove(piece)

    def close(self) -> None:
        while self._pieces:
            self._remove(self._pieces[0])

    def _advance(self, piece: _Piece) -> None:
        amounts, gpus, _ = piece.key
        answers = ray.get(piece.awaited)
        if piece.node is None:
            node_id = placement_group_table(piece.group)["bundles_to_node_id"][0]
            piece.node = next(
                (name for name, known in self.node_ids.items() if known == node_id), None
            )
            if piece.node and gpus:
                piece.awaited = [_ask_card(piece.group, index, n) for index, n in enumerate(gpus)]
                return
        if piece.node and (cards := self.cards_of(piece.node)) is not None:
            taken: Counter[str] = Counter()
            for amount, (card,) in zip(gpus, answers if gpus else (), strict=True):
                taken[str(cards.index(str(card)))] += amount
            piece.share = Share(piece.node, dict(amounts), taken)

    def _create(self, key: _Key) -> _Piece:
        amounts, gpus, node = key
        bundles: list[dict[str, float]] = [{GPU: amount / WHOLE} for amount in gpus] or [{}]
        bundles[0] |= {name: from_units(name, amount) for name, amount in amounts}
        labels = [{"ray.io/node-id": self.node_ids[node]}] * len(bundles) if node else None
        group = placement_group(bundles, "STRICT_PACK", bundle_label_selector=labels)
        self._pieces.append(_Piece(key, group, [group.ready()]))
        return self._pieces[-1]

    def _remove(self, piece: _Piece) -> None:
        self._pieces.remove(piece)
        remove_placement_group(piece.group)


def _key(request: Request, node: str | None) -> _Key:
    return tuple(sorted(request.amounts.items())), request.gpus, node


def _request(share: Share) -> Request:
    return Request(share.amounts, tuple(share.gpus.values()))


def _card() -> Any:
    return ray.get_gpu_ids()


def _ask_card(group: Any, index: int, amount: int) -> Any:
    """Only a task inside a bundle can tell which card Ray has set aside for it."""
    where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
    task: Any = ray.remote(num_cpus=0, num_gpus=amount / WHOLE, max_calls=0, max_retries=0)(_card)
    return task.options(scheduling_strategy=where).remote()
