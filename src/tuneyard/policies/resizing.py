"""Changing a trial's share while it runs, by a function of the user's."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from tuneyard.common.errors import check_count, check_mode, check_type
from tuneyard.common.nested import Config, KeyPath, Metrics, flatten, merit, number
from tuneyard.common.placement import PlacementGroupFactory, as_placement
from tuneyard.common.state import capture, revive
from tuneyard.core.resources import CPU, GPU
from tuneyard.model.trial import Trial
from tuneyard.policies.scheduler import Controller, FIFOScheduler, TrialScheduler
from tuneyard.search.searcher import introduce

Allocation = Callable[[Controller, Trial, Metrics, "ResourceChangingScheduler"], Any]
"""Returns the trial's resources as `with_resources` takes them, or None to leave them."""


def _amounts(resources: Mapping[str, float] | None) -> dict[str, float]:
    return (
        as_placement(resources).required_resources if resources and any(resources.values()) else {}
    )


class DistributeResources:
    """Spreads the CPUs and GPUs evenly over the live trials. None gets less than it began with.

    A share grows in steps of `increase_by`, at most `increase_by_times` of them, which with
    `add_bundles` are bundles of their own. `reserve_resources` are left unused.
    """

    def __init__(
        self,
        add_bundles: bool = False,
        increase_by: Mapping[str, float] | None = None,
        increase_by_times: int = -1,
        reserve_resources: Mapping[str, float] | None = None,
    ) -> None:
        check_count("increase_by_times", increase_by_times, -1)
        self.add_bundles = add_bundles
        self.increase_by = _amounts(increase_by)
        self.increase_by_times = increase_by_times
        self.reserve_resources = _amounts(reserve_resources)

    def _arguments(self) -> dict[str, Any]:
        """Marks the class as one that the journal stores as data. Each argument is an attribute."""
        return {}

    def __call__(
        self,
        tune_controller: Controller,
        trial: Trial,
        result: Metrics,
        scheduler: "ResourceChangingScheduler",
    ) -> PlacementGroupFactory | None:
        base = scheduler.base_trial_resources or trial.placement_group_factory
        if base.auto:
            raise ValueError('DistributeResources cannot resize a share that is "auto".')
        first, *others = base.bundles
        step = self.increase_by or {
            name: amount if self.add_bundles else min(amount, 1)
            for name, amount in base.bundles[-1 if self.add_bundles else 0].items()
            if name in (CPU, GPU)
        }
        counts = {
            name: self._steps(tune_controller, trial, base, name, size)
            for name, size in step.items()
        }
        together = min(counts.values(), default=0)
        head: list[dict[str, float]] = [{}] * base.head_bundle_is_empty
        if self.add_bundles:
            return PlacementGroupFactory([*head, first, *others, *[step] * together], base.strategy)
        grown = dict(first)
        for name, size in step.items():
            amount = first.get(name, 0) + size * (together if self.increase_by else counts[name])
            grown[name] = math.floor(amount + 1e-9) if name == GPU and amount > 1 else amount
        return PlacementGroupFactory([*head, grown, *others], base.strategy)

    def _steps(
        self,
        controller: Controller,
        trial: Trial,
        base: PlacementGroupFactory,
        name: str,
        size: float,
    ) -> int:
        """How many steps of `size` bring the trial to its due share, if the others leave room."""
        active = [other for other in controller.get_live_trials() if other.status != Trial.PAUSED]
        taken: Counter[str] = Counter()
        for other in active:
            if other is not trial:
                taken.update(other.placement_group_factory.required_resources)
        there = controller.capacity().get(name, 0) - self.reserve_resources.get(name, 0)
        least = base.required_resources.get(name, 0)
        due = math.ceil((self._due(there, len(active)) - least) / size - 1e-9)
        free = math.floor((there - taken[name] - least) / size + 1e-9)
        most = self.increase_by_times if self.increase_by_times > 0 else due
        return max(0, min(due, free, most))

    def _due(self, there: float, trials: int) -> float:
        """How much of a resource a trial may have."""
        return there / max(1, trials)


class DistributeResourcesToTopJob(DistributeResources):
    """Gives what is free to the trial with the best last result. The others keep what they have.

    Once that trial has grown `increase_by_times` steps, the next best gets the rest. `metric` and
    `mode` are the scheduler's unless they are given.
    """

    def __init__(
        self,
        add_bundles: bool = False,
        increase_by: Mapping[str, float] | None = None,
        increase_by_times: int = -1,
        reserve_resources: Mapping[str, float] | None = None,
        metric: str | None = None,
        mode: str | None = None,
    ) -> None:
        super().__init__(add_bundles, increase_by, increase_by_times, reserve_resources)
        check_mode(mode)
        self.metric, self.mode = metric, mode

    def __call__(
        self,
        tune_controller: Controller,
        trial: Trial,
        result: Metrics,
        scheduler: "ResourceChangingScheduler",
    ) -> PlacementGroupFactory | None:
        metric, mode = self.metric or scheduler.metric, self.mode or scheduler._mode
        if not (metric and mode):
            raise ValueError(
                f"{type(self).__name__} needs a metric and a mode, of its own or TuneConfig's."
            )

        def score(each: Trial) -> float:
            value = number((result if each is trial else flatten(each.last_result)).get(metric))
            return -math.inf if value is None else merit(value, mode)

        active = [each for each in tune_controller.get_live_trials() if each.status != Trial.PAUSED]
        for each in sorted(active, key=score, reverse=True):
            grown = super().__call__(tune_controller, each, result, scheduler)
            if each is trial:
                return grown
            if grown != each.placement_group_factory:  # A better trial can use what is free.
                break
        return None

    def _due(self, there: float, trials: int) -> float:
        return there


class ResourceChangingScheduler(TrialScheduler):
    """Leaves the decisions to `base_scheduler`, and after each result asks for the trial's share.

    A new GPU fraction or amount of memory applies in place. A new number of CPUs or of cards
    restarts the trial from its checkpoint.
    """

    def __init__(
        self,
        base_scheduler: TrialScheduler | None = None,
        resources_allocation_function: Allocation | None = DistributeResources(),  # noqa: B008
    ) -> None:
        check_type("base_scheduler", base_scheduler, TrialScheduler)
        if not (resources_allocation_function is None or callable(resources_allocation_function)):
            raise TypeError("resources_allocation_function must be a function or None.")
        self._base_scheduler = base_scheduler or FIFOScheduler()
        self._resources_allocation_function = resources_allocation_function
        self._base_trial_resources: PlacementGroupFactory | None = None
        self._metric, self._mode = self._base_scheduler.metric, self._base_scheduler._mode

    @property
    def base_trial_resources(self) -> PlacementGroupFactory | None:
        """What the first trial asked for."""
        return self._base_trial_resources

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        super().set_search_properties(metric, mode)
        return introduce(self._base_scheduler, metric, mode, **spec)

    def _set_trial_count(self, count: int | None) -> None:
        self._base_scheduler._set_trial_count(count)

    def _change_parameter(self, path: KeyPath, space: Any) -> None:
        self._base_scheduler._change_parameter(path, space)

    def _propose(self, controller: Controller, space: Config, drawn: Config, seed: int) -> Config:
        return self._base_scheduler._propose(controller, space, drawn, seed)

    def on_trial_add(self, tune_controller: Controller, trial: Trial) -> None:
        self._base_trial_resources = self._base_trial_resources or trial.placement_group_factory
        self._base_scheduler.on_trial_add(tune_controller, trial)

    def on_trial_result(self, tune_controller: Controller, trial: Trial, result: Metrics) -> str:
        decision = self._base_scheduler.on_trial_result(tune_controller, trial, result)
        if decision != self.STOP:
            resources = self.reallocate_trial_resources_if_needed(tune_controller, trial, result)
            self.set_trial_resources(trial, resources)
        return decision

    def on_trial_complete(self, tune_controller: Controller, trial: Trial, result: Metrics) -> None:
        self._base_scheduler.on_trial_complete(tune_controller, trial, result)

    def on_trial_error(self, tune_controller: Controller, trial: Trial) -> None:
        self._base_scheduler.on_trial_error(tune_controller, trial)

    def on_trial_remove(self, tune_controller: Controller, trial: Trial) -> None:
        self._base_scheduler.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Controller) -> Trial | None:
        return self._base_scheduler.choose_trial_to_run(tune_controller)

    def reallocate_trial_resources_if_needed(
        self, tune_controller: Controller, trial: Trial, result: Metrics
    ) -> PlacementGroupFactory | None:
        """What the allocation function wants for the trial, if that is not what it has."""
        allocate = self._resources_allocation_function
        wanted = allocate(tune_controller, trial, result, self) if allocate else None
        placement = None if wanted is None else as_placement(wanted)
        return None if placement == trial.placement_group_factory else placement

    def set_trial_resources(self, trial: Trial, new_resources: Any) -> bool:
        if new_resources:
            trial.update_resources(new_resources)
        return bool(new_resources)

    def debug_string(self) -> str:
        return f"{type(self).__name__} around {self._base_scheduler.debug_string()}"

    def get_state(self) -> Any:
        return self._base_trial_resources, capture(self._base_scheduler)

    def set_state(self, state: Any) -> None:
        self._base_trial_resources, base_state = state
        revive(self._base_scheduler, base_state)

    def _forget_trial(self, trial_id: str) -> None:
        self._base_scheduler._forget_trial(trial_id)

    def _needed_keys(self) -> list[str]:
        return self._base_scheduler._needed_keys()
