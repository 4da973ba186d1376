"""Settings, configs and states as plain data, with pickles only for the objects of users.

A value becomes a tree of the nodes below. One of our own objects is stored as a call of its public
constructor, so the format does not depend on where its class lives. Any other object is pickled
on its own and kept beside the tree, which holds a readable form of it. So all the rest of a value
can still be read where that object's module is missing.
"""

import datetime
import functools
import inspect
import pkgutil
import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import PosixPath
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
from msgspec import Struct, msgpack

from tuneyard.common import big_ints
from tuneyard.common.public_names import STORED_MODULE, public_name
from tuneyard.common.state import Stateful, UserState, is_built_in
from tuneyard.model.trial import Trial
from tuneyard.store import optuna_objects, pickles

_MAX_READABLE = 500
_MAX_PICKLES = 100
"""A value with more objects than this, such as a data set, gets one pickle, which is faster."""


class Items(Struct, tag="items"):
    """A list, tuple, set or frozenset."""

    kind: Literal["list", "tuple", "set", "frozenset"]
    items: "list[Node]"


class Dict(Struct, tag="dict"):
    """A dict, whose keys need not be strings."""

    keys: "list[Node]"
    values: "list[Node]"


class Simple(Struct, tag="simple"):
    """A value of one of the standard types in `_SIMPLE`, by its parts."""

    kind: str
    parts: "list[Node]"


class Bytes(Struct, tag="bytes"):
    """A bytes object."""

    data: bytes


class Array(Struct, tag="array"):
    """A NumPy array of numbers or, with no shape, a NumPy scalar."""

    dtype: str
    shape: list[int] | None
    data: bytes


class Call(Struct, tag="call", omit_defaults=True):
    """An object of ours or of Optuna's: what makes it, its arguments, and any state to give it."""

    name: str
    arguments: "dict[str, Node]"
    state: "dict[str, Node]" = {}


class Pickle(Struct, tag="pickle"):
    """A user's object: how it prints, which of the value's pickles holds it, and where in that."""

    readable: str
    number: int = 0
    index: int = 0


class Reference(Struct, tag="reference"):
    """Something that is stored elsewhere, such as a trial."""

    kind: str
    name: int | str


class Repeat(Struct, tag="repeat"):
    """The same object as an earlier node, counted in the order in which the nodes end."""

    index: int


Node = (
    bool | int | float | str | Items | Dict | Simple | Bytes | Array | Call | Pickle | Reference
    | Repeat | None
)  # fmt: skip

_SIMPLE: dict[type, tuple[str, Callable[[Any], tuple[Any, ...]], Callable[..., Any]]] = {
    int: ("int", lambda number: (hex(number),), lambda digits: int(digits, 16)),
    str: (
        "str",
        lambda text: (text.encode(errors="surrogatepass"),),
        lambda data: data.decode(errors="surrogatepass"),
    ),
    range: ("range", lambda span: (span.start, span.stop, span.step), range),
    complex: ("complex", lambda number: (number.real, number.imag), complex),
    PosixPath: ("path", lambda path: (str(path),), PosixPath),
    datetime.datetime: (
        "datetime",
        lambda time: (time.isoformat(),),
        datetime.datetime.fromisoformat,
    ),
    datetime.timedelta: ("timedelta", lambda span: span.__reduce__()[1], datetime.timedelta),
}
"""For each type: its name, how to take a value apart, and how to put it together. An int or a str
gets here only if MessagePack cannot hold it."""

_MAKERS = {name: make for name, _, make in _SIMPLE.values()}
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_AS_THEY_ARE = frozenset({float, bool, type(None)})
_decode_tree = msgpack.Decoder(Node).decode


class Stored(NamedTuple):
    """A value as the journal holds it."""

    tree: bytes
    pickles: Sequence[bytes] = ()


class References(Protocol):
    """Knows the objects that a value may refer to but does not contain."""

    def refer(self, value: Any) -> Reference | None: ...

    def resolve(self, kind: str, name: Any) -> Any: ...


class UnloadableError(Exception):
    """A user's object is intact, but cannot be made here, as when its module is missing."""


def encode(value: Any, references: References | None = None) -> Stored:
    encoder = _Encoder(references)
    root, pickled = encoder.node(value), encoder.finish()
    return Stored(msgpack.encode(root), pickled)


def decode(stored: Stored, references: References | None = None, *, strict: bool = True) -> Any:
    """Unless `strict`, an object that cannot be loaded gives way to its readable form."""
    return _Decoder(stored.pickles, references, strict).value(_decode_tree(stored.tree))


class _UserObject(NamedTuple):
    """An object that is yet to be pickled. `position` is how many nodes end before its own."""

    value: Any
    node: Pickle
    position: int


class _Encoder:
    """Makes the tree and the pickles of one value."""

    def __init__(self, references: References | None) -> None:
        self._objects: list[_UserObject] = []
        self._references = references
        self._finished: dict[int, tuple[int, Any]] = {}
        """By id: the index for a `Repeat`, and the object, so that its id is not used again."""
        self._count = 0
        self._unfinished: set[int] = set()

    def node(self, value: Any) -> Node:
        kind = type(value)
        if (
            kind in _AS_THEY_ARE
            or (kind is str and (value.isascii() or value.isprintable()))
            or (kind is int and big_ints.fits_natively(value))
        ):
            return value  # type: ignore[no-any-return]
        if self._references and (found := self._references.refer(value)):
            return found
        if (key := id(value)) in self._finished:
            return Repeat(self._finished[key][0])
        if key in self._unfinished:  # It contains itself, which only a pickle can express.
            node: Node = self._pickle(value)
        else:
            self._unfinished.add(key)
            node = self._as_data(value) or self._pickle(value)
            self._unfinished.remove(key)
        self._finished[key] = self._count, value
        self._count += 1
        return node

    def finish(self) -> list[bytes]:
        """Pickle the users' objects, and tell each one's node where it is.

        Each gets a pickle of its own. Only those that share a part, as a model and its optimizer
        do, go into one together, since they would otherwise come back with a copy each.
        """
        groups, together = [], self._objects
        if len(self._objects) <= _MAX_PICKLES:
            apart = [([each], self._pickler([each])) for each in self._objects]
            sharing = pickles.sharing_parts([pickler for _, pickler in apart])
            groups = [group for index, group in enumerate(apart) if index not in sharing]
            together = [self._objects[index] for index in sharing]
        if together:
            groups.append((together, self._pickler(together)))
        for number, (group, _) in enumerate(groups):
            for index, each in enumerate(group):
                each.node.number, each.node.index = number, index
        return [pickler.pickled for _, pickler in groups]

    def _pickler(self, group: list[_UserObject]) -> pickles.Pickler:
        def refer(value: Any) -> tuple[str, int | str] | None:
            # A user's callback that holds the scheduler must get the very one that is in use. That
            # is possible if the scheduler is loaded before this pickle is.
            if isinstance(value, Stateful) and id(value) in self._finished:
                index = self._finished[id(value)][0]
                return ("repeat", index) if index < group[0].position else None
            found = self._references.refer(value) if self._references else None
            return (found.kind, found.name) if found else None

        return pickles.Pickler([each.value for each in group], refer)

    def _as_data(self, value: Any) -> Node:
        kind = type(value)
        if kind is dict:
            return Dict(self._nodes(value), self._nodes(value.values()))
        if kind in (list, tuple, set, frozenset):
            return Items(kind.__name__, self._nodes(value))  # type: ignore[arg-type]
        if kind is bytes:
            return Bytes(value)
        if kind in _SIMPLE and not getattr(value, "tzinfo", None):
            name, take_apart, _ = _SIMPLE[kind]
            return Simple(name, self._nodes(take_apart(value)))
        if _is_numeric_array(value):
            shape = list(value.shape) if kind.__name__ == "ndarray" else None
            return Array(value.dtype.str, shape, value.tobytes())
        if arguments := optuna_objects.describe(value):
            return Call(f"{STORED_MODULE}:optuna_object", self._named(arguments))
        if constructor := _constructor(value):
            saved = value._saved if isinstance(value, Stateful) else ()
            state = {name: getattr(value, name) for name in saved}
            return Call(constructor, self._named(_arguments(value)), self._named(state))
        return None

    def _nodes(self, values: Any) -> list[Node]:
        return [self.node(value) for value in values]

    def _named(self, values: dict[str, Any]) -> dict[str, Node]:
        return {name: self.node(value) for name, value in values.items()}

    def _pickle(self, value: Any) -> Pickle:
        node = Pickle(_readable(value))
        self._objects.append(_UserObject(value, node, self._count))
        return node


class _Decoder:
    """Makes one value from its tree and pickles."""

    def __init__(
        self, pickled: Sequence[bytes], references: References | None, strict: bool
    ) -> None:
        self._pickles = pickled
        self._references = references
        self._strict = strict
        self._finished: list[Any] = []
        self._loaded: dict[int, list[Any]] = {}

    def value(self, node: Node) -> Any:
        if not isinstance(node, Struct):
            return node
        if isinstance(node, Reference):
            return self._resolve(node.kind, node.name)
        if isinstance(node, Repeat):
            return self._finished[node.index]
        self._finished.append(value := self._make(node))
        return value

    def _make(self, node: Node) -> Any:
        match node:
            case Dict(keys, values):
                return dict(zip(self._values(keys), self._values(values), strict=True))
            case Items(kind, items):
                return _COLLECTIONS[kind](self._values(items))
            case Simple(kind, parts):
                return _MAKERS[kind](*self._values(parts))
            case Bytes(data):
                return data
            case Array(dtype, shape, data):
                import numpy

                numbers = numpy.frombuffer(data, dtype)
                return numbers[0] if shape is None else numbers.reshape(shape).copy()
            case Call(name, arguments, state):
                return self._call(name, self._named(arguments), self._named(state))
            case Pickle():
                return self._unpickle(node)

    def _values(self, nodes: list[Node]) -> list[Any]:
        return [self.value(node) for node in nodes]

    def _named(self, nodes: dict[str, Node]) -> dict[str, Any]:
        return {name: self.value(node) for name, node in nodes.items()}

    def _call(self, name: str, arguments: dict[str, Any], state: dict[str, Any]) -> Any:
        try:
            make = pkgutil.resolve_name(name)
            bound = inspect.BoundArguments(_signature(make), OrderedDict(arguments))
            made = make(*bound.args, **bound.kwargs)
        except Exception as error:
            return self._cannot_load(name.partition(":")[2], error)
        if state:
            made.set_state(state)
        return made

    def _unpickle(self, node: Pickle) -> Any:
        if node.number >= len(self._pickles):
            raise msgspec.DecodeError(f"the pickle of {node.readable} is missing")
        if node.number not in self._loaded:
            pickled = self._pickles[node.number]
            try:
                self._loaded[node.number] = pickles.Unpickler(pickled, self._resolve).load()
            except Exception as error:
                pickles.check_intact(pickled)
                return self._cannot_load(node.readable, error)
        return self._loaded[node.number][node.index]

    def _cannot_load(self, readable: str, error: Exception) -> str:
        if self._strict:
            raise UnloadableError(f"{readable} cannot be loaded: {error!r}") from error
        return readable

    def _resolve(self, kind: str, name: Any) -> Any:
        if kind == "repeat":
            return self._finished[name]
        assert self._references
        return self._references.resolve(kind, name)


_signature: Callable[[Any], inspect.Signature] = functools.cache(inspect.signature)


def _constructor(value: Any) -> str | None:
    """The public name of the value's class, if the value can be stored as a call of that class."""
    kind = type(value)
    if not is_built_in(value) or kind in (UserState, Trial):
        return None
    # Dataclasses and named tuples have `__match_args__`, and an attribute for each argument.
    if not (hasattr(kind, "_arguments") or hasattr(kind, "__match_args__")):
        return None
    return public_name(kind.__module__, kind.__qualname__) or _own_name(kind)


def _own_name(kind: type) -> str | None:
    """A class that is defined in the public module that exports it needs no other name."""
    exported = getattr(sys.modules[kind.__module__], "__all__", ())
    return f"{kind.__module__}:{kind.__name__}" if kind.__name__ in exported else None


def _arguments(value: Any) -> dict[str, Any]:
    """What to pass to the value's constructor to get an equal one."""
    given = value._arguments() if hasattr(value, "_arguments") else {}
    arguments = {}
    for name in _signature(type(value)).parameters:
        if name in given:
            arguments[name] = given[name]
        else:
            arguments[name] = getattr(value, f"_{name}" if hasattr(value, f"_{name}") else name)
    return arguments


def _is_numeric_array(value: Any) -> bool:
    # Without NumPy imported there can be no array, and importing it would slow every start.
    numpy = sys.modules.get("numpy")
    is_array = numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic))
    return bool(is_array and value.dtype.kind in "biufc")


def _readable(value: Any) -> str:
    if isinstance(value, UserState):
        return "The state of a class of your own"
    try:
        text = repr(value)
    except Exception:
        text = object.__repr__(value)
    return text[:_MAX_READABLE].encode(errors="backslashreplace").decode()
