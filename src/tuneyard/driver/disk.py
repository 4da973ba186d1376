"""The disk budget of an experiment's checkpoints.

A trial asks before it writes, so the budget holds at every moment and not just after a clean-up.
"""

import math
from collections.abc import Iterator

from tuneyard.common.errors import StorageError
from tuneyard.common.nested import merit
from tuneyard.common.notices import Notices
from tuneyard.core.resources import format_bytes
from tuneyard.driver.plan import Plan
from tuneyard.model.trial import StoredCheckpoint, Trial
from tuneyard.store.experiment import Experiment


class DiskBudget:
    def __init__(self, plan: Plan, experiment: Experiment, notices: Notices) -> None:
        self.waiting: dict[Trial, int | None] = {}
        self._plan = plan
        self._experiment = experiment
        limit = plan.retention.max_total_size
        self._limit = math.inf if limit is None else limit
        self._writing: dict[Trial, int] = {}
        sizes = (
            s.size for trial in experiment.checkpoint_holders for s in trial.checkpoints.values()
        )
        self._largest = max(sizes, default=0)
        self._notices = notices
        if limit is not None and not ((plan.metric and plan.mode) or plan.retention.attribute):
            notices.warn_once(
                "unranked",
                "max_total_size will drop the oldest trials' checkpoints first. To keep the best "
                "trial's, give TuneConfig a metric and a mode.",
            )

    @property
    def lacks_a_size(self) -> bool:
        return not (self._largest or math.isinf(self._limit))

    def ask(self, trial: Trial, size: int | None) -> None:
        self._writing.pop(trial, None)
        self.waiting[trial] = size
        self._largest = max(self._largest, size or 0)

    def release(self, trial: Trial) -> None:
        self.waiting.pop(trial, None)
        self._writing.pop(trial, None)

    def trim(self, trial: Trial) -> None:
        """Apply `num_to_keep` and the budget, now that the trial has a new checkpoint."""
        self._largest = max(self._largest, trial.resume_point.size if trial.resume_point else 0)
        for stored in self._plan.retention.surplus(trial):
            self._experiment.drop(trial, stored)
        self._make_room(0)

    def fits(self, live: int) -> bool:
        """Whether one more live trial leaves room for the best one's, and for one in flight."""
        if not live or math.isinf(self._limit):
            return True
        best = self._best_finished()
        needed = (live + 2 + (len(self._precious(best)) if best else 0)) * self._largest
        return needed <= self._limit

    def has_room(self, live: int) -> bool:
        if not (fits := self.fits(live)):
            self._notices.warn_once(
                "held back",
                f"max_total_size has room for {live} unfinished trials with checkpoints of "
                f"{format_bytes(self._largest)}. The rest wait, so fewer are compared.",
            )
        return fits

    def grant(self, stuck: bool = False) -> list[Trial]:
        """Those that may write now. `stuck` says that no room will come free by itself."""
        granted = []
        for trial, known in list(self.waiting.items()):
            size = self._largest if known is None else known
            if known is None and not size and self._writing:
                continue  # The first one shows how large they are.
            # If resume points filled the budget, no trial could ever replace its own.
            spare = 0 if trial.checkpoints or stuck else self._largest
            if self._make_room(size + spare):
                del self.waiting[trial]
                self._writing[trial] = size
                granted.append(trial)
        if stuck and not granted:
            raise self._too_small()
        return granted

    def _make_room(self, size: int) -> bool:
        excess = (
            self._experiment.checkpoint_bytes + sum(self._writing.values()) + size - self._limit
        )
        if excess <= 0:
            return True
        victims = []
        for victim in self._expendable():
            victims.append(victim)
            if (excess := excess - victim[1].size) <= 0:
                for trial, stored in victims:
                    self._experiment.drop(trial, stored)
                return True
        return False

    def _expendable(self) -> Iterator[tuple[Trial, StoredCheckpoint]]:
        holders = sorted(self._experiment.checkpoint_holders, key=self._standing)
        precious = {trial: self._precious(trial) for trial in holders}
        best = self._best_finished()
        for trial in holders:
            yield from (
                (trial, s) for n, s in trial.checkpoints.items() if n not in precious[trial]
            )
        # A failed trial's go last among these, since a restore may take it up.
        for trial in sorted(holders, key=lambda trial: trial.status == Trial.ERROR):
            if trial.is_finished() and trial is not best:
                yield from ((trial, trial.checkpoints[number]) for number in precious[trial])
        for trial in holders[:-1]:
            if not trial.is_finished():
                yield from (
                    (trial, trial.checkpoints[n]) for n in precious[trial] if n != trial.resume_from
                )

    def _precious(self, trial: Trial) -> set[int]:
        """Its resume point and its best-scoring checkpoint. The others are superseded."""
        top = max(trial.checkpoints.values(), key=self._plan.retention.rank).number
        return {top} if trial.resume_from is None else {top, trial.resume_from}

    def _best_finished(self) -> Trial | None:
        finished = [trial for trial in self._experiment.checkpoint_holders if trial.is_finished()]
        return max(finished, key=self._standing, default=None)

    def _standing(self, trial: Trial) -> tuple[float, int]:
        plan = self._plan
        metric, mode = (
            (plan.metric, plan.mode)
            if plan.metric and plan.mode
            else (plan.retention.attribute, plan.retention.order)
        )
        score = trial.scores.get(metric or "")
        return -math.inf if score is None else merit(score, mode), trial.number

    def _too_small(self) -> StorageError:
        trial, size = next(iter(self.waiting.items()))
        kept = self._experiment.checkpoint_bytes - sum(
            stored.size for _, stored in self._expendable()
        )
        live = sum(not other.is_finished() for other in self._experiment.trials)
        enough = (live + 3) * self._largest
        return StorageError(
            f"max_total_size ({format_bytes(self._limit)}) is too small to go on: {trial} needs "
            f"{format_bytes(size or self._largest)} for a checkpoint, and {format_bytes(kept)} are "
            f"resume points or the best trial's. Nothing is lost. Allow {format_bytes(enough)}: "
            f"Tuner.restore({str(self._experiment.folder)!r}, trainable, max_total_size=...)"
        )
