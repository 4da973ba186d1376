"""Taking a process one step towards its trial's goal, by the cheapest way that loses no work."""

from tuneyard.core import claims
from tuneyard.core.commands import (
    Evicted,
    Measure,
    Proceed,
    Reshare,
    Restore,
    Save,
    Suspend,
    Thaw,
    WantCheckpoint,
    Warned,
)
from tuneyard.core.lifecycle import Footprint, Goal, Phase, Process, TrialState
from tuneyard.core.paused_memory import kept_while_parked
from tuneyard.core.resources import format_bytes
from tuneyard.core.state import State

RESIZED = "restarts with its new share"
INTERRUPTED = "the experiment was interrupted"

_ADVICE = "Report checkpoints, and load them with tune.get_checkpoint()"


def settle(state: State, trial: TrialState, process: Process) -> None:
    if process.dismissed or process.busy:
        return
    if not process.waiting:
        _nudge(state, trial, process)
    elif trial.goal is Goal.STOP:
        _leave(state, trial, process, "stopped", save=state.rules.save_at_end)
    elif (reason := _why_leave(state, process)) and process.storable:
        _leave(state, trial, process, reason)
    elif process.parked:
        _stay_parked(state, trial, process)
    else:
        _answer(state, trial, process)


def _nudge(state: State, trial: TrialState, process: Process) -> None:
    """All that can be done in the middle of a step."""
    if trial.goal is Goal.STOP:
        if not (state.rules.save_at_end and process.can_save):
            state.dismiss(trial, process, "stopped")
    elif _wants_checkpoint(state, trial, process) and not process.knows_checkpoint_is_wanted:
        process.knows_checkpoint_is_wanted = True
        state.commands.append(WantCheckpoint(trial.number, trial.attempt))


def _leave(
    state: State, trial: TrialState, process: Process, reason: str, save: bool = True
) -> None:
    if save and process.savable:
        state.change(trial, Phase.LEAVING, reason)
        state.order(process, Save(trial.number, trial.attempt))
    else:
        state.dismiss(trial, process, reason)


def _stay_parked(state: State, trial: TrialState, process: Process) -> None:
    wanted = Phase.QUEUED if trial.goal is Goal.RUN or state.draining else Phase.PAUSED
    if trial.phase is not wanted:
        state.rest(trial, "resumed" if wanted is Phase.QUEUED else "parked")


def _answer(state: State, trial: TrialState, process: Process) -> None:
    whom = trial.number, trial.attempt
    pausing = (trial.goal is Goal.PAUSE or bool(process.giving_way)) and not state.draining
    target = process.target
    if trial.phase is Phase.LEAVING:
        state.change(trial, Phase.RUNNING, "it had nothing to save")
    if process.suspended and not pausing:
        state.order(process, Restore(*whom))
    elif process.frozen:
        if not (pausing and _pause(state, trial, process)):
            _thaw(state, trial, process)
    elif process.asking:
        if not (pausing and _pause(state, trial, process)):
            if process.giving_way and not process.recalled:
                process.giving_way, state.stirred = "", True
            claims.answer(state, trial, process)
    elif process.save_wanted and process.savable:
        state.order(process, Save(*whom))
    elif (
        target and target != process.told and process.held.covers(target) and not process.suspended
    ):
        process.told = target
        state.order(process, Reshare(*whom, target))
    elif not (pausing and _pause(state, trial, process)):
        if (
            (reason := _why_leave(state, process))
            and process.knows_checkpoint_is_wanted
            and not state.draining
        ):
            text = f"keeps running until it has a checkpoint ({reason}). {_ADVICE}."
            state.commands.append(Warned(trial.number, "restart", text))
        wanted = process.knows_checkpoint_is_wanted = _wants_checkpoint(state, trial, process)
        process.waiting, process.footprint = False, None
        state.commands.append(Proceed(*whom, wanted))


def _thaw(state: State, trial: TrialState, process: Process) -> None:
    process.waiting = not process.mid_step
    process.frozen = process.mid_step = False
    process.footprint = None
    state.commands.append(Thaw(trial.number, trial.attempt))
    state.unsettled[trial] = None


def _pause(state: State, trial: TrialState, process: Process) -> bool:
    """Take the next step of a pause, or return False if no tier is open."""
    parking, footprint = state.parking, process.footprint
    obstacle = "paused_memory is 0"
    if process.has_workers:
        obstacle = "workers cannot be parked"
    elif parking.budget:
        if footprint is None:
            state.order(process, Measure(trial.number, trial.attempt))
            return True
        size = footprint.host + footprint.gpu
        obstacle = f"its {format_bytes(size)} do not fit in paused_memory"
        if footprint.gpu and not footprint.can_suspend:
            obstacle = "its GPU memory cannot be suspended"
        elif footprint.suspended or parking.fits(size):
            _park(state, trial, process, footprint)
            return True
        elif not process.storable and (victims := parking.evictions_for(size)) is not None:
            state.awaiting_parking[trial] = None
            for victim in victims:
                state.evict(*victim, f"stored to make room in paused_memory for {trial.number:05d}")
            return True
    if process.storable:
        why = f": {process.giving_way}" if process.giving_way else ""
        _leave(state, trial, process, f"stored, since {obstacle}{why}")
        return True
    if process.knows_checkpoint_is_wanted and not (process.asking or process.frozen):
        text = f"cannot pause, and keeps running: {obstacle}, and it has no checkpoint. {_ADVICE}."
        state.commands.append(Warned(trial.number, "pause", text))
    return False


def _park(state: State, trial: TrialState, process: Process, footprint: Footprint) -> None:
    size = footprint.host + footprint.gpu
    if footprint.gpu and process.savable:
        # It cannot save while it is suspended, and a suspend can fail.
        state.order(process, Save(trial.number, trial.attempt))
    elif footprint.gpu and not footprint.suspended:
        state.parking.charge(trial, process, size)
        state.order(process, Suspend(trial.number, trial.attempt))
    else:
        if not footprint.suspended:
            state.parking.charge(trial, process, size)
        process.parked = True
        state.stop_running(trial)
        state.rebook(process, kept_while_parked(process.held, footprint))
        tier = "suspended" if footprint.suspended else "parked"
        why = f": {process.giving_way}" if process.giving_way else ""
        state.rest(trial, f"{tier}, holding {format_bytes(size)}{why}")
        if process.recalled:
            state.commands.append(Evicted(trial.number, process.recalled, tier))
            process.recalled = ""


def _why_leave(state: State, process: Process) -> str:
    if state.draining:
        return INTERRUPTED
    return process.unwanted or (RESIZED if process.target is None else "")


def _wants_checkpoint(state: State, trial: TrialState, process: Process) -> bool:
    pausing = trial.goal is Goal.PAUSE or bool(process.giving_way)
    return pausing or process.save_wanted or bool(_why_leave(state, process))
