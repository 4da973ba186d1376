"""How searchers, schedulers and stoppers expose the state that a restore brings back."""

import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from tuneyard.common import pickling

if TYPE_CHECKING:
    from _collections_abc import dict_items

K = TypeVar("K")
V = TypeVar("V")


class Table(MutableMapping[K, V]):
    """A dict that is saved row by row, so that a commit writes only the rows that changed.

    Keys are trials, or strings, numbers or tuples of those. `touch` a value to change it in place.
    """

    def __init__(self, name: str | None = None, rows: dict[K, V] | None = None) -> None:
        self.name = name or os.urandom(8).hex()
        self.changed: dict[K, None] = {}
        self._rows = rows or {}

    def __getitem__(self, key: K) -> V:
        return self._rows[key]

    def __setitem__(self, key: K, value: V) -> None:
        self._rows[key] = value
        self.changed[key] = None

    def __delitem__(self, key: K) -> None:
        del self._rows[key]
        self.changed[key] = None

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[K]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def items(self) -> "dict_items[K, V]":
        return self._rows.items()

    def touch(self, key: K) -> None:
        self.changed[key] = None

    def _arguments(self) -> dict[str, Any]:
        return {"name": self.name, "rows": self._rows}


@dataclass(frozen=True)
class UserState:
    """Marks the state of a user's own class, which is pickled whole rather than stored as data."""

    state: Any


class Stateful:
    """An object whose attributes survive a restore.

    To choose what is kept, override `get_state` and `set_state`, or `save` and `restore`.
    """

    _saved: ClassVar[tuple[str, ...]] = ()
    """The attributes that make up a built-in class's state. They are part of the journal's format.
    Its settings are stored apart, as the arguments of its constructor."""

    _unsaved: ClassVar[frozenset[str]] = frozenset()
    """A user's subclass keeps every attribute but these, which never change or are rebuilt."""

    def get_state(self) -> Any:
        if is_built_in(self):
            return {name: getattr(self, name) for name in self._saved}
        return self._attributes()

    def set_state(self, state: Any) -> None:
        vars(self).update(state)

    def save(self, checkpoint_path: str) -> None:
        # The object that loads the file may have been made with no arguments.
        by_default = type(self).get_state is Stateful.get_state
        state = self._attributes() if by_default else self.get_state()
        Path(checkpoint_path).write_bytes(pickling.pack_for_storage(state, type(self).__name__))

    def restore(self, checkpoint_path: str) -> None:
        self.set_state(pickle.loads(Path(checkpoint_path).read_bytes()))

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._unsaved}

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments that are not kept in an attribute `name` or `_name`."""
        return {}

    def _forget_trial(self, trial_id: str) -> None:
        """Drop what was learnt from a trial's results, because the trial starts over."""


def is_built_in(value: object) -> bool:
    """Whether the value's class is one of ours, rather than a user's subclass of one."""
    return _is_ours(type(value).__module__)


@functools.cache
def _is_ours(module: str) -> bool:
    """Ray's own files are loaded under our names too, but they lie in Ray's folder."""
    file = module.startswith("tuneyard.") and getattr(sys.modules.get(module), "__file__", None)
    return bool(file) and Path(str(file)).is_relative_to(Path(__file__).parents[1])


def capture(holder: Stateful) -> Any:
    """The object's state, in the form that the journal stores."""
    if is_built_in(holder):
        return holder.get_state()
    if not _uses_files(holder):
        return UserState(holder.get_state())
    with tempfile.TemporaryDirectory() as folder:
        holder.save(os.path.join(folder, "state"))
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def revive(holder: Stateful, state: Any) -> None:
    """Give the object a state that came from `capture`."""
    if not _uses_files(holder):
        holder.set_state(state.state if isinstance(state, UserState) else state)
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, content in state.items():
            Path(folder, name).write_bytes(content)
        holder.restore(os.path.join(folder, "state"))


def _uses_files(holder: Stateful) -> bool:
    kind = type(holder)
    return kind.save is not Stateful.save and kind.get_state is Stateful.get_state
