"""Each trial's request: as the user gave it, as a scheduler changed it, or as measured."""

import math
from collections.abc import Iterator, Mapping

from tuneyard.common.notices import Notices
from tuneyard.common.placement import PlacementGroupFactory, as_request
from tuneyard.core.events import Event, Resized, Seated
from tuneyard.core.machine import Core
from tuneyard.core.resources import GPU, MEMORY, WHOLE, Request, format_amount
from tuneyard.driver.plan import Plan
from tuneyard.model.trial import Trial
from tuneyard.policies.packing import Packing
from tuneyard.policies.sizing import RightSizer

_CAUTIOUS = {GPU: 1.0, MEMORY: 0.75}
"""Of what other programs leave: the share of a trial about which nothing is known."""


class TrialResources:
    def __init__(self, plan: Plan, core: Core, notices: Notices) -> None:
        self.sizers = {GPU: RightSizer(), MEMORY: RightSizer()}
        self._plan = plan
        self._core = core
        self._notices = notices
        self._accepted: dict[Trial, PlacementGroupFactory] = {}
        self._packings: dict[tuple[str, str], Packing] = {}
        self._smallest: Request | None = None
        fixed = not (callable(plan.resources) or plan.resources.auto)
        self._fixed = as_request(plan.resources_for({})) if fixed else None

    def next_request(self) -> Request:
        """The least that the next trial could need. Its config is not known until it is made."""
        resources = self._plan.resources
        if self._fixed:
            return self._fixed
        if callable(resources):
            return self._smallest or Request()
        if resources.auto:
            least = {name: self._clamp(name, self.sizers[name].least()) for name in resources.auto}
            resources = resources.sized(least)
        return as_request(resources)

    def enrol(self, trial: Trial) -> Request:
        self._accepted[trial] = trial.placement_group_factory = self._right_size(trial)
        request = as_request(trial.placement_group_factory)
        if not (request.gpus or request.amounts.keys() - {MEMORY}):
            self._notices.warn_once(
                "no cpu",
                f"{trial} reserves no CPU, so only memory limits how many trials run at once. "
                'Add "cpu" to its resources.',
            )
        if callable(self._plan.resources):
            self._smallest = _least(self._smallest or request, request)
        return request

    def edited(self, trial: Trial) -> Iterator[Event]:
        """Take up what a scheduler has asked for, unless it could never fit."""
        if trial in self._accepted:
            wanted = self._right_size(trial)
            request = as_request(wanted)
            if not self._core.ledger.why_never(request):
                self._accepted[trial] = wanted
            trial.placement_group_factory = self._accepted[trial]
            yield Resized(trial.number, request)

    def measured(self, trial: Trial, peaks: Mapping[str, int]) -> Iterator[Event]:
        auto = trial.placement_group_factory.auto & peaks.keys()
        if [name for name in auto if self.sizers[name].observe(trial, peaks[name])]:
            yield from self._resize(trial)
            yield from self.reconsider_waiting()

    def reconsider_waiting(self) -> Iterator[Event]:
        for trial, placement in list(self._accepted.items()):
            if placement.auto and not (self._core.trials[trial.number].process or trial.paused):
                yield from self._resize(trial)

    def can_give_more(self, trial: Trial, name: str) -> bool:
        """Plan a larger share for an attempt that has run out, if that is ours to do."""
        process = self._core.trials[trial.number].process
        if process is None or name not in trial.placement_group_factory.auto:
            return False
        had = sum(process.told.gpus.values()) if name == GPU else process.told.amounts[name]
        if had >= (ceiling := self._core.ledger.ceiling(name)):
            return False
        # Host memory has no cap, so it was the machine that ran out. Only running alone can help.
        self.sizers[name].give_at_least(trial, 2 * had if name == GPU else ceiling)
        self._notices.warn_once(
            f"ran out of {name}",
            f"{trial} ran out of memory with {format_amount(name, had)}, and is retried with more. "
            "That does not count as a failure.",
        )
        return True

    def stepped(self, trial: Trial, seconds: float) -> Iterator[Event]:
        process = self._core.trials[trial.number].process
        if process is None or GPU not in trial.placement_group_factory.auto:
            return
        node, card = process.told.node, next(iter(process.told.gpus))
        packing = self._packings.setdefault((node, card), Packing())
        others = [
            other.number
            for other, its in self._core.running.items()
            if its is not process and its.told.node == node and card in its.told.gpus
        ]
        crowd = len(others) + 1 if all(map(packing.has_stepped, others)) else None
        packing.stepped(trial.number, seconds, crowd)
        if self._core.ledger.nodes[node].seats.get(card) != packing.seats:
            yield Seated(node, card, packing.seats)

    def left(self, trial: Trial) -> None:
        """It no longer runs, for now or for good."""
        for packing in self._packings.values():
            packing.left(trial.number)
        measured = trial.is_finished() and GPU in self._accepted.pop(trial).auto
        if measured and trial.last_result and self.sizers[GPU].least() is None:
            self._notices.warn_once(
                "unmeasured",
                f"The GPU memory of {trial} could not be measured, so trials keep a whole card. "
                "Either it uses none, or NVML does not show it.",
            )

    def _resize(self, trial: Trial) -> Iterator[Event]:
        if (wanted := self._right_size(trial)) != self._accepted[trial]:
            self._accepted[trial] = trial.placement_group_factory = wanted
            yield Resized(trial.number, as_request(wanted))

    def _right_size(self, trial: Trial) -> PlacementGroupFactory:
        placement = trial.placement_group_factory
        sizes = {name: self._clamp(name, self.sizers[name].size(trial)) for name in placement.auto}
        return placement.sized(sizes) if sizes else placement

    def _clamp(self, name: str, size: int | None) -> int:
        ledger = self._core.ledger
        if name == GPU and any(node.exclusive for node in ledger.nodes.values()):
            return WHOLE
        ceiling = ledger.ceiling(name)
        if ceiling <= 0:  # Other programs hold it all, so it has to wait for them.
            return min(size or WHOLE, WHOLE) if name == GPU else size or 1
        return min(size or math.ceil(ceiling * _CAUTIOUS[name]), ceiling)


def _least(one: Request, other: Request) -> Request:
    amounts = {
        name: min(amount, other.amounts.get(name, 0)) for name, amount in one.amounts.items()
    }
    return Request(amounts, min(one.gpus, other.gpus, key=sum))
