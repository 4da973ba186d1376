"""Taking in what the agents say."""

import time

from tuneyard.agent.messages import (
    AgentWarning,
    AttemptMessage,
    Examined,
    ExternalMemory,
    FromProcess,
    MemorySample,
    ProcessExited,
    Returned,
)
from tuneyard.common.nested import Metrics, flatten
from tuneyard.common.plain import plain
from tuneyard.core.events import Exited, Measured, Occupied, Reported
from tuneyard.core.lifecycle import Outcome
from tuneyard.driver.registry import Registry
from tuneyard.engines.base import Borrowed, Capacity, FromEngine
from tuneyard.model.trial import EndReason, Trial
from tuneyard.store import database
from tuneyard.trial.messages import (
    DiskFull,
    DiskRequest,
    Report,
    ServiceRequest,
    StopWorkers,
    TrialWarning,
    WorkerMessage,
    WorkersRequest,
)


def hear(registry: Registry, message: FromEngine) -> None:
    trials = registry.experiment.trials
    match message:
        case FromProcess(message=DiskFull(cause)):
            raise database.unwritable(registry.experiment.folder, cause)
        case AttemptMessage() if message.trial < 0:
            if gone := registry.nesting.hear_helper(message):
                _gone(registry, trials[gone.trial], gone)
        case FromProcess() | Returned() if not registry.core.expects(
            message.trial, message.attempt
        ):
            pass
        case FromProcess(message=Report() as report):
            _reported(registry, trials[message.trial], report, message.peaks)
        case FromProcess(message=DiskRequest(size)):
            registry.disk.ask(trials[message.trial], size)
        case FromProcess(
            message=WorkersRequest() | StopWorkers() | WorkerMessage() | ServiceRequest() as request
        ):
            registry.nesting.hear_trial(trials[message.trial], request)
        case FromProcess(message=TrialWarning(text)):
            registry.notices.warn_once(text, f"{trials[message.trial]} {text}")
        case Returned():
            _returned(registry, trials[message.trial])
        case Examined():
            registry.tell(Measured(message.trial, message.attempt, message.footprint))
        case ProcessExited() if not registry.nesting.keeps_back(message):
            _gone(registry, trials[message.trial], message)
        case ExternalMemory():
            registry.tell(Occupied(message.share))
            registry.tell_all(registry.shares.reconsider_waiting())
        case Capacity():
            registry.tell(message.event)
        case Borrowed():
            registry.mark_borrowed(message.trials)
        case MemorySample():
            registry.uses[message.trial] = message.use
        case AgentWarning():
            registry.notices.warn_once(message.text, message.text)
    registry.grant_wishes()


def _reported(registry: Registry, trial: Trial, report: Report, peaks: dict[str, int]) -> None:
    metrics, staged, step = report.metrics, report.staged, report.progress.step
    registry.disk.release(trial)
    trial.can_save, trial.heard_at = report.can_save, time.time()
    if report.can_resume and not trial.can_resume:
        trial.can_resume = True
        registry.experiment.touch(trial)
    if staged:
        described = trial.last_metrics() if metrics is None else metrics
        registry.experiment.publish(trial, staged.name, staged.size, report.progress, described)
    if not report.last:
        current = trial.resume_point is not None and trial.resume_point.progress.step == step
        saved = current and report.can_resume
        kept = (
            trial.resume_point.progress.seconds if trial.resume_point and report.can_resume else 0
        )
        at_risk = report.progress.seconds - kept
        # A checkpoint that it cannot load is no better for being written again.
        can_save = report.can_save and (saved or not current)
        registry.tell(Reported(trial.number, trial.attempt, saved, can_save, at_risk))
    if not (report.can_resume or report.last) and registry.core.is_revocable(trial.number):
        registry.notices.warn_once(
            "scavenging",
            f"{trial} runs in a scavenger job and never loads a checkpoint, so a preemption would "
            "lose all of its work. Report checkpoints, and load them with tune.get_checkpoint().",
        )
    if metrics is not None:
        _judge(registry, trial, step, metrics)
        if peaks:
            registry.tell_all(registry.shares.stepped(trial, metrics["time_this_iter_s"]))
    _learn(registry, trial, peaks)
    if staged:
        registry.advisors.announce("on_checkpoint", trial=trial, checkpoint=trial.checkpoint)
        registry.advisors.announce("on_trial_save", trial=trial)
        registry.disk.trim(trial)
    if report.last:
        _returned(registry, trial)


def _judge(registry: Registry, trial: Trial, step: int, metrics: Metrics) -> None:
    config = trial.config_at(step)
    result = {**metrics, "config": config}
    flat = flatten(metrics) | flatten(config, "config/")
    registry.watch.see(trial, flat)
    registry.advisors.judge(trial, result, flat, repeat=step <= trial.steps)
    metrics["done"] = trial.ending is not None
    if registry.plan.callbacks:
        metrics = _shown_to_callbacks(registry, trial, step, metrics)
    registry.experiment.add_result(trial, step, metrics)
    registry.reporter.reported(trial)


def _shown_to_callbacks(registry: Registry, trial: Trial, step: int, metrics: Metrics) -> Metrics:
    """The result with whatever they have added to it."""
    trial.step = step
    trial.set_last_result(metrics)
    registry.advisors.announce("on_trial_result", trial=trial, result=trial.last_result)
    edited: Metrics = plain(trial.last_metrics())
    return edited


def _returned(registry: Registry, trial: Trial) -> None:
    """Its work is over, so a restore must not run it again. Its process needs no telling."""
    trial.ending = trial.ending or EndReason.RETURNED
    registry.experiment.touch(trial)


def _gone(registry: Registry, trial: Trial, gone: ProcessExited) -> None:
    lost = registry.nesting.helpers.lost
    if (attempt := (gone.trial, gone.attempt)) in lost:
        gone = ProcessExited(*attempt, Outcome.LOST, lost.pop(attempt))
    outcome = gone.outcome
    registry.disk.release(trial)
    registry.uses.pop(trial.number, None)
    if outcome is not Outcome.RETURNED:
        registry.experiment.discard_staged(trial)
    if gone.ran_out_of and registry.shares.can_give_more(trial, gone.ran_out_of):
        outcome = Outcome.LOST
        registry.advisors.others_changed()
        registry.tell_all(registry.shares.edited(trial))
    elif outcome is Outcome.LOST and gone.failure:
        registry.notices.warn_once(
            gone.failure.summary, f"{trial} restarts. {gone.failure.summary}"
        )
    elif outcome in (Outcome.RETURNED, Outcome.DISMISSED):
        _learn(registry, trial, gone.peaks)
    registry.tell(Exited(trial.number, gone.attempt, outcome), gone.failure)


def _learn(registry: Registry, trial: Trial, peaks: dict[str, int]) -> None:
    if peaks:
        registry.advisors.others_changed()
        registry.tell_all(registry.shares.measured(trial, peaks))
