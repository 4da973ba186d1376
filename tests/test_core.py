import re
from pathlib import Path

import pytest

from tuneyard.core.commands import (
    Cancel,
    Dismiss,
    Kill,
    Placed,
    Proceed,
    Save,
    ServiceFails,
    ServiceRestarts,
    Start,
)
from tuneyard.core.core import Core
from tuneyard.core.events import (
    Claimed,
    Cloned,
    Delayed,
    Draining,
    Exited,
    GraceExpired,
    Granted,
    Measured,
    Paused,
    Recall,
    Reported,
    Resumed,
    Returned,
    ServiceExited,
    Stopped,
    Submitted,
    Withheld,
)
from tuneyard.core.lifecycle import TRANSITIONS, Exiting, Footprint, Outcome, Parked, Phase
from tuneyard.core.reasons import Purpose, Verbatim, Why
from tuneyard.core.records import Report
from tuneyard.core.resources import Grant, Request, Share
from tuneyard.core.state import Rules
from tuneyard.ui.reasons import describe

SAVED = Report(saved=True)
RECALLED = Verbatim("its owner wants it")


def machine(cpus=64, gpus=0, **rules):
    core = Core(Rules(**rules))
    core.handle(Granted(Grant("node", {"CPU": cpus * 1000}, {str(i): 1000 for i in range(gpus)})))
    return core


def cpus(count):
    return Request({"CPU": count * 1000})


def submit(core, *requests, first=0):
    for number, request in enumerate(requests, first):
        core.handle(Submitted(number, request))


def tell(core, *events):
    return [command for event in events for command in core.handle(event)] + core.decide()


def started(core):
    return [command.trial for command in core.decide() if isinstance(command, Start)]


@pytest.mark.parametrize(("cards", "piece", "fit"), [(8, 150, 48), (2, 600, 2), (1, 100, 10)])
def test_a_fraction_of_a_gpu_lies_on_one_card(cards, piece, fit):
    core = machine(gpus=cards)
    submit(core, *[Request(gpus=(piece,))] * 60)
    assert len(started(core)) == fit


def test_fractions_are_packed_so_that_a_whole_card_stays_free():
    core = machine(gpus=2)
    submit(core, Request(gpus=(500,)), Request(gpus=(500,)), Request(gpus=(1000,)))
    assert started(core) == [0, 1, 2]


def test_a_queued_trial_does_not_keep_the_cpu_that_waiting_workers_need():
    core, worker = machine(cpus=1, gpus=1), Request({"CPU": 1000}, (1000,))
    core.handle(Withheld(Share("node", gpus={"0": 1000})))
    submit(core, cpus(1), cpus(1))
    assert started(core) == [0]
    tell(core, Claimed(0, Purpose.WORKERS, (worker,), (0, 1)))
    (need,), (spare,) = core.balance([])
    assert need.requests == (worker,)
    assert spare.amounts == {"CPU": 1000}  # Or an engine could not grant the request as a whole.


def test_small_requests_do_not_starve_a_large_one():
    core = machine(cpus=2)
    submit(core, cpus(1), cpus(2), cpus(1))
    assert started(core) == [0]
    core.handle(Exited(0, 1, Outcome.RETURNED))
    assert started(core) == [1]


def test_a_share_is_given_out_again_only_once_its_holder_has_gone():
    core = machine(gpus=1)
    submit(core, Request(gpus=(1000,)), Request(gpus=(1000,)))
    started(core)
    assert Dismiss(0, 1, True, may_stay=True) in tell(core, Reported(0, 1), Stopped(0))
    assert started(core) == []
    core.handle(Exited(0, 1, Outcome.DISMISSED))
    assert started(core) == [1]


def test_a_retried_trial_goes_before_a_new_one():
    core = machine(cpus=1, max_failures=1)
    submit(core, cpus(1), first=5)
    started(core)
    submit(core, cpus(1), first=2)
    core.handle(Exited(5, 1, Outcome.RAISED))
    assert started(core) == [5]


def test_messages_of_an_old_attempt_are_ignored():
    core = machine(max_failures=1)
    submit(core, cpus(1))
    started(core)
    core.handle(Exited(0, 1, Outcome.DIED))
    started(core)
    assert tell(core, Reported(0, 1)) == []
    assert core.handle(Exited(0, 1, Outcome.RETURNED)) == []
    assert tell(core, Reported(0, 2)) == [Proceed(0, 2)]


def test_a_wait_has_a_reason_with_the_amounts():
    core = machine(gpus=1)
    submit(core, Request(gpus=(600,)), Request(gpus=(600,)))
    core.decide()
    assert describe(core.trials[1].reason) == "needs 0.6 GPU; free on node: 0.4 GPU"


def test_draining_lets_a_trial_go_only_at_a_checkpoint():
    core = machine()
    submit(core, cpus(1))
    started(core)
    tell(core, Draining())
    assert tell(core, Reported(0, 1)) == [Proceed(0, 1, checkpoint_wanted=True)]
    assert Save(0, 1) in tell(core, Reported(0, 1, Report(can_save=True)))
    assert Dismiss(0, 1, waiting=True) in tell(core, Reported(0, 1, SAVED))


def test_a_pause_that_is_lifted_in_the_same_turn_costs_nothing():
    core = machine()
    submit(core, cpus(1))
    started(core)
    requests = Paused(0), Resumed(0)
    assert tell(core, Reported(0, 1, SAVED), *requests) == [Proceed(0, 1)]


def test_a_resume_waits_for_the_old_process_to_exit_and_happens_once():
    core = machine(paused_memory=0)
    submit(core, cpus(1))
    started(core)
    assert Dismiss(0, 1, True, may_stay=True) in tell(core, Reported(0, 1, SAVED), Paused(0))
    assert tell(core, Resumed(0)) == []
    core.handle(Exited(0, 1, Outcome.DISMISSED))
    assert started(core) == [0]
    assert started(core) == []


def test_a_recall_takes_only_the_trials_on_the_recalled_card():
    core = machine(cpus=4, gpus=2, paused_memory=0)
    submit(core, *[Request({"CPU": 1000}, (500,))] * 4)
    started(core)
    recall = Withheld(Share("node", {"CPU": 2000}, {"0": 1000}), Recall(RECALLED, overdue=True))
    assert {c.trial for c in tell(core, recall) if isinstance(c, Kill)} == {0, 1}


def test_a_trial_that_never_saves_before_its_node_goes_fails_in_the_end():
    core = machine(cpus=1)
    submit(core, cpus(1))
    for attempt in (1, 2, 3):
        assert started(core) == [0]
        tell(core, Withheld(Share("node", {"CPU": 1000}), Recall(RECALLED, whole_node=True)))
        tell(core, Exited(0, attempt, Outcome.LOST))
        core.handle(Withheld(Share("node")))
    assert not core.trials


def test_a_preempted_trial_that_never_saved_goes_on_only_on_a_safe_node():
    core = machine(cpus=1)
    tell(core, Granted(Grant("scavenger", {"CPU": 1000}, revocable=True)))
    submit(core, cpus(1), cpus(1))
    started(core)
    core.handle(Exited(1, 1, Outcome.LOST))
    assert started(core) == []
    core.handle(Exited(0, 1, Outcome.RETURNED))
    assert started(core) == [1]


def test_each_node_parks_no_more_than_a_tenth_of_its_own_memory_by_default():
    core = Core(Rules())
    core.handle(Granted(Grant("small", {"CPU": 2000, "memory": 400})))
    core.handle(Granted(Grant("large", {"memory": 100_000})))
    submit(core, cpus(1), cpus(1))
    started(core)
    for trial in (0, 1):
        tell(core, Reported(trial, 1, SAVED), Paused(trial))
        tell(core, Measured(trial, 1, Footprint(30)))
    assert [type(trial.state) for trial in core.trials.values()] == [Parked, Exiting]


def test_a_trial_whose_trainable_has_returned_is_not_cloned():
    core = machine()
    submit(core, cpus(1))
    started(core)
    assert not any(isinstance(c, Dismiss) for c in tell(core, Returned(0, 1), Cloned(0)))
    tell(core, Exited(0, 1, Outcome.RETURNED))
    assert not core.trials


def test_a_stopped_class_that_never_finishes_its_step_is_killed_after_the_grace_period():
    core = machine(save_at_end=True)
    submit(core, cpus(1))
    started(core)
    tell(core, Reported(0, 1, Report(can_save=True)))
    assert not any(isinstance(c, Dismiss | Kill) for c in tell(core, Stopped(0)))
    assert Kill(0, 1) in tell(core, GraceExpired(0))


def test_running_out_of_an_auto_share_doubles_it_until_there_is_no_more():
    core = machine(gpus=1)
    submit(core, Request(gpus=(300,)))
    shares = []
    for attempt in (1, 2, 3):
        shares += [c.share.gpus["0"] for c in core.decide() if isinstance(c, Start)]
        last = core.handle(Exited(0, attempt, Outcome.RAISED, ran_out_of="GPU"))[-1]
    assert (shares, last.phase) == ([300, 600, 1000], Phase.FAILED)


def test_a_service_that_saves_is_restarted_until_it_dies_too_often():
    core = machine()
    tell(core, Claimed(1, Purpose.SERVICE, (cpus(1),)))
    deaths = (
        ServiceExited(1, time, Outcome.DIED, True, True) for time in (0, 1, 2, 70, 71, 72, 73)
    )
    assert [type(tell(core, death)[0]) for death in deaths] == [ServiceRestarts] * 6 + [
        ServiceFails
    ]
    assert core.ledger.usage()["CPU"][0] == 0


def test_a_start_that_slow_user_code_holds_up_is_cancelled_by_a_recall():
    core = machine(cpus=1)
    submit(core, cpus(1))
    started(core)
    core.handle(Withheld(Share("node", {"CPU": 1000}), Recall(RECALLED)))
    core.decide_urgent()
    assert Cancel(0, 1) in core.handle(Delayed(0, 1, started=False))
    assert (core.owed(), core.trials[0].failures) == ([Share("node")], 0)


def test_the_architecture_page_draws_the_table_of_transitions():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    drawn = set(re.findall(r"^ +(\w+) --> (\w+)", page, re.MULTILINE))
    assert drawn == {
        (old.__name__, new.__name__) for old in TRANSITIONS for new in TRANSITIONS[old]
    }


def test_every_reason_has_words():
    assert all(map(describe, Why))


def test_a_trial_that_gave_way_runs_again_once_the_claims_own_trial_is_paused():
    core = machine(cpus=2, gpus=1, paused_memory=100)
    submit(core, *[Request({"CPU": 1000}, (400,))] * 2)
    started(core)
    workers = (Request(gpus=(600,)),)
    tell(core, Claimed(1, Purpose.WORKERS, workers, (0, 1)))
    tell(core, Claimed(2, Purpose.WORKERS, workers, (1, 1)))
    tell(core, Paused(0))
    tell(core, Measured(0, 1, Footprint(1)))
    assert Placed(2, [Share("node", {}, {"0": 600})], 1) in tell(core, Measured(1, 1, Footprint(1)))


def test_a_recall_that_is_withdrawn_leaves_no_claim_waiting():
    core = machine(cpus=1, gpus=1, paused_memory=0)
    submit(core, cpus(1))
    started(core)
    everything = Share("node", {"CPU": 1000}, {"0": 1000})
    tell(core, Withheld(everything, Recall(RECALLED)))
    tell(core, Claimed(1, Purpose.WORKERS, (Request(gpus=(500,)),), (0, 1)))
    tell(core, Withheld(everything, Recall(RECALLED, whole_node=True)))
    assert any(isinstance(command, Placed) for command in tell(core, Withheld(Share("node"))))
