"""What the core does with a limit on the trials of a card. test_packing.py is about finding it."""

import pytest
from test_core import SAVED, machine, started, submit, tell

from tuneyard.core.cards import CardLimits
from tuneyard.core.commands import Dismiss, Proceed, Start
from tuneyard.core.events import (
    CardsLimited,
    Claimed,
    DiskRequested,
    Draining,
    Exited,
    Reported,
    Withheld,
)
from tuneyard.core.lifecycle import Outcome
from tuneyard.core.reasons import Purpose, Why
from tuneyard.core.resources import Request, Share

SMALL = Request({"CPU": 1000}, (100,))


def limit(max_trials, **details):
    return CardsLimited(CardLimits(max_trials, **details))


def cards_of_starts(decided):
    return {c.trial: next(iter(c.share.gpus)) for c in decided if isinstance(c, Start)}


def proceeding(decided):
    return [command.trial for command in decided if isinstance(command, Proceed)]


def one_too_many(**rules):
    """Trials 0 and 2 are on card 0, and trial 1 on card 1. Then the limit falls to one."""
    core = machine(gpus=2, **rules)
    core.handle(limit(2))
    submit(core, SMALL, SMALL, SMALL)
    assert cards_of_starts(core.decide()) == {0: "0", 1: "1", 2: "0"}
    core.handle(limit(1))
    return core


@pytest.mark.parametrize(
    ("measuring", "reason"), [(False, Why.CARD_SATURATED), (True, Why.MEASURING_CARD)]
)
def test_a_card_takes_no_more_trials_than_its_limit(measuring, reason):
    core = machine(gpus=1)
    core.handle(limit(2, measuring=measuring))
    submit(core, *[SMALL] * 4)
    assert started(core) == [0, 1]
    assert core.trials[2].reason is core.why_waiting(core.trials[3]) is reason
    assert core.why_no_room(SMALL) is reason
    core.handle(limit(2, exceptions={("node", "0"): 3}))
    assert started(core) == [2]


def test_the_youngest_trial_over_the_limit_is_held_until_its_card_has_a_place():
    core = one_too_many()
    assert proceeding(tell(core, Reported(2, 1), Reported(0, 1), Reported(1, 1))) == [0, 1]
    assert core.why_waiting(core.trials[2]) is Why.CARD_SATURATED
    assert proceeding(tell(core, Exited(1, 1, Outcome.RETURNED))) == []
    assert proceeding(tell(core, Exited(0, 1, Outcome.RETURNED))) == [2]
    assert core.why_waiting(core.trials[2]) is None


def test_a_held_trial_with_a_checkpoint_moves_to_a_free_card_ahead_of_new_trials():
    core = one_too_many()
    tell(core, Reported(2, 1, SAVED))
    assert Dismiss(2, 1, True, may_stay=True) in tell(core, Exited(1, 1, Outcome.RETURNED))
    assert not core.has_room(SMALL)
    assert cards_of_starts(tell(core, Exited(2, 1, Outcome.DISMISSED))) == {2: "1"}


@pytest.mark.parametrize(
    "event",
    [
        Claimed(0, Purpose.WORKERS, (Request({"CPU": 64_000}),), (0, 1)),
        DiskRequested(0, 1, 100),
        Draining(),
    ],
)
def test_a_trial_is_not_held_where_that_could_hang_the_sweep(event):
    core = one_too_many(max_total_size=10)
    assert proceeding(tell(core, Reported(2, 1))) == []
    assert proceeding(tell(core, event)) == [2]


def test_an_engine_is_asked_to_fill_our_card_to_its_limit_and_then_for_a_whole_one():
    core = machine(gpus=3)
    core.handle(limit(2))
    core.handle(Withheld(Share("node", gpus={"0": 1000, "1": 900, "2": 1000})))
    submit(core, SMALL)
    assert cards_of_starts(core.decide()) == {0: "1"}
    needs, _ = core.balance([SMALL] * 3)
    assert [(list(n.shares[0].gpus), n.requests[0].gpus) for n in needs] == [
        (["1"], (100,)),
        (["0"], (1000,)),
    ]


@pytest.mark.parametrize(("max_trials", "spare"), [(1, {}), (2, {"0": 900})])
def test_the_rest_of_a_saturated_card_is_not_given_back(max_trials, spare):
    core = machine(gpus=1)
    core.handle(limit(max_trials))
    submit(core, SMALL)
    started(core)
    assert core.balance([])[1][0].gpus == spare
