"""What `tune.run` returns."""

import os
from typing import TYPE_CHECKING, Any

from tuneyard.common.nested import Config, Metrics, flatten
from tuneyard.model.checkpoint import Checkpoint
from tuneyard.model.trial import Trial
from tuneyard.tune.result_grid import Result, ResultGrid
from tuneyard.tune.tuner import read_results

if TYPE_CHECKING:
    import pandas


class ExperimentAnalysis:
    """The results of a stored experiment, given its folder or the journal of an earlier run.

    A metric and mode that are left out are the experiment's.
    """

    def __init__(
        self,
        experiment_checkpoint_path: "str | os.PathLike[str] | ResultGrid",
        default_metric: str | None = None,
        default_mode: str | None = None,
    ) -> None:
        source = experiment_checkpoint_path
        self._grid = source if isinstance(source, ResultGrid) else read_results(source)
        self.default_metric = default_metric or self._grid._metric
        self.default_mode = default_mode or self._grid._mode
        self.experiment_path = self._grid.experiment_path
        self.trials = [result._trial for result in self._grid]

    def get_best_trial(
        self,
        metric: str | None = None,
        mode: str | None = None,
        scope: str = "last",
        filter_nan_and_inf: bool = True,
    ) -> Trial | None:
        try:
            return self._grid.get_best_result(
                metric or self.default_metric, mode or self.default_mode, scope, filter_nan_and_inf
            )._trial
        except RuntimeError:
            return None

    def get_best_config(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> Config | None:
        trial = self.get_best_trial(metric, mode, scope)
        return trial.config if trial else None

    def get_best_logdir(
        self, metric: str | None = None, mode: str | None = None, scope: str = "last"
    ) -> str | None:
        trial = self.get_best_trial(metric, mode, scope)
        return trial.path if trial else None

    def get_best_checkpoint(
        self, trial: Trial, metric: str | None = None, mode: str | None = None
    ) -> Checkpoint | None:
        objective = self._grid._objective(
            metric or self.default_metric or "training_iteration", mode or self.default_mode
        )
        return Result(trial).get_best_checkpoint(*objective) if trial.checkpoints else None

    def get_last_checkpoint(
        self, trial: Trial | None = None, metric: str = "training_iteration", mode: str = "max"
    ) -> Checkpoint | None:
        trial = trial or self.get_best_trial(metric, mode)
        return trial.checkpoint if trial else None

    def get_all_configs(self, prefix: bool = False) -> dict[str, Config]:
        return {
            t.trial_id: flatten(t.config, "config/") if prefix else t.config for t in self.trials
        }

    def dataframe(self, metric: str | None = None, mode: str | None = None) -> "pandas.DataFrame":
        return self._grid.get_dataframe(metric or (mode and self.default_metric), mode)

    @property
    def best_trial(self) -> Trial:
        return self._best._trial

    @property
    def best_config(self) -> Config:
        return self._best.config

    @property
    def best_result(self) -> Metrics:
        return self._best.metrics

    @property
    def best_logdir(self) -> str:
        return self._best.path

    @property
    def best_checkpoint(self) -> Checkpoint | None:
        return self.get_best_checkpoint(self.best_trial)

    @property
    def best_dataframe(self) -> "pandas.DataFrame":
        return self._best.metrics_dataframe

    @property
    def best_result_df(self) -> "pandas.DataFrame":
        return self.results_df.loc[[self.best_trial.trial_id]]

    @property
    def results(self) -> dict[str, Metrics]:
        return {trial.trial_id: trial.last_result for trial in self.trials}

    @property
    def results_df(self) -> "pandas.DataFrame":
        import pandas

        rows: list[dict[str, Any]] = [
            {**flatten(t.last_result), "trial_id": t.trial_id} for t in self.trials
        ]
        return pandas.DataFrame(rows).set_index("trial_id")

    @property
    def trial_dataframes(self) -> dict[str, "pandas.DataFrame"]:
        return {result._trial.trial_id: result.metrics_dataframe for result in self._grid}

    @property
    def _best(self) -> Result:
        return self._grid.get_best_result(self.default_metric, self.default_mode)
