"""Why something waits, with the amounts and with who holds the rest."""

from tuneyard.core import gangs
from tuneyard.core.lifecycle import Phase, Purpose, TrialState
from tuneyard.core.resources import GPU, WHOLE, Request, Share, format_amount
from tuneyard.core.state import State

_NAMED = 6


def why_waiting(state: State, trial: TrialState | None, upcoming: Request) -> str:
    process = trial.process if trial else None
    if trial and process and not process.parked:
        for claim in process.awaited:
            if claim.purpose is Purpose.RETURN:
                lent = process.told.beyond(process.held)
                return f"waits for the CPU that it lent: {_lack(state, [lent], trial)}"
            what = "its workers" if claim.purpose is Purpose.WORKERS else "a service"
            shares = gangs.plan(state.ledger, claim.requests, ()) or []
            return f"waits for {what}: {_lack(state, shares, None)}"
        if (
            process.target
            and (growth := process.target.beyond(process.held))
            and not process.has_workers
        ):
            return f"waits to grow: {_lack(state, [growth], trial)}"
        return ""
    if trial and trial.phase is not Phase.QUEUED:
        return ""
    if trial and trial.yields_to and trial.yields_to.pending:
        return "has given way to another trial's request"
    if state.slots() == 0:
        return f"max_concurrent_trials is {state.rules.max_running}"
    if process:
        return _lack(state, [process.told.beyond(process.held)], trial)
    request = trial.request if trial else upcoming
    if never := state.ledger.why_never(request):
        return never
    if trial is None and state.parking.is_crowded(len(state.running)):
        return "paused_memory is full of trials that have no checkpoint"
    if state.ledger.find(request) is not None:
        return "others go first" if trial or state.admission or state.admission.claims else ""
    return _lack(state, [state.ledger.likeliest(request)], trial)


def _lack(state: State, shares: list[Share], waiter: TrialState | None) -> str:
    for name in dict.fromkeys(share.node for share in shares):
        wanted, node = Share(name), state.ledger.nodes[name]
        for share in shares:
            wanted = wanted.plus(share) if share.node == name else wanted
        on = f" on {name}" if len(state.ledger.nodes) > 1 else ""
        for card, amount in wanted.gpus.items():
            if (free := max(0, node.free.gpus[card])) < amount:
                label = f"GPU {list(node.total.gpus).index(card)}{on}"
                holders = _holders(state, Share(name, gpus={card: amount}), waiter)
                there = f"{label} has {free / WHOLE:g} free"
                return f"needs {format_amount(GPU, amount)}; {there}{holders}"
        for resource, amount in wanted.amounts.items():
            if (free := max(0, node.free.amounts[resource])) < amount:
                holders = _holders(state, Share(name, {resource: amount}), waiter)
                there = f"free{on}: {format_amount(resource, free)}"
                return f"needs {format_amount(resource, amount)}; {there}{holders}"
        if full := state.ledger.lacks_seat(wanted):
            return full
    return "others go first"


def _holders(state: State, wanted: Share, waiter: TrialState | None) -> str:
    numbers = sorted(
        trial.number
        for trial, process in state.processes()
        if trial is not waiter and any(map(wanted.overlaps, process.holdings()))
    )
    names = [f"{number:05d}" for number in numbers[:_NAMED]]
    if len(numbers) > _NAMED:
        names.append(f"{len(numbers) - _NAMED} more")
    services = [s for claim in state.claims.values() if claim.owner is None for s in claim.shares]
    others = {
        "a service": services,
        "other programs": list(filter(None, [state.ledger.nodes[wanted.node].foreign])),
        "the engine, which has not granted it": state.ledger.withheld(),
    }
    names += (name for name, shares in others.items() if any(map(wanted.overlaps, shares)))
    return f", the rest is held by {', '.join(names)}" if names else ""
