"""The tables of the journal. docs/architecture.md describes the format."""

import os
import pickle
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import msgpack

from tuneyard.common import pickling
from tuneyard.common.errors import StorageError
from tuneyard.common.nested import Metrics
from tuneyard.common.placement import PlacementGroupFactory
from tuneyard.core.reasons import Reason
from tuneyard.core.resources import Share
from tuneyard.model.history import Event, Sample
from tuneyard.model.status import StatusSnapshot
from tuneyard.model.trial import EndReason, Failure, StoredCheckpoint, Trial
from tuneyard.store import database
from tuneyard.store.files import readable

FILE_NAME = "journal.db"
FORMAT = 1

SCHEMA = f"""
PRAGMA user_version = {FORMAT};
CREATE TABLE meta (key TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID;
CREATE TABLE trials (trial INTEGER PRIMARY KEY, record BLOB);
CREATE TABLE configs (trial INTEGER PRIMARY KEY, pickled BLOB, params BLOB);
CREATE TABLE results (
    trial INTEGER, step INTEGER, attempt INTEGER, superseded INTEGER, metrics BLOB,
    PRIMARY KEY (trial, step, attempt)
) WITHOUT ROWID;
CREATE TABLE checkpoints (
    trial INTEGER, number INTEGER, record BLOB, PRIMARY KEY (trial, number)
) WITHOUT ROWID;
CREATE TABLE litter (path TEXT);
CREATE TABLE events (trial INTEGER, time REAL, phase TEXT, reason TEXT, lost REAL, shares BLOB);
CREATE TABLE samples (
    time REAL, reserved INTEGER, used INTEGER, gpu_reserved INTEGER, gpu_used INTEGER
);
CREATE TABLE states (owner TEXT, key TEXT, pickled BLOB, UNIQUE (owner, key));
"""


class _TrialRecord(msgspec.Struct):
    """The attributes of a `Trial` that have no table of their own."""

    trial_id: str
    trainable_name: str
    experiment_tag: str
    name: str
    status: str
    scores: dict[str, float]
    attempt: int
    num_failures: int
    failure: Failure | None
    ending: EndReason | None
    paused: bool
    resized: bool
    can_resume: bool
    resume_from: int | None
    next_checkpoint: int
    folder: str
    bundles: list[dict[str, float]]
    strategy: str


class Journal:
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._sql = connection.execute
        self._path = path

    def check(self) -> None:
        (version,) = self._sql("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise StorageError(
                f"{self._path} has format {version} and this tuneyard reads up to {FORMAT}. "
                "Upgrade tuneyard to open it."
            )
        (verdict,) = self._sql("PRAGMA quick_check(1)").fetchone()
        if version < 1 or verdict != "ok":
            raise database.damaged(
                self._path, " ".join(verdict.split()) if version else "it is empty"
            )

    def meta(self) -> dict[str, bytes]:
        return dict(self._sql("SELECT key, value FROM meta").fetchall())

    def put_trial(self, trial: Trial) -> None:
        placement = trial.placement_group_factory
        attributes = vars(trial) | {
            "folder": os.path.basename(trial.path),
            "bundles": [{}] * placement.head_bundle_is_empty + placement.bundles,
            "strategy": placement.strategy,
        }
        record = {name: attributes[name] for name in _TrialRecord.__struct_fields__}
        self._sql("REPLACE INTO trials VALUES (?, ?)", (trial.number, msgpack.encode(record)))

    def put_config(self, trial: Trial) -> None:
        configs = (trial.config, trial.evaluated_params, trial.past_configs)
        pickled = pickling.pack(configs, f"the config of {trial}")
        params = msgpack.encode(readable(trial.evaluated_params))
        self._sql("REPLACE INTO configs VALUES (?, ?, ?)", (trial.number, pickled, params))

    def add_event(self, event: Event) -> None:
        self._sql(
            "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)",
            (*event[:3], msgpack.encode(event.reason), event.lost, msgpack.encode(event.shares)),
        )

    def events(self) -> Iterator[Event]:
        decode = msgpack.Decoder(list[Share]).decode
        why = msgpack.Decoder(Reason | None).decode
        rows = self._sql("SELECT * FROM events ORDER BY rowid")
        return (Event._make((*row[:3], why(row[3]), row[4], decode(row[5]))) for row in rows)

    def put_snapshot(self, snapshot: StatusSnapshot) -> None:
        self._sql("REPLACE INTO meta VALUES ('outlook', ?)", (msgpack.encode(snapshot),))

    def snapshot(self) -> StatusSnapshot:
        packed = self.meta().get("outlook")
        return msgpack.decode(packed, type=StatusSnapshot) if packed else StatusSnapshot()

    def add_sample(self, sample: Sample) -> None:
        self._sql("INSERT INTO samples VALUES (?, ?, ?, ?, ?)", sample)

    def samples(self) -> list[Sample]:
        return list(map(Sample._make, self._sql("SELECT * FROM samples ORDER BY rowid")))

    def add_result(self, trial: Trial, step: int, metrics: Metrics) -> None:
        row = (trial.number, step, trial.attempt, msgpack.encode(metrics))
        self._sql("INSERT INTO results VALUES (?, ?, ?, 0, ?)", row)

    def supersede(self, trial: Trial, first: int, last: int) -> None:
        self._sql(
            "UPDATE results SET superseded = 1 WHERE trial = ? AND step BETWEEN ? AND ?",
            (trial.number, first, last),
        )

    def results(self, trial: Trial, superseded: bool = False) -> Iterator[tuple[int, Metrics]]:
        rows = self._sql(
            "SELECT step, metrics FROM results WHERE trial = ? AND superseded = ? "
            "ORDER BY step, attempt",
            (trial.number, superseded),
        )
        return ((step, msgpack.decode(metrics)) for step, metrics in rows)

    def add_checkpoint(self, trial: Trial, stored: StoredCheckpoint) -> None:
        row = (trial.number, stored.number, msgpack.encode(stored))
        self._sql("INSERT INTO checkpoints VALUES (?, ?, ?)", row)

    def drop_checkpoint(self, trial: Trial, number: int) -> None:
        self._sql("DELETE FROM checkpoints WHERE trial = ? AND number = ?", (trial.number, number))

    def add_litter(self, path: str) -> None:
        """Note a folder to delete after the commit, in case a crash comes between the two."""
        self._sql("INSERT INTO litter VALUES (?)", (os.path.relpath(path, self._path.parent),))

    def take_litter(self) -> list[Path]:
        paths = [self._path.parent / path for (path,) in self._sql("SELECT path FROM litter")]
        self._sql("DELETE FROM litter")
        return paths

    def put_state(self, owner: str, key: str, pickled: bytes | None) -> None:
        if pickled is None:
            self._sql("DELETE FROM states WHERE owner = ? AND key = ?", (owner, key))
        else:
            # Not REPLACE, which would move the row: the order of a table's keys is state too.
            self._sql(
                "INSERT INTO states VALUES (?, ?, ?) "
                "ON CONFLICT (owner, key) DO UPDATE SET pickled = excluded.pickled",
                (owner, key, pickled),
            )

    def states(self, owner: str) -> dict[str, bytes]:
        rows = self._sql("SELECT key, pickled FROM states WHERE owner = ? ORDER BY rowid", (owner,))
        return dict(rows.fetchall())

    def trials(self, unpickle: bool = True) -> list[Trial]:
        """Without `unpickle`, no stored code runs, and each config is only its varied values."""
        rows = self._sql("SELECT * FROM trials JOIN configs USING (trial) ORDER BY trial")
        trials = [
            self._trial(number, record, pickled if unpickle else None, params)
            for number, record, pickled, params in rows.fetchall()
        ]
        for number, record in self._sql("SELECT trial, record FROM checkpoints ORDER BY 1, number"):
            stored = msgpack.decode(record, type=StoredCheckpoint)
            trials[number].checkpoints[stored.number] = stored
        return trials

    def _trial(self, number: int, record: bytes, pickled: bytes | None, params: bytes) -> Trial:
        fields: dict[str, Any] = msgspec.structs.asdict(msgpack.decode(record, type=_TrialRecord))
        try:
            config, evaluated_params, past_configs = (
                pickle.loads(pickled) if pickled else (varied := msgpack.decode(params), varied, [])
            )
        except Exception as error:
            raise StorageError(
                f"Cannot load the config of trial {fields['trial_id']} from {self._path}: "
                f"{error!r}. The classes that it names must be importable."
            ) from error
        trial = Trial(
            number=number,
            config=config,
            evaluated_params=evaluated_params,
            past_configs=past_configs,
            path=str(self._path.parent / fields.pop("folder")),
            placement_group_factory=PlacementGroupFactory(
                fields.pop("bundles"), fields.pop("strategy")
            ),
            **fields,
        )
        current = "FROM results WHERE trial = ?1 AND NOT superseded"
        newest = self._sql(
            f"SELECT step, (SELECT max(step) {current}), metrics {current} "
            "ORDER BY attempt DESC, step DESC LIMIT 1",
            (number,),
        ).fetchone()
        if newest:
            trial.step, trial.steps, metrics = newest
            trial.set_last_result(msgpack.decode(metrics))
        return trial
