"""The core's orders, as messages to an agent."""

from tuneyard.common import pickling
from tuneyard.core.commands import Dismiss, Order, Proceed, Save, Start, WantCheckpoint
from tuneyard.node.messages import Launch, Tell, ToAgent
from tuneyard.store.trial import Progress, Trial
from tuneyard.worker.messages import Assignment, CheckpointWanted, GoOn, Leave, SaveNow

UNWIND_GRACE = 30.0
"""Seconds for the `finally` blocks and `cleanup()` of a trial that is dismissed in `report()`."""

BUSY_GRACE = 2.0
"""Seconds for a trial that is stopped in the middle of a step to get to its next `report()`."""


def for_agent(order: Order, trial: Trial) -> ToAgent:
    whom = (order.trial, order.attempt)
    checkpoint = trial.checkpoint
    path = checkpoint.path if checkpoint else None
    match order:
        case Proceed():
            return Tell(*whom, GoOn(path))
        case Start():
            return Launch(*whom, order.share, _assignment(trial, path))
        case Dismiss():
            return Tell(*whom, Leave(), UNWIND_GRACE if order.waiting else BUSY_GRACE)
        case Save():
            return Tell(*whom, SaveNow())
        case WantCheckpoint():
            return Tell(*whom, CheckpointWanted())
    raise NotImplementedError(order)


def _assignment(trial: Trial, checkpoint: str | None) -> Assignment:
    return Assignment(
        trial_id=trial.trial_id,
        trial_name=trial.name,
        attempt=trial.attempt,
        folder=trial.path,
        config=pickling.pack(trial.config, f"the config of {trial}"),
        bundles=trial.placement_group_factory.bundles,
        checkpoint=checkpoint,
        progress=trial.resume_point.progress if trial.resume_point else Progress(),
    )
