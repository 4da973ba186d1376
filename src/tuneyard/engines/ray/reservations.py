"""Reserves resources in a Ray cluster, so that Ray gives them to nobody else.

Each reservation is a placement group that stays empty. The trial itself is started by our agent.
"""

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

_RELEASE_AFTER = 0.5
_PLACEMENT_WAIT = 2.0
"""Seconds to wait for a preferred placement, such as one that keeps a group of workers together."""

_Key = tuple[tuple[tuple[str, int], ...], tuple[int, ...], str | None]
"""A request's amounts and GPU fractions, and its node if it needs a particular one."""


@dataclass(eq=False)
class _Reservation:
    """One placement group. Its `share` is None until we know its node and its GPUs."""

    key: _Key
    group: Any
    awaited: list[Any]
    """Object references to wait for: first for its placement, and then for the ids of its GPUs."""
    node: str | None = None
    share: Share | None = None
    idle_since: float | None = None


@dataclass
class Reservations:
    """All the placement groups that an experiment holds or waits for."""

    node_ids: dict[str, str]
    """Ray's node id for each of our node names."""
    cards_of: Callable[[str], list[str] | None]
    _reservations: list[_Reservation] = field(default_factory=list)
    _handed_over: dict[int, Sequence[Share]] = field(default_factory=dict)
    _group_waiting_since: float | None = None

    def held(self, node: str) -> Share:
        shares = [reservation.share for reservation in self._reservations if reservation.share]
        shares += (share for handed_over in self._handed_over.values() for share in handed_over)
        return functools.reduce(Share.plus, (s for s in shares if s.node == node), Share(node))

    def reserve(self, needs: Sequence[Need]) -> None:
        """Make the pending placement groups match the needs, by creating and removing some."""
        now = time.monotonic()
        has_group = any(len(need.shares) > 1 for need in needs)
        self._group_waiting_since = (self._group_waiting_since or now) if has_group else None
        wanted: Counter[_Key] = Counter()
        for need in needs:
            together = (
                len(need.shares) > 1 and now < (self._group_waiting_since or 0) + _PLACEMENT_WAIT
            )
            for share, request in zip(
                need.shares, need.requests or map(_request, need.shares), strict=True
            ):
                pinned = not need.requests or (together and share.node in self.node_ids)
                wanted[_key(request, share.node if pinned else None)] += 1
        for reservation in [each for each in self._reservations if each.share is None]:
            wanted[reservation.key] -= 1
            if wanted[reservation.key] < 0:
                self._remove(reservation)
        for key in wanted.elements():
            self._create(key)

    def release_unused(self, spare: Sequence[Share], needs: Sequence[Need]) -> None:
        """Remove placement groups that have been idle for a moment."""
        # We cannot ask Ray for a particular GPU. Holding on to a wrong one makes it pick another.
        needs_specific_gpu = {
            need.shares[0].node for need in needs if not need.requests and need.shares[0].gpus
        }
        left, now = {share.node: share for share in spare}, time.monotonic()
        for reservation in reversed(self._reservations):
            if (share := reservation.share) is None:
                continue
            if not left[share.node].covers(share) or (
                share.gpus and share.node in needs_specific_gpu
            ):
                reservation.idle_since = None
                continue
            left[share.node] = left[share.node].beyond(share)
            reservation.idle_since = reservation.idle_since or now
            if now - reservation.idle_since > _RELEASE_AFTER:
                self._remove(reservation)

    def hand_over(self, claim: int, shares: Sequence[Share]) -> None:
        """Free these shares in Ray for a trial's own workers, while the core keeps them booked."""
        if not shares:  # The workers have ended. The core still counts on the shares, so rebook.
            for share in filter(None, self._handed_over.pop(claim, ())):
                self._create(_key(_request(share), share.node)).share = share
            return
        self._handed_over[claim], kept = shares, []
        for owed in shares:
            for reservation in sorted(
                self._reservations, key=lambda r: not (r.share and owed.covers(r.share))
            ):
                if reservation.share and reservation.share.overlaps(owed):
                    rest, owed = reservation.share.beyond(owed), owed.beyond(reservation.share)
                    if rest:  # Ask before removing, to be first in Ray's queue for what is freed.
                        (successor := self._create(_key(_request(rest), rest.node))).share = rest
                        kept += successor.awaited
                    self._remove(reservation)
        if kept:  # Otherwise the trial's Ray tasks could take the part that the trial still uses.
            ray.wait(kept, num_returns=len(kept), timeout=_PLACEMENT_WAIT)

    def poll(self) -> None:
        """Find the node and the GPUs of each placement group that Ray has placed."""
        waiting = [reservation for reservation in self._reservations if reservation.share is None]
        references = [reference for reservation in waiting for reference in reservation.awaited]
        ready = (
            set(ray.wait(references, num_returns=len(references), timeout=0)[0])
            if references
            else set()
        )
        for reservation in waiting:
            if ready.issuperset(reservation.awaited):
                try:
                    self._read_placement(reservation)
                except ray.exceptions.RayError:
                    self._remove(reservation)

    def mark_lost(self, node: str) -> None:
        for reservation in list(self._reservations):
            if node in (reservation.node, reservation.key[2]):
                self._remove(reservation)

    def close(self) -> None:
        while self._reservations:
            self._remove(self._reservations[0])

    def _read_placement(self, reservation: _Reservation) -> None:
        amounts, gpus, _ = reservation.key
        answers = ray.get(reservation.awaited)
        if reservation.node is None:
            node_id = placement_group_table(reservation.group)["bundles_to_node_id"][0]
            reservation.node = next(
                (name for name, known in self.node_ids.items() if known == node_id), None
            )
            if reservation.node and gpus:
                reservation.awaited = [
                    _ask_gpu_ids(reservation.group, index, n) for index, n in enumerate(gpus)
                ]
                return
        if reservation.node and (cards := self.cards_of(reservation.node)) is not None:
            taken: Counter[str] = Counter()
            for amount, (card,) in zip(gpus, answers if gpus else (), strict=True):
                taken[str(cards.index(str(card)))] += amount
            reservation.share = Share(reservation.node, dict(amounts), taken)

    def _create(self, key: _Key) -> _Reservation:
        amounts, gpus, node = key
        bundles: list[dict[str, float]] = [{GPU: amount / WHOLE} for amount in gpus] or [{}]
        bundles[0] |= {name: from_units(name, amount) for name, amount in amounts}
        labels = [{"ray.io/node-id": self.node_ids[node]}] * len(bundles) if node else None
        group = placement_group(bundles, "STRICT_PACK", bundle_label_selector=labels)
        self._reservations.append(_Reservation(key, group, [group.ready()]))
        return self._reservations[-1]

    def _remove(self, reservation: _Reservation) -> None:
        self._reservations.remove(reservation)
        remove_placement_group(reservation.group)


def _key(request: Request, node: str | None) -> _Key:
    return tuple(sorted(request.amounts.items())), request.gpus, node


def _request(share: Share) -> Request:
    return Request(share.amounts, tuple(share.gpus.values()))


def _gpu_ids() -> Any:
    return ray.get_gpu_ids()


def _ask_gpu_ids(group: Any, index: int, amount: int) -> Any:
    """Run a task in a bundle, which is the only way to learn which GPU Ray reserved for it."""
    where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
    task: Any = ray.remote(num_cpus=0, num_gpus=amount / WHOLE, max_calls=0, max_retries=0)(
        _gpu_ids
    )
    return task.options(scheduling_strategy=where).remote()
