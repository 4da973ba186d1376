"""What becomes of a service whose process has gone: it restarts, moves or fails."""

from tuneyard.core import claims
from tuneyard.core.commands import ServiceFails, ServiceMoves, ServiceRestarts
from tuneyard.core.events import ServiceExited
from tuneyard.core.lifecycle import Busy, Exiting, Outcome
from tuneyard.core.records import Claim, holdings_of
from tuneyard.core.state import State

MAX_RESTARTS = 3
"""Within `_WINDOW` seconds. A service that dies more often than that will go on dying."""

_WINDOW = 60.0


def exited(state: State, claim: Claim, event: ServiceExited) -> None:
    lost_share = claim.recalled or event.outcome is Outcome.LOST
    claim.deaths = [time for time in claim.deaths if event.time - time < _WINDOW] + [event.time]
    if not lost_share and event.was_ready and event.saves and len(claim.deaths) <= MAX_RESTARTS:
        state.commands.append(ServiceRestarts(claim.number))
        return
    keeps_its_state = event.saves or not event.was_ready
    moves = lost_share and keeps_its_state and claim.owner is None
    state.commands.append((ServiceMoves if moves else ServiceFails)(claim.number))
    claims.release(state, claim)


def waits_for_trials(state: State) -> bool:
    """Whether a service of the experiment needs room that only a running trial can give up."""
    waiting = [claim for claim in state.admission.claims if claim.owner is None]
    if not waiting or (state.starved and state.running):
        return bool(waiting)
    leaving = [
        holder for holder in state.processes() if isinstance(holder[0].state, Busy | Exiting)
    ]
    with state.ledger.supposing(released=[*state.ledger.withheld(), *holdings_of(leaving)]):
        return not all(map(state.admission.find_claim, waiting))
