"""What policies and the user ask for a trial: to pause, resume, stop, resize or restart it."""

from tuneyard.core import events, reasons
from tuneyard.core.advancing import advance
from tuneyard.core.commands import Ended, Warned
from tuneyard.core.lifecycle import Parked, Queued, Stored
from tuneyard.core.reasons import EndReason, Why
from tuneyard.core.records import PausedBy, TrialRecord
from tuneyard.core.resources import Request
from tuneyard.core.state import State
from tuneyard.core.warnings import KeepsShare

_NO_NEW_TRIALS = {events.Paused: Why.EXPERIMENT_PAUSED, events.Stopped: Why.STOPPING}


def submit(state: State, event: events.Submitted) -> None:
    trial = state.trials[event.trial] = TrialRecord(
        event.trial,
        event.request,
        event.attempt,
        event.failures,
        event.paused_by,
        event.end_reason,
        Stored() if event.paused_by and event.attempt else Queued(),
    )
    state.checkpoints.changed(event.trial)
    state.queue_or_store(trial, Why.RESTORED if trial.attempt else None)


def steer(
    state: State, event: events.Paused | events.Resumed | events.Stopped | events.GraceExpired
) -> None:
    if event.trial is None:
        trials = list(state.trials.values())
        if state.no_new_trials is not Why.STOPPING:
            state.no_new_trials = _NO_NEW_TRIALS.get(type(event))
    else:
        trials = [state.trials[event.trial]] if event.trial in state.trials else []
    for trial in trials:
        match event:
            case events.Paused():
                _set_paused(state, trial, trial.paused_by | event.by)
            case events.Resumed():
                _set_paused(state, trial, trial.paused_by & ~event.by)
            case events.Stopped():
                stop(state, trial, event.by)
            case events.GraceExpired() if trial.process and trial.end_reason:
                state.kill(trial, reasons.Stopped(trial.end_reason))
            case events.GraceExpired() if trial.process and state.draining:
                state.kill(trial, Why.INTERRUPTED)


def stop(state: State, trial: TrialRecord, by: EndReason) -> None:
    if trial.end_reason is None:
        trial.end_reason = by
        state.commands.append(Ended(trial.number, by))
        _follow(state, trial, None)


def drain(state: State) -> None:
    state.draining, state.no_new_trials = True, Why.STOPPING
    state.to_advance.update(dict.fromkeys(state.trials.values()))


def edit(
    state: State,
    trial: TrialRecord,
    event: events.Resized | events.Reconfigured | events.Cloned | events.SaveWanted,
) -> None:
    process = trial.process
    if isinstance(event, events.Resized):
        _resize(state, trial, event.request)
    elif process is None or trial.is_exiting or trial.end_reason:
        return
    elif isinstance(event, events.Cloned):
        state.dismiss(trial, Why.NEW_CHECKPOINT)
    elif isinstance(event, events.SaveWanted):
        process.save_wanted = not trial.is_saved
        state.to_advance[trial] = None
    elif event.differs:
        state.exit_when_saved(trial, process, process.exit_for or Why.NEW_CONFIG)
    elif process.exit_for is Why.NEW_CONFIG:
        process.exit_for = None


def _resize(state: State, trial: TrialRecord, request: Request) -> None:
    if never := state.ledger.why_never(request):
        state.commands.append(Warned(trial.number, KeepsShare(never)))
        return
    trial.request, state.needs_admission = request, True
    if process := trial.process:
        old = process.started_with
        same_bundles = (old.bundles, old.strategy) == (request.bundles, request.strategy)
        target = process.assigned.resized(request) if same_bundles else None
        process.target = target if target is not None and state.ledger.allows(target) else None
        state.admission.grow(trial)
        state.to_advance[trial] = None


def _set_paused(state: State, trial: TrialRecord, paused_by: PausedBy) -> None:
    if paused_by != trial.paused_by and not trial.end_reason:
        trial.paused_by = paused_by
        _follow(state, trial, None if paused_by else Why.RESUMED)


def _follow(state: State, trial: TrialRecord, reason: Why | None) -> None:
    if trial.process is None:
        state.queue_or_store(trial, reason)
    elif isinstance(trial.state, Parked):
        # At once, or the next admission could wake it, or pass it by.
        advance(state, trial, trial.process)
    else:
        state.to_advance[trial] = None
