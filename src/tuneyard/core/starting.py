"""Starting and waking the trials that have room, and making room when none will come by itself."""

from tuneyard.core import claims, preemption
from tuneyard.core.admission import Booking
from tuneyard.core.commands import Start, Unpaused, Warned
from tuneyard.core.lifecycle import Goal, Phase, Process, Purpose, TrialState
from tuneyard.core.state import State


def admit(state: State) -> None:
    serve(state, state.slots(), in_order=True)
    if state.admission.blocked and not state.stirred:
        trial, reason = state.admission.blocked
        state.change(trial, Phase.QUEUED, reason)
        if _move_if_stranded(state, trial) or state.engine_may_help(
            lambda: state.admission.fits(trial)
        ):
            return
        if not _reclaim_for(state, trial) and state.is_still() and not state.admission.contenders():
            _break_deadlock(state, trial, reason)


def unblock_claims(state: State) -> None:
    """Call when all else has been decided."""
    if contenders := state.admission.contenders():
        if state.engine_may_help(lambda: state.admission.find_claim(contenders[0])):
            return
        deadlocked = preemption.is_deadlocked(state)
        if deadlocked:
            claims.recheck(state)
            if (
                state.stirred
                or not preemption.is_deadlocked(state)
                or serve(state, 0, in_order=False)
            ):
                return
        # Workers can wait for trials to end. A service may be what lets them end.
        if deadlocked or contenders[0].purpose is Purpose.SERVICE:
            preemption.make_room(state, contenders[0], deadlocked)


def serve(state: State, slots: int | None, in_order: bool) -> bool:
    served, placed = state.admission.run(slots, in_order, parked_only=state.draining)
    for trial, booking in placed:
        _run(state, trial, booking)
    for claim in served:
        state.admission.claims.remove(claim)
        claim.pending = False
    # The experiment's services last, since one can end the trial that another claim is for.
    for claim in reversed(served):
        claims.place(state, claim)
    state.stirred |= bool(served)
    return bool(served or placed)


def _run(state: State, trial: TrialState, booking: Booking) -> None:
    if process := trial.process:
        process.held, process.parked = process.held.union(process.told), False
        process.giving_way = process.recalled = ""
        state.parking.refund(trial)
        state.change(trial, Phase.RUNNING, "woken")
        state.unsettled[trial] = None
        state.revisit_waiting()
        state.stirred |= process.asking
        if process.target != process.told:
            state.admission.grow(trial)
            state.stirred = True
    else:
        share = booking.share
        process = trial.process = Process(share, share, share, reserved=booking.reserved)
        trial.attempt += 1
        cause = "a new trial" if trial.attempt == 1 else f"attempt {trial.attempt}"
        state.change(trial, Phase.RUNNING, f"{cause} has room")
        state.commands.append(Start(trial.number, trial.attempt, share))
    state.running[trial] = process


def _move_if_stranded(state: State, blocked: TrialState) -> bool:
    """Store a parked trial whose devices are taken, if it could start on others."""
    process = blocked.process
    movable = process is not None and process.waiting and process.storable and not process.unwanted
    if process and movable and state.ledger.find(blocked.request) is not None:
        state.evict(blocked, process, "stored, to go on elsewhere")
        return True
    return False


def _reclaim_for(state: State, blocked: TrialState) -> bool:
    """Store one parked trial, if it is what those hold that keeps this one waiting."""
    victims = [entry for entry in state.parking.reclaimable() if entry[0] is not blocked]
    if not victims or not state.parking.is_still():
        return False
    with state.ledger.supposing(released=[s for _, process in victims for s in process.holdings()]):
        helps = state.admission.fits(blocked)
    if helps:
        state.evict(*victims[0], f"stored to make room for {blocked.number:05d}")
    return helps


def _break_deadlock(state: State, blocked: TrialState, reason: str) -> None:
    """Nothing runs, so no wait will end by itself. Only the last way out loses work."""
    if serve(state, 1, in_order=False):
        return
    holders = [(trial, process) for trial, process in state.parking.resting() if process.holdings()]
    paused = [trial for trial, _ in holders if trial.phase is Phase.PAUSED]
    if paused:
        text = f"runs on although it was paused: it holds what {blocked.number:05d} waits for."
        state.commands.append(Warned(paused[0].number, "deadlock", text))
        state.commands.append(Unpaused(paused[0].number))
        paused[0].goal = Goal.RUN
        state.rest(paused[0], "resumed to break a deadlock")
    elif not (
        state.draining or preemption.restart_for(state, blocked, holders) or state.ledger.withheld()
    ):
        way_out = "Ask for a smaller share, or call tuneyard.init(wait_for_memory=False)."
        text = f"waits for other programs to free memory. It {reason}. {way_out}"
        state.commands.append(Warned(blocked.number, "occupied", text))
