"""The `tune_controller` that schedulers are given."""

import pickle
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from tuneyard.common import pickling
from tuneyard.common.left_out import left_out
from tuneyard.common.nested import Config, Metrics
from tuneyard.common.placement import from_units
from tuneyard.core import events, reasons
from tuneyard.core.reasons import EndReason
from tuneyard.core.records import PausedBy
from tuneyard.core.resources import CPU, GPU
from tuneyard.driver.checkpoints import CheckpointReporter
from tuneyard.driver.context import RunContext
from tuneyard.driver.trial_resources import TrialResources
from tuneyard.model.history import EventKind
from tuneyard.model.trial import StoredCheckpoint, Trial
from tuneyard.ui.summary import show

_PARAMS_LOGGED = 20


class _Clone(NamedTuple):
    """A request to have a trial go on from another's checkpoint."""

    trial: Trial
    donor: Trial
    source: StoredCheckpoint
    config: Config


@left_out("request_stop_experiment", "Return True from the stop_all() of a Stopper")
@left_out("add_trial", "A Searcher makes new trials")
@left_out("experiment_path", "Use a trial's remote_experiment_path")
class TrialController:
    """Takes a scheduler's requests, and passes them to the core once its call has returned.

    So no scheduler is called from within itself, and its call needs no lock.
    """

    def __init__(
        self, context: RunContext, resources: TrialResources, checkpoints: CheckpointReporter
    ) -> None:
        self.spent = False
        """Every trial that there will be has been created."""
        self.stalled = False
        self.live: dict[int, Trial] = {}
        self.rungs: deque[tuple[str, float, Metrics]] = deque()
        self._context = context
        self._experiment = context.experiment
        self._resources = resources
        self._checkpoints = checkpoints
        self._requests: deque[events.Event | _Clone] = deque()
        self._cloned_during: dict[int, int] = {}
        self._paused: OrderedDict[int, Trial] = OrderedDict()
        """Those that the scheduler has paused, and some that have ended or been resumed since."""

    # For schedulers. `Controller` in policies/scheduler.py says what each does.

    @property
    def param_space(self) -> Config:
        return self._context.plan.space

    def get_trials(self) -> list[Trial]:
        return self._experiment.trials

    def get_live_trials(self) -> list[Trial]:
        return list(self.live.values())

    def paused_trials(self) -> Iterator[Trial]:
        while self._paused and not next(iter(self._paused.values())).paused:
            self._paused.popitem(last=False)
        return (trial for trial in self._paused.values() if trial.paused)

    def capacity(self) -> dict[str, float]:
        with self._context.background.lock:
            usage = self._context.core.ledger.usage()
        return {name: from_units(name, total) for name, (_, total) in usage.items()}

    def has_room(self) -> bool:
        with self._context.background.lock:
            core = self._context.core
            is_free = not (self.has_requests() or core.no_new_trials)
            return is_free and core.could_start(self._resources.next_request())

    def is_full(self) -> bool:
        with self._context.background.lock:
            core = self._context.core
            return core.is_crowded() or bool(core.why_no_more_checkpoints())

    def is_parked(self, trial: Trial) -> bool:
        record = self._context.core.trials.get(trial.number)
        return bool(record and record.process)

    def could_resume(self, trial: Trial) -> bool:
        with self._context.background.lock:
            return self._context.core.could_resume(trial.number)

    def stop_trial(self, trial: Trial) -> None:
        self.end_trial(trial, EndReason.SCHEDULER)

    def pause_trial(self, trial: Trial, should_checkpoint: bool = True) -> None:
        if not (trial.is_finished() or trial.ending or trial.paused):
            trial.paused, self._paused[trial.number] = True, trial
            self._paused.move_to_end(trial.number)
            self._request(trial, events.Paused(trial.number))

    def resume_trial(self, trial: Trial) -> None:
        if trial.paused:
            trial.paused = False
            self._request(trial, events.Resumed(trial.number))
            # Schedulers that were written for Ray Tune look at the status again in the same call.
            record = self._context.core.trials.get(trial.number)
            if trial.status == Trial.PAUSED and record and PausedBy.USER not in record.paused_by:
                trial.status = Trial.PENDING

    def save_trial(self, trial: Trial) -> None:
        self._requests.append(events.SaveWanted(trial.number))

    def clone_trial(self, trial: Trial, donor: Trial, config: Config) -> bool:
        if self._has_ended(trial):
            return False
        if donor.resume_point is None or not donor.can_resume:
            lack = "never loads a checkpoint" if donor.resume_point else "has no checkpoint"
            self._context.notices.warn_once(
                "clone",
                f"{trial} goes on as it is: it was to take over from {donor}, which {lack}. "
                "Report checkpoints, and load them with tune.get_checkpoint().",
            )
            return False
        self._requests.append(_Clone(trial, donor, donor.resume_point, config))
        return True

    def report_rung(self, trial: Trial, budget: float, result: Metrics) -> None:
        self.rungs.append((trial.trial_id, budget, result))

    # For schedulers that were written for Ray Tune.

    def get_trial(self, tid: str) -> Trial | None:
        return next((trial for trial in self.get_trials() if trial.trial_id == tid), None)

    request_stop_trial = stop_trial

    @property
    def search_alg(self) -> Any:
        return self._context.plan.searcher

    @property
    def scheduler_alg(self) -> Any:
        return self._context.plan.scheduler

    def _set_trial_status(self, trial: Trial, status: str) -> None:
        if status != Trial.PENDING:
            raise ValueError(f"To make a trial {status}, call pause_trial() or stop_trial().")
        self.resume_trial(trial)

    @property
    def _resource_updater(self) -> "TrialController":
        return self

    def get_num_cpus(self) -> float:
        return self.capacity().get(CPU, 0)

    def get_num_gpus(self) -> float:
        return self.capacity().get(GPU, 0)

    # For the rest of the driver.

    def add_live(self, trial: Trial) -> None:
        self.live[trial.number] = trial
        if trial.paused:
            self._paused[trial.number] = trial

    def end_trial(self, trial: Trial, reason: EndReason) -> None:
        if not (trial.is_finished() or trial.ending):
            trial.ending, trial.paused = reason, False
            self._request(trial, events.Stopped(trial.number, reason))

    def has_paused(self) -> bool:
        """Whether the scheduler has paused any trial."""
        return bool(self._paused) and any(self.paused_trials())

    def has_requests(self) -> bool:
        return bool(self._requests or self._experiment.trial_changes)

    def was_cloned_during(self, trial: int, attempt: int) -> bool:
        """Whether a clone has replaced this attempt, so that its unrecorded reports are void."""
        return self._cloned_during.get(trial) == attempt

    def apply_requests(self) -> None:
        while self._requests:
            request = self._requests.popleft()
            if isinstance(request, _Clone):
                self._clone(*request)
            else:
                self._context.tell(request)
        while self._experiment.trial_changes:
            number, what = self._experiment.trial_changes.pop()
            trial = self._experiment.trials[number]
            if what == "config":
                self._reconfigure(trial)
            self._experiment.touch(trial)
            self._resources.edited(trial)

    def _has_ended(self, trial: Trial) -> bool:
        """The core knows first that a result was the trial's last."""
        returned = trial.number in self.live and self._context.core.has_ended(trial.number)
        return returned or trial.ending is not None or trial.is_finished()

    def _request(self, trial: Trial, event: events.Event) -> None:
        self._experiment.touch(trial)
        self._requests.append(event)

    def _clone(self, trial: Trial, donor: Trial, source: StoredCheckpoint, config: Config) -> None:
        if self._has_ended(trial):  # It has returned since the scheduler asked.
            return
        self._experiment.clone(trial, donor, source, config)
        self._checkpoints.added(trial)
        params = {k: show(v) for k, v in list(trial.evaluated_params.items())[:_PARAMS_LOGGED]}
        self._experiment.log(trial, EventKind.CLONED, reasons.Cloned(str(donor), params), [])
        self._cloned_during[trial.number] = trial.attempt
        self._context.tell(events.Cloned(trial.number))

    def _reconfigure(self, trial: Trial) -> None:
        """A config that is set to what its process already has needs no restart."""
        launched = self._context.loop.outbox.launched_configs.get(trial.number)
        differs = launched is None or not _is_same_config(launched, trial.config)
        if not differs and trial.has_new_config():
            trial.past_configs.pop()
        self._experiment.save_config(trial)
        self._context.tell(events.Reconfigured(trial.number, differs))


def _is_same_config(pickled: bytes, config: Config) -> bool:
    """The pickle is compared, not the trial's old dict, which may have been changed in place."""
    return pickled == pickling.pack(config, "the config") or _is_same(pickle.loads(pickled), config)


def _is_same(one: Any, other: Any) -> bool:
    """Equality that copes with arrays, and tells 1 from 1.0 and True."""
    if type(one) is not type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if pickling.pack(one, "the config") == pickling.pack(other, "the config"):
        return True
    # Equal tensors and sets can have different pickles.
    if hasattr(one, "tolist"):
        return _is_same(one.tolist(), other.tolist())
    return isinstance(one, set | frozenset) and one == other
