"""What schedulers, and the rest of the driver, may ask for a trial."""

from collections import deque
from collections.abc import Iterator

from tuneyard.common.nested import Config, Metrics
from tuneyard.common.notices import Notices
from tuneyard.common.placement import from_units
from tuneyard.core.events import Event, Outdated, SaveWanted, Steered
from tuneyard.core.lifecycle import Goal
from tuneyard.core.machine import Core
from tuneyard.core.resources import CPU, GPU
from tuneyard.model.trial import EndReason, StoredCheckpoint, Trial
from tuneyard.store.experiment import Experiment


class TrialController:
    """The `Controller`. Wishes are queued, so that no scheduler is called from within itself."""

    def __init__(self, experiment: Experiment, core: Core, notices: Notices) -> None:
        self.spent = False
        self.stalled = False
        self.paused: dict[Trial, None] = {}
        self.rungs: deque[tuple[str, float, Metrics]] = deque()
        self._experiment = experiment
        self._core = core
        self._notices = notices
        self._wishes: deque[Event] = deque()
        self._clones: deque[tuple[Trial, Trial, StoredCheckpoint, Config]] = deque()

    @property
    def has_wishes(self) -> bool:
        return bool(self._wishes or self._clones or self._experiment.edits)

    def take_wishes(self) -> Iterator[Event]:
        while self._clones or self._wishes:
            yield self._clone(*self._clones.popleft()) if self._clones else self._wishes.popleft()

    def get_trials(self) -> list[Trial]:
        return self._experiment.trials

    def get_live_trials(self) -> list[Trial]:
        return [self._experiment.trials[number] for number in self._core.trials]

    def capacity(self) -> dict[str, float]:
        usage = self._core.ledger.usage()
        return {name: from_units(name, total) for name, (_, total) in usage.items()}

    def stop_trial(self, trial: Trial) -> None:
        self.end_trial(trial, EndReason.SCHEDULER)

    def end_trial(self, trial: Trial, ending: EndReason) -> None:
        if not (trial.is_finished() or trial.ending):
            trial.ending = ending
            self._steer(trial, Goal.STOP)

    def pause_trial(self, trial: Trial, should_checkpoint: bool = True) -> None:
        if not (trial.is_finished() or trial.ending or trial.paused):
            self._steer(trial, Goal.PAUSE)

    def resume_trial(self, trial: Trial) -> None:
        if trial.paused:
            self._steer(trial, Goal.RUN)
            if trial.status == Trial.PAUSED and not trial.held:
                trial.status = Trial.PENDING

    def hold(self, trial: Trial, held: bool) -> None:
        """The user's pause, which is apart from the scheduler's. A trial runs if it has neither."""
        if trial.held != held and not trial.is_finished():
            trial.held = held
            self._steer(trial, Goal.PAUSE if trial.paused else Goal.RUN)

    def save_trial(self, trial: Trial) -> None:
        self._wishes.append(SaveWanted(trial.number))

    def clone_trial(self, trial: Trial, donor: Trial, config: Config) -> bool:
        if donor.resume_point is None or not donor.can_resume:
            lack = "never loads a checkpoint" if donor.resume_point else "has no checkpoint"
            self._notices.warn_once(
                "clone",
                f"{trial} goes on as it is: it was to take over from {donor}, which {lack}. "
                "Report checkpoints, and load them with tune.get_checkpoint().",
            )
            return False
        self._clones.append((trial, donor, donor.resume_point, config))
        return True

    def report_rung(self, trial: Trial, budget: float, result: Metrics) -> None:
        self.rungs.append((trial.trial_id, budget, result))

    def mark_paused(self, trial: Trial, paused: bool) -> None:
        trial.paused = paused
        if paused:
            self.paused[trial] = None
        else:
            self.paused.pop(trial, None)

    def _steer(self, trial: Trial, goal: Goal) -> None:
        self.mark_paused(trial, goal is Goal.PAUSE)
        self._experiment.touch(trial)
        self._wishes.append(
            Steered(trial.number, Goal.PAUSE if trial.held and goal is Goal.RUN else goal)
        )

    def _clone(self, trial: Trial, donor: Trial, source: StoredCheckpoint, config: Config) -> Event:
        self._experiment.copy_checkpoint(trial, donor, source)
        trial.set_config(config)
        self._experiment.log(
            trial, "cloned", f"takes over from {donor} with {trial.evaluated_params}"[:500], []
        )
        return Outdated(trial.number, replaced=True)

    # Schedulers that were written for Ray Tune reach for these.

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
