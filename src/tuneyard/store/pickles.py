"""The pickles that hold users' own objects, beside a stored value's tree."""

import enum
import functools
import io
import pickle
import pickletools
import pkgutil
from collections import Counter
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

import msgspec

from tuneyard.common import pickling
from tuneyard.store import optuna_objects

Refer = Callable[[Any], tuple[str, int | str] | None]
"""Gives the kind and name of an object that is stored elsewhere, or None for any other."""

_WITHOUT_STATE = (
    *(str, bytes, tuple, frozenset, enum.Enum),
    *(type, ModuleType, FunctionType, BuiltinFunctionType, CodeType),
)


class Pickler(pickling.StoragePickler):
    """Pickles a list of users' objects. The experiment's objects inside them stay references."""

    def __init__(self, objects: list[Any], refer: Refer) -> None:
        file = io.BytesIO()
        super().__init__(file)
        self._refer = refer
        self._referred: set[int] = set()
        self.dump(objects)
        self.pickled = file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        if found := self._refer(value):
            self._referred.add(id(value))
            return reference, found
        if arguments := optuna_objects.describe(value):
            return functools.partial(optuna_objects.build, **arguments), ()
        return super().reducer_override(value)

    def mutable_parts(self) -> set[int]:
        """The ids of what it has pickled and could change. They are valid while it lives."""
        return {
            key
            for key, (_, part) in self.memo.copy().items()
            if not (isinstance(part, _WITHOUT_STATE) or type(part).__module__ == "numpy.dtypes")
        } - self._referred


def sharing_parts(picklers: Sequence[Pickler]) -> list[int]:
    """The positions of those that have pickled some object that another has pickled too."""
    if len(picklers) < 2:
        return []
    parts = [pickler.mutable_parts() for pickler in picklers]
    counts = Counter(key for keys in parts for key in keys)
    return [index for index, keys in enumerate(parts) if any(counts[key] > 1 for key in keys)]


class Unpickler(pickle.Unpickler):
    """Loads what `Pickler` wrote, and turns each `reference` into the object that it means."""

    def __init__(self, pickled: bytes, resolve: Callable[[str, Any], Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._resolve = resolve

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._find_public if found is pkgutil.resolve_name else found

    def _find_public(self, name: str) -> Any:
        found = pkgutil.resolve_name(name)
        return self._resolve if found is reference else found


def reference(kind: str, name: Any) -> NoReturn:
    """Stands for an object that is stored elsewhere. `Unpickler` swaps in a working function."""
    raise pickle.UnpicklingError("Only the journal that holds this object can load it.")


def check_intact(pickled: bytes) -> None:
    """Tell a damaged pickle from one that needs a missing module, without running it."""
    try:
        for _ in pickletools.genops(pickled):
            pass
    except ValueError as error:
        raise msgspec.DecodeError(f"a pickle is corrupt: {error}") from error
