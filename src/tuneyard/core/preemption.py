"""Making room for a claim: the youngest trials give way, and lose work only to break a deadlock.

This cannot loop. Room is made for the first contender alone, those who gave way stay out until it
is placed, and a trial that had to restart comes back only with room for all that it asked for.
"""

from tuneyard.core.commands import Warned
from tuneyard.core.lifecycle import Claim, Process, Purpose, TrialState
from tuneyard.core.state import State

Holder = tuple[TrialState, Process]


def is_deadlocked(state: State) -> bool:
    """Whether every process waits for a claim, or rests."""
    return (
        not state.unsettled
        and state.parking.is_still()
        and all(map(_is_stuck, state.running.values()))
    )


def make_room(state: State, claim: Claim, deadlocked: bool) -> None:
    victims = _victims(state, claim)
    for trial, process in victims:
        reason = f"gives way to {_describe(claim)}"
        if process.parked and process.storable:
            state.evict(trial, process, f"stored, and {reason}")
        elif not (
            process.parked or trial.yields_to is claim or (process.has_workers and deadlocked)
        ):
            process.giving_way = reason
            state.unsettled[trial] = None
        trial.yields_to = claim
    if deadlocked and victims and not state.unsettled:
        _restart(state, *victims[0], _describe(claim))


def restart_for(state: State, blocked: TrialState, parked: list[Holder]) -> bool:
    """End the youngest parked process, if those that gave way hold what this trial needs."""
    others = [holder for holder in parked if holder[0] is not blocked]
    with state.ledger.supposing(released=[s for _, process in others for s in process.holdings()]):
        helps = bool(others) and state.admission.fits(blocked)
    if helps:
        _restart(state, *max(others, key=lambda holder: holder[0].number), f"{blocked.number:05d}")
    return helps


def _victims(state: State, claim: Claim) -> list[Holder]:
    """The youngest whose going lets the claim fit, or none if nobody's would."""
    holders = [
        (trial, process)
        for trial, process in sorted(state.processes(), key=lambda holder: -holder[0].number)
        if trial is not claim.owner and process.holdings()
    ]

    def suffice(victims: list[Holder]) -> bool:
        freed = [share for _, process in victims for share in process.holdings()]
        with state.ledger.supposing(released=freed):
            return state.admission.find_claim(claim) is not None

    count = next((n for n in range(len(holders) + 1) if suffice(holders[:n])), 0)
    victims = holders[:count]
    for victim in reversed(holders[:count]):
        if suffice(others := [other for other in victims if other is not victim]):
            victims = others
    return victims


def _restart(state: State, trial: TrialState, process: Process, rival: str) -> None:
    own = [c for c in (*process.owned, *process.awaited) if c.owner is trial]
    if nested := tuple(request for each in own for request in each.requests):
        trial.nested = state.admission.nested = nested
    reason = f"restarts to break a deadlock with {rival}"
    text = f"{reason}, and loses its work since its last checkpoint."
    state.commands.append(Warned(trial.number, "deadlock restart", text))
    state.dismiss(trial, process, reason)


def _is_stuck(process: Process) -> bool:
    return bool(process.awaited) and not (process.busy or process.dismissed)


def _describe(claim: Claim) -> str:
    if claim.owner is None:
        return "a service"
    what = {Purpose.WORKERS: "the workers of ", Purpose.TRIAL_SERVICE: "a service of "}
    return f"{what.get(claim.purpose, '')}{claim.owner.number:05d}"
