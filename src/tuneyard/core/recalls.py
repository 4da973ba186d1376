"""Giving back recalled capacity: those who lose least go, by the cheapest tier that frees it."""

import functools
from collections.abc import Iterable

from msgspec.structs import replace

from tuneyard.core.commands import Dismiss, Displaced, Freeze
from tuneyard.core.events import Recall
from tuneyard.core.lifecycle import Process, Purpose, TrialState
from tuneyard.core.resources import Share
from tuneyard.core.state import State

_MAX_FRUITLESS = 3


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
    # The holders of the cards go first, since their CPUs may be all that is owed of those.
    for cards_only in (True, False):
        for trial, process in holders.copy():
            wanted, held = Share(name, gpus=debt.gpus) if cards_only else debt, process.holdings()
            if any(map(wanted.overlaps, held)) or (recall.whole_node and _is_on(process, name)):
                holders.remove((trial, process))
                debt = functools.reduce(Share.beyond, (s for s in held if s.node == name), debt)
                _move(state, trial, process, recall)
    for claim in state.claims.values():
        share = claim.shares[0] if claim.purpose is Purpose.SERVICE and claim.shares else None
        if share is not None and share.node == name and (recall.whole_node or share.overlaps(debt)):
            debt = debt.beyond(share)
            if not claim.displaced:
                claim.displaced = True
                state.commands.append(Displaced(claim.number))


def lift(state: State, name: str) -> None:
    """Let those who were to pause run on, now that nothing is owed on this node."""
    for trial, process in state.running.items():
        if (
            process.recalled
            and _is_on(process, name)
            and not (process.dismissed or process.unwanted)
        ):
            process.recalled = process.giving_way = ""
            state.unsettled[trial] = None


def note_loss(state: State, trial: TrialState, process: Process) -> bool:
    """Keep a trial that has lost work with its node from losing it again, or say that we cannot."""
    if state.ledger.nodes[process.told.node].revocable:
        trial.request = replace(trial.request, safe=not trial.has_saved)
        waive_safety(state, [trial])
    elif process.unwanted:
        trial.fruitless += 1
    return trial.fruitless < _MAX_FRUITLESS


def waive_safety(state: State, trials: Iterable[TrialState]) -> None:
    """A revocable node is better than none."""
    gone = {name for name, recall in state.recalls.items() if recall.whole_node and recall.overdue}
    safe = [node for name, node in state.ledger.nodes.items() if name not in gone]
    for trial in trials:
        if trial.request.safe and all(node.fit(trial.request, node.total) is None for node in safe):
            trial.request = replace(trial.request, safe=False)


def _is_on(process: Process, name: str) -> bool:
    below = (share for claim in process.owned for share in claim.shares)
    return any(share.node == name for share in (process.told, *below))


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
