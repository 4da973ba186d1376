"""What to ask of an engine that grants piece by piece, and what to give back."""

from collections.abc import Iterator, Sequence
from itertools import islice

from tuneyard.core import gangs
from tuneyard.core.lifecycle import Purpose
from tuneyard.core.resources import Need, Request, Share
from tuneyard.core.state import State

MAX_NEEDS = 256

_Want = Share | tuple[Request, ...]


def balance(state: State, upcoming: Sequence[Request]) -> tuple[list[Need], list[Share]]:
    """The needs, the most urgent first, and what we hold on each node that nothing waits for.

    `upcoming` are the requests of trials that would be made if there were room.
    """
    nodes = state.ledger.nodes
    ours = {name: node.free.copy() for name, node in nodes.items()}
    possible = {
        name: node.free.copy()
        for name, node in sorted(nodes.items(), key=lambda entry: entry[1].late)
    }
    for share in state.ledger.withheld():
        if not (share.node in state.recalls and state.recalls[share.node].whole_node):
            possible[share.node].add(share, +1)
    needs = []
    for want in islice(_wants(state, upcoming), MAX_NEEDS):
        if isinstance(want, Share):
            room = possible[want.node]
            shares = [want] if Share(want.node, +room.amounts, +room.gpus).covers(want) else None
        else:
            shares = gangs.place(want, [(nodes[name], stock) for name, stock in ours.items()])
            shares = shares or gangs.place(
                want, [(nodes[n], stock) for n, stock in possible.items()]
            )
        lacking = []
        for index, share in enumerate(shares or ()):
            stock = ours[share.node]
            missing = share.beyond(Share(share.node, +stock.amounts, +stock.gpus))
            possible[share.node].add(share, -1)
            if missing and not isinstance(want, Share):
                lacking.append((share, want[index]))
                continue
            stock.add(share.beyond(missing), -1)
            if missing:
                needs.append(Need((missing,)))
        if lacking:
            needs.append(Need(tuple(s for s, _ in lacking), tuple(r for _, r in lacking)))
    return needs, [Share(name, +stock.amounts, +stock.gpus) for name, stock in ours.items()]


def _wants(state: State, upcoming: Sequence[Request]) -> Iterator[_Want]:
    for claim in state.admission.contenders():
        if claim.purpose is Purpose.RETURN and claim.asker:
            yield claim.asker.told.beyond(claim.asker.held)
        else:
            yield claim.requests
    for process in state.running.values():
        if process.target and not (process.asking or process.has_workers or process.dismissed):
            yield from filter(None, [process.target.beyond(process.held)])
    yield from islice(_starts(state, upcoming), state.slots())


def _starts(state: State, upcoming: Sequence[Request]) -> Iterator[_Want]:
    for trial in state.admission:
        process = trial.process
        if trial.yields_to and trial.yields_to.pending:
            continue
        if process and not process.storable:
            yield process.told.beyond(process.held)
        elif not state.draining:
            yield from _whole(trial.request, trial.nested or state.admission.nested)
    if not (
        state.draining or state.admission.claims or state.parking.is_crowded(len(state.running))
    ):
        for request in upcoming:
            yield from _whole(request, state.admission.nested)


def _whole(request: Request, nested: tuple[Request, ...]) -> Iterator[_Want]:
    """A trial's own CPU goes to its workers, so the sum is more than it needs, and may not fit."""
    yield (request,)
    yield from ((part,) for part in nested)
