"""An experiment's folder, open for writing.

Changes gather in one transaction until `commit`. Files that a commit refers to are written before
it, and files that it no longer needs are deleted after it. So a crash at any point can leave spare
files behind, but never a journal that refers to a missing one.
"""

import contextlib
import functools
import os
import shutil
import sqlite3
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Self, TypeVar

import msgspec

from tuneyard.common.errors import StorageError
from tuneyard.common.nested import Config, Metrics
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
from tuneyard.model.history import Event, EventKind
from tuneyard.model.status import RunState
from tuneyard.model.trial import Failure, Progress, StoredCheckpoint, Trial
from tuneyard.store import database, files, journal_file, recovery, runs, schema
from tuneyard.store.bucket.nodes import BucketAccess
from tuneyard.store.journal import Journal
from tuneyard.store.journal_file import NewExperiment
from tuneyard.store.lock import DriverLock
from tuneyard.store.shared_files import SharedFiles
from tuneyard.store.values import Stored

if TYPE_CHECKING:
    from tuneyard.store.storage import Storage

P = ParamSpec("P")
R = TypeVar("R")

PAYLOAD_PREFIX = ".trainable-"
"""Of the file that holds the pickled trainable while the experiment runs."""

_SPARE_INTERVAL = 60.0
_FLUSH_INTERVAL = 0.05


def _writes(
    method: Callable[Concatenate["Experiment", P], R],
) -> Callable[Concatenate["Experiment", P], R]:
    """Turn a method's disk and SQLite errors into a `StorageError`, at no cost if it has none."""

    @functools.wraps(method)
    def guarded(self: "Experiment", /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return method(self, *args, **kwargs)
        except (OSError, sqlite3.Error):
            with self.explained():
                raise

    return guarded


class Experiment:
    """The driver's access to an experiment: it keeps the journal and the trials' folders in step.

    It holds the folder's lock until it is closed.
    """

    def __init__(self, storage: "Storage", notices: Notices, new: NewExperiment | None) -> None:
        """Start a new journal or, with None, open the one that is there."""
        self.storage = storage
        self.folder = folder = storage.folder
        self.files = SharedFiles(folder)
        self.on_restart: list[Callable[[Trial], None]] = []
        """Functions to call with a trial whose results have been discarded."""
        self._path = folder / schema.FILE_NAME
        self._notices = notices
        self._dirty: dict[int, Trial] = {}
        self._open_files: dict[int, files.ResultFiles] = {}
        self._columns: dict[int, files.Columns] = {}
        self._flush_due = 0.0
        self._has_pending_deletes = True
        self._spare_due = time.monotonic() + _SPARE_INTERVAL
        with self.explained(), contextlib.ExitStack() as undo:
            folder.mkdir(parents=True, exist_ok=True)
            undo.callback(DriverLock(folder, storage).release)
            self._prepare_folder(bool(new), undo)
            if new:
                if earlier := self._set_aside_earlier_run():
                    self._tell_of_earlier_run(earlier.name)
                journal_file.create(self._path, new)
            else:
                journal_file.migrate_if_old(self._path)
            self._connection = database.connect(self._path)
            undo.callback(self._connection.close)
            self.journal = Journal(self._connection, self._path)
            self._connection.execute("PRAGMA journal_mode = WAL")
            # In pages. A result takes two, and emptying the log waits for the disk.
            self._connection.execute("PRAGMA wal_autocheckpoint = 2000")
            self.trials = self.journal.trials(strict=True)
            self.prefix = self.journal.prefix()
            self._unknown_folders = (
                {} if new else recovery.unknown_trial_folders(folder, self.trials)
            )
            if new:
                database.keep_spare(self._connection, self._path)
            self._undo = undo.pop_all()
        self.trial_changes: set[tuple[int, str]] = set()
        for trial in self.trials:
            trial.changes = self.trial_changes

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

    def access_for_nodes(self) -> BucketAccess | None:
        """What trials and agents need in order to reach the storage, if more than its path."""
        return None

    def touch(self, trial: Trial) -> None:
        """Have the next commit save the trial's attributes."""
        self._dirty[trial.number] = trial

    def add(self, trial: Trial) -> None:
        """Call `save_config` too, once its scheduler has seen it."""
        trial.changes = self.trial_changes
        self.trials.append(trial)
        folder = self._unknown_folders.pop(trial.trial_id, None)
        if folder and recovery.has_same_config(trial, folder):
            # The journal lost this trial, and the searcher has now suggested it again.
            trial.local_path = str(folder)
            self.repair(trial)

    @_writes
    def edit(self, setting: str, value: Stored) -> None:
        """Record a change to a setting, which every later restore applies."""
        self.journal.add_edit(setting, value)

    @_writes
    def commit(self) -> None:
        for trial in self._dirty.values():
            self.journal.put_trial(trial)
        self._dirty.clear()
        self._commit_transaction()
        if self._has_pending_deletes:
            self._has_pending_deletes = False
            for path in self.journal.take_pending_deletes():
                shutil.rmtree(path, ignore_errors=True)
            self._commit_transaction()
        if (now := time.monotonic()) > self._spare_due:
            with contextlib.suppress(OSError):
                database.keep_spare(self._connection, self._path)
            self._spare_due = now + max(_SPARE_INTERVAL, 100 * (time.monotonic() - now))

    @_writes
    def abandon(self, ended: RunState, error: str) -> None:
        """Undo everything since the last commit, and record why the run ends."""
        self._connection.rollback()
        snapshot = self.journal.snapshot()
        self.journal.put_snapshot(msgspec.structs.replace(snapshot, ended=ended, error=error))
        self._commit_transaction(whole=False)

    @_writes
    def save_config(self, trial: Trial) -> None:
        self.journal.put_config(trial)
        self.touch(trial)

    @_writes
    def log(
        self,
        trial: Trial,
        kind: EventKind,
        reason: Reason | None,
        shares: list[Share],
        lost: float = 0.0,
    ) -> None:
        self.journal.add_event(Event(trial.number, time.time(), kind, reason, lost, shares))
        self.touch(trial)

    @_writes
    def open_files(self, trial: Trial) -> files.ResultFiles:
        """Make the trial's folder ready for results."""
        if trial.number not in self._open_files:
            files.write_params(trial)
            columns = self._columns.pop(trial.number, {})
            self._open_files[trial.number] = files.ResultFiles(trial, columns)
        return self._open_files[trial.number]

    def flush_files_if_due(self) -> None:
        """No report waits for this, since the journal has its result."""
        if (now := time.monotonic()) >= self._flush_due:
            self._flush_due = now + _FLUSH_INTERVAL
            with self.explained():
                for open_files in self._open_files.values():
                    open_files.flush()

    @_writes
    def close_files(self, trial: Trial) -> None:
        if open_files := self._open_files.pop(trial.number, None):
            open_files.close()
            self._columns[trial.number] = open_files.columns
            if open_files.stale:
                self.rebuild_files(trial)
        if trial.is_finished():
            self._columns.pop(trial.number, None)

    @_writes
    def add_result(self, trial: Trial, step: int, metrics: Metrics) -> None:
        """Add to the trial's history. A step that is run again takes the place of the old one."""
        open_files = self.open_files(trial)
        if step <= trial.steps:
            self.journal.supersede(trial, step, step)
            open_files.stale = True
        else:
            open_files.unwritten.append((step, metrics))
        self.journal.add_result(trial, step, metrics)
        trial.step, trial.steps = step, max(step, trial.steps)
        trial.set_last_result(metrics)

    @_writes
    def cut_history(self, trial: Trial, step: int) -> None:
        """Discard the results and checkpoints after `step`. A later attempt has replaced theirs."""
        if step < trial.steps:
            self.journal.supersede(trial, step + 1, trial.steps)
            trial.step = trial.steps = step
            for stored in [s for s in trial.checkpoints.values() if s.progress.step > step]:
                self.drop(trial, stored)
            self.rebuild_files(trial)

    @_writes
    def restart(self, trial: Trial) -> None:
        """Discard all that a trial has done, so that none of it counts when it runs again."""
        self.cut_history(trial, 0)
        for stored in list(trial.checkpoints.values()):
            self.drop(trial, stored)
        trial.last_result, trial.scores, trial.resized, trial.paused = {}, {}, False, False
        for forget in self.on_restart:
            forget(trial)

    @_writes
    def add_failure(self, trial: Trial, failure: Failure) -> None:
        trial.failure = failure
        files.write_error(trial)
        self.touch(trial)

    @_writes
    def publish(
        self,
        trial: Trial,
        staged: str,
        size: int,
        progress: Progress,
        result: Metrics,
        new_config: Config | None = None,
    ) -> StoredCheckpoint:
        """Make a staged folder the trial's resume point, and name it in `result`.

        Only the driver publishes, so an attempt that outlived its driver can replace nothing.
        """
        if open_files := self._open_files.get(trial.number):
            open_files.flush()  # After a power cut, the results up to it are read from there.
        name = published_name(trial.next_checkpoint)
        while os.path.lexists(os.path.join(trial.local_path, name)):
            name += CLASH_SUFFIX
        stored = StoredCheckpoint(trial.next_checkpoint, name, size, progress, result)
        os.rename(
            os.path.join(trial.local_path, staged), os.path.join(trial.local_path, stored.name)
        )
        result["checkpoint_dir_name"] = stored.name
        recovery.log_checkpoint(trial, stored, new_config)
        self.add_checkpoint(trial, stored)
        return stored

    @_writes
    def clone(self, trial: Trial, donor: Trial, source: StoredCheckpoint, config: Config) -> None:
        """Give a trial a new config, and its own copy of a checkpoint that the donor may drop."""
        staged = f"{STAGING_PREFIX}clone"
        os.makedirs(trial.local_path, exist_ok=True)
        link_tree(
            os.path.join(donor.local_path, source.name), os.path.join(trial.local_path, staged)
        )
        progress = msgspec.structs.replace(source.progress, step=trial.steps)
        self.publish(trial, staged, source.size, progress, dict(source.result), config)
        trial.set_config(config)

    @_writes
    def undo_unused_clone(self, trial: Trial) -> None:
        """If a trial ended before it ran as a clone, give it back its own config and checkpoint."""
        if not trial.step:
            return
        if (config := trial.config_at(trial.step)) is not trial.config:
            trial.set_config(config)
            trial.changes.discard((trial.number, "config"))
            self.save_config(trial)
            files.write_params(trial)
        # Even if the config was as before: a donor can pass on the same one twice.
        while (latest := trial.resume_point) and _is_unused_copy(latest, trial):
            self.drop(trial, latest)

    @_writes
    def drop(self, trial: Trial, stored: StoredCheckpoint) -> None:
        self.journal.drop_checkpoint(trial, stored.number)
        del trial.checkpoints[stored.number]
        if trial.resume_from == stored.number:
            trial.resume_from = max(trial.checkpoints, default=None)
        self.discard(trial, stored.name)
        self.touch(trial)

    def discard_staged(self, trial: Trial) -> None:
        """Delete the half-written checkpoints of an attempt that has ended."""
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(trial.local_path):
                if name.startswith(STAGING_PREFIX):
                    shutil.rmtree(os.path.join(trial.local_path, name), ignore_errors=True)

    @_writes
    def repair(self, trial: Trial) -> None:
        """Make a trial's folder and the journal agree again after a crash."""
        recovery.repair(self, trial, self._notices)

    def add_checkpoint(self, trial: Trial, stored: StoredCheckpoint) -> None:
        self.journal.add_checkpoint(trial, stored)
        trial.checkpoints[stored.number] = stored
        trial.resume_from, trial.next_checkpoint = stored.number, stored.number + 1
        self.touch(trial)

    def discard(self, trial: Trial, name: str) -> None:
        """Delete one of the trial's checkpoints after the next commit."""
        if is_published(name):  # Otherwise it is another trial's, as it was in a bucket.
            self.journal.add_pending_delete(os.path.join(trial.local_path, name))
            self._has_pending_deletes = True

    def rebuild_files(self, trial: Trial) -> None:
        results = functools.partial(self.journal.results, trial)
        self._columns[trial.number] = files.rebuild(trial, results)

    def _commit_transaction(self, whole: bool = True) -> None:
        """Without `whole`, changes that the trials still show have been rolled back."""
        self._connection.commit()

    def _prepare_folder(self, is_new: bool, undo: contextlib.ExitStack) -> None:
        """Called with the folder locked, before its journal is touched."""

    def _set_aside_earlier_run(self) -> Path | None:
        return runs.set_aside(self.folder)

    def _tell_of_earlier_run(self, name: str) -> None:
        self._notices.warn_once(
            "earlier run",
            f"{self.storage} holds an earlier run, and this one starts afresh beside it. To see "
            f"the earlier run, give {self.storage / name} to `tuneyard status`, "
            "`tuneyard report` or tune.ExperimentAnalysis(). To go on with a run instead, use "
            "Tuner.restore().",
        )


def _is_unused_copy(stored: StoredCheckpoint, trial: Trial) -> bool:
    """Whether a checkpoint is another trial's, and this one has taken no step from it."""
    owner = stored.result.get("trial_id", trial.trial_id)
    return stored.progress.step >= trial.step and owner != trial.trial_id
