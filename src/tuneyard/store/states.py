"""Keeping the state of searchers, schedulers, stoppers and callbacks in the journal."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

from tuneyard.common.pickling import NamingPickler
from tuneyard.common.state import Stateful, Table, capture, revive
from tuneyard.model.trial import Trial
from tuneyard.store.journal import Journal

_WHOLE = "objects"


class UnsavableError(Exception):
    """An object could not give up its state. The journal itself is fine."""


class StateKeeper:
    """Pickles an object's state with its tables, its trials and the controller left as references.

    Tables are written apart, changed rows only.
    """

    def __init__(self, journal: Journal, trials: Sequence[Trial], controller: object) -> None:
        self._journal = journal
        self._trials = trials
        self._controller = controller
        self._written: dict[str, bytes] = {}
        self._tables: dict[str, Table[Any, Any]] = {}

    def save(self, name: str, holder: Stateful) -> None:
        found: list[Table[Any, Any]] = []
        try:
            whole = self._dumps(capture(holder), found)
        except Exception as error:
            raise UnsavableError(error) from error
        for table in found:
            for key in table.changed if table.name in self._tables else table:
                row = self._dumps((key, table[key]), found) if key in table else None
                self._journal.put_state(table.name, repr(key), row)
            table.changed.clear()
            self._tables[table.name] = table
        if self._written.get(name) != whole:
            self._journal.put_state(_WHOLE, name, whole)
            self._written[name] = whole

    def load(self, name: str, holder: Stateful) -> None:
        if (whole := self._journal.states(_WHOLE).get(name)) is not None:
            revive(holder, self._loads(whole))

    def _dumps(self, value: Any, found: list[Table[Any, Any]]) -> bytes:
        file = io.BytesIO()
        _Pickler(file, found, self._controller).dump(value)
        return file.getvalue()

    def _loads(self, pickled: bytes) -> Any:
        return _Unpickler(pickled, self._resolve).load()

    def _resolve(self, kind: str, name: Any) -> Any:
        if kind == "trial":
            return self._trials[name]
        if kind == "controller":
            return self._controller
        if name not in self._tables:
            rows = map(self._loads, self._journal.states(name).values())
            self._tables[name] = Table(name, dict(rows))
        return self._tables[name]


def _reference(kind: str, name: Any) -> NoReturn:
    raise pickle.UnpicklingError("Only the journal that holds this state can load it.")


class _Pickler(NamingPickler):
    def __init__(self, file: io.BytesIO, found: list[Table[Any, Any]], controller: object) -> None:
        super().__init__(file)
        self._found = found
        self._controller = controller

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Table:
            self._found.append(value)
            return _reference, ("table", value.name)
        if type(value) is Trial:
            return _reference, ("trial", value.number)
        if value is self._controller:
            return _reference, ("controller", None)
        return super().reducer_override(value)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, resolve: Any) -> None:
        super().__init__(io.BytesIO(pickled))
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._resolve if found is _reference else found
