"""How one job leaves when it is recalled, as the real core decides it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tuneyard.core import commands, events
from tuneyard.core.lifecycle import Footprint, Outcome
from tuneyard.core.machine import Core
from tuneyard.core.reasons import Verbatim
from tuneyard.core.records import Report
from tuneyard.core.resources import WHOLE, Grant, Request
from tuneyard.core.state import Rules

_REASON = Verbatim("recalled")
_CARD = Grant("job", gpus={"card": WHOLE})


@dataclass(frozen=True)
class Abilities:
    checkpoint_interval: float = math.inf
    suspend_cost: float | None = None
    """None if it cannot be suspended."""


class Departure(NamedTuple):
    after: float
    worked: float
    """For how much of that it went on working."""
    how: str


def depart(abilities: Abilities, until_checkpoint: float, grace: float) -> Departure:
    """Play the job's agent, which answers each order after the time that it takes."""
    cost = abilities.suspend_cost
    core = Core(Rules(paused_memory=0 if cost is None else 2))
    core.handle(events.Granted(_CARD))
    core.handle(events.Submitted(0, Request(gpus=(WHOLE,))))
    core.decide()
    now = worked = 0.0
    event: events.Event = events.Withheld(_CARD, events.Recall(_REASON))
    while True:
        due, running = math.inf, True
        for command in core.handle(event) + core.decide():
            match command:
                case commands.Evicted():
                    return Departure(now, worked, command.tier)
                case commands.Freeze():
                    due, running, event = now, False, events.Measured(0, 1, Footprint(1, 1, True))
                case commands.Suspend():
                    suspended = Footprint(1, 1, True, True)
                    due, running, event = now + (cost or 0), False, events.Measured(0, 1, suspended)
                case commands.WantCheckpoint():
                    due, event = until_checkpoint, events.Reported(0, 1, Report(saved=True))
                case commands.Dismiss() | commands.Kill():
                    due, event = now, events.Exited(0, 1, Outcome.DISMISSED)
        if due > grace:
            due, event = grace, events.Withheld(_CARD, events.Recall(_REASON, overdue=True))
        worked, now = worked + (due - now) * running, due
