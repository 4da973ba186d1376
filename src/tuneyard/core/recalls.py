"""Giving back recalled capacity: those who lose least go, by the cheapest tier that frees it."""

from tuneyard.core.commands import Dismiss, Displaced, Freeze
from tuneyard.core.events import Recall
from tuneyard.core.lifecycle import Process, Purpose, TrialState
from tuneyard.core.resources import Share
from tuneyard.core.state import State


def owed(state: State, name: str) -> Share:
    """How much more of a node we hold than we have been granted."""
    node = state.ledger.nodes[name]
    free = node.free.copy()
    free.add(node.foreign or Share(name), +1)
    return Share(name, -free.amounts, -free.gpus)


def vacate(state: State, name: str, recall: Recall) -> None:
    debt = owed(state, name).beyond(recall.except_for or Share(name))
    # Those already on their way come first, so that asking again picks nobody else.
    holders = sorted(
        state.processes(), key=lambda h: (not _is_going(h[1]), h[1].at_risk, -h[0].number)
    )
    for trial, process in holders:
        here = [share for share in process.holdings() if share.overlaps(debt)]
        if here or (recall.whole_node and process.told.node == name):
            for share in here:
                debt = debt.beyond(share)
            _move(state, trial, process, recall)
    for claim in state.claims.values():
        if claim.purpose is Purpose.SERVICE and any(s.overlaps(debt) for s in claim.shares):
            debt = debt.beyond(claim.shares[0])
            if not claim.displaced:
                claim.displaced = True
                state.commands.append(Displaced(claim.number))


def lift(state: State) -> None:
    """Let those who have not yet gone stay, now that nothing is owed."""
    for trial, process in state.running.items():
        if process.recalled and not process.dismissed:
            process.recalled = process.giving_way = ""
            state.unsettled[trial] = None


def _is_going(process: Process) -> bool:
    return process.dismissed or bool(process.recalled)


def _move(state: State, trial: TrialState, process: Process, recall: Recall) -> None:
    if recall.overdue:
        if not process.dismissed:
            loss = (
                ""
                if process.waiting and process.saved
                else ", losing its work since its checkpoint"
            )
            process.recalled = recall.reason
            state.dismiss(trial, process, f"killed{loss}: {recall.reason}", at_once=True)
        elif not process.killed:
            state.commands.append(Dismiss(trial.number, trial.attempt, False, at_once=True))
        process.killed = True
    elif process.dismissed:
        return
    elif recall.whole_node or process.parked:
        if not process.unwanted:
            process.recalled = recall.reason
            state.evict(trial, process, f"stored: {recall.reason}")
    elif not process.recalled:
        process.recalled = process.giving_way = recall.reason
        state.unsettled[trial] = None
        if state.parking.budget and not (process.waiting or process.busy or process.has_workers):
            process.frozen = process.mid_step = True
            process.saved = process.can_save = False
            state.order(process, Freeze(trial.number, trial.attempt))
