"""How checkpoints rank. `core/checkpoints.py` decides which to delete."""

import math
from dataclasses import dataclass

from tuneyard.common.nested import flatten, merit, number
from tuneyard.model.trial import StoredCheckpoint


@dataclass(frozen=True)
class Retention:
    """The options of `CheckpointConfig` that decide which checkpoints are deleted."""

    keep: int | None = None
    attribute: str | None = None
    order: str = "max"
    max_total_size: int | None = None

    def score(self, stored: StoredCheckpoint) -> float:
        """Higher is better. A checkpoint without the attribute comes last."""
        score = number(flatten(stored.result).get(self.attribute)) if self.attribute else None
        return -math.inf if score is None else merit(score, self.order)
