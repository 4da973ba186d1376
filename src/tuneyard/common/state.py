"""How searchers, schedulers and stoppers expose the state that a restore brings back."""

import os
import pickle
import tempfile
from collections.abc import Iterator, MutableMapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import cloudpickle

K = TypeVar("K")
V = TypeVar("V")


class Table(MutableMapping[K, V]):
    """A dict that is saved row by row, so that a commit costs what changed and not all history.

    Keys are strings, numbers or tuples of them. Assign a value again after changing it in place.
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


class Stateful:
    """An object whose attributes survive a restore.

    To choose what is kept, override `get_state` and `set_state`, or `save` and `restore`.
    """

    _unsaved: ClassVar[frozenset[str]] = frozenset()
    """Attributes that never change, or that `set_state` rebuilds."""

    def get_state(self) -> Any:
        return {name: value for name, value in vars(self).items() if name not in self._unsaved}

    def set_state(self, state: Any) -> None:
        vars(self).update(state)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self.get_state()))

    def restore(self, checkpoint_path: str) -> None:
        self.set_state(pickle.loads(Path(checkpoint_path).read_bytes()))


def capture(holder: Stateful) -> Any:
    if not _uses_files(holder):
        return holder.get_state()
    with tempfile.TemporaryDirectory() as folder:
        holder.save(os.path.join(folder, "state"))
        return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def revive(holder: Stateful, state: Any) -> None:
    if not _uses_files(holder):
        holder.set_state(state)
        return
    with tempfile.TemporaryDirectory() as folder:
        for name, content in state.items():
            Path(folder, name).write_bytes(content)
        holder.restore(os.path.join(folder, "state"))


def _uses_files(holder: Stateful) -> bool:
    kind = type(holder)
    return kind.save is not Stateful.save and kind.get_state is Stateful.get_state
