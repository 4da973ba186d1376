"""The freeze-thaw search: what it finds, what it spends, and what it puts up with."""

import itertools
import math
import statistics
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from support import (
    Crash,
    climb,
    history,
    most_at_once,
    note,
    notes,
    repeated_steps,
    restarts,
)

import tuneyard
from tuneyard import tune
from tuneyard.model.trial import Trial
from tuneyard.policies.freeze_thaw import costs
from tuneyard.policies.freeze_thaw.costs import Switch, SwitchCosts
from tuneyard.tune.schedulers import FreezeThawScheduler, ResourceChangingScheduler
from tuneyard.tune.search import BasicVariantGenerator
from tuneyard.tune.search.optuna import OptunaSearch

LOW, HIGH = {"metric": "loss", "mode": "min"}, {"metric": "score", "mode": "max"}
RATES = {"rate": tune.uniform(0, 1)}


@pytest.fixture(autouse=True)
def in_turn(isolated):
    """With one trial at a time, the search depends only on its seed."""
    tuneyard.init(num_cpus=1)


def fall(config):
    for step in itertools.count(1):
        if "log" in config:
            note(config["log"], tune.get_context().get_trial_id(), step, 0)
        tune.report({"loss": abs(config["x"] - 0.3) + 1 / step})


class Budget(tune.Stopper):
    def __init__(self, steps):
        self.left = steps

    def __call__(self, trial_id, result):
        self.left -= 1
        return False

    def stop_all(self):
        return self.left <= 0


def free(max_t, seed=0):
    return FreezeThawScheduler(max_t, seed, switch_cost=0)


def steps(results):
    return [result.metrics.get("training_iteration", 0) for result in results]


@pytest.mark.parametrize("cpus", [1, 3])
def test_it_trains_the_best_to_the_end_in_a_fraction_of_the_steps(sweep, folder, tmp_path, cpus):
    tuneyard.init(num_cpus=cpus)
    space = {**RATES, "saves": False, "log": tmp_path / "log"}
    results = sweep(climb, space, num_samples=25, scheduler=free(30), **HIGH)
    rates = [result.config["rate"] for result in results]
    assert results.num_terminated == 25
    assert steps(results)[rates.index(max(rates))] == max(steps(results)) == 30
    assert sum(steps(results)) < 25 * 30 * (0.4 if cpus == 1 else 0.8)
    assert most_at_once(folder, "running") == cpus
    assert repeated_steps(space["log"]) == restarts(space["log"]) == 0


def test_a_seed_repeats_the_search_and_a_costly_switch_is_made_less_often(sweep, tmp_path):
    def run(name, scheduler, **options):
        space = {"x": tune.uniform(0, 1), "log": tmp_path / name}
        options |= {"num_samples": -1, "stop": Budget(50), "name": name}
        results = sweep(fall, space, scheduler=scheduler, **LOW, **options)
        turns = itertools.groupby(trial for trial, *_ in notes(space["log"]))
        return [result.config["x"] for result in results], sum(1 for _ in turns)

    configs, switches = run("first", used := free(20, seed=1))
    assert statistics.median(abs(x - 0.3) for x in configs[5:]) < 0.15  # It is 0.25 at random.
    assert run("again", used) == (configs, switches)
    assert run("costly", FreezeThawScheduler(20, 1, switch_cost=1000))[1] < switches / 2


def test_without_a_seed_it_takes_that_of_the_random_search(sweep):
    def configs(name):
        policies = {"scheduler": free(4, None), "search_alg": BasicVariantGenerator(random_state=3)}
        results = sweep(climb, RATES, num_samples=8, name=name, **policies, **HIGH)
        return [result.config for result in results]

    assert configs("one") == configs("two")


def test_it_gives_up_curves_that_diverge_and_goes_on_past_failures(sweep):
    def train(config):
        for step in itertools.count(1):
            loss = {
                "good": 1 / step,
                "late": math.nan if step == 1 else 2 / step,
                "nan": math.nan,
                "inf": math.inf if step > 1 else 3,
                "huge": 10.0 ** (30 * step),
            }[config["kind"]]
            tune.report({"loss": loss})

    kinds = ["nan", "huge", "fails", "inf", "late", "good"]
    results = sweep(train, {"kind": tune.grid_search(kinds)}, scheduler=free(10), **LOW)
    taken = dict(zip(kinds, steps(results), strict=True))
    assert (taken["good"], taken["nan"], results.num_errors) == (10, 2, 1)
    assert taken["late"] >= 2
    assert taken["inf"] <= 3
    assert taken["huge"] < 10


@pytest.mark.parametrize("end", [math.nan, None], ids=["diverges", "fails"])
def test_the_next_best_is_trained_to_the_end_if_the_best_is_lost(sweep, end):
    def train(config):
        for step in itertools.count(1):
            is_lost = config["x"] == 0 and step > 5
            tune.report({"loss": float(end if is_lost else config["x"] + 1 / step)})

    results = sweep(train, {"x": tune.grid_search([0, 5, 9])}, scheduler=free(12), **LOW)
    assert steps(results)[1] == 12


@pytest.mark.parametrize("wrap", [lambda itself: itself, ResourceChangingScheduler])
def test_a_searcher_that_would_learn_too_late_gets_a_warning(sweep, caplog, wrap):
    sweep(climb, RATES, scheduler=wrap(free(2)), search_alg=OptunaSearch(), **HIGH)
    assert "OptunaSearch learns from trials that have ended" in caplog.text


@dataclass
class Shape:
    width: object


def test_it_takes_every_kind_of_space_and_keeps_the_grid_and_the_given_points(sweep):
    space = {
        "x": tune.qloguniform(0.01, 1, 0.01),
        "twice": tune.sample_from(lambda config: 2 * config["x"]),
        "fold": tune.grid_search([0, 1]),
        "optimizer": tune.choice([{"name": "sgd", "momentum": tune.randn()}, {"name": "adam"}]),
        "layers": [tune.randint(1, 4), tune.choice([None, (1, 2), abs])],
        "shape": Shape(tune.lograndint(1, 100)),
        "constant": "text",
    }
    given = BasicVariantGenerator([{"x": 0.5, "fold": 1}])
    results = sweep(fall, space, num_samples=6, scheduler=free(4), search_alg=given, **LOW)
    configs = [result.config for result in results]
    assert results.num_terminated == 11
    assert (configs[0]["x"], [each["fold"] for each in configs]) == (0.5, [1, *[0, 1] * 5])
    for each in configs:
        assert (each["twice"], each["constant"]) == (2 * each["x"], "text")
        assert ("momentum" in each["optimizer"]) == (each["optimizer"]["name"] == "sgd")
        assert 1 <= each["shape"].width < 100


def test_it_schedules_the_configs_of_another_searcher_inside_another_scheduler(sweep):
    class Listed(tune.search.Searcher):
        def suggest(self, trial_id):
            return {"x": int(trial_id[-1]) / 10}

        def on_trial_complete(self, *arguments, **keywords):
            pass

    scheduler = ResourceChangingScheduler(free(8), None)
    results = sweep(fall, num_samples=7, scheduler=scheduler, search_alg=Listed(), **LOW)
    assert [result.config["x"] for result in results] == [n / 10 for n in range(7)]
    assert steps(results)[3] == 8 > steps(results)[0]


def test_it_judges_a_trial_only_at_the_steps_that_have_the_metric(sweep):
    def train(config):
        for step in itertools.count(1):
            tune.report({"loss": config["x"] + 1 / step} if step % 5 == 0 else {})

    results = sweep(train, {"x": tune.uniform(0, 1)}, num_samples=7, scheduler=free(20), **LOW)
    assert {5, 20} <= set(steps(results)) <= {5, 10, 15, 20}


@pytest.mark.parametrize(
    ("saves", "budget"),
    [
        (False, {"paused_memory": 0}),
        (False, {"paused_memory": "25MB"}),
        (True, {"paused_memory": 0, "max_total_size": 7000}),
    ],
    ids=["cannot pause", "memory", "disk"],
)
def test_it_goes_on_within_a_budget(sweep, folder, tmp_path, saves, budget):
    space = {**RATES, "saves": saves, "size": 1000, "log": tmp_path / "log"}
    results = sweep(climb, space, num_samples=16, scheduler=free(16), **budget, **HIGH)
    assert results.num_terminated == 16
    assert max(steps(results)) == 16
    assert sum(steps(results)) < 0.7 * 16 * 16
    assert most_at_once(folder, "paused") < 12
    assert repeated_steps(space["log"]) == 0


@pytest.mark.parametrize("saves", [True, False])
def test_it_survives_a_restore(sweep, folder, tmp_path, saves):
    options = {
        "num_samples": 16,
        "scheduler": free(12),
        "callbacks": [Crash(tmp_path / "flag", 14)],
    }
    with pytest.raises(ConnectionAbortedError):
        sweep(climb, {**RATES, "saves": saves}, **options, **HIGH)
    results = tune.Tuner.restore(folder, climb).fit()
    best = results.get_best_result()
    assert results.num_terminated == len({result.config["rate"] for result in results}) == 16
    assert history(best, "training_iteration") == list(range(1, 13))
    assert best.config["rate"] > 0.8


def test_a_switch_is_measured_in_steps_for_each_kind(monkeypatch):
    def step(seconds):
        clock.now += seconds
        measured.reported(trial, 1)

    measured, trial = SwitchCosts(), Trial("trial")
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(costs, "time", clock)
    measured.going_on(trial)
    step(2)
    measured.making_room(Trial("other"))
    measured.added(trial)
    step(6.1)
    assert measured.in_steps(Switch.NEW) == measured.in_steps(Switch.STORED) == pytest.approx(2)
    for kind, seconds in {Switch.PARKED: 2.015, Switch.STORED: 12.1}.items():
        measured.resumed(trial, kind, is_typical=True)
        step(seconds)
    assert [measured.in_steps(kind) for kind in Switch] == pytest.approx([2, 0, 5])


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ((0,), "max_t must be"),
        ((math.inf,), "max_t must be"),
        ((5, "one"), "seed must be"),
        ((5, 0, -1), "switch_cost must be"),
        ((5, 0, math.nan), "switch_cost must be"),
    ],
)
def test_bad_arguments_are_refused(arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        FreezeThawScheduler(*arguments)
