"""Making room for a claim: the youngest trials give way, and lose work only to break a deadlock.

This cannot loop. Room is made for the first contender alone, those who gave way stay out until it
is placed, and a trial that had to restart comes back only with room for all that it asked for.
"""

from tuneyard.core import reasons
from tuneyard.core.commands import Warned
from tuneyard.core.lifecycle import Busy, Exiting
from tuneyard.core.records import Claim, Holder, Process, TrialRecord, holdings_of
from tuneyard.core.state import State
from tuneyard.core.warnings import LosesWork


def is_deadlocked(state: State) -> bool:
    """Whether every process is parked or waits for a claim."""
    return (
        not (state.to_advance or state.postponed)
        and state.paused_memory.is_quiet()
        and all(
            process.awaited and not isinstance(trial.state, Busy | Exiting)
            for trial, process in state.running.items()
        )
    )


def make_room(state: State, claim: Claim, deadlocked: bool) -> None:
    victims = _victims(state, claim, state.processes())
    for trial, process in victims:
        if trial.is_parked:
            _store_parked(state, trial, process, claim)
        elif not (trial.yields_to is claim or (process.has_workers and deadlocked)):
            process.pause_for = process.pause_for if process.recall else _gives_way(claim)
            state.to_advance[trial] = None
        trial.yields_to = claim
    if deadlocked and victims and not state.to_advance:
        rival = _gives_way(claim)
        _restart(state, *victims[0], reasons.BreaksDeadlock(rival.trial, rival.purpose))


def store_parked_for(state: State, claim: Claim) -> None:
    """A parked trial will not end by itself, so a claim must not wait for what it holds."""
    parked = [
        (trial, process)
        for trial, process in state.processes()
        if trial.is_parked and (trial.can_be_stored or trial.is_exiting)
    ]
    for trial, process in _victims(state, claim, parked) if parked else ():
        _store_parked(state, trial, process, claim)
        trial.yields_to = claim


def restart_for(state: State, blocked: TrialRecord, parked: list[Holder]) -> bool:
    """End the youngest parked process, if those that gave way hold what this trial needs."""
    others = [holder for holder in parked if holder[0] is not blocked]
    with state.ledger.supposing(released=holdings_of(others)):
        helps = bool(others) and state.admission.fits(blocked)
    if helps:
        youngest = max(others, key=lambda holder: holder[0].number)
        _restart(state, *youngest, reasons.BreaksDeadlock(blocked.number))
    return helps


def _victims(state: State, claim: Claim, candidates: list[Holder]) -> list[Holder]:
    """The youngest whose going lets the claim fit, or none if nobody's would."""
    holders = [
        (trial, process)
        for trial, process in sorted(candidates, key=lambda holder: -holder[0].number)
        if trial is not claim.owner and process.holdings()
    ]

    def suffice(victims: list[Holder]) -> bool:
        with state.ledger.supposing(released=holdings_of(victims)):
            return state.admission.find_claim(claim) is not None

    count = next((n for n in range(len(holders) + 1) if suffice(holders[:n])), 0)
    victims = holders[:count]
    for victim in reversed(holders[:count]):
        if suffice(others := [other for other in victims if other is not victim]):
            victims = others
    return victims


def _store_parked(state: State, trial: TrialRecord, process: Process, claim: Claim) -> None:
    if trial.can_be_stored and not process.exit_for:
        state.exit_when_saved(trial, process, reasons.Stored(_gives_way(claim)))


def _restart(state: State, trial: TrialRecord, process: Process, reason: reasons.Reason) -> None:
    own = [claim for claim in (*process.owned, *process.awaited) if claim.owner is trial]
    if requests := tuple(request for claim in own for request in claim.requests):
        trial.child_requests = state.admission.child_requests = requests
    state.commands.append(Warned(trial.number, LosesWork(reason)))
    state.dismiss(trial, reason)


def _gives_way(claim: Claim) -> reasons.GivesWay:
    return reasons.GivesWay(claim.purpose, claim.owner.number if claim.owner else None)
