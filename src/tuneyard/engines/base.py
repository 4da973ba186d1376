"""What the driver asks of an engine."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tuneyard.agent.messages import FromAgent, ToAgent
from tuneyard.core.events import Granted, Idle, Withheld
from tuneyard.core.resources import Grant, Need, Share
from tuneyard.trial.program import Program


class Capacity(NamedTuple):
    event: Granted | Withheld | Idle


class Borrowed(NamedTuple):
    """The trials that run on capacity that may be recalled."""

    trials: frozenset[int]


class HandOver(NamedTuple):
    """Let Ray use these shares for a trial's own workers, or with none, no longer."""

    claim: int
    shares: Sequence[Share]


class CapacityDemand(NamedTuple):
    """How an experiment stands."""

    needs: Sequence[Need]
    spare: Sequence[Share]
    owed: Sequence[Share]
    """What is still in use of the capacity that has been withheld."""
    at_risk: Mapping[int, tuple[Share, float]]
    """By trial, each running share and the seconds of work that its checkpoint lacks."""


FromEngine = FromAgent | Capacity | Borrowed


class Engine:
    elastic = False
    """Whether it grants piece by piece. Its grants then start out withheld."""
    is_remote = False

    def set_aside(self, share: Share) -> None:
        """Leave out of the grants what this program holds through another engine of this kind."""

    def grants(self) -> list[Grant]:
        """The nodes that there are, or could be, at the start."""
        raise NotImplementedError

    def start(self, program: Program) -> None:
        raise NotImplementedError

    def send(self, message: ToAgent) -> None:
        raise NotImplementedError

    def poll(self, timeout: float) -> list[FromEngine]:
        """What has happened. It may return early, with nothing."""
        raise NotImplementedError

    def balance(self, demand: CapacityDemand) -> list[Capacity]:
        """Ask for what is needed and give back what is spare. The core hears the result at once."""
        return []

    def hand_over(self, cession: HandOver) -> None:
        pass

    def close(self) -> None:
        """End every attempt, and wait until they are gone. Harmless to repeat."""
