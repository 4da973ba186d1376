"""Getting an experiment going again when nothing will happen by itself."""

from collections.abc import Callable

from tuneyard.core import demand, steering
from tuneyard.core.commands import Abandoned, TrialWanted
from tuneyard.core.lifecycle import Parked
from tuneyard.core.reasons import EndReason, Why
from tuneyard.core.records import PausedBy
from tuneyard.core.resources import Request
from tuneyard.core.state import State

SCHEDULER_PATIENCE = 30.0
"""Seconds that a scheduler may leave every trial paused, when no new one can be created."""


def is_stalled(state: State, next_request: Callable[[], Request | None]) -> bool:
    """A pause by the user is no stall, and nor is a new trial's wait for the engine."""
    if state.draining or state.no_new_trials is Why.EXPERIMENT_PAUSED or not state.trials:
        return False
    if _all_wait_for_disk(state):
        return True
    if state.admission or not state.is_quiet():
        return False
    if any(PausedBy.USER in trial.paused_by for trial in state.trials.values()):
        return False
    request = next_request() if state.ledger.withheld() else None
    return request is None or not demand.balance(state, [request])[0]


def relieve(state: State, seconds: float) -> None:
    """The scheduler has been asked already. Giving up its trials is the last resort."""
    if _all_wait_for_disk(state):
        state.checkpoints.unblock(state.commands)
    elif seconds <= SCHEDULER_PATIENCE:
        state.commands.append(TrialWanted())
    else:
        state.commands.append(Abandoned(len(state.trials), SCHEDULER_PATIENCE))
        for trial in list(state.trials.values()):
            steering.stop(state, trial, EndReason.ABANDONED)


def _all_wait_for_disk(state: State) -> bool:
    """Whether each running process waits for room in `max_total_size`, or else for a claim."""
    if not (waiting := state.checkpoints.waiting):
        return False
    return (
        any(trial.number in waiting for trial in state.running)
        and all(t.number in waiting or process.awaited for t, process in state.running.items())
        and not any(t.is_exiting for t in state.running)
        and all(t.number in waiting or isinstance(t.state, Parked) for t in state.paused_memory)
    )
