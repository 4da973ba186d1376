import itertools
import math
import time
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import history

from tuneyard import tune
from tuneyard.tune import stopper
from tuneyard.tune.schedulers import ASHAScheduler


def decide(scheduler, number, step, score):
    trial = SimpleNamespace(number=number, trial_id=str(number))
    return scheduler.on_trial_result(None, trial, {"training_iteration": step, "score": score})


def endless(config):
    for step in itertools.count(1):
        tune.report({"score": config.get("slope", 1) * step, "nested": {"step": step}})


@given(st.lists(st.integers(-50, 50), max_size=30), st.sampled_from([2, 4]))
def test_asha_cuts_at_the_percentile_of_those_that_came_before(scores, factor):
    scheduler = ASHAScheduler(metric="score", mode="max", reduction_factor=factor)
    for number, score in enumerate(scores):
        passes = not number or score >= np.percentile(scores[:number], 100 - 100 / factor)
        assert decide(scheduler, number, 1, score) == ("CONTINUE" if passes else "STOP")


def test_asha_judges_only_at_rungs_and_stops_at_max_t():
    scheduler = ASHAScheduler(metric="score", mode="min", max_t=9, grace_period=3)
    assert [decide(scheduler, 0, step, 0) for step in range(1, 10)] == ["CONTINUE"] * 8 + ["STOP"]
    assert [decide(scheduler, 1, step, 1) for step in (1, 2, 3)] == ["CONTINUE"] * 2 + ["STOP"]


def test_asha_stops_a_diverged_trial_and_is_not_misled_by_it():
    scheduler = ASHAScheduler(metric="score", mode="max")
    decisions = [decide(scheduler, n, 1, score) for n, score in enumerate([math.nan, 5, 9, 1])]
    assert decisions == ["STOP", "CONTINUE", "CONTINUE", "STOP"]


def test_later_brackets_spare_trials_at_the_first_rung():
    scheduler = ASHAScheduler(metric="score", mode="max", brackets=2)
    spared = sum(decide(scheduler, number, 1, -number) == "CONTINUE" for number in range(400))
    assert 80 < spared < 140


def test_asha_stops_weak_trials_of_a_real_sweep(sweep):
    results = sweep(
        endless,
        {"slope": tune.grid_search([3, 1, 2, 4])},
        scheduler=ASHAScheduler(max_t=8, reduction_factor=2),
        metric="score",
        mode="max",
        max_concurrent_trials=1,
    )
    assert [result.metrics["training_iteration"] for result in results] == [8, 1, 2, 8]
    assert history(results[2], "done") == [False, True]


def test_a_scheduler_without_a_mode_is_refused(sweep):
    with pytest.raises(ValueError, match="needs a metric and a mode"):
        sweep(endless, scheduler=ASHAScheduler())


@pytest.mark.slow
@pytest.mark.parametrize(
    "stop",
    [
        {"training_iteration": 3, "score": 100},
        {"nested/step": 3},
        lambda trial_id, result: result["nested"]["step"] == 3,
        stopper.MaximumIterationStopper(3),
        stopper.CombinedStopper(stopper.NoopStopper(), stopper.MaximumIterationStopper(3)),
        stopper.TrialPlateauStopper("score", std=5, num_results=2, grace_period=3),
        stopper.TrialPlateauStopper("score", 5, 2, 1, metric_threshold=3, mode="max"),
        stopper.ExperimentPlateauStopper("score", std=1, top=2, patience=2),
    ],
)
def test_every_form_of_stop_ends_an_endless_trial(sweep, stop):
    [result] = sweep(endless, stop=stop)
    assert history(result, "score") == [1, 2, 3]


def test_a_plateau_of_the_experiment_starts_no_more_trials(sweep):
    stop = stopper.ExperimentPlateauStopper("score", top=3)
    results = sweep(lambda config: {"score": 1}, stop=stop, num_samples=-1, max_concurrent_trials=1)
    assert len(results) == 3


@pytest.mark.slow
def test_the_time_budget_ends_even_a_trial_that_never_reports(sweep, folder):
    def sleeper(config):
        time.sleep(1000)

    results = sweep(sleeper, num_samples=-1, time_budget_s=0.3)
    assert (len(results), results.num_terminated) == (2, 2)
    assert len(tune.Tuner.restore(folder, sleeper).fit()) == 2
