"""Which checkpoints to keep: `num_to_keep` for each trial, and `max_total_size` for all.

A trial asks before it writes, so the disk budget holds at every moment, not just after a clean-up.
"""

import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tuneyard.core.commands import AllowWrite, Command, DropCheckpoint, OutOfDisk
from tuneyard.core.events import Checkpointed, CheckpointInfo, CheckpointsListed, DiskRequested
from tuneyard.core.reasons import DiskBudgetFull

_Ranking = list[tuple[float, int]]
"""Worst first: a trial's checkpoints by `_rank`, or trials by `_standing`."""


@dataclass(slots=True, eq=False)
class _Owner:
    """The checkpoints of one trial, which may have finished."""

    trial: int
    checkpoints: OrderedDict[int, CheckpointInfo] = field(default_factory=OrderedDict)
    ranked: _Ranking = field(default_factory=list)
    resume_from: int | None = None
    failed: bool = False
    entries: list[tuple[_Ranking, tuple[float, int]]] = field(default_factory=list)
    """The rankings of trials that it is in, each with its entry there."""

    @property
    def best(self) -> int:
        return self.ranked[-1][1]

    def best_and_latest(self) -> set[int]:
        """The two that matter. Its other checkpoints are superseded."""
        return {self.best} if self.resume_from is None else {self.best, self.resume_from}


_Owned = tuple[_Owner, CheckpointInfo]


class Checkpoints:
    """Tracks the checkpoints and those being written. With neither limit, it tracks nothing."""

    def __init__(self, keep: int | None, limit: int | None, unfinished: Mapping[int, object]):
        self.waiting: dict[int, DiskRequested] = {}
        self._keep = keep
        self._limit = math.inf if limit is None else limit
        self._unfinished = unfinished
        self._owners: dict[int, _Owner] = {}
        self._grown: dict[int, None] = {}
        """The trials that have gained a checkpoint since the last decision."""
        self._scores: dict[int, float] = {}
        # The owners that have each kind of checkpoint to give up, so that no decision scans all.
        self._all: _Ranking = []
        self._with_superseded: _Ranking = []
        self._done: _Ranking = []
        self._failed: _Ranking = []
        self._past_their_best: _Ranking = []
        self._by_best_checkpoint: _Ranking = []
        """The owners whose checkpoints have scores, by the best of those and not by the latest."""
        self._writing: dict[int, int] = {}
        self._total = 0
        self._largest = 0

    def added(self, event: Checkpointed) -> None:
        if self._keep is not None or self._limit < math.inf:
            owner = self._owners.setdefault(event.trial, _Owner(event.trial))
            owner.checkpoints[event.checkpoint.number] = event.checkpoint
            insort(owner.ranked, _rank(event.checkpoint))
            owner.resume_from = event.checkpoint.number
            self.changed(event.trial)
            self._total += event.checkpoint.size
            self._largest = max(self._largest, event.checkpoint.size)
            self._grown[event.trial] = None

    def listed(self, event: CheckpointsListed) -> None:
        if old := self._owners.pop(event.trial, None):
            _unrank(old)
            self._total -= sum(checkpoint.size for checkpoint in old.checkpoints.values())
        for checkpoint in event.checkpoints:
            self.added(Checkpointed(event.trial, checkpoint))
        if owner := self._owners.get(event.trial):
            owner.resume_from, owner.failed = event.resume_from, event.failed
            self.changed(event.trial)
        # Nothing is deleted just for having been opened, before a new checkpoint needs the room.
        self._grown.pop(event.trial, None)

    @property
    def has_news(self) -> bool:
        return bool(self._grown)

    def scored(self, trial: int, score: float) -> None:
        self._scores[trial] = score
        self.changed(trial)

    def finished(self, trial: int, failed: bool) -> None:
        if owner := self._owners.get(trial):
            owner.failed = failed
            self.changed(trial)

    def changed(self, trial: int) -> None:
        """Rank a trial again. Call it when one that has checkpoints is submitted."""
        if self._limit == math.inf or (owner := self._owners.get(trial)) is None:
            return
        _unrank(owner)
        important, rankings = owner.best_and_latest(), [self._all]
        if len(owner.checkpoints) > len(important):
            rankings.append(self._with_superseded)
        if trial not in self._unfinished:
            rankings.append(self._failed if owner.failed else self._done)
        elif important != {owner.resume_from}:
            rankings.append(self._past_their_best)
        standing = _standing(self._scores.get(trial, -math.inf), trial)
        owner.entries = [(ranking, standing) for ranking in rankings]
        if (best_score := owner.ranked[-1][0]) > -math.inf:
            owner.entries.append((self._by_best_checkpoint, _standing(best_score, trial)))
        for ranking, entry in owner.entries:
            insort(ranking, entry)

    def requested(self, request: DiskRequested) -> None:
        self._writing.pop(request.trial, None)
        self.waiting[request.trial] = request
        self._largest = max(self._largest, request.size or 0)

    def release(self, trial: int) -> None:
        """The trial has finished writing, or has gone."""
        self.waiting.pop(trial, None)
        self._writing.pop(trial, None)

    def why_no_more(self, trials: int) -> DiskBudgetFull | None:
        """Set if the budget could not hold what one more unfinished trial makes necessary.

        That is a resume point for each of `trials` and for the new one, one checkpoint that is
        being written, and the best ones.
        """
        if not trials or self._limit == math.inf:
            return None
        needed = (trials + 2 + self._room_for_the_best()) * self._largest
        return DiskBudgetFull(trials, self._largest) if needed > self._limit else None

    def decide(self, commands: list[Command]) -> None:
        """Drop what is over the limits, and let those write who now have room."""
        if self._grown:
            for trial in self._grown:
                self._trim(self._owners[trial], commands)
            self._grown.clear()
            self._make_room(0, commands)
        if self.waiting:
            self._allow_writes(commands, is_last_resort=False)

    def unblock(self, commands: list[Command]) -> None:
        """No room will come free by itself, so use the spare room too, or else give up."""
        if not self._allow_writes(commands, is_last_resort=True):
            first = next(iter(self.waiting.values()))
            kept = self._total - sum(checkpoint.size for _, checkpoint in self._expendable())
            # A resume point for each, one being written, and the most that the best ones take.
            count = len(self._unfinished) + 1 + (4 if self._by_best_checkpoint else 1)
            enough = count * self._largest
            commands.append(OutOfDisk(first.trial, first.size or self._largest, kept, enough))

    def _room_for_the_best(self) -> int:
        """In checkpoints. Where they have scores, room is kept before any trial is past its best.

        Then the best finished trial has up to two, and there is the best checkpoint of the leading
        trial and the best of all.
        """
        best = self._best_finished()
        finished = len(best.best_and_latest()) if best else 0
        return max(finished, 1) + 2 if self._by_best_checkpoint else finished

    def _trim(self, owner: _Owner, commands: list[Command]) -> None:
        """Keep the best `num_to_keep`. The resume point stays, however it scores."""
        if self._keep is not None:
            for _, number in owner.ranked[: -self._keep]:
                if number != owner.resume_from:
                    self._drop(owner, owner.checkpoints[number], commands)

    def _allow_writes(self, commands: list[Command], is_last_resort: bool) -> bool:
        before = len(self.waiting)
        for trial, request in list(self.waiting.items()):
            size = self._largest if request.size is None else request.size
            if request.size is None and not size and self._writing:
                continue  # Wait for the first checkpoint to show how large they are.
            # If resume points filled the budget, no trial could ever replace its own.
            spare = 0 if is_last_resort or trial in self._owners else self._largest
            if self._make_room(size + spare, commands, is_last_resort):
                del self.waiting[trial]
                self._writing[trial] = size
                commands.append(AllowWrite(trial, request.attempt))
        return len(self.waiting) < before

    def _make_room(self, size: int, commands: list[Command], is_last_resort: bool = False) -> bool:
        """Drop nothing unless that makes enough room."""
        excess = self._total + sum(self._writing.values()) + size - self._limit
        if excess <= 0:
            return True
        victims = []
        for owner, checkpoint in self._in_order_of_dropping(is_last_resort):
            victims.append((owner, checkpoint))
            if (excess := excess - checkpoint.size) <= 0:
                for victim in victims:
                    self._drop(*victim, commands)
                return True
        return False

    def _in_order_of_dropping(self, is_last_resort: bool) -> Iterator[_Owned]:
        """The best checkpoint of all goes last, if at all. Its trial may have overfitted since."""
        top = self._first_in(self._by_best_checkpoint)
        held_back = []
        for owner, checkpoint in self._expendable():
            if owner is top and checkpoint.number == owner.best:
                held_back.append((owner, checkpoint))
            else:
                yield owner, checkpoint
        if is_last_resort:
            yield from held_back

    def _expendable(self) -> Iterator[_Owned]:
        """Kind by kind, each time from the worst trial up."""
        for owner in self._owners_in(self._with_superseded):
            important = owner.best_and_latest()
            yield from (
                (owner, each) for n, each in owner.checkpoints.items() if n not in important
            )
        # Failed trials come last, since a restore may take them up.
        best = self._best_finished()
        for owner in self._owners_in(self._done, self._failed):
            if owner is not best:
                yield from ((owner, owner.checkpoints[n]) for n in owner.best_and_latest())
        leader = self._first_in(self._all)
        for owner in self._owners_in(self._past_their_best):
            if owner is not leader:
                yield owner, owner.checkpoints[owner.best]

    def _owners_in(self, *rankings: _Ranking) -> Iterator[_Owner]:
        return (self._owners[abs(trial)] for ranking in rankings for _, trial in ranking)

    def _first_in(self, *rankings: _Ranking) -> _Owner | None:
        best = max((ranking[-1] for ranking in rankings if ranking), default=None)
        return self._owners[abs(best[1])] if best else None

    def _drop(self, owner: _Owner, checkpoint: CheckpointInfo, commands: list[Command]) -> None:
        del owner.checkpoints[checkpoint.number]
        del owner.ranked[bisect_left(owner.ranked, _rank(checkpoint))]
        self._total -= checkpoint.size
        if owner.resume_from == checkpoint.number:
            owner.resume_from = max(owner.checkpoints, default=None)
        if not owner.checkpoints:
            _unrank(self._owners.pop(owner.trial))
        self.changed(owner.trial)
        commands.append(DropCheckpoint(owner.trial, checkpoint.number))

    def _best_finished(self) -> _Owner | None:
        return self._first_in(self._done, self._failed)


def _standing(score: float, trial: int) -> tuple[float, int]:
    """The older trial wins a tie, as in `get_best_result`. Without scores, the newer is kept."""
    return score, -trial if score > -math.inf else trial


def _rank(checkpoint: CheckpointInfo) -> tuple[float, int]:
    """The newer wins a tie."""
    return checkpoint.score, checkpoint.number


def _unrank(owner: _Owner) -> None:
    for ranking, entry in owner.entries:
        del ranking[bisect_left(ranking, entry)]
