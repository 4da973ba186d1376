"""The driver's side of `tuneyard status`, `pause`, `resume` and `stop`."""

import contextlib
import time

from tuneyard.common.errors import TuneError
from tuneyard.core.resources import MEMORY, Grant, Request
from tuneyard.driver.registry import Registry
from tuneyard.model.history import Event, Sample
from tuneyard.model.status import StatusSnapshot, TrialSnapshot
from tuneyard.model.trial import EndReason, Trial
from tuneyard.store.user_commands import take_commands

_LOOK = 0.2
_NOTE = 1.0
_EXPLAINED = 100
"""Of the trials that wait. Each explanation goes through all that run."""
_SAMPLES = 500
"""Samples are at least this part of the run apart, so that a long one keeps few."""


class Window:
    def __init__(self, registry: Registry) -> None:
        self.is_paused = False
        self.is_stopped = False
        self._registry = registry
        self._began = time.monotonic()
        self._look_due = self._note_due = self._sample_due = 0.0
        for _ in take_commands(registry.experiment.folder):
            pass  # They were meant for an earlier run.

    def open(self) -> None:
        """Mark where the run before this one ended, and where this one begins."""
        journal = self._registry.experiment.journal
        if self._registry.experiment.trials:
            with self._registry.experiment.explained():
                journal.add_event(Event(-1, journal.snapshot().time, "ended", "", 0, []))
                journal.add_event(Event(-1, time.time(), "restored", "", 0, []))

    def note_failure(self, error: Exception) -> None:
        with contextlib.suppress(TuneError):
            self._registry.experiment.abandon(f"failed with {type(error).__name__}: {error}"[:300])

    def take_commands(self) -> None:
        if (now := time.monotonic()) < self._look_due:
            return
        self._look_due = now + _LOOK
        registry, control = self._registry, self._registry.control
        for order in take_commands(registry.experiment.folder):
            self._note_due = 0
            trials = control.get_live_trials()
            if order.trial is not None:
                trials = [trial for trial in trials if trial.number == order.trial]
            elif order.verb == "stop":
                self.is_stopped = True
                continue
            else:
                self.is_paused = order.verb == "pause"
            for trial in trials:
                registry.log(trial, "ordered", f"the user asked to {order.verb} it")
                if order.verb == "stop":
                    control.end_trial(trial, EndReason.USER)
                else:
                    control.hold(trial, order.verb == "pause")

    def is_due(self) -> bool:
        return time.monotonic() >= self._note_due

    def note(self, upcoming: Request, hindrance: str, ended: str = "") -> None:
        """`hindrance` is what keeps the next trial from being made, other than a lack of room."""
        registry, core, began = self._registry, self._registry.core, time.monotonic()
        plan, trials, sights = registry.plan, registry.experiment.trials, dict[int, TrialSnapshot]()
        for number, state in core.trials.items():
            trial, share = trials[number], state.process.held if state.process else None
            reason = "" if trial.status == Trial.RUNNING else state.reason
            if trial.held or trial.paused:
                who = "the user" if trial.held else "its scheduler"
                reason = f"paused by {who}: {reason or 'it runs on until it can pause'}"
                reason = reason.removesuffix(": paused")
            elif trial in registry.disk.waiting:
                reason = "waits for room in max_total_size"
            elif len(sights) < _EXPLAINED or trial.status == Trial.RUNNING:
                reason = core.why_waiting(state, upcoming) or reason
            sights[number] = TrialSnapshot(share, registry.uses.get(number), reason, trial.borrowed)
        more = not (registry.control.spent or ended)
        snapshot = StatusSnapshot(
            time=time.time(),
            ended=ended,
            metric=plan.metric,
            mode=plan.mode,
            total=plan.trial_count,
            nodes=[
                Grant(n, dict(node.total.amounts), dict(node.total.gpus))
                for n, node in core.ledger.nodes.items()
            ],
            booked=core.ledger.usage(),
            paused_memory=(core.parking.used, core.parking.budget),
            disk_budget=plan.retention.max_total_size,
            next_waits_for=(hindrance or core.why_waiting(None, upcoming)) if more else "",
            trials=sights,
        )
        with registry.experiment.explained():
            registry.experiment.journal.put_snapshot(snapshot)
            if began >= self._sample_due:
                self._sample_due = began + (began - self._began) / _SAMPLES
                registry.experiment.journal.add_sample(_sample(snapshot))
        self._note_due = began + max(_NOTE, 20 * (time.monotonic() - began))


def _sample(snapshot: StatusSnapshot) -> Sample:
    sights = [sight for sight in snapshot.trials.values() if sight.share]
    uses = [sight.use for sight in snapshot.trials.values() if sight.use]
    return Sample(
        snapshot.time,
        sum(sight.share.amounts.get(MEMORY, 0) for sight in sights if sight.share),
        sum(use.host for use in uses),
        sum(
            sight.use.gpu_reserved
            for sight in sights
            if sight.use and sight.share and sight.share.gpus
        ),
        sum(use.gpu for use in uses),
    )
