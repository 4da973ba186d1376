"""Opening a live, finished or crashed experiment in order to look at it."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tuneyard.common.errors import TuneError
from tuneyard.core.resources import GPU, Share, format_amount
from tuneyard.model.ranking import last_score, ranked
from tuneyard.model.status import RunState, StatusSnapshot
from tuneyard.model.trial import Trial
from tuneyard.store import known_sweeps
from tuneyard.store.journal import Journal
from tuneyard.store.storage import Location, Storage, storage_at
from tuneyard.system import slurm
from tuneyard.system.slurm import JobId, QueueRow

_DEFINITION = re.compile(
    r"<(?:(?:class|enum|module|ufunc) '|(?:function|bound method|built-in \w+) )"
    r"((?:[\w.]|<\w+>)+)"
)


@dataclass(frozen=True)
class ExperimentView:
    """What `status`, `why` and `report` read, without running any of the user's code."""

    storage: Storage
    state: RunState
    snapshot: StatusSnapshot
    trials: list[Trial]
    journal: Journal
    driver_job: QueueRow | None
    """If the driver is a Slurm job that has not ended, and does not hold the lock."""

    @property
    def is_running(self) -> bool:
        return self.state is RunState.RUNNING

    @property
    def name(self) -> str:
        """Hydra's sweeps all have one name, and are told apart by the folder that they are in."""
        name = self.storage.name
        return "/".join(self.storage.path.split("/")[-2:]) if name == "tuneyard" else name

    def state_in_words(self) -> str:
        if self.state is RunState.QUEUED and (job := self.driver_job):
            why = f" ({job.reason})" if job.reason else ""
            return f"queued as Slurm job {job.id}{why}"
        failed = self.state is RunState.FAILED
        return f"failed with {self.snapshot.error}" if failed else self.state.value

    @property
    def has_driver(self) -> bool:
        """Whether it runs, or is about to without anyone's help."""
        return self.state in (RunState.RUNNING, RunState.QUEUED)

    def score(self, trial: Trial) -> float | None:
        return last_score(trial, self.snapshot.metric or "")

    def scores(self, metric: str) -> dict[Trial, float | None]:
        return {trial: last_value(self.journal, trial, metric) for trial in self.trials}

    def best_steps(self, metric: str, mode: str) -> dict[Trial, tuple[int, float]]:
        """For each trial, the first step that had its best value, and that value."""
        best_of, found = min if mode == "min" else max, {}
        for trial in self.trials:
            values = self.journal.values(trial.number, metric, 0, trial.steps)
            if finite := [each for each in values if math.isfinite(each[1])]:
                found[trial] = best_of(finite, key=lambda each: each[1])
        return found

    def best(self) -> Trial | None:
        """By the experiment's own metric and mode."""
        scores = {trial: self.score(trial) for trial in self.trials if self.snapshot.mode}
        return next(iter(ranked(scores, self.snapshot.mode)), None)

    def trial(self, name: str) -> Trial:
        """By number, id, name or folder."""
        for trial in self.trials:
            by_number = name.isdecimal() and len(name) < 12 and int(name) == trial.number
            if by_number or name.rstrip("/") in (trial.trial_id, str(trial), Path(trial.path).name):
                return trial
        known = (
            f"numbers run from 0 to {len(self.trials) - 1}" if self.trials else "it has none yet"
        )
        raise TuneError(f"{self.storage} has no trial {name!r}; {known}.")

    def describe(self, shares: list[Share]) -> str:
        cards = {node.node: list(node.gpus) for node in self.snapshot.nodes}
        words = []
        for share in shares:
            parts = [format_amount(name, amount) for name, amount in share.amounts.items()]
            for card, amount in share.gpus.items():
                known = cards.get(share.node, [])
                label = known.index(card) if card in known else card
                parts.append(f"{format_amount(GPU, amount)} of card {label}")
            words.append(", ".join(parts) + (f" on {share.node}" if len(cards) > 1 else ""))
        return "; ".join(words[:4]) + (f"; {len(words) - 4} more" if words[4:] else "")


@contextlib.contextmanager
def opened(location: Location) -> Iterator[ExperimentView]:
    """It runs none of the experiment's code, and so is safe on anybody's folder."""
    storage = find(location)
    was_locked = storage.is_running()
    with storage.read() as journal:
        snapshot = journal.snapshot()
        job = None if was_locked else unfinished_driver_job(snapshot)
        trials = list(map(with_short_names, journal.trials(unpickle=False)))
        state = run_state(snapshot, was_locked, job)
        yield ExperimentView(storage, state, snapshot, trials, journal, job)


def find(location: Location) -> Storage:
    storage = known_sweeps.find(location) if isinstance(location, str) else storage_at(location)
    if not storage.exists():
        below = storage.experiments_inside()[-5:]
        hint = f" Inside it are {below}." if below else " `tuneyard ls` lists yours."
        raise TuneError(f"{storage} holds no experiment: give storage_path/name.{hint}")
    return storage


def run_state(snapshot: StatusSnapshot, was_locked: bool, job: QueueRow | None) -> RunState:
    """`was_locked` is from before the snapshot was read, or a run that ends would seem crashed."""
    # Not every file system shows a lock to other machines.
    if was_locked or (job and job.state == "RUNNING" and not snapshot.ended):
        return RunState.RUNNING
    return RunState.QUEUED if job else snapshot.ended or RunState.CRASHED


def last_value(journal: Journal, trial: Trial, metric: str) -> float | None:
    """For a metric of no policy's, that may be far back."""
    if (score := last_score(trial, metric)) is not None:
        return score
    earlier = journal.values(trial.number, metric, 0, trial.steps, newest_first=True)
    return next((value for _, value in earlier), None)


def with_short_names(trial: Trial) -> Trial:
    trial.evaluated_params = {k: _by_name(v) for k, v in trial.evaluated_params.items()}
    return trial


def unfinished_driver_job(snapshot: StatusSnapshot) -> QueueRow | None:
    if snapshot.driver_job is None or snapshot.ended in (RunState.FINISHED, RunState.FAILED):
        return None
    with contextlib.suppress(slurm.CommandError):
        job = slurm.if_unfinished(JobId(*snapshot.driver_job))
        return job if job and job.name.startswith("tuneyard-") else None  # Numbers come round.
    return None


def _by_name(value: Any) -> Any:
    """A stored class, function or module as its `__name__`, which is how a live one is shown."""
    found = _DEFINITION.match(value) if isinstance(value, str) else None
    return found[1].rpartition(".")[2] if found else value
