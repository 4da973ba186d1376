"""An experiment's folder, open for writing.

Changes gather in one transaction until `commit`. Files that a commit refers to are written before
it, and files that it lets go are deleted after it, so a crash at any point leaves only litter.
"""

import contextlib
import functools
import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, TypeVar

import msgspec

from tuneyard.common.errors import StorageError
from tuneyard.common.nested import Metrics
from tuneyard.common.notices import Notices
from tuneyard.core.reasons import Reason
from tuneyard.core.resources import Share
from tuneyard.model.checkpoint import (
    CLASH_SUFFIX,
    STAGING_PREFIX,
    is_published,
    link_tree,
    published_name,
)
from tuneyard.model.history import Event
from tuneyard.model.trial import Failure, Progress, StoredCheckpoint, Trial
from tuneyard.store import database, files, journal
from tuneyard.store.journal import Journal
from tuneyard.store.lock import DriverLock

P = ParamSpec("P")
R = TypeVar("R")

_SPARE_INTERVAL = 60.0


def exists(folder: Path) -> bool:
    return (folder / journal.FILE_NAME).is_file()


@contextlib.contextmanager
def read(folder: Path) -> Iterator[Journal]:
    """The journal of a live, finished or crashed experiment."""
    path = folder / journal.FILE_NAME
    with database.explained(path), database.snapshot(path) as connection:
        reader = Journal(connection, path)
        reader.check()
        yield reader


def _writes(
    method: Callable[Concatenate["Experiment", P], R],
) -> Callable[Concatenate["Experiment", P], R]:
    @functools.wraps(method)
    def guarded(self: "Experiment", /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(self, *args, **kwargs)
        except (OSError, sqlite3.Error):
            with self.explained():
                raise

    return guarded


class Experiment:
    def __init__(self, folder: Path, notices: Notices, meta: dict[str, bytes] | None) -> None:
        """Start a new journal that holds `meta` or, with None, take up the one that is there."""
        self.folder = folder
        self._path = folder / journal.FILE_NAME
        self._notices = notices
        self._dirty: dict[int, Trial] = {}
        self._open_files: dict[int, files.ResultFiles] = {}
        self._littered = True
        self._spare_due = time.monotonic() + _SPARE_INTERVAL
        with self.explained(), contextlib.ExitStack() as undo:
            folder.mkdir(parents=True, exist_ok=True)
            undo.callback(DriverLock(folder).release)
            if meta is not None:
                self._set_aside_earlier_run()
                database.create(self._path, journal.SCHEMA, meta)
            self._connection = database.connect(self._path)
            undo.callback(self._connection.close)
            self.journal = Journal(self._connection, self._path)
            self.journal.check()
            self._connection.execute("PRAGMA journal_mode = WAL")
            self.trials = self.journal.trials()
            self.prefix = self.journal.meta()["prefix"].decode()
            self._undo = undo.pop_all()
        self.edits: set[tuple[int, str]] = set()
        for trial in self.trials:
            trial.edits = self.edits
        self.checkpoint_holders = {trial: None for trial in self.trials if trial.checkpoints}
        self.checkpoint_bytes = sum(
            stored.size for trial in self.trials for stored in trial.checkpoints.values()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._undo, contextlib.suppress(OSError, sqlite3.Error):
            self._connection.rollback()
            for open_files in self._open_files.values():
                with contextlib.suppress(OSError):
                    open_files.close()
            if not isinstance(exception[1], StorageError):
                database.keep_spare(self._connection, self._path)

    def explained(self) -> contextlib.AbstractContextManager[None]:
        return database.explained(self._path)

    def touch(self, trial: Trial) -> None:
        """Have the next commit save the trial's attributes."""
        self._dirty[trial.number] = trial

    def add(self, trial: Trial) -> None:
        """Call `save_config` too, once its scheduler has seen it."""
        trial.edits = self.edits
        self.trials.append(trial)

    @_writes
    def commit(self) -> None:
        for trial in self._dirty.values():
            self.journal.put_trial(trial)
        self._dirty.clear()
        self._connection.commit()
        if self._littered:
            self._littered = False
            for path in self.journal.take_litter():
                shutil.rmtree(path, ignore_errors=True)
            self._connection.commit()
        if (now := time.monotonic()) > self._spare_due:
            with contextlib.suppress(OSError):
                database.keep_spare(self._connection, self._path)
            self._spare_due = now + max(_SPARE_INTERVAL, 100 * (time.monotonic() - now))

    @_writes
    def abandon(self, why: str) -> None:
        """Undo the turn that was under way, and note why the run ends."""
        self._connection.rollback()
        self.journal.put_snapshot(msgspec.structs.replace(self.journal.snapshot(), ended=why))
        self._connection.commit()

    @_writes
    def save_config(self, trial: Trial) -> None:
        self.journal.put_config(trial)
        self.touch(trial)

    @_writes
    def log(
        self,
        trial: Trial,
        phase: str,
        reason: Reason | None,
        shares: list[Share],
        lost: float = 0.0,
    ) -> None:
        self.journal.add_event(Event(trial.number, time.time(), phase, reason, lost, shares))
        self.touch(trial)

    @_writes
    def open_files(self, trial: Trial) -> files.ResultFiles:
        """Make the trial's folder ready for results."""
        if trial.number not in self._open_files:
            files.write_params(trial)
            self._open_files[trial.number] = files.ResultFiles(trial)
        return self._open_files[trial.number]

    @_writes
    def close_files(self, trial: Trial) -> None:
        if open_files := self._open_files.pop(trial.number, None):
            open_files.close()
            if open_files.stale:
                self._rebuild(trial)

    @_writes
    def add_result(self, trial: Trial, step: int, metrics: Metrics) -> None:
        """Add to the trial's history. A step that is run again takes the place of the old one."""
        open_files = self.open_files(trial)
        if step <= trial.steps:
            self.journal.supersede(trial, step, step)
            open_files.stale = True
        else:
            open_files.append(step, metrics)
        self.journal.add_result(trial, step, metrics)
        trial.step, trial.steps = step, max(step, trial.steps)
        trial.set_last_result(metrics)

    @_writes
    def cut_history(self, trial: Trial, step: int) -> None:
        """Supersede the results after `step`: they belong to an attempt that came to nothing."""
        if step < trial.steps:
            self.journal.supersede(trial, step + 1, trial.steps)
            trial.step = trial.steps = step
            self._rebuild(trial)

    @_writes
    def add_failure(self, trial: Trial, failure: Failure) -> None:
        trial.failure = failure
        files.write_error(trial)
        self.touch(trial)

    @_writes
    def publish(
        self, trial: Trial, staged: str, size: int, progress: Progress, result: Metrics
    ) -> StoredCheckpoint:
        """Make a staged folder the trial's resume point, and name it in `result`.

        Only the driver publishes, so an attempt that outlived its driver can replace nothing.
        """
        name = published_name(trial.next_checkpoint)
        while os.path.lexists(os.path.join(trial.path, name)):
            name += CLASH_SUFFIX
        stored = StoredCheckpoint(trial.next_checkpoint, name, size, progress, result)
        os.rename(os.path.join(trial.path, staged), os.path.join(trial.path, stored.name))
        result["checkpoint_dir_name"] = stored.name
        self.journal.add_checkpoint(trial, stored)
        trial.checkpoints[stored.number] = stored
        trial.resume_from, trial.next_checkpoint = stored.number, stored.number + 1
        self.checkpoint_bytes += size
        self.checkpoint_holders[trial] = None
        self.touch(trial)
        return stored

    @_writes
    def copy_checkpoint(self, trial: Trial, donor: Trial, source: StoredCheckpoint) -> None:
        """Give a trial its own copy of another's checkpoint, which the donor may then drop."""
        staged = f"{STAGING_PREFIX}clone"
        os.makedirs(trial.path, exist_ok=True)
        link_tree(os.path.join(donor.path, source.name), os.path.join(trial.path, staged))
        progress = msgspec.structs.replace(source.progress, step=trial.steps)
        self.publish(trial, staged, source.size, progress, dict(source.result))

    @_writes
    def undo_unused_config(self, trial: Trial) -> None:
        """Leave a finished trial as its last result found it, not as the clone it was to be."""
        if trial.step and (config := trial.config_at(trial.step)) is not trial.config:
            trial.set_config(config)
            trial.edits.discard((trial.number, "config"))
            self.save_config(trial)
            files.write_params(trial)
            while (latest := trial.resume_point) and latest.result.get(
                "trial_id"
            ) != trial.trial_id:
                self.drop(trial, latest)

    @_writes
    def drop(self, trial: Trial, stored: StoredCheckpoint) -> None:
        self.journal.drop_checkpoint(trial, stored.number)
        del trial.checkpoints[stored.number]
        self.checkpoint_bytes -= stored.size
        if not trial.checkpoints:
            del self.checkpoint_holders[trial]
        if trial.resume_from == stored.number:
            trial.resume_from = max(trial.checkpoints, default=None)
        self._discard(trial, stored.name)
        self.touch(trial)

    def discard_staged(self, trial: Trial) -> None:
        """Delete what an attempt that is gone left half written."""
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(trial.path):
                if name.startswith(STAGING_PREFIX):
                    shutil.rmtree(os.path.join(trial.path, name), ignore_errors=True)

    @_writes
    def repair(self, trial: Trial) -> None:
        """Make a trial's folder and the journal agree again after a crash."""
        self.discard_staged(trial)
        self._rebuild(trial)
        present = set(filter(is_published, os.listdir(trial.path)))
        for stored in list(trial.checkpoints.values()):
            if stored.name not in present:
                self._notices.warn_once(
                    f"missing {trial}", f"{stored.name} of {trial} is gone from its folder."
                )
                self.drop(trial, stored)
        # A crash between a rename and its commit leaves exactly this one unknown to the journal.
        orphan = published_name(trial.next_checkpoint)
        if orphan in present and not any(name.endswith(CLASH_SUFFIX) for name in present):
            self._discard(trial, orphan)

    def _discard(self, trial: Trial, name: str) -> None:
        self.journal.add_litter(os.path.join(trial.path, name))
        self._littered = True

    def _rebuild(self, trial: Trial) -> None:
        files.rebuild(trial, functools.partial(self.journal.results, trial))

    def _set_aside_earlier_run(self) -> None:
        if not self._path.exists():
            return
        kept = self._path.with_stem(
            f"journal-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        )
        with contextlib.suppress(FileNotFoundError):
            shutil.copyfile(database.log_path(self._path), database.log_path(kept))
        self._path.rename(kept)
        database.spare_path(self._path).unlink(missing_ok=True)
        self._notices.warn_once(
            "earlier run",
            f"{self.folder} holds an earlier run. This one starts afresh beside it, and the old "
            f"journal is now {kept.name}. To go on with a run instead, use Tuner.restore().",
        )
