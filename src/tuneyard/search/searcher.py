"""The interface of a searcher, and the wrapper that limits one."""

import contextlib
import inspect
import os
import pickle
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from tuneyard.common.errors import check_count, check_mode, check_type
from tuneyard.common.left_out import left_out
from tuneyard.common.nested import Config, Metrics
from tuneyard.common.state import Stateful, capture, revive
from tuneyard.model.trial import Trial
from tuneyard.search import earlier
from tuneyard.store import runs
from tuneyard.store.storage import Storage, storage_at


class Searcher(Stateful):
    """Chooses configs. Override `suggest` and `on_trial_complete`.

    Results arrive flattened: `{"a": {"b": 1}}` as `{"a/b": 1}`.
    """

    FINISHED: ClassVar[str] = "FINISHED"
    CKPT_FILE_TMPL: ClassVar[str] = "searcher-state-{}.pkl"

    _metric: Any = None
    _mode: Any = None

    def __init__(
        self, metric: str | list[str] | None = None, mode: str | list[str] | None = None
    ) -> None:
        for one in as_list(mode):
            if one != "obs" or isinstance(mode, str):  # Among several, one may only be observed.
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

    def add_evaluated_point(
        self,
        parameters: Config,
        value: float | Sequence[float],
        error: bool = False,
        pruned: bool = False,
        intermediate_values: Sequence[float] | None = None,
    ) -> None:
        """Learn a result that was found elsewhere."""
        raise NotImplementedError(
            f"{type(self).__name__} cannot learn from earlier results. OptunaSearch can."
        )

    def add_evaluated_trials(self, trials_or_analysis: Any, metric: str | list[str]) -> None:
        """Learn the last results of trials, of a `ResultGrid` or of an `ExperimentAnalysis`."""
        for point in earlier.evaluated_points(trials_or_analysis, metric):
            self.add_evaluated_point(**point, pruned=False, intermediate_values=None)

    def save_to_dir(self, checkpoint_dir: str, session_str: str = "default") -> None:
        os.makedirs(checkpoint_dir, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=checkpoint_dir) as drafts:
            self.save(os.path.join(drafts, self.CKPT_FILE_TMPL.format(session_str)))
            for file in list(Path(drafts).iterdir()):
                file.replace(Path(checkpoint_dir, file.name))

    def restore_from_dir(self, checkpoint_dir: str) -> None:
        """Go on from the searcher of the experiment in this folder, or from `save_to_dir`."""
        folder = storage_at(checkpoint_dir)
        if (newest := self._newest_saved(folder)) is None:
            raise RuntimeError(
                f"{folder} has no searcher to restore. Give the folder storage_path/name of an "
                "experiment, or one that save_to_dir() has written to."
            )
        if isinstance(newest, Path):
            self.restore(str(newest))
            return
        stored = innermost(earlier.load_searcher(folder, introduce))
        if not _is_same_kind(stored, own := innermost(self)):
            had = "had no search_alg" if stored is None else f"used {type(stored).__name__}"
            raise ValueError(
                f"The experiment in {folder} {had}, so {type(own).__name__} cannot take over its "
                "state. Give it the results instead, with "
                "add_evaluated_trials(tune.ExperimentAnalysis(path), metric)."
            )
        with tempfile.TemporaryDirectory() as temporary:
            stored.save(path := os.path.join(temporary, "state"))
            own.restore(path)

    def _newest_saved(self, storage: Storage) -> Path | Storage | None:
        """A file from `save_to_dir`, which writes only to a disk, or the experiment itself."""
        files = [] if storage.remote else [*storage.folder.glob(self.CKPT_FILE_TMPL.format("*"))]
        if not files:
            return storage if storage.exists() else None
        journal = runs.journal_path(storage.folder)
        newest = max(
            filter(Path.exists, [*files, journal]),
            key=lambda file: (file.stat().st_mtime, file.name),
        )
        return storage if newest == journal else newest

    def _trial_count(self, num_samples: int) -> int | None:
        """How many trials `num_samples` comes to. None is without end."""
        return None if num_samples < 0 else num_samples

    # For `tuneyard edit` and `add`.

    def _samples_after(self, num_samples: int, more: int) -> int:
        """The `num_samples` that gives this many more samples than that one does."""
        return num_samples + more

    def _check_space(self, space: Config) -> None:
        """Raise `ValueError` unless `_change_space` can take this `param_space`."""
        raise ValueError(
            f"{type(self).__name__} cannot change its space. Random and grid search, OptunaSearch, "
            "HyperOptSearch and TuneBOHB can. To try one config, use `tuneyard add`."
        )

    def _change_space(self, space: Config, trials: Sequence[Trial]) -> None:
        """Go on in another space. `trials` are all that the experiment has so far."""

    def _trial_ended(self, trial: Trial) -> None:
        """Called for every trial, and so also for those that the searcher has not suggested."""

    def _left_to_chance(self) -> tuple[Config, int] | None:
        """If the last config was merely drawn at random: from what space, and with what seed."""
        return None

    def _set_limit(self, max_concurrent: int) -> None:
        """If it limits how many trials run at once, have this be the limit."""
        if getattr(self, "max_concurrent", None):
            self.max_concurrent = max_concurrent


class SearcherWrapper(Searcher):
    """Changes when another searcher is asked or told. What is learnt and saved is that one's."""

    def __init__(self, searcher: Searcher) -> None:
        check_type("searcher", searcher, Searcher)
        self.searcher = searcher

    @property
    def metric(self) -> Any:
        return self.searcher.metric

    @property
    def mode(self) -> Any:
        return self.searcher.mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        return introduce(self.searcher, metric, mode, config, **spec)

    def add_evaluated_point(
        self,
        parameters: Config,
        value: float | Sequence[float],
        error: bool = False,
        pruned: bool = False,
        intermediate_values: Sequence[float] | None = None,
    ) -> None:
        self.searcher.add_evaluated_point(parameters, value, error, pruned, intermediate_values)

    def add_evaluated_trials(self, trials_or_analysis: Any, metric: str | list[str]) -> None:
        self.searcher.add_evaluated_trials(trials_or_analysis, metric)

    def get_state(self) -> Any:
        return {**super().get_state(), "searcher": capture(self.searcher)}

    def set_state(self, state: Any) -> None:
        if "searcher" in state:
            revive(self.searcher, state["searcher"])
        vars(self).update(state, searcher=self.searcher)

    def save(self, checkpoint_path: str) -> None:
        self.searcher.save(checkpoint_path)

    def restore(self, checkpoint_path: str) -> None:
        # Release 0.1.0 saved the wrapper's own state. The searcher's file need not be a pickle.
        state = None
        with contextlib.suppress(Exception):
            state = pickle.loads(Path(checkpoint_path).read_bytes())
        if isinstance(state, dict) and {"searcher", *self._saved} <= state.keys():
            self.set_state(state)
        else:
            self.searcher.restore(checkpoint_path)

    def _check_space(self, space: Config) -> None:
        self.searcher._check_space(space)

    def _change_space(self, space: Config, trials: Sequence[Trial]) -> None:
        self.searcher._change_space(space, trials)

    def _trial_ended(self, trial: Trial) -> None:
        self.searcher._trial_ended(trial)

    def _set_limit(self, max_concurrent: int) -> None:
        super()._set_limit(max_concurrent)
        self.searcher._set_limit(max_concurrent)


class ForwardingWrapper(SearcherWrapper):
    """A wrapper whose searcher hears all that happens to each trial."""

    def on_trial_result(self, trial_id: str, result: Metrics) -> None:
        self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def on_rung(self, trial_id: str, budget: float, result: Metrics) -> None:
        self.searcher.on_rung(trial_id, budget, result)

    def on_pause(self, trial_id: str) -> None:
        self.searcher.on_pause(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        self.searcher.on_unpause(trial_id)

    def _forget_trial(self, trial_id: str) -> None:
        self.searcher._forget_trial(trial_id)

    def _left_to_chance(self) -> tuple[Config, int] | None:
        return self.searcher._left_to_chance()

    def _trial_count(self, num_samples: int) -> int | None:
        return self.searcher._trial_count(num_samples)

    def _samples_after(self, num_samples: int, more: int) -> int:
        return self.searcher._samples_after(num_samples, more)


@left_out("cached_results num_unfinished_live_trials", "Use live_trials, the unfinished ones")
class ConcurrencyLimiter(ForwardingWrapper):
    """Lets at most `max_concurrent` of a searcher's trials run at once. Paused ones do not count.

    With `batch`, the next ones wait until all of a full batch have completed.
    """

    _saved = ("live_trials", "_batch_size")

    def __init__(self, searcher: Searcher, max_concurrent: int, batch: bool = False) -> None:
        super().__init__(searcher)
        check_count("max_concurrent", max_concurrent, 1)
        self.max_concurrent = max_concurrent
        self.batch = batch
        self.live_trials: set[str] = set()
        self._batch_size = 0
        self._limits = batch or not searcher.set_max_concurrency(max_concurrent)

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        self.max_concurrent = max_concurrent
        self.searcher.set_max_concurrency(max_concurrent)
        return True

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: Config, **spec: Any
    ) -> bool:
        self.live_trials, self._batch_size = set(), 0
        return super().set_search_properties(metric, mode, config, **spec)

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

    def on_trial_complete(
        self, trial_id: str, result: Metrics | None = None, error: bool = False
    ) -> None:
        self.live_trials.discard(trial_id)
        super().on_trial_complete(trial_id, result, error)

    def on_pause(self, trial_id: str) -> None:
        self.live_trials.discard(trial_id)
        super().on_pause(trial_id)

    def on_unpause(self, trial_id: str) -> None:
        self.live_trials.add(trial_id)
        super().on_unpause(trial_id)


def introduce(policy: Any, *arguments: Any, **spec: Any) -> bool:
    """Call `set_search_properties`, which in older searchers and schedulers takes no `**spec`."""
    try:
        inspect.signature(policy.set_search_properties).bind(*arguments, **spec)
    except TypeError:
        spec = {}
    return bool(policy.set_search_properties(*arguments, **spec))


def innermost(searcher: Any) -> Any:
    return innermost(searcher.searcher) if isinstance(searcher, SearcherWrapper) else searcher


def _is_same_kind(one: Any, other: Any) -> bool:
    """By name, since a class of the user's may have been stored as a copy."""
    names = [[kind.__qualname__ for kind in type(each).__mro__] for each in (one, other)]
    return names[0][0] in names[1] or names[1][0] in names[0]


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]
