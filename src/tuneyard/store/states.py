"""Keeping the state of searchers, schedulers, stoppers and callbacks in the journal."""

from collections.abc import Sequence
from typing import Any

from tuneyard.common.state import Stateful, Table, capture, revive
from tuneyard.model.trial import Trial
from tuneyard.store import values
from tuneyard.store.journal import Journal
from tuneyard.store.values import Reference, Stored

POLICIES = "policies"
"""The owner of the rows that hold whole states. Every other owner is the name of a `Table`."""


class UnsavableError(Exception):
    """An object could not give up its state. The journal itself is fine."""


class StateKeeper:
    """Saves and loads states. The trials, tables and controller in them are kept as references.

    A table has rows of its own in the journal, and only those that changed are written.
    """

    def __init__(self, journal: Journal, trials: Sequence[Trial], controller: object) -> None:
        self._journal = journal
        self._trials = trials
        self._controller = controller
        self._written: dict[str, Stored] = {}
        self._tables: dict[str, Table[Any, Any]] = {}
        self._tables_met: list[Table[Any, Any]] = []

    def save(self, name: str, holder: Stateful) -> None:
        self._tables_met.clear()
        try:
            state = values.encode(capture(holder), self)
        except Exception as error:
            raise UnsavableError(error) from error
        for table in self._tables_met:
            for key in table.changed if table.name in self._tables else table:
                row = values.encode((key, table[key]), self) if key in table else None
                name_of_row = repr(key.number if type(key) is Trial else key)
                self._journal.put_state(table.name, name_of_row, row)
            table.changed.clear()
            self._tables[table.name] = table
        if self._written.get(name) != state:
            self._journal.put_state(POLICIES, name, state)
            self._written[name] = state

    def load(self, name: str, holder: Stateful) -> None:
        if (state := self._journal.states(POLICIES).get(name)) is not None:
            revive(holder, values.decode(state, self))

    def refer(self, value: Any) -> Reference | None:
        if type(value) is Table:
            self._tables_met.append(value)
            return Reference("table", value.name)
        if type(value) is Trial:
            return Reference("trial", value.number)
        return Reference("controller", "") if value is self._controller else None

    def resolve(self, kind: str, name: Any) -> Any:
        if kind == "trial":
            return self._trials[name]
        if kind == "controller":
            return self._controller
        if name not in self._tables:
            rows = (values.decode(row, self) for row in self._journal.states(name).values())
            self._tables[name] = Table(name, dict(rows))
        return self._tables[name]
