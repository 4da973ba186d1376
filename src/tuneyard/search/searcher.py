"""The interface of a searcher, and the wrapper that limits one."""

import inspect
from typing import Any, ClassVar

from tuneyard.common.errors import check_count, check_mode, check_type
from tuneyard.common.nested import Config, Metrics
from tuneyard.common.state import Stateful, capture, revive


class Searcher(Stateful):
    """Chooses configs. Override `suggest` and `on_trial_complete`.

    Results arrive flattened: `{"a": {"b": 1}}` as `{"a/b": 1}`.
    """

    FINISHED: ClassVar[str] = "FINISHED"

    _metric: Any = None
    _mode: Any = None

    def __init__(
        self, metric: str | list[str] | None = None, mode: str | list[str] | None = None
    ) -> None:
        for one in as_list(mode):
            check_mode(one)
        if metric and mode and len(as_list(metric)) != len(as_list(mode)):
            raise ValueError(f"Give one mode for each metric, not {mode!r} for {metric!r}.")
        self._metric, self._mode = metric, mode

    @property
    def metric(self) -> Any:
        return self._metric

    @property
    def mode(self) -> Any:
        return self._mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        """Learn the experiment's metric, mode and `param_space`. The searcher's own come first."""
        self._metric, self._mode = self._metric or metric, self._mode or mode
        return True

    def suggest(self, trial_id: str) -> Config | str | None:
        """The next config; None for "not yet"; `Searcher.FINISHED` for "no more"."""
        raise NotImplementedError(f"{type(self).__name__} must define suggest().")

    def on_trial_result(self, trial_id: str, result: Metrics) -> None:
        pass

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        pass

    def on_rung(self, trial_id: str, budget: float, result: Metrics) -> None:
        """A result that HyperBand compares with all others of the same budget."""

    def on_pause(self, trial_id: str) -> None:
        pass

    def on_unpause(self, trial_id: str) -> None:
        pass

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        """Return True to take over from a `ConcurrencyLimiter` the job of keeping to its limit."""
        return False

    def _trial_count(self, num_samples: int) -> int | None:
        """How many trials `num_samples` comes to. None is without end."""
        return None if num_samples < 0 else num_samples


class ConcurrencyLimiter(Searcher):
    """Lets at most `max_concurrent` of a searcher's trials run at once. Paused ones do not count.

    With `batch`, the next ones wait until all of a full batch have completed.
    """

    _saved = ("live_trials", "_batch_size")

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        check_type("searcher", searcher, Searcher)
        check_count("max_concurrent", max_concurrent, 1)
        self.searcher = searcher
        self.max_concurrent = max_concurrent
        self.batch = batch
        self.live_trials: set[str] = set()
        self._batch_size = 0
        self._limits = batch or not searcher.set_max_concurrency(max_concurrent)

    @property
    def metric(self) -> Any:
        return self.searcher.metric

    @property
    def mode(self) -> Any:
        return self.searcher.mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        self.live_trials, self._batch_size = set(), 0
        return introduce(self.searcher, metric, mode, config, **spec)

    def suggest(self, trial_id: str) -> Config | str | None:
        if not self.live_trials:
            self._batch_size = 0
        out = self._batch_size if self.batch else len(self.live_trials)
        if self._limits and out >= self.max_concurrent:
            return None
        suggestion = self.searcher.suggest(trial_id)
        if isinstance(suggestion, dict):
            self.live_trials.add(trial_id)
            self._batch_size += 1
        return suggestion

    def on_trial_result(self, trial_id: str, result: Metrics) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        self.live_trials.discard(trial_id)
        self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def on_rung(self, trial_id: str, budget: float, result: Metrics) -> None:
        self.searcher.on_rung(trial_id, budget, result)

    def on_pause(self, trial_id: str) -> None:
        self.live_trials.discard(trial_id)
        self.searcher.on_pause(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        self.live_trials.add(trial_id)
        self.searcher.on_unpause(trial_id)

    def get_state(self) -> Any:
        return {**super().get_state(), "searcher": capture(self.searcher)}

    def set_state(self, state: Any) -> None:
        if "searcher" in state:
            revive(self.searcher, state["searcher"])
        vars(self).update(state, searcher=self.searcher)

    def _forget_trial(self, trial_id: str) -> None:
        self.searcher._forget_trial(trial_id)

    def _trial_count(self, num_samples: int) -> int | None:
        return self.searcher._trial_count(num_samples)


def introduce(policy: Any, *arguments: Any, **spec: Any) -> bool:
    """Call `set_search_properties`, which in older searchers and schedulers takes no `**spec`."""
    try:
        inspect.signature(policy.set_search_properties).bind(*arguments, **spec)
    except TypeError:
        spec = {}
    return bool(policy.set_search_properties(*arguments, **spec))


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
