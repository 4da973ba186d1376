"""The SQLite file under the journal: one writer, and readers that work on a copy.

The writer keeps a write-ahead log without shared memory or SQLite's own locks, neither of which
can be trusted on NFS. `DriverLock` keeps other writers out.
"""

import contextlib
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tuneyard.common.errors import StorageError

_WAL_HEADER = 32
_COPY_TRIES = 50


def connect(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?vfs=unix-none", uri=True)
    try:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        connection.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        connection.close()
        raise
    return connection


def create(path: Path, script: str, meta: dict[str, bytes]) -> None:
    """Make the file whole or not at all."""
    draft = path.with_suffix(".new")
    draft.unlink(missing_ok=True)
    with contextlib.closing(connect(draft)) as connection:
        connection.executescript(f"PRAGMA journal_mode = OFF; BEGIN; {script}")
        connection.executemany("INSERT INTO meta VALUES (?, ?)", meta.items())
        connection.commit()
    log_path(path).unlink(missing_ok=True)
    draft.replace(path)


@contextlib.contextmanager
def snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """The database as of some recent commit, with no effect on a live writer."""
    with tempfile.TemporaryDirectory(prefix="tuneyard-") as folder:
        copy = Path(folder, path.name)
        for _ in range(_COPY_TRIES):
            # While the header stays the same the log only grows, and so covers every page that
            # the writer moved into the main file as we were copying it.
            before = _generation(path)
            shutil.copyfile(path, copy)
            log_path(copy).unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(log_path(path), log_path(copy))
            if _generation(path) == before:
                break
        else:
            raise StorageError(f"{path} changes faster than it can be read. Try again.")
        with contextlib.closing(connect(copy)) as connection:
            yield connection


def keep_spare(connection: sqlite3.Connection, path: Path) -> None:
    """Copy the database aside, for the day the original is damaged."""
    connection.execute("PRAGMA wal_checkpoint")
    draft = path.with_suffix(".new")
    try:
        shutil.copyfile(path, draft)
        draft.replace(spare_path(path))
    finally:
        draft.unlink(missing_ok=True)


def log_path(path: Path) -> Path:
    return path.with_name(f"{path.name}-wal")


def spare_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.spare")


def damaged(path: Path, cause: object) -> StorageError:
    message = f"The journal {path} is damaged ({cause}). It and the trials' folders are untouched."
    if spare_path(path).exists():
        message += (
            f" To go on from the last good copy, move {path.name} and any {log_path(path).name} "
            f"away, and copy {spare_path(path).name} to {path.name}."
        )
    return StorageError(message)


def unwritable(folder: Path, cause: object) -> StorageError:
    return StorageError(
        f"Cannot write to {folder}: {cause}. Every result acknowledged so far is kept. Free some "
        "space or fix the folder, then go on with Tuner.restore()."
    )


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn what the disk or SQLite raises into an error that says what to do."""
    try:
        yield
    except OSError as error:
        raise unwritable(path.parent, error) from error
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_ERROR:
            raise damaged(path, error) from error
        raise unwritable(path.parent, error) from error
    except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
        raise damaged(path, error) from error


def _generation(path: Path) -> bytes | int:
    try:
        with log_path(path).open("rb") as log:
            return log.read(_WAL_HEADER)
    except FileNotFoundError:
        return os.stat(path).st_mtime_ns
