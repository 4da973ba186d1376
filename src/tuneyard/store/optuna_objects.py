"""Optuna's trials, distributions and samplers as data, which another version of Optuna can load.

Each is stored as the arguments of its public constructor. Optuna has no way to ask a sampler for
those, so they are read from attributes of the same names; one that is not found gets its default.
"""

import functools
import inspect
import pkgutil
import sys
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

from tuneyard.common.public_names import public_name

_MODULES = ("optuna.distributions:", "optuna.samplers:", "optuna.samplers.nsgaii:")
_TRIAL, _TRIAL_STATE = "optuna.trial:FrozenTrial", "optuna.trial:TrialState"
_ALIASES = {"deterministic_objective": "deterministic", "popsize": "initial_popsize"}
_GRID_ORDER = "_all_grids"
"""GridSampler shuffles its grid by a seed that it does not keep, and trials refer to the order."""

_own_attributes: dict[type, set[str]] = {}
"""The attributes that each Optuna class has by itself. The rest belong to a user's subclass."""


def describe(value: Any) -> dict[str, Any] | None:
    """The arguments of `build` for an object of Optuna's. None for any other value."""
    actual: type = type(value)
    if "optuna" not in sys.modules or not (found := _optuna_class(actual)):
        return None
    name, kind = found
    if name == _TRIAL_STATE:
        return {"name": name, "arguments": {"value": int(value)}}
    if name == _TRIAL:
        return {"name": name, "arguments": _trial_arguments(value, kind)}
    parts = dict(_parts(value, "", set()))
    arguments, functions = _arguments(kind, [value, *parts.values()])
    attributes = {_GRID_ORDER: vars(value)[_GRID_ORDER]} if _GRID_ORDER in vars(value) else {}
    optional = {
        "functions": functions,
        "generators": {path: part.get_state() for path, part in _generators(parts).items()},
        "attributes": attributes,
        "subclass": None if actual is kind else actual,
    }
    if optional["subclass"]:
        if kind not in _own_attributes:
            _own_attributes[kind] = set(vars(build(name, arguments)))
        added = {k: v for k, v in vars(value).items() if k not in _own_attributes[kind]}
        attributes |= {key: each for key, each in added.items() if not _is_internal(each)}
    return {"name": name, "arguments": arguments} | {k: v for k, v in optional.items() if v}


def build(
    name: str,
    arguments: dict[str, Any],
    functions: dict[str, str] | None = None,
    generators: dict[str, tuple[Any, ...]] | None = None,
    attributes: dict[str, Any] | None = None,
    subclass: Any = None,
) -> Any:
    """Make the object that `describe` described, with whichever Optuna is installed now."""
    kind = pkgutil.resolve_name(name)
    if name == _TRIAL_STATE:
        return kind(arguments["value"])
    home = sys.modules[kind.__module__]
    found = {key: getattr(home, f) for key, f in (functions or {}).items() if hasattr(home, f)}
    arguments = arguments | found
    if generators:
        # A generator that this Optuna keeps in another place must not repeat the first draws.
        state = b"".join(bytes(state[1]) + b"%d" % state[2] for state in generators.values())
        arguments.setdefault("seed", zlib.crc32(state))
    made = object.__new__(subclass or kind)
    # The user saw any warnings about these arguments when the object was first made.
    with warnings.catch_warnings(action="ignore"):
        kind.__init__(made, **{k: v for k, v in arguments.items() if k in _parameters(kind)})
    if generators:
        for path, generator in _generators(dict(_parts(made, "", set()))).items():
            if path in generators:
                generator.set_state(generators[path])
    vars(made).update(attributes or {})
    return made


@functools.lru_cache(maxsize=1024)
def _optuna_class(kind: type) -> tuple[str, type] | None:
    """The nearest base of a class that is stored as data, with its public name."""
    for base in kind.__mro__:
        name = public_name(base.__module__, base.__qualname__) or ""
        is_stored = name.startswith(_MODULES) or name in (_TRIAL, _TRIAL_STATE)
        if is_stored and not inspect.isabstract(base):
            return name, base
    return None


@functools.cache
def _parameters(kind: type) -> dict[str, Any]:
    """The constructor's parameters, with their defaults."""
    return {name: each.default for name, each in inspect.signature(kind).parameters.items()}


def _trial_arguments(trial: Any, kind: type) -> dict[str, Any]:
    fields = {name.lstrip("_"): value for name, value in vars(trial).items()}
    return {name: fields.get(name) for name in _parameters(kind)}


def _arguments(kind: type, holders: list[Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Those that differ from the defaults. Functions of Optuna's own are given apart, by name."""
    # The outermost object comes last and so wins. A sampler inside it has arguments of its own.
    helpers = [holder for holder in holders[1:] if _is_internal(holder)]
    fields = {
        name.lstrip("_"): value
        for holder in [*helpers, holders[0]]
        for name, value in _fields(holder).items()
    }
    arguments, functions = {}, {}
    for name, default in _parameters(kind).items():
        value = fields.get(name, fields.get(_ALIASES.get(name, ""), default))
        if value is default or (type(value) in (int, float, str) and value == default):
            continue
        if not _is_internal(value):
            arguments[name] = value
        elif hasattr(value, "__name__"):
            functions[name] = value.__name__
    return arguments, functions


def _parts(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Optuna's objects and NumPy's generators inside a sampler, by their attributes' names."""
    for name, part in _fields(value).items():
        module = type(part).__module__
        if module.startswith(("optuna.samplers", "numpy.random")) and id(part) not in seen:
            seen.add(id(part))
            yield f"{path}.{name}", part
            yield from _parts(part, f"{path}.{name}", seen)


def _generators(parts: dict[str, Any]) -> dict[str, Any]:
    return {path: part for path, part in parts.items() if type(part).__name__ == "RandomState"}


def _fields(value: Any) -> dict[str, Any]:
    fields: dict[str, Any] = (
        value._asdict() if hasattr(value, "_asdict") else getattr(value, "__dict__", {})
    )
    return fields


def _is_internal(value: Any) -> bool:
    """Whether this is a function, or an object of a class, that Optuna does not export."""
    definition = value if hasattr(value, "__qualname__") else type(value)
    module = getattr(definition, "__module__", None) or ""
    return module.startswith("optuna.") and not public_name(module, definition.__qualname__)
