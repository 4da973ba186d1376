"""The interface between the driver and an engine.

The local engine grants the whole machine at once. An "elastic" engine (pool, Ray or Slurm) lists
the nodes that it could get, and marks as "withheld" the part of each that it does not have at
present. The driver tells it what is needed and what is spare, and it asks for or returns that.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, NoReturn

from tuneyard.agent.messages import FromAgent, ToAgent
from tuneyard.common.errors import TuneError
from tuneyard.common.placement import PlacementGroupFactory, as_request
from tuneyard.core.commands import Start
from tuneyard.core.events import BundlesMoved, ChildLost, Displaced, Granted, Idle, Withheld
from tuneyard.core.reasons import Tier
from tuneyard.core.resources import Grant, Need, Request, Share
from tuneyard.model.trial import Trial
from tuneyard.store.storage import Storage
from tuneyard.system.slurm import JobId
from tuneyard.trial.program import Program


class Capacity(NamedTuple):
    """A change in what the engine can supply, as an event for the core."""

    event: Granted | Withheld | Displaced | Idle | BundlesMoved | ChildLost


class Borrowed(NamedTuple):
    """All the trials that now run on borrowed resources, which their owner may recall."""

    trials: frozenset[int]


class EndRun(NamedTuple):
    """The engine wants the experiment gone. `fit()` raises the error once the trials have left."""

    error: TuneError
    grace: float


class OutOfTimeError(TuneError):
    """The driver's own Slurm job nears its time limit. The run ends, to go on in the next."""


class HandOver(NamedTuple):
    """Release these reservations so that a trial's Ray Train workers can take their place.

    The same `claim` with no shares means that the workers have ended, so reserve them again.
    """

    claim: int
    shares: Sequence[Share]


class CapacityDemand(NamedTuple):
    """What an experiment needs from an elastic engine, and what it could give back."""

    needs: Sequence[Need]
    """What would be used at once if it were granted, the most urgent first."""
    spare: Sequence[Share]
    """For each node, what has been granted and is not in use."""
    owed: Sequence[Share]
    """For each node, what has been withheld but is still in use."""
    at_risk: Mapping[int, tuple[Share, float]]
    """For each running trial, its share and the seconds of work done since its last checkpoint."""


FromEngine = FromAgent | Capacity | Borrowed | EndRun


class Engine:
    """A source of CPUs and GPUs. The driver calls `grants`, then `start`, and last `close`."""

    elastic = False
    """Whether it gets resources on demand. If so, all of its grants start out withheld."""
    is_remote = False
    """Whether trials may run on other machines than the driver's."""
    size_advice = ""
    """How to get larger nodes, if the user can, for an error about a request that never fits."""

    def set_aside(self, share: Share) -> None:
        """Leave a share out of `grants`, because a service of this program already holds it."""

    def grants(self) -> list[Grant]:
        """The capacity of each node that exists at the start, or that could be had later."""
        raise NotImplementedError

    def request_for(self, placement: PlacementGroupFactory) -> Request:
        """What a trial with these resources needs. By default its process gets all the bundles."""
        return as_request(placement)

    def warm_up(self, program: Program, share: Share) -> None:
        """Before `start`: begin what is slow for a first trial, which should get this share."""

    def start(self, program: Program) -> None:
        """Get ready to run this program's trials, starting any agents that are needed for that."""
        raise NotImplementedError

    def send(self, message: ToAgent) -> None:
        """Pass a message to the agent that runs, or is to run, the attempt that it names."""
        raise NotImplementedError

    def poll(self, timeout: float) -> list[FromEngine]:
        """Wait up to `timeout` seconds for messages and changes. It may return early, and empty."""
        raise NotImplementedError

    def balance(self, demand: CapacityDemand) -> list[Capacity]:
        """Ask for what is needed and give back what is spare. Returns the immediate changes."""
        return []

    def is_granting(self, need: Need) -> bool:
        """Whether something has been found for it already, and is only slow to arrive."""
        return False

    def note_eviction(self, tier: Tier, gpus: int, lost: float) -> None:
        """Hear how a trial with this much GPU left after a recall, and the seconds that it lost."""

    def notes(self) -> list[str]:
        """What delays the engine at present, in sentences for `tuneyard status`."""
        return []

    def place_bundles(self, start: Start, trial: Trial) -> None:
        """Get ready for the actors of an attempt with bundles, whose launch is sent next."""

    def hand_over(self, hand_over: HandOver) -> None:
        """Only the Ray engine has reservations to hand over."""

    def driver_submitter(self, storage: Storage) -> Callable[[], JobId] | None:
        """If a detached driver is better off in a job of its own, the function that submits it."""
        return None

    def requeue_driver(self) -> NoReturn:
        """Called after an `OutOfTimeError`, once the experiment has been closed."""
        raise NotImplementedError

    def close(self) -> None:
        """Kill every attempt, and wait until all are gone. Calling it again does nothing."""
