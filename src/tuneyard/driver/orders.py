"""The core's orders, as messages to an agent."""

from tuneyard.agent.messages import Examine, Launch, Reshare, Thaw, ToAgent, ToProcess
from tuneyard.common import pickling
from tuneyard.core import commands
from tuneyard.core.resources import Share
from tuneyard.model.trial import Progress, Trial
from tuneyard.trial.messages import Assignment, CheckpointWanted, Continue, Exit, SaveNow, SetShare

UNWIND_GRACE = 30.0
"""Seconds for the `finally` blocks and `cleanup()` of a trial that is dismissed in `report()`."""

BUSY_GRACE = 2.0
"""Seconds for a trial that is stopped in the middle of a step to get to its next `report()`."""


def for_agent(order: commands.Order, trial: Trial) -> ToAgent:
    whom = (order.trial, order.attempt)
    match order:
        case commands.Proceed():
            return ToProcess(*whom, Continue(_checkpoint(trial), order.checkpoint_wanted))
        case commands.Start():
            return Launch(*whom, order.share, _assignment(trial, order.share))
        case commands.Dismiss(at_once=True):
            return ToProcess(*whom, Exit(), 0)
        case commands.Dismiss():
            return ToProcess(*whom, Exit(), UNWIND_GRACE if order.waiting else BUSY_GRACE)
        case commands.Save():
            return ToProcess(*whom, SaveNow())
        case commands.WantCheckpoint():
            return ToProcess(*whom, CheckpointWanted())
        case commands.Reshare():
            return Reshare(*whom, order.share, _take(trial, order.share))
        case commands.Measure():
            return Examine(*whom, "measure")
        case commands.Freeze():
            return Examine(*whom, "freeze")
        case commands.Thaw():
            return Thaw(*whom)
        case commands.Suspend():
            return Examine(*whom, "suspend")
        case commands.Restore():
            return Examine(*whom, "restore")
    raise NotImplementedError(order)


def _checkpoint(trial: Trial) -> str | None:
    checkpoint = trial.checkpoint
    return checkpoint.path if checkpoint else None


def _take(trial: Trial, share: Share) -> SetShare:
    return SetShare(trial.placement_group_factory.bundles, dict(share.gpus))


def _assignment(trial: Trial, share: Share) -> Assignment:
    return Assignment(
        trial_id=trial.trial_id,
        trial_name=trial.name,
        attempt=trial.attempt,
        folder=trial.path,
        config=pickling.pack(trial.config, f"the config of {trial}"),
        checkpoint=_checkpoint(trial),
        progress=trial.resume_point.progress if trial.resume_point else Progress(),
        measured=bool(trial.placement_group_factory.auto),
        share=_take(trial, share),
    )
