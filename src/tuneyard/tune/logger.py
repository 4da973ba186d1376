"""Callbacks that write each trial's results somewhere."""

from typing import Any

from tuneyard.common.nested import Metrics, flatten, number
from tuneyard.model.trial import Trial
from tuneyard.policies.callback import Callback
from tuneyard.store.readable import readable

__all__ = [
    "CSVLoggerCallback",
    "JsonLoggerCallback",
    "LoggerCallback",
    "TBXLoggerCallback",
    "pretty_print",
]

_NOT_CURVES = {"training_iteration", "time_total_s", "timestamp", "pid"}


class LoggerCallback(Callback):
    """A callback with Ray Tune's `log_trial_*` hooks. Override those that you need."""

    def log_trial_start(self, trial: Trial) -> None:
        pass

    def log_trial_restore(self, trial: Trial) -> None:
        pass

    def log_trial_save(self, trial: Trial) -> None:
        pass

    def log_trial_result(self, iteration: int, trial: Trial, result: Metrics) -> None:
        pass

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        pass

    def on_trial_start(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_start(trial)

    def on_trial_restore(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_restore(trial)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.log_trial_save(trial)

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: Metrics, **info: Any
    ) -> None:
        self.log_trial_result(iteration, trial, result)

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=False)

    def on_trial_error(
        self, iteration: int, trials: list[Trial], trial: Trial, **info: Any
    ) -> None:
        self.log_trial_end(trial, failed=True)


class JsonLoggerCallback(LoggerCallback):
    """`result.json` and `params.json` are always written, so this has nothing left to do."""


class CSVLoggerCallback(LoggerCallback):
    """`progress.csv` is always written, so this has nothing left to do."""


class TBXLoggerCallback(LoggerCallback):
    """Writes TensorBoard files into each trial's folder, under Ray Tune's tags."""

    def __init__(self) -> None:
        try:
            import tensorboardX  # noqa: F401
        except ImportError as error:
            raise ImportError("TensorBoard files need: pip install tensorboardX") from error
        self._writers: dict[Trial, Any] = {}

    def log_trial_result(self, iteration: int, trial: Trial, result: Metrics) -> None:
        step = result.get("timesteps_total") or result["training_iteration"]
        for tag, value in _curves(result).items():
            self._writer(trial).add_scalar(tag, value, step)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        from tensorboardX.summary import hparams

        params = {
            k: v
            for k, v in readable(trial.evaluated_params).items()
            if isinstance(v, int | float | str)
        }
        if params and trial.last_result:
            for summary in hparams(params, _curves(trial.last_result)):
                self._writer(trial).file_writer.add_summary(summary)
        if trial in self._writers:
            self._writers.pop(trial).close()

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        # Each writer has a thread and a file, and hundreds of trials may be paused.
        for trial in [trial for trial in self._writers if trial.status != Trial.RUNNING]:
            self._writers.pop(trial).close()

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        while self._writers:
            self._writers.popitem()[1].close()

    def _writer(self, trial: Trial) -> Any:
        from tensorboardX import SummaryWriter

        if trial not in self._writers:
            self._writers[trial] = SummaryWriter(
                trial.path, flush_secs=30, filename_suffix=f".{trial.step}"
            )
        return self._writers[trial]


def pretty_print(result: Metrics) -> str:
    shown = {key: value for key, value in result.items() if key != "config" and value is not None}
    return "".join(f"{key}: {value}\n" for key, value in sorted(flatten(shown).items()))


def _curves(result: Metrics) -> dict[str, float]:
    flat = flatten({k: v for k, v in result.items() if k != "config" and k not in _NOT_CURVES})
    return {f"ray/tune/{key}": n for key, value in flat.items() if (n := number(value)) is not None}
