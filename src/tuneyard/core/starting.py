"""Starting and waking the trials that have room, and making room when none will come by itself."""

from tuneyard.core.commands import Start, Unpaused, Warned
from tuneyard.core.lifecycle import Goal, Phase, Process, TrialState
from tuneyard.core.resources import Share
from tuneyard.core.state import State


def admit(state: State) -> None:
    for trial, share in state.admission.run(state.slots(), parked_only=state.draining):
        _run(state, trial, share)
    if state.admission.blocked:
        trial, reason = state.admission.blocked
        state.change(trial, Phase.QUEUED, reason)
        if not _reclaim_for(state, trial) and state.is_still():
            _break_deadlock(state, trial, reason)


def _run(state: State, trial: TrialState, share: Share) -> None:
    if process := trial.process:
        process.held, process.parked = share, False
        state.parking.refund(trial)
        state.change(trial, Phase.RUNNING, "woken")
        state.unsettled[trial] = None
        state.revisit_waiting()
        if process.target != process.told:
            state.admission.grow(trial)
            state.stirred = True
    else:
        process = trial.process = Process(held=share, told=share, target=share)
        trial.attempt += 1
        state.change(trial, Phase.RUNNING, f"attempt {trial.attempt} has room")
        state.commands.append(Start(trial.number, trial.attempt, share))
    state.running[trial] = process


def _reclaim_for(state: State, blocked: TrialState) -> bool:
    """Store one parked trial, if it is what those hold that keeps this one waiting."""
    victims = [entry for entry in state.parking.reclaimable() if entry[0] is not blocked]
    if not victims or not state.parking.is_still():
        return False
    with state.ledger.supposing(released=[process.held for _, process in victims]):
        helps = state.admission.fits(blocked)
    if helps:
        state.evict(*victims[0], f"stored to make room for {blocked.number:05d}")
    return helps


def _break_deadlock(state: State, blocked: TrialState, reason: str) -> None:
    """Nothing runs, so no wait will end by itself. None of the ways out loses work."""
    placed = state.admission.run(1, in_order=False, parked_only=state.draining)
    holders = [
        trial
        for trial, process in state.parking.resting()
        if process.held.amounts and trial.phase is Phase.PAUSED
    ]
    if placed:
        _run(state, *placed[0])
    elif holders:
        text = f"runs on although it was paused: it holds what {blocked.number:05d} waits for."
        state.commands.append(Warned(holders[0].number, "deadlock", text))
        state.commands.append(Unpaused(holders[0].number))
        holders[0].goal = Goal.RUN
        state.rest(holders[0], "resumed to break a deadlock")
    elif not state.draining:
        text = f"waits for other programs to free memory. It {reason}. A smaller share may fit."
        state.commands.append(Warned(blocked.number, "occupied", text))
