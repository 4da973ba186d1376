"""Telling the core which checkpoints there are, so that it can decide which to keep."""

from tuneyard.common.nested import merit
from tuneyard.core.events import Checkpointed, CheckpointInfo, CheckpointsListed, Scored
from tuneyard.driver.context import RunContext
from tuneyard.model.trial import StoredCheckpoint, Trial


class CheckpointReporter:
    """Turns checkpoints and metrics into the sizes and scores that the core goes by."""

    def __init__(self, context: RunContext) -> None:
        plan, retention = context.plan, context.plan.retention
        self._context = context
        self._retention = retention
        self._metric, self._mode = retention.attribute, retention.order
        if plan.metric and plan.mode:
            self._metric, self._mode = plan.metric, plan.mode
        if retention.max_total_size is not None and not self._metric:
            context.notices.warn_once(
                "unranked",
                "max_total_size will drop the oldest trials' checkpoints first. To keep the best "
                "trial's, give TuneConfig a metric and a mode.",
            )

    def added(self, trial: Trial) -> None:
        assert trial.resume_point
        self._context.tell(Checkpointed(trial.number, self._info(trial.resume_point)))

    def list_all(self, trial: Trial, failed: bool = False) -> None:
        checkpoints = tuple(map(self._info, trial.checkpoints.values()))
        self._context.tell(CheckpointsListed(trial.number, checkpoints, trial.resume_from, failed))
        self.scored(trial)

    def scored(self, trial: Trial) -> None:
        """Only the disk budget compares trials with each other."""
        if self._retention.max_total_size is not None and self._metric in trial.scores:
            self._context.tell(Scored(trial.number, merit(trial.scores[self._metric], self._mode)))

    def _info(self, stored: StoredCheckpoint) -> CheckpointInfo:
        return CheckpointInfo(stored.number, stored.size, self._retention.score(stored))
