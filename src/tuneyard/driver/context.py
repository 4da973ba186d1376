"""What all parts of a running experiment share."""

from dataclasses import dataclass

from tuneyard.common.notices import Notices
from tuneyard.core.core import Core
from tuneyard.core.events import Event
from tuneyard.core.reasons import Reason
from tuneyard.driver.background import BackgroundTurns
from tuneyard.driver.loop import Loop
from tuneyard.driver.plan import Plan
from tuneyard.model.history import EventKind
from tuneyard.model.trial import Trial
from tuneyard.store.experiment import Experiment


@dataclass(frozen=True)
class RunContext:
    """The settings, the stored experiment, and the way to the core."""

    plan: Plan
    experiment: Experiment
    notices: Notices
    core: Core
    loop: Loop
    background: BackgroundTurns

    def tell(self, event: Event) -> None:
        """The core's answer is recorded later in the same turn, by way of the loop's backlog."""
        self.loop.tell(event)

    def log(self, trial: Trial, kind: EventKind, reason: Reason | None, lost: float = 0.0) -> None:
        """Add to the history that `tuneyard why` shows."""
        self.experiment.log(trial, kind, reason, self.core.holdings(trial.number), lost)
