"""The memory budget of paused processes."""

from collections.abc import Iterator

from tuneyard.core.lifecycle import Footprint, Process, TrialState
from tuneyard.core.resources import CPU, MEMORY, Share

MAX_PARKED = 512
"""Each parked process takes one of its agent's file descriptors, of which there may be 1,024."""


class Parking:
    """A process is charged from the decision to park it until it wakes or is gone."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.used = 0
        self._charges: dict[TrialState, tuple[Process, int]] = {}

    def __len__(self) -> int:
        return len(self._charges)

    def __iter__(self) -> Iterator[TrialState]:
        return iter(self._charges)

    def fits(self, size: int) -> bool:
        return self.used + size <= self.budget and len(self._charges) < MAX_PARKED

    def charge(self, trial: TrialState, process: Process, size: int) -> None:
        self.refund(trial)
        self._charges[trial] = process, size
        self.used += size

    def refund(self, trial: TrialState) -> None:
        if trial in self._charges:
            self.used -= self._charges.pop(trial)[1]

    def resting(self) -> list[tuple[TrialState, Process]]:
        """Those that are parked and stay so, the latest first: it is due to resume last."""
        return [
            (trial, process)
            for trial, (process, _) in reversed(self._charges.items())
            if process.parked and process.waiting and not process.due_out
        ]

    def reclaimable(self) -> list[tuple[TrialState, Process]]:
        """Those that hold something in the ledger, and could give it up without loss."""
        return [entry for entry in self.resting() if entry[1].storable and entry[1].holdings()]

    def is_still(self) -> bool:
        return len(self.resting()) == len(self._charges)

    def evictions_for(self, size: int) -> list[tuple[TrialState, Process]] | None:
        """Whom to store so that `size` fits once they, and those now leaving, have gone.

        None if storing all that can be stored would not be enough.
        """
        staying = {
            trial: charge
            for trial, (process, charge) in self._charges.items()
            if not process.due_out
        }
        used = sum(staying.values())
        victims: list[tuple[TrialState, Process]] = []
        candidates = (entry for entry in self.resting() if entry[1].storable)
        while used + size > self.budget or len(staying) - len(victims) >= MAX_PARKED:
            if (victim := next(candidates, None)) is None:
                return None
            victims.append(victim)
            used -= staying[victim[0]]
        return victims

    def is_crowded(self, running: int) -> bool:
        """Whether a new trial, were it like those that cannot be stored, would find no place."""
        stuck = [size for process, size in self._charges.values() if not process.storable]
        return bool(stuck) and (
            sum(stuck) + (running + 1) * max(stuck) > self.budget
            or len(stuck) + running >= MAX_PARKED
        )


def kept_while_parked(share: Share, footprint: Footprint) -> Share:
    """A parked process needs no CPU or GPU, and no more memory than it has."""
    amounts = {name: amount for name, amount in share.amounts.items() if name != CPU}
    if MEMORY in amounts:
        amounts[MEMORY] = min(amounts[MEMORY], footprint.host + footprint.gpu)
    return Share(share.node, amounts)
