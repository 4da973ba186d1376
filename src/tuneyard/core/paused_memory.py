"""The memory budget of parked processes."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tuneyard.core.lifecycle import Footprint, Parked
from tuneyard.core.records import Holder, Process, TrialRecord
from tuneyard.core.resources import CPU, MEMORY, Grant, Share

MAX_PARKED = 512
"""Each parked process costs its agent a file descriptor, and some time on every round."""

_DEFAULT_PART = 10
_ALL_NODES = ""


class _Charge(NamedTuple):
    """What one process takes of which budget."""

    process: Process
    budget: str
    size: int


class PausedMemory:
    """A process is charged from the decision to park it until it wakes or is gone.

    A size that the user gives is one budget for all nodes. By default each node has its own, a
    tenth of the memory that it granted, so that a large node's budget cannot fill a small node.
    """

    def __init__(self, size: int | None) -> None:
        self._per_node = size is None
        self._budgets = Counter({_ALL_NODES: size or 0})
        self._used: Counter[str] = Counter()
        self._charges: dict[TrialRecord, _Charge] = {}
        self._holding: dict[TrialRecord, _Charge] = {}
        """Those that may keep something booked while they are parked, as few do."""

    def __len__(self) -> int:
        return len(self._charges)

    def __iter__(self) -> Iterator[TrialRecord]:
        return iter(self._charges)

    def usage(self) -> tuple[int, int]:
        """The bytes that are used and those that may be, over all nodes."""
        return self._used.total(), self._budgets.total()

    def grant(self, grant: Grant) -> None:
        if self._per_node:
            self._budgets[grant.node] += grant.amounts.get(MEMORY, 0) // _DEFAULT_PART

    def is_enabled(self, process: Process) -> bool:
        return self._budgets[self._budget_of(process)] > 0

    def fits(self, process: Process, size: int) -> bool:
        budget = self._budget_of(process)
        return self._used[budget] + size <= self._budgets[budget] and len(self) < MAX_PARKED

    def charge(self, trial: TrialRecord, process: Process, size: int) -> None:
        self.refund(trial)
        charge = self._charges[trial] = _Charge(process, self._budget_of(process), size)
        self._used[charge.budget] += size
        others = process.owned or process.bundles or process.reserved
        if others or process.booked.amounts.keys() - {CPU}:
            self._holding[trial] = charge

    def refund(self, trial: TrialRecord) -> None:
        if charge := self._charges.pop(trial, None):
            self._used[charge.budget] -= charge.size
            self._holding.pop(trial, None)

    def resting(self) -> list[Holder]:
        """Those that are parked and stay so, the latest first: it is due to resume last."""
        return _resting(self._charges)

    def reclaimable(self) -> list[Holder]:
        """Those that hold something in the ledger, and could give it up without losing work."""
        resting = _resting(self._holding)
        return [(t, p) for t, p in resting if t.can_be_stored and p.holdings()]

    def is_quiet(self) -> bool:
        return len(self.resting()) == len(self._charges)

    def evictions_for(self, process: Process, size: int) -> list[Holder] | None:
        """Whom to store so that `size` fits once they, and those now leaving, have gone.

        None if storing all that can be stored would not be enough.
        """
        budget = self._budget_of(process)
        staying = {t: charge for t, charge in self._charges.items() if not t.will_exit}
        used = sum(charge.size for charge in staying.values() if charge.budget == budget)
        candidates = (
            (trial, other)
            for trial, other in self.resting()
            if trial.can_be_stored and staying[trial].budget == budget
        )
        victims: list[Holder] = []
        while used + size > self._budgets[budget] or len(staying) - len(victims) >= MAX_PARKED:
            if (victim := next(candidates, None)) is None:
                return None
            victims.append(victim)
            used -= staying[victim[0]].size
        return victims

    def is_crowded(self, running: int) -> bool:
        """Whether a new trial, were it like those that cannot be stored, could not be parked."""
        stuck = [charge.size for t, charge in self._charges.items() if not t.can_be_stored]
        return bool(stuck) and (
            sum(stuck) + (running + 1) * max(stuck) > self._budgets.total()
            or len(stuck) + running >= MAX_PARKED
        )

    def _budget_of(self, process: Process) -> str:
        return process.assigned.node if self._per_node else _ALL_NODES


def _resting(charges: dict[TrialRecord, _Charge]) -> list[Holder]:
    return [
        (trial, charge.process)
        for trial, charge in reversed(charges.items())
        if isinstance(trial.state, Parked) and not trial.will_exit
    ]


def kept_while_parked(share: Share, footprint: Footprint) -> Share:
    """A parked process needs no CPU or GPU, and no more memory than it has."""
    amounts = {name: amount for name, amount in share.amounts.items() if name != CPU}
    if MEMORY in amounts:
        amounts[MEMORY] = min(amounts[MEMORY], footprint.host + footprint.gpu)
    return Share(share.node, amounts)
