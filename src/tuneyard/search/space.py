"""A search space: a nested config with grids and distributions in it."""

import math
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NoReturn

from tuneyard.common.equality import index_of, is_equal
from tuneyard.common.nested import (
    Config,
    KeyPath,
    children,
    is_record,
    lookup,
    merge,
    path_name,
    replace,
    search,
)
from tuneyard.search.domains import Categorical, Domain, as_values, draw_from, size_of
from tuneyard.search.ray_domains import as_domain, is_rays_domain

Draw = Callable[[str, Domain, Any], Any]
"""Gives a value to a named distribution. The last argument is the config so far."""


class RecursiveDependencyError(ValueError):
    """The `sample_from` functions of a space read each other's values."""


def is_grid(value: Any) -> bool:
    if isinstance(value, dict):
        return len(value) == 1 and "grid_search" in value
    return is_domain(value) and bool(value.is_grid())


def is_domain(value: Any) -> bool:
    return isinstance(value, Domain) or is_rays_domain(value)


def is_variable(value: Any) -> bool:
    return is_grid(value) if isinstance(value, dict) else is_domain(value)


def grid_values(grid: Any) -> Sequence[Any]:
    return as_values(
        "grid_search", grid["grid_search"] if isinstance(grid, dict) else grid.categories
    )


def branches(value: Any) -> Sequence[Any]:
    """The values of a grid or a choice that may hold further variables."""
    if is_grid(value):
        values = grid_values(value)
    else:
        values = domain.categories if isinstance(domain := as_domain(value), Categorical) else ()
    return () if isinstance(values, range) else values


def variables(space: Any) -> list[KeyPath]:
    """The paths of the grids and distributions, in the order that names and tags list them."""
    found = search(space, is_variable)
    return sorted((path for path, _ in found), key=lambda path: tuple(map(str, path)))


def parameters(space: Config) -> Iterator[tuple[KeyPath, Any]]:
    """The variables and the constants, each with its path. A list of constants is one constant."""

    def is_leaf(value: Any) -> bool:
        is_group = isinstance(value, dict) or is_record(value) or any(search(value, is_variable))
        return is_variable(value) or not is_group

    return search(space, is_leaf)


def refuse_grids(space: Any, user: str) -> None:
    for path, _ in search(space, is_grid):
        raise ValueError(
            f"{user} cannot use the grid_search at {path_name(path)!r}. Use tune.choice there."
        )


class Grid:
    """Every combination of a space's grids, by index, so that none is built before it is needed.

    The first grid in alphabetical order changes fastest.
    """

    def __init__(self, space: Any) -> None:
        self._space = space
        self._axes = []
        for path in variables(space):
            value = lookup(space, path)
            if is_grid(value):
                self._axes.append((path, _Axis(grid_values(value))))
            else:
                refuse_grids(branches(value), f"The choice at {path_name(path)!r}")
        self.size: int = math.prod(axis.size for _, axis in self._axes)

    def __getitem__(self, index: int) -> Any:
        point = self._space
        for path, axis in self._axes:
            index, position = divmod(index, axis.size)
            point = replace(point, path, axis[position])
        return point

    def indices(self, config: Any) -> list[int]:
        """Of the points that a config may have come from. A grid can list a value twice."""
        found, stride = [0], 1
        for path, axis in self._axes:
            try:
                positions = axis.positions(lookup(config, path))
            except (LookupError, TypeError):
                return []
            found = [index + position * stride for index in found for position in positions]
            stride *= axis.size
        return found


class _Axis:
    """One grid's values. A value that holds grids of its own stands for all of their points."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values
        nested = not isinstance(values, range) and any(search(values, is_grid))
        self._inner = [Grid(value) for value in values] if nested else []
        self._starts = [0, *accumulate(grid.size for grid in self._inner)]
        self.size = self._starts[-1] if nested else size_of(values)

    def __getitem__(self, position: int) -> Any:
        if not self._inner:
            return self._values[position]
        which = bisect_right(self._starts, position) - 1
        return self._inner[which][position - self._starts[which]]

    def positions(self, value: Any) -> list[int]:
        if isinstance(self._values, range):
            return [] if (index := index_of(value, self._values)) is None else [index]
        fitting = [index for index, own in enumerate(self._values) if _can_give(own, value)]
        if not self._inner:
            return fitting
        return [self._starts[i] + inner for i in fitting for inner in self._inner[i].indices(value)]


def _can_give(space: Any, value: Any) -> bool:
    """Whether the value agrees with the space wherever that has no variable."""
    if is_variable(space):
        return True
    if not any(search(space, is_variable)):
        return isinstance(space, bool) == isinstance(value, bool) and is_equal(space, value)
    parts = dict(children(value))
    return all(key in parts and _can_give(own, parts[key]) for key, own in children(space))


def pin(space: Any, point: Mapping[Any, Any]) -> Any:
    """The space with the values of a hand-picked point in place of its own."""
    for key, value in point.items():
        path = _path_to(space, key)
        below = lookup(space, path)
        has_keys = is_record(below) or (isinstance(below, dict) and not is_grid(below))
        is_partial = isinstance(value, dict) and has_keys
        space = replace(space, path, pin(below, value) if is_partial else value)
    return space


def _path_to(space: Any, key: Any) -> KeyPath:
    """A point may name a nested value as "a/b"."""
    parts = dict(children(space))
    if key in parts:
        return (key,)
    for name, part in parts.items():
        if str(name) == key:
            return (name,)
        if str(key).startswith(f"{name}/") and not is_variable(part):
            return (name, *_path_to(part, key.removeprefix(f"{name}/")))
    raise ValueError(f"points_to_evaluate names {key!r}, which is not in param_space.")


def resolve(space: Config, draw: Draw) -> Config:
    """Give every distribution a value, each after those that it reads."""
    resolver = _Resolver(space, draw)
    config: Config = resolver.whole(())
    return config


def draw_config(space: Config, rng: random.Random) -> Config:
    return resolve(space, lambda _, domain, so_far: draw_from(domain, rng, so_far))


class _Resolver:
    """Draws a space's values on demand, so that a `sample_from` function can read the others."""

    def __init__(self, space: Config, draw: Draw) -> None:
        self._config = space
        self._draw = draw
        self._drawing: list[KeyPath] = []
        self._branches: dict[KeyPath, str] = {}

    def whole(self, path: KeyPath) -> Any:
        """The value at a path, with no distribution left anywhere inside it."""
        for inner, _ in list(search(self.outer(path), is_domain, path)):
            self.whole(inner)
        return lookup(self._config, path)

    def outer(self, path: KeyPath) -> Any:
        """The value at a path, which may still have distributions inside."""
        while isinstance(domain := as_domain(lookup(self._config, path)), Domain):
            if path in self._drawing:
                circle = " -> ".join(map(path_name, [*self._drawing, path]))
                raise RecursiveDependencyError(
                    f"The sample_from functions depend on each other: {circle}."
                )
            self._drawing.append(path)
            value = self._draw(self._name(path), domain, _View(self, ()))
            self._drawing.pop()
            if isinstance(domain, Categorical) and any(search(value, is_domain)):
                taken = [category is value for category in domain.categories].index(True)
                self._branches[path] = f"{self._branches.get(path, '')}[{taken}]"
            for inner, view in list(search(value, lambda each: type(each) is _View)):
                value = replace(value, inner, view._resolved())
            self._config = replace(self._config, path, value)
        return domain

    def _name(self, path: KeyPath) -> str:
        """A path that also tells apart the distributions in different branches of a choice."""
        steps = (f"{key}{self._branches.get(path[: i + 1], '')}" for i, key in enumerate(path))
        return "/".join(steps)


class _View(dict[Any, Any]):
    """What a `sample_from` function reads: as `config["a"]`, or as `spec.config.a`.

    It is a dict that draws each value when it is read. It cannot be changed, but its copies can.
    """

    # Unlike dict's own, these read through `__getitem__`.
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]
    __contains__, __eq__, __ne__ = Mapping.__contains__, Mapping.__eq__, object.__ne__
    # Reading one of these fails, so `__getattr__` looks for a key of that name.
    clear = pop = popitem = setdefault = update = property()

    def __init__(self, resolver: _Resolver, path: KeyPath) -> None:
        super().__init__(resolver.outer(path))  # Code in C looks at the dict's own size.
        self._resolver = resolver
        self._path = path

    def _resolved(self) -> Any:
        return self._resolver.whole(self._path)

    def copy(self) -> dict[Any, Any]:
        return merge(self._resolved(), {})

    def __setitem__(self, *arguments: Any) -> NoReturn:
        raise TypeError("A sample_from function cannot change the config. Change a copy() of it.")

    __delitem__ = __ior__ = __setitem__

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self._resolved() if self._path else self._resolver.outer(()))

    def __getitem__(self, key: Any) -> Any:
        if key == "config" and not self._path and key not in self._resolver.outer(()):
            return self
        path = (*self._path, key)
        if isinstance(self._resolver.outer(path), dict):
            return _View(self._resolver, path)
        return self._resolver.whole(path)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self:
            raise AttributeError(f"The config has no {name!r}.")
        return self[name]

    def __iter__(self) -> Iterator[Any]:
        yield from self._resolver.outer(self._path)

    def __len__(self) -> int:
        return len(self._resolver.outer(self._path))
