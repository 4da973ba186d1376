"""Agents' messages as events for the core, and the core's orders as messages to an agent."""

from collections.abc import Sequence

from tuneyard.agent import messages as agent
from tuneyard.common import pickling
from tuneyard.core import commands, events, records
from tuneyard.core.resources import Share
from tuneyard.engines.base import Capacity, FromEngine
from tuneyard.model.trial import Progress, Trial
from tuneyard.trial import messages as process

UNWIND_GRACE = 30.0
"""Seconds for the `finally` blocks and `cleanup()` of a trial that is dismissed in `report()`."""

BUSY_GRACE = 2.0
"""Seconds for a trial that is stopped in the middle of a step to get to its next `report()`."""


def event_for(message: FromEngine, trials: Sequence[Trial]) -> events.Event | None:
    match message:
        case agent.FromProcess(message=process.Report() as report) if not report.last:
            summary = _summary(report, trials[message.trial])
            return events.Reported(message.trial, message.attempt, summary)
        case agent.FromProcess(message=process.Report()) | agent.Returned():
            return events.Returned(message.trial, message.attempt)
        case agent.FromProcess(message=process.DiskRequest(size)):
            return events.DiskRequested(message.trial, message.attempt, size)
        case agent.Examined():
            return events.Measured(message.trial, message.attempt, message.footprint)
        case agent.ProcessExited(ran_out_of=resource):
            auto = resource in trials[message.trial].placement_group_factory.auto
            return events.Exited(
                message.trial, message.attempt, message.outcome, resource if auto else None
            )
        case agent.ExternalMemory():
            return events.Occupied(message.share)
        case agent.CardsLost():
            return events.CardsLost(message.node, tuple(message.cards))
        case Capacity():
            return message.event
    return None


def message_for(order: commands.Order, trial: Trial) -> agent.ToAgent:
    to = order.trial, order.attempt
    match order:
        case commands.Proceed():
            answer = process.Continue(_checkpoint_path(trial), order.checkpoint_wanted)
            return agent.ToProcess(*to, answer)
        case commands.Start():
            return agent.Launch(*to, order.share, _assignment(trial, order.share))
        case commands.Kill() | commands.Dismiss(at_once=True):
            return agent.ToProcess(*to, process.Exit(), 0)
        case commands.Dismiss():
            grace = UNWIND_GRACE if order.waiting else BUSY_GRACE
            return agent.ToProcess(*to, process.Exit(order.may_stay), grace)
        case commands.Save():
            return agent.ToProcess(*to, process.SaveNow())
        case commands.AllowWrite():
            return agent.ToProcess(*to, process.DiskGranted())
        case commands.WantCheckpoint():
            return agent.ToProcess(*to, process.CheckpointWanted())
        case commands.Reshare():
            return agent.Reshare(*to, order.share, _set_share(trial, order.share))
        case commands.Measure():
            return agent.Examine(*to, "measure")
        case commands.Freeze():
            return agent.Examine(*to, "freeze")
        case commands.Thaw():
            return agent.Thaw(*to)
        case commands.Suspend():
            return agent.Examine(*to, "suspend")
        case commands.Unsuspend():
            return agent.Examine(*to, "restore")
    raise NotImplementedError(order)


def _summary(report: process.Report, trial: Trial) -> records.Report:
    if report.interrupted:
        return records.Report(interrupted=True)
    if report.staged and report.can_resume:
        return records.Report(True, report.can_save, 0.0, report.uses_old_cpus)
    latest = trial.resume_point if report.can_resume else None
    at_risk = report.progress.seconds - (latest.progress.seconds if latest else 0)
    # It has just saved, but cannot load checkpoints. Ordering another save would not help.
    can_save = report.can_save and not report.staged
    return records.Report(False, can_save, at_risk, report.uses_old_cpus)


def _checkpoint_path(trial: Trial) -> str | None:
    checkpoint = trial.checkpoint
    return checkpoint.path if checkpoint else None


def _set_share(trial: Trial, share: Share) -> process.SetShare:
    return process.SetShare(trial.placement_group_factory.all_bundles, dict(share.gpus))


def _assignment(trial: Trial, share: Share) -> process.Assignment:
    return process.Assignment(
        trial_id=trial.trial_id,
        trial_name=trial.name,
        attempt=trial.attempt,
        folder=trial.local_path,
        next_checkpoint=trial.next_checkpoint,
        config=pickling.pack(trial.config, f"the config of {trial}"),
        checkpoint=_checkpoint_path(trial) or trial.restore_path,
        progress=trial.resume_point.progress if trial.resume_point else Progress(),
        measured=bool(trial.placement_group_factory.auto),
        share=_set_share(trial, share),
        spellings=trial.spellings,
    )
