"""Which of a trial's checkpoints to keep."""

import math
from dataclasses import dataclass

from tuneyard.common.nested import flatten, merit, number
from tuneyard.model.trial import StoredCheckpoint, Trial


@dataclass(frozen=True)
class Retention:
    """The options of `CheckpointConfig` that decide which checkpoints are deleted."""

    keep: int | None = None
    attribute: str | None = None
    order: str = "max"
    max_total_size: int | None = None

    def rank(self, stored: StoredCheckpoint) -> tuple[float, int]:
        """Higher is better. Unscored checkpoints come last, and the newer wins a tie."""
        score = number(flatten(stored.result).get(self.attribute)) if self.attribute else None
        return -math.inf if score is None else merit(score, self.order), stored.number

    def surplus(self, trial: Trial) -> list[StoredCheckpoint]:
        """Those beyond the best `keep`. The resume point stays, however it scores."""
        if self.keep is None or len(trial.checkpoints) <= self.keep:
            return []
        worst = sorted(trial.checkpoints.values(), key=self.rank)[: -self.keep]
        return [stored for stored in worst if stored.number != trial.resume_from]
