"""Format 1, which release 0.1.0 wrote: reading it, and converting it to the current format.

Format 1 pickled our classes and Optuna's by module and attributes. Loading those pickles runs the
user's code, so a viewer converts only the tables, and in a private copy. A driver converts the
pickles too, and replaces the journal only when the new file is whole.
"""

import contextlib
import functools
import io
import json
import os
import pickle
import shutil
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec import msgpack

from tuneyard.common import pickling
from tuneyard.common.public_names import public_name
from tuneyard.common.state import Table, UserState
from tuneyard.core.reasons import Reason, Verbatim
from tuneyard.model.status import StatusSnapshot
from tuneyard.model.trial import Trial
from tuneyard.store import database, files, pickles, schema, values
from tuneyard.store.journal import Configs, Journal, cannot_load
from tuneyard.store.states import POLICIES
from tuneyard.store.values import Reference, Stored, UnloadableError

_OLD_TABLES = (
    *("meta", "trials", "configs", "results", "checkpoints"),
    *("litter", "events", "samples", "states"),
)

_COPY_ROWS = """
INSERT INTO meta SELECT key, next_sequence(), value FROM old_meta
    WHERE key IN ('trainable', 'prefix');
INSERT INTO meta SELECT 'status', next_sequence(), convert_snapshot(value) FROM old_meta
    WHERE key = 'outlook';
INSERT INTO trials SELECT trial, next_sequence(), record FROM old_trials;
INSERT INTO configs SELECT trial, next_sequence(), convert_params(params), pickled FROM old_configs;
INSERT INTO results SELECT next_sequence(), * FROM old_results;
INSERT INTO checkpoints SELECT trial, number, next_sequence(), record FROM old_checkpoints;
INSERT INTO pending_deletes SELECT path FROM old_litter;
INSERT INTO events
    SELECT next_sequence(), trial, time, phase, convert_reason(reason), lost, shares
    FROM (SELECT * FROM old_events ORDER BY rowid);
INSERT INTO samples SELECT next_sequence(), * FROM (SELECT * FROM old_samples ORDER BY rowid);
"""

_OPTUNA_INTERNALS = ("optuna.samplers.", "optuna.search_space.", "optuna._gp.")
_TPE_OPTIONS = ("prior_weight", "consider_magic_clip", "consider_endpoints", "weights")


def convert_reason(text: str) -> Reason | None:
    """Format 1 stored a reason as a sentence, which is kept as it is."""
    return Verbatim(text) if text else None


def convert_snapshot(packed: bytes) -> StatusSnapshot:
    """Format 1 stored sentences here too, and how the run ended in one string with its error."""
    old = msgpack.decode(packed)
    old["next_waits_for"] = convert_reason(old["next_waits_for"])
    for trial in old["trials"].values():
        trial["waits_for"] = convert_reason(trial["waits_for"])
    ended, _, old["error"] = old["ended"].partition(" with ")
    return msgspec.convert(msgspec.to_builtins(old | {"ended": ended or None}), StatusSnapshot)


class Format1Journal(Journal):
    """Reads a private copy of a format-1 journal, whose tables it converts in place."""

    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        renames = "".join(f"ALTER TABLE {name} RENAME TO old_{name};" for name in _OLD_TABLES)
        connection.executescript(f"PRAGMA journal_mode = OFF; {renames} {schema.TABLES}")
        super().__init__(connection, path)
        for name, convert in (
            ("convert_reason", convert_reason),
            ("convert_snapshot", convert_snapshot),
            # Only the varied values had a readable form, so they stand for the config as well.
            ("convert_params", lambda params: [msgspec.Raw(params)] * 2),
        ):
            connection.create_function(name, 1, lambda old, f=convert: msgpack.encode(f(old)))
        connection.executescript(f"BEGIN; {_COPY_ROWS} COMMIT;")
        for number, record in self._sql("SELECT * FROM old_trials").fetchall():
            if (failure := msgpack.decode(record)["failure"]) and failure["pickled"]:
                self._put_pickles("exception", str(number), Stored(record, [failure["pickled"]]))

    def settings(self) -> Stored:
        (pickled,) = self._sql("SELECT value FROM old_meta WHERE key = 'settings'").fetchone()
        return values.encode(_load(pickled))

    def _load_configs(self, stored: Stored, shown: Configs, folder: str, strict: bool) -> Configs:
        try:
            configs: Configs = _load(stored.tree)
        except UnloadableError:
            if strict:
                raise
            # One missing class makes the whole pickle useless, but the folder has the config too.
            with contextlib.suppress(OSError, ValueError):
                params = (self._path.parent / folder / files.PARAMS_FILE).read_bytes()
                return json.loads(params), shown[1], []
            return shown
        return configs

    def _convert_pickles(self) -> None:
        """Finish the conversion, after which the file is an ordinary journal."""
        trials = self.trials(strict=True)
        for trial in trials:
            _convert_exception(trial)
            self.put_trial(trial)
            self.put_config(trial)
        self.put_settings(self.settings())
        references = _StateReferences(trials)
        for owner, key, pickled in self._sql("SELECT * FROM old_states ORDER BY rowid").fetchall():
            state = _load(pickled, references)
            stored = values.encode(state, references)
            if owner == "objects" and stored.pickles:
                # A user's objects may share parts, which they keep only in a single pickle.
                stored = values.encode(UserState(state), references)
            self.put_state(POLICIES if owner == "objects" else owner, key, stored)
        for name in _OLD_TABLES:
            self._sql(f"DROP TABLE old_{name}")


def migrate(path: Path) -> None:
    """Replace a format-1 journal with a current one. The caller holds the driver's lock.

    A kill at any point leaves either the old journal or the new one, and at most a stray draft.
    """
    # The log's commits go into the old file first, since no old log may lie beside the new one.
    with contextlib.closing(database.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with database.drafting(path) as draft:
        shutil.copyfile(path, draft)
        with contextlib.closing(database.connect(draft)) as connection:
            try:
                Format1Journal(connection, path)._convert_pickles()
            except UnloadableError as error:
                raise cannot_load("the experiment", path, error) from error
            connection.commit()
            connection.execute("VACUUM")
        with open(draft, "rb") as file:
            os.fsync(file.fileno())


class _StateReferences:
    """Passes a state's references through the conversion, without loading the tables."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self._trials = trials
        self._controller = object()

    def resolve(self, kind: str, name: Any) -> Any:
        if kind == "trial":
            return self._trials[name]
        return Table(name) if kind == "table" else self._controller

    def refer(self, value: Any) -> Reference | None:
        if type(value) is Trial:
            return Reference("trial", value.number)
        if type(value) is Table:
            return Reference("table", value.name)
        return Reference("controller", "") if value is self._controller else None


class _OptunaStandIn:
    """Takes the place of an internal of the Optuna that wrote the pickle, which may be gone.

    It only holds attributes, for `optuna_objects.describe` to read the sampler's arguments from.
    """

    def __new__(cls, *fields: Any) -> Self:
        made = super().__new__(cls)
        if cls.__name__ == "_ParzenEstimatorParameters":
            # A named tuple, which began with `consider_prior` in early versions.
            rest = fields[1:] if isinstance(fields[0], bool) else fields
            vars(made).update(zip(_TPE_OPTIONS, rest, strict=False))
        return made

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _Unpickler(pickle.Unpickler):
    """Loads a format-1 pickle. `common/old_names.py` supplies the modules that have moved."""

    def __init__(self, pickled: bytes, references: _StateReferences | None) -> None:
        super().__init__(io.BytesIO(pickled))
        self._references = references

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("tuneyard.store.states", "_reference") and self._references:
            return self._references.resolve
        if module.startswith("optuna."):
            import optuna  # noqa: F401  (`public_name` looks only at imported modules.)

            if exported := public_name(module, name):
                module, _, name = exported.partition(":")
            elif module.startswith(_OPTUNA_INTERNALS):
                return _stand_in(module, name)
        return super().find_class(module, name)


@functools.cache
def _stand_in(module: str, name: str) -> type:
    return type(name, (_OptunaStandIn,), {"__module__": module})


def _load(pickled: bytes, references: _StateReferences | None = None) -> Any:
    try:
        return _Unpickler(pickled, references).load()
    except Exception as error:
        pickles.check_intact(pickled)
        raise UnloadableError(repr(error)) from error


def _convert_exception(trial: Trial) -> None:
    """Pickle it again, by public names. If it cannot be loaded, its summary is still there."""
    if trial.failure and trial.failure.pickled:
        pickled = None
        with contextlib.suppress(UnloadableError, TypeError):
            pickled = pickling.pack_for_storage(_load(trial.failure.pickled), "an exception")
        trial.failure = msgspec.structs.replace(trial.failure, pickled=pickled)
