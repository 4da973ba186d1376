"""Configs and results: dicts that hold dicts and lists."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Config = dict[str, Any]
Metrics = dict[str, Any]
KeyPath = tuple[Any, ...]

DEFAULT_METRIC = "_metric"
"""The key under which a bare number that a trainable returns or yields is reported."""

_SCALARS = frozenset({float, int, str, bool, type(None)})


def flatten(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """`{"a": {"b": 1}}` becomes `{"a/b": 1}`. Lists stay whole."""
    if not prefix and {*map(type, nested.values())} <= _SCALARS and {*map(type, nested)} <= {str}:
        return dict(nested)  # Most results are already flat.
    flat = {}
    for key, value in nested.items():
        if isinstance(value, dict):
            flat.update(flatten(value, f"{prefix}{key}/"))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def path_name(path: KeyPath) -> str:
    return "/".join(map(str, path))


def search(
    root: Any, wanted: Callable[[Any], bool], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, Any]]:
    """The outermost wanted values, with their paths."""
    if wanted(root):
        yield path, root
    elif isinstance(root, dict | list | tuple):
        for key, value in root.items() if isinstance(root, dict) else enumerate(root):
            yield from search(value, wanted, (*path, key))


def lookup(root: Any, path: KeyPath) -> Any:
    for key in path:
        root = root[key]
    return root


def replace(root: Any, path: KeyPath, value: Any) -> Any:
    """A copy of `root` that has `value` at `path`, and shares all that is off that path."""
    if not path:
        return value
    changed = list(root) if isinstance(root, tuple) else copy.copy(root)
    key = path[0]
    changed[key] = replace(root[key], path[1:], value) if path[1:] else value
    if isinstance(root, tuple):
        return getattr(root, "_make", tuple)(changed)
    return changed


def merge(base: Mapping[Any, Any], update: Mapping[Any, Any]) -> Config:
    """`update` laid over `base`. Plain dicts and lists are copied at every depth."""
    merged = {key: _copied(value) for key, value in base.items()}
    for key, value in update.items():
        below = merged.get(key)
        nested = type(value) is dict and type(below) is dict and "grid_search" not in below
        merged[key] = merge(merged[key], value) if nested else _copied(value)
    return merged


def _copied(value: Any) -> Any:
    if type(value) is list:
        return [_copied(item) for item in value]
    return merge(value, {}) if type(value) is dict else value


def number(value: Any) -> float | None:
    """A reported value as a number, or None if it is not one."""
    return float(value) if isinstance(value, int | float) else None


def merit(value: float, mode: str | None) -> float:
    """The value, negated for mode "min" so that higher is better. NaN (divergence) is the worst."""
    if math.isnan(value):
        return -math.inf
    return -value if mode == "min" else value
