"""The interface of a scheduler."""

from collections.abc import Iterator
from typing import Any, ClassVar, Protocol

from tuneyard.common.errors import check_mode
from tuneyard.common.nested import DEFAULT_METRIC, Config, KeyPath, Metrics, merit, number
from tuneyard.common.state import Stateful
from tuneyard.model.trial import Trial


class Controller(Protocol):
    """The running experiment, as a scheduler sees it.

    What a scheduler asks for takes effect when its own call has returned.
    """

    spent: bool
    """Whether every trial has been created, so that no new one will come."""
    stalled: bool
    """Whether nothing runs and no new trial can start, so that only the scheduler can act."""

    @property
    def param_space(self) -> Config: ...

    def get_trials(self) -> list[Trial]: ...

    def get_live_trials(self) -> list[Trial]:
        """The trials that have not finished."""

    def paused_trials(self) -> Iterator[Trial]:
        """Those that the scheduler has paused, the earliest first. Pause no other meanwhile."""

    def capacity(self) -> dict[str, float]:
        """The total of each resource, as in `{"CPU": 8.0, "GPU": 2.0}`."""

    def has_room(self) -> bool:
        """Whether the resources for one more trial are free, and nothing has been asked for yet."""

    def is_full(self) -> bool:
        """Whether the memory or disk budget keeps new trials from starting."""

    def is_parked(self, trial: Trial) -> bool:
        """Whether a paused trial still has its process."""

    def could_resume(self, trial: Trial) -> bool:
        """Whether a paused trial fits now. A parked one needs the very GPUs that it had."""

    def stop_trial(self, trial: Trial) -> None: ...

    def pause_trial(self, trial: Trial, should_checkpoint: bool = True) -> None:
        """Pause the trial at its next report, unless every way to pause it would lose work."""

    def resume_trial(self, trial: Trial) -> None: ...

    def save_trial(self, trial: Trial) -> None:
        """Have a class save a checkpoint. A function sees `should_checkpoint()` turn true."""

    def clone_trial(self, trial: Trial, donor: Trial, config: Config) -> bool:
        """Restart the trial from the donor's checkpoint, with this config. False if it has none."""

    def report_rung(self, trial: Trial, budget: float, result: Metrics) -> None:
        """Pass the searcher a result that compares with all others of the same budget."""


class TrialScheduler(Stateful):
    """Decides after each result whether its trial goes on.

    Results arrive flattened: `{"a": {"b": 1}}` as `{"a/b": 1}`.
    """

    CONTINUE: ClassVar[str] = "CONTINUE"
    PAUSE: ClassVar[str] = "PAUSE"
    STOP: ClassVar[str] = "STOP"
    NOOP: ClassVar[str] = "NOOP"
    """As CONTINUE: neither undoes what the scheduler has asked of the controller."""

    _metric: str | None = None
    _mode: str | None = None
    _supports_buffered_results = True

    @property
    def supports_buffered_results(self) -> bool:
        """Has no effect, since each result reaches the scheduler before its trial goes on."""
        return self._supports_buffered_results

    @property
    def metric(self) -> str | None:
        return self._metric

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Learn the experiment's metric and mode. The scheduler's own come first."""
        self._metric, self._mode = self._metric or metric, self._mode or mode
        return True

    def _set_trial_count(self, count: int | None) -> None:
        """Hear how many trials there will be after an edit. Raise `ValueError` to refuse it."""

    def _change_parameter(self, path: KeyPath, space: Any) -> None:
        """Hear that the user has given a parameter another range, other choices or one value."""

    def _propose(self, controller: Controller, space: Config, drawn: Config, seed: int) -> Config:
        """The next trial's config. A random search with this seed has `drawn` one from `space`."""
        return drawn

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        pass

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        return TrialScheduler.CONTINUE

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        pass

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        """The trial has failed, and will not be retried."""

    def on_trial_remove(self, tune_controller: Controller, trial: Trial) -> None:
        """The trial was stopped while it was not running."""

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        """A paused trial to resume. The driver calls this again until it returns None."""
        return next(filter(Trial.is_resumable, tune_controller.paused_trials()), None)

    def debug_string(self) -> str:
        return type(self).__name__

    def _needed_keys(self) -> list[str]:
        """The result keys that the scheduler needs, so that the driver can name a misspelt one."""
        return []


class FIFOScheduler(TrialScheduler):
    """Lets every trial run to its end."""


class RankingScheduler(TrialScheduler):
    """A scheduler that compares trials by one metric over one measure of time."""

    def __init__(self, time_attr: str, metric: str | None, mode: str | None) -> None:
        check_mode(mode)
        self._time_attr, self._metric, self._mode = time_attr, metric, mode
        self._metric_op = merit(1.0, mode)
        """The sign that makes higher better. Subclasses that were written for Ray Tune use it."""

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        super().set_search_properties(metric, mode)
        if self._mode is None:
            raise ValueError(
                f"{type(self).__name__} needs a metric and a mode. Give them to it or to "
                'TuneConfig, as in metric="loss", mode="min".'
            )
        self._metric = self._metric or DEFAULT_METRIC
        self._metric_op = merit(1.0, self._mode)
        return True

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        return None

    def _time(self, result: Metrics) -> float | None:
        return number(result.get(self._time_attr))

    def _merit(self, result: Metrics) -> float | None:
        value = number(result.get(self._metric or DEFAULT_METRIC))
        return None if value is None else merit(value, self._mode)

    def _needed_keys(self) -> list[str]:
        return [self._metric or DEFAULT_METRIC, self._time_attr]
