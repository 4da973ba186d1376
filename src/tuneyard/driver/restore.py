"""Opening an experiment's folder for a run, and deciding which stored trials run again."""

import os
from dataclasses import dataclass
from pathlib import Path

from tuneyard.common.notices import Notices
from tuneyard.driver.plan import Plan
from tuneyard.model.trial import EndReason, Trial
from tuneyard.store.experiment import Experiment


@dataclass(frozen=True)
class RestoreOptions:
    """Which of an earlier run's trials a restore takes up."""

    resume_unfinished: bool = True
    resume_errored: bool = False
    restart_errored: bool = False


Start = bytes | RestoreOptions
"""A new experiment's settings, to store with it, or how to go on with a stored one."""


def open_experiment(folder: Path, plan: Plan, start: Start, notices: Notices) -> Experiment:
    meta = None
    if isinstance(start, bytes):
        name, prefix = plan.trainable_name.encode(), os.urandom(3).hex()[:5].encode()
        meta = {"settings": start, "trainable": name, "prefix": prefix}
    return Experiment(folder, notices, meta)


def prepare(trial: Trial, experiment: Experiment, start: Start, notices: Notices) -> bool:
    """Get a stored trial ready to run again, or return False if it stays as it ended.

    The trial's status is left for the caller to change.
    """
    options = start if isinstance(start, RestoreOptions) else RestoreOptions()
    retried = trial.status == Trial.ERROR and (options.resume_errored or options.restart_errored)
    if trial.is_finished() and not retried:
        return False
    experiment.repair(trial)
    if retried:
        trial.ending, trial.num_failures = None, 0
        if options.restart_errored:
            trial.resume_from, trial.last_result, trial.scores = None, {}, {}
            trial.resized = False
            experiment.cut_history(trial, 0)
        elif trial.next_checkpoint and not trial.checkpoints:
            text = f"{trial} starts afresh: its checkpoints were dropped."
            notices.warn_once(f"dropped {trial}", text)
    elif not options.resume_unfinished:
        trial.ending = trial.ending or EndReason.CONDITION
    return True
