"""The dealings with an engine: its capacity, and what goes out to it for workers and services."""

import time
from collections.abc import Iterator, Sequence

from tuneyard.core.events import Event, Granted, Starved, Withheld
from tuneyard.core.machine import Core
from tuneyard.core.resources import Need, Request
from tuneyard.driver.children.processes import ChildProcesses
from tuneyard.engines.base import CapacityDemand, Engine, HandOver
from tuneyard.model.trial import Trial

_INTERVAL = 0.02
_PATIENCE = 5.0
"""Seconds that the most urgent need may go unmet before trials make way for each other."""


class CapacityBalancer:
    def __init__(self, engine: Engine, core: Core, trials: Sequence[Trial] = ()) -> None:
        self._trials = trials
        self._engine = engine
        self._core = core
        self._due = 0.0
        self._first: Need | None = None
        self._first_since = 0.0
        self._starved = False

    def is_due(self) -> bool:
        return self._engine.elastic and time.monotonic() >= self._due

    def balance(self, upcoming: Sequence[Request]) -> Iterator[Event]:
        now = time.monotonic()
        needs, spare = self._core.balance(upcoming)
        at_risk = {
            state.number: (process.told, self._trials[state.number].work_at_risk())
            for state, process in self._core.running.items()
        }
        yield from (
            change.event
            for change in self._engine.balance(
                CapacityDemand(needs, spare, self._core.owed(), at_risk)
            )
        )
        if (first := needs[0] if needs else None) != self._first:
            self._first, self._first_since = first, now
        if (starved := now - self._first_since > _PATIENCE and first is not None) != self._starved:
            self._starved = starved
            yield Starved(starved)
        self._due = now + max(_INTERVAL, 5 * (time.monotonic() - now))

    def dispatch(self, helpers: ChildProcesses) -> None:
        """Nothing here acknowledges a result, so it need not wait for a commit."""
        outbox, helpers.outbox = helpers.outbox, []
        for message in outbox:
            if isinstance(message, HandOver):
                self._engine.hand_over(message)
            else:
                self._engine.send(message)


def equip(core: Core, engine: Engine) -> None:
    for grant in engine.grants():
        core.handle(Granted(grant))
        if engine.elastic:
            core.handle(Withheld(grant))
