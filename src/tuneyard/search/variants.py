"""Grid and random search."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from tuneyard.common.errors import check_count
from tuneyard.common.nested import Config, search
from tuneyard.common.state import Table, is_built_in
from tuneyard.model.trial import Trial
from tuneyard.search.algorithm import SearchAlgorithm
from tuneyard.search.domains import Domain, draw_from
from tuneyard.search.samplers import seed_from
from tuneyard.search.space import Grid, is_domain, pin, resolve


class BasicVariantGenerator(SearchAlgorithm):
    """Goes through the whole grid once for each sample, drawing the other values at random.

    Each of `points_to_evaluate` takes the place of one sample. With `constant_grid_search`, the
    random values are drawn once for each pass and not for each point of the grid.
    """

    _saved = ("_seed", "_pass", "_position", "_drawn", "_runs", "_made_before")
    _unsaved = frozenset({"_points", "_random_state", "_grid", "_pinned", "_drawn_from"})
    _goes_on = False
    """Whether it has taken over from an earlier search, whose draws it must not repeat."""
    _runs: Table[int, int] | None = None
    """Once the space has been edited: how often each point of the new grid had run by then."""
    _drawn_from: Config | None = None
    _made_before = 0
    """The trials that are not from the new grid: those before the edit, and the given points."""

    def __init__(
        self,
        points_to_evaluate: Sequence[Config] | None = None,
        max_concurrent: int = 0,
        constant_grid_search: bool = False,
        random_state: Any = None,
    ) -> None:
        super().__init__()
        check_count("max_concurrent", max_concurrent, 0)
        self.max_concurrent = max_concurrent
        self._points = check_points(points_to_evaluate)
        self._constant = constant_grid_search
        self._random_state = random_state
        self._grid = Grid({})
        self._pinned: list[Grid] = []
        self._seed = self._pass = self._position = 0
        self._drawn: dict[tuple[str, str], Any] = {}

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        self._grid, self._pinned = self._grids(config)
        self._runs, self._made_before = None, 0
        if not self._goes_on:
            self._seed, self._drawn = seed_from(self._random_state), {}
            self._pass = self._position = self._handed_out = 0
        self._goes_on = False
        return True

    def set_state(self, state: Any) -> None:
        super().set_state(state)
        if self._pass or self._position:
            self._goes_on = True

    def _next_config(self, trial_id: str) -> Config:
        while self._runs and 0 <= self._sample < self._runs.get(self._position, 0):
            self._advance(self._grid)
        grid = self._pinned[self._pass] if self._sample < 0 else self._grid
        drawn = self._drawn if self._constant else {}
        # A pass has the same constant values, wherever in the grid it is taken up.
        position = 0 if self._constant and not drawn else self._position
        rng = random.Random(f"{self._seed}/{self._pass}/{position}")

        def draw(name: str, domain: Domain, config: Any) -> Any:
            key = (name, type(domain).__name__)
            if not self._constant or key not in drawn:
                drawn[key] = draw_from(domain, rng, config)
            return drawn[key]

        self._drawn_from = point = grid[self._position]
        config = resolve(point, draw)
        self._advance(grid)
        return config

    def _left_to_chance(self) -> tuple[Config, int] | None:
        if self._drawn_from is None or self._constant or not is_built_in(self):
            return None
        return self._drawn_from, self._seed

    @property
    def _sample(self) -> int:
        """The passes through the whole grid so far. It is negative among the given points."""
        return self._pass - len(self._pinned)

    def _advance(self, grid: Grid) -> None:
        self._position += 1
        if self._position >= grid.size:
            self._pass, self._position, self._drawn = self._pass + 1, 0, {}

    def _grids(self, space: Config) -> tuple[Grid, list[Grid]]:
        return Grid(space), [Grid(pin(space, point)) for point in self._points]

    def _check_space(self, space: Config) -> None:
        self._grids(space)

    def _change_space(self, space: Config, trials: Sequence[Trial]) -> None:
        """Start the passes again, leaving out each point for as often as it has run."""
        own = [trial for trial in trials if not trial.is_added]
        earlier = own[sum(grid.size for grid in self._pinned) :]
        self._grid, self._pinned = self._grids(space)
        if not any(search(self._grid[0], is_domain)):  # Then an added config may be a point of it.
            earlier += [trial for trial in trials if trial.is_added]
        self._runs = runs = Table[int, int]()
        for trial in earlier:
            if indices := self._grid.indices(trial.config_at(0)):
                index = min(indices, key=lambda index: runs.get(index, 0))
                runs[index] = runs.get(index, 0) + 1
        self._pass, self._position, self._drawn = min(self._pass, len(self._pinned)), 0, {}
        self._made_before = len(own) + sum(grid.size for grid in self._pinned[self._pass :])

    def _samples_after(self, num_samples: int, more: int) -> int:
        """A grid that has been made smaller may have run more often than was asked."""
        runs: Mapping[int, int] = self._runs or {}
        done = min(runs.values()) + len(self._pinned) if len(runs) == self._grid.size else 0
        return max(num_samples, done, len(self._pinned)) + more

    def _arguments(self) -> dict[str, Any]:
        return {"points_to_evaluate": self._points, "constant_grid_search": self._constant}

    def _count(self, num_samples: int) -> int | None:
        if num_samples < 0:
            return None
        passes = max(0, num_samples - len(self._pinned))
        if self._runs is None:
            return sum(grid.size for grid in self._pinned) + passes * self._grid.size
        left_out = sum(min(count, passes) for count in self._runs.values())
        return self._made_before + passes * self._grid.size - left_out


def check_points(points: Sequence[Config] | None) -> list[Config]:
    if points is not None and not (
        isinstance(points, list | tuple) and all(isinstance(point, dict) for point in points)
    ):
        raise TypeError(f"points_to_evaluate must be a list of dicts, not {points!r}.")
    return list(points or ())
