"""The warnings and errors that follow from the core's decisions, in words."""

from typing import assert_never

from tuneyard.core import commands, reasons, warnings
from tuneyard.core.reasons import DiskBudgetFull, Reason, Tier
from tuneyard.core.resources import format_amount, format_bytes
from tuneyard.model.trial import Trial
from tuneyard.store.storage import Storage
from tuneyard.trial import engine_advice
from tuneyard.ui.reasons import describe

NOT_RERUN = "It was cut short, and --no-rerun forbids running it again."
_CHECKPOINT_ADVICE = "Report checkpoints, and load them with tune.get_checkpoint()."


def trial_warning(trial: Trial, warning: warnings.TrialWarning) -> str:
    match warning:
        case warnings.KeepsShare(because):
            return f"{trial} keeps its share: {describe(because)}."
        case warnings.CannotPause(obstacle):
            return (
                f"{trial} cannot pause, and keeps running: {describe(obstacle)}, and it has no "
                f"checkpoint. {_CHECKPOINT_ADVICE}"
            )
        case warnings.CannotRestart(wanted_for):
            return (
                f"{trial} keeps running until it has a checkpoint ({describe(wanted_for)}). "
                f"{_CHECKPOINT_ADVICE}"
            )
        case warnings.PauseLifted(blocked):
            return f"{trial} runs on although it was paused: it holds what {blocked:05d} waits for."
        case warnings.LosesWork(because):
            return f"{trial} {describe(because)}, and loses its work since its last checkpoint."
        case warnings.WaitsForOtherPrograms(shortage):
            return (
                f"{trial} waits for other programs to free memory. It {describe(shortage)}. "
                "Ask for a smaller share, or call tuneyard.init(wait_for_memory=False)."
            )
        case _:
            assert_never(warning)


def evicted(trial: Trial, eviction: commands.Evicted, lost: float) -> str:
    how = eviction.how
    if how.tier in (Tier.PARKED, Tier.SUSPENDED):
        return f"{trial} is frozen: {describe(how.recall)}. It waits to get its share back."
    if how.tier is Tier.STORED:
        fate, then = "was stored, and lost no work", " It resumes first."
    else:
        fate = f"was killed, and lost {lost:.1f} s of work"
        if how.signalled:
            fate = f"exited on its signal, and lost what it had not saved of {lost:.1f} s of work"
        start = "its checkpoint" if trial.resume_point and trial.can_resume else "the beginning"
        then = f" It is queued to run again from {start}."
    cause = f" It could not wait frozen, since {describe(how.obstacle)}." if how.obstacle else ""
    return f"{trial} {fate}: {describe(how.recall)}.{cause}{then * eviction.resumes}"


def recovered(trial: Trial, how: reasons.Evicted) -> str:
    return f"{trial} was {how.tier}, and lost no work: {describe(how.recall)}. It is running again."


def enlarged(trial: Trial, update: commands.Enlarged) -> str:
    return (
        f"{trial} ran out of memory with {format_amount(update.resource, update.had)}, and is "
        "retried with more. That does not count as a failure."
    )


def abandoned(scheduler: object, update: commands.Abandoned) -> str:
    return (
        f"{type(scheduler).__name__} has left {update.trials} trials paused for "
        f"{update.seconds:g} s with nothing else to run, so they end here. To resume one, return "
        "it from choose_trial_to_run()."
    )


def disk_budget_full(reason: DiskBudgetFull) -> str:
    return (
        f"max_total_size has room for {reason.trials} unfinished trials with checkpoints of "
        f"{format_bytes(reason.size)}. The rest wait, so fewer are compared."
    )


def out_of_disk(trial: Trial, update: commands.OutOfDisk, limit: int, storage: Storage) -> str:
    enough = format_bytes(update.enough * 1.006)  # So that it is never rounded down.
    return (
        f"max_total_size ({format_bytes(limit)}) is too small to go on: {trial} needs "
        f"{format_bytes(update.needed)} for a checkpoint, and {format_bytes(update.kept)} are "
        "resume points or the best trial's. Nothing is lost. Allow "
        f"{enough}: Tuner.restore({storage.restore_arguments()}, "
        "max_total_size=...)"
    )


def out_of_gpus(reason: Reason | None, storage: Storage) -> str:
    cause = f"a trial can no longer run: {describe(reason)}" if reason else "no other is left"
    return (
        f"A GPU is lost, and {cause}. Results and checkpoints are kept. Once there are working "
        f"GPUs, go on with Tuner.restore({storage.restore_arguments()})."
    )


def never_runs(who: str, reason: Reason, size_advice: str) -> str:
    advice = size_advice or (
        "Ask for less in tune.with_resources(), or, outside a cluster or pool, declare what there "
        f"is with {engine_advice.declare_capacity()}."
    )
    return f"{who} can never run: {describe(reason)}. {advice}"
