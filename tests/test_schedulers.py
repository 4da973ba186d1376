import json
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    Crash,
    climb,
    history,
    load_state,
    most_at_once,
    repeated_steps,
    report_with_state,
    restarts,
)

import tuneyard
from tuneyard import tune
from tuneyard.tune.schedulers import (
    ASHAScheduler,
    HyperBandForBOHB,
    HyperBandScheduler,
    MedianStoppingRule,
    PopulationBasedTraining,
)
from tuneyard.tune.search import ConcurrencyLimiter
from tuneyard.tune.search.bohb import TuneBOHB

BEST = {"metric": "score", "mode": "max"}
STEPS = {"time_attr": "training_iteration"}


def steps(results):
    return [result.metrics["training_iteration"] for result in results]


def flaky(config):
    number = int(tune.get_context().get_trial_id()[-5:])
    if number % 5 == config["unlucky"]:
        climb(config | {"steps": 1 + number % 3})
        raise RuntimeError("bad luck")
    climb(config)


@pytest.mark.slow
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    kind=st.sampled_from(["hyperband", "bohb", "promote"]),
    max_t=st.integers(1, 12),
    factor=st.sampled_from([1.5, 2, 3, 4]),
    samples=st.integers(1, 14),
    cap=st.sampled_from([None, 1, 2]),
    paused_memory=st.sampled_from([0, "25MB", None]),
    disk=st.sampled_from([None, 5_500, 9_000]),
    saves=st.booleans(),
    unlucky=st.sampled_from([None, 0, 3]),
    max_failures=st.integers(0, 1),
)
def test_every_trial_reaches_a_final_state(
    sweep,
    folder,
    kind,
    max_t,
    factor,
    samples,
    cap,
    paused_memory,
    disk,
    saves,
    unlucky,
    max_failures,
):
    shutil.rmtree(folder, ignore_errors=True)
    shape = {"max_t": max_t, "reduction_factor": factor}
    scheduler = (
        ASHAScheduler(promote=True, **shape) if kind == "promote" else HyperBandScheduler(**shape)
    )
    searcher = ConcurrencyLimiter(TuneBOHB(seed=0), cap or 99) if kind == "bohb" else None
    results = sweep(
        flaky,
        {"rate": tune.uniform(0, 1), "saves": saves, "size": 1000, "unlucky": unlucky},
        scheduler=scheduler,
        search_alg=searcher,
        num_samples=samples,
        max_concurrent_trials=None if searcher else cap,
        paused_memory=paused_memory,
        max_total_size=disk,
        max_failures=max_failures,
        **BEST,
    )
    assert results.num_terminated + results.num_errors == samples
    assert all("bad luck" in str(error) for error in results.errors)
    if unlucky is None:
        assert max(steps(results)) == max_t


@pytest.mark.parametrize("cap", [None, 2])
def test_a_short_bracket_promotes_among_those_present(sweep, cap):
    space = {"rate": tune.grid_search([3, 1, 6, 2, 5, 4])}
    scheduler = HyperBandForBOHB(max_t=9)
    results = sweep(climb, space, scheduler=scheduler, max_concurrent_trials=cap, **BEST)
    assert steps(results) == [1, 1, 9, 1, 3, 1]


def test_hyperband_keeps_few_trials_paused(sweep, folder):
    sweep(
        climb,
        {"rate": tune.uniform(0, 1)},
        num_samples=27,
        scheduler=HyperBandScheduler(max_t=27),
        **BEST,
    )
    assert most_at_once(folder, "paused") <= 10


def test_promoting_asha_resumes_a_trial_that_later_results_lift(sweep, tmp_path):
    space = {"rate": tune.grid_search([5, 1, 2, 3]), "log": tmp_path / "log"}
    scheduler = ASHAScheduler(max_t=4, reduction_factor=2, promote=True)
    options = {"max_concurrent_trials": 1, "paused_memory": 0, "num_to_keep": 1}
    results = sweep(climb, space, scheduler=scheduler, **options, **BEST)
    assert steps(results) == [4, 1, 1, 2]
    assert repeated_steps(tmp_path / "log") == 0


def test_bohb_models_the_highest_rung_that_has_enough_results():
    searcher = TuneBOHB(seed=0, bohb_config={"random_fraction": 0, "min_points_in_model": 12})
    searcher.set_search_properties("loss", "min", {"x": tune.uniform(0, 1)})

    def feed(budget, count, optimum):
        for name, x in list(asked.items())[:count]:
            searcher.on_rung(name, budget, {"loss": abs(x - optimum)})

    def typical():
        return sorted(searcher.suggest(f"new {n}")["x"] for n in range(15))[7]

    asked = {str(n): searcher.suggest(str(n))["x"] for n in range(40)}
    feed(1, 40, optimum=0.1)
    feed(3, 11, optimum=0.9)
    assert typical() < 0.3
    feed(3, 40, optimum=0.9)
    assert typical() > 0.7


def test_bohb_refuses_an_option_that_it_cannot_honour():
    with pytest.raises(ValueError, match="bohb_config has no 'bandwidth_factor'"):
        TuneBOHB(bohb_config={"bandwidth_factor": 3})


def test_the_median_rule_stops_trials_below_the_median(sweep):
    space = {"rate": tune.grid_search([4, 5, 6, 1, 9]), "steps": 6}
    scheduler = MedianStoppingRule(grace_period=2, **STEPS)
    results = sweep(climb, space, scheduler=scheduler, max_concurrent_trials=1, **BEST)
    assert steps(results) == [6, 6, 6, 2, 6]


def test_without_hard_stop_a_poor_trial_finishes_last(sweep):
    space = {"rate": tune.grid_search([4, 1, 9]), "steps": 4}
    scheduler = MedianStoppingRule(grace_period=1, min_samples_required=1, hard_stop=False, **STEPS)
    order = []

    class Order(tune.Callback):
        def on_trial_start(self, trial, **info):
            order.append([other.step for other in info["trials"]])

    results = sweep(
        climb, space, scheduler=scheduler, max_concurrent_trials=1, callbacks=[Order()], **BEST
    )
    assert steps(results) == [4, 4, 4]
    assert order[2][1] == 1


def tagged(config):
    """Its checkpoint says which trial and which config made it."""
    me = tune.get_context().get_trial_id()
    state = load_state(default={"step": 0, "score": 0, "owner": me, "family": config["family"]})
    while state["step"] < 12:
        metrics = {"loaded_from": state["owner"], "agrees": state["family"] == config["family"]}
        state |= {"step": state["step"] + 1, "score": state["score"] + config["rate"], "owner": me}
        report_with_state({"score": state["score"], "worse": -state["step"], **metrics}, state)


def pbt(**options):
    mutations = {"rate": tune.uniform(0.5, 2)}
    return PopulationBasedTraining(
        perturbation_interval=3, hyperparam_mutations=mutations, **STEPS, **options
    )


POPULATION = {
    "family": tune.grid_search([0, 1, 2, 3]),
    "rate": tune.sample_from(lambda config: 0.01 + config["family"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("paused_memory", [0, None])
@pytest.mark.parametrize("synch", [False, True])
def test_pbt_changes_config_and_state_together(sweep, folder, synch, paused_memory):
    keep_worst = {"num_to_keep": 1, "checkpoint_score_attribute": "worse"}
    results = sweep(
        tagged,
        POPULATION,
        scheduler=pbt(synch=synch),
        paused_memory=paused_memory,
        **keep_worst,
        **BEST,
    )
    assert results.num_terminated == 4
    assert all(all(history(result, "agrees")) for result in results)
    weakest = results[0]
    assert len(set(history(weakest, "loaded_from"))) > 1
    assert history(weakest, "config")[0]["family"] == 0 != weakest.config["family"]
    assert weakest.metrics["score"] > 1
    takeovers = (folder / "pbt_global.txt").read_text().splitlines()
    assert all(len(json.loads(line)) == 6 for line in takeovers)


def test_pbt_replaces_about_its_quantile_of_a_population_that_takes_turns(sweep, folder):
    def train(config):
        for step in range(load_state(default={"step": 0})["step"] + 1, 4):
            report_with_state({"score": config["x"]}, {"step": step})

    tuneyard.init(num_cpus=1)
    scheduler = PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=1,
        hyperparam_mutations={"x": tune.uniform(0, 1)},
        resample_probability=1,
    )
    scheduler._seed = 0
    space = {"x": tune.grid_search(random.Random(0).sample([n / 40 for n in range(40)], 40))}
    sweep(train, space, scheduler=scheduler, stop={"training_iteration": 3}, **BEST)
    takeovers = len((folder / "pbt_global.txt").read_text().splitlines())
    assert 0.1 < takeovers / (40 * 2) < 0.35


def test_synchronous_pbt_keeps_the_population_in_step(sweep):
    class Spread(tune.Callback):
        def on_trial_result(self, trials, **info):
            spreads.append(max(t.step for t in trials) - min(t.step for t in trials))

    spreads = []
    sweep(tagged, POPULATION, scheduler=pbt(synch=True), callbacks=[Spread()], **BEST)
    assert max(spreads) == 3


@pytest.mark.parametrize("synch", [False, True])
def test_pbt_parks_but_never_clones_trials_without_checkpoints(sweep, tmp_path, caplog, synch):
    space = {
        "rate": tune.grid_search([1, 2, 3, 4]),
        "steps": 9,
        "saves": False,
        "log": tmp_path / "log",
    }
    results = sweep(climb, space, scheduler=pbt(synch=synch), **BEST)
    assert [result.metrics["score"] for result in results] == [9, 18, 27, 36]
    assert restarts(tmp_path / "log") == 0
    assert caplog.text.count("has no checkpoint") == 1


def test_pbt_draws_what_the_space_leaves_out_and_saves_a_class_for_its_clones(sweep):
    class Model(tune.Trainable):
        score = 0

        def step(self):
            self.score += self.config["rate"]
            return {"score": self.score}

        def save_checkpoint(self, checkpoint_dir):
            return {"score": self.score}

        def load_checkpoint(self, checkpoint):
            self.score = checkpoint["score"]

    results = sweep(
        Model, num_samples=4, scheduler=pbt(synch=True), stop={"training_iteration": 7}, **BEST
    )
    assert steps(results) == [7] * 4
    assert any(len({config["rate"] for config in history(r, "config")}) > 1 for r in results)


SCHEDULERS = {
    "hyperband": lambda: HyperBandScheduler(max_t=9),
    "promote": lambda: ASHAScheduler(max_t=9, reduction_factor=3, promote=True),
    "median": lambda: MedianStoppingRule(grace_period=2, **STEPS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_restored_scheduler_decides_as_an_unbroken_one(sweep, folder, tmp_path, name):
    tuneyard.init(num_cpus=1)
    space = {"rate": tune.grid_search([5, 3, 8, 1, 9, 2, 7, 4, 6]), "steps": 9}
    unbroken = sweep(climb, space, scheduler=SCHEDULERS[name](), name="unbroken", **BEST)
    with pytest.raises(ConnectionAbortedError):
        sweep(
            climb,
            space,
            scheduler=SCHEDULERS[name](),
            callbacks=[Crash(tmp_path / "flag", 12)],
            **BEST,
        )
    assert steps(tune.Tuner.restore(folder, climb).fit()) == steps(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("after", [7, 14, 30])
@pytest.mark.parametrize("synch", [False, True])
def test_pbt_survives_a_restore(sweep, folder, tmp_path, synch, after):
    with pytest.raises(ConnectionAbortedError):
        sweep(
            tagged,
            POPULATION,
            scheduler=pbt(synch=synch),
            callbacks=[Crash(tmp_path / "flag", after)],
            **BEST,
        )
    results = tune.Tuner.restore(folder, tagged).fit()
    assert results.num_terminated == 4
    assert all(all(history(result, "agrees")) for result in results)
    assert results[0].config["family"] != 0


@pytest.mark.slow
def test_bohb_survives_a_restore(sweep, folder, tmp_path):
    def run(**options):
        policies = {"scheduler": HyperBandForBOHB(max_t=9), "search_alg": TuneBOHB(seed=1)}
        return sweep(
            climb, {"rate": tune.uniform(0, 1)}, num_samples=14, **policies, **BEST, **options
        )

    tuneyard.init(num_cpus=1)
    unbroken = [result.config for result in run(name="unbroken")]
    with pytest.raises(ConnectionAbortedError):
        run(callbacks=[Crash(tmp_path / "flag", 7)])
    assert [result.config for result in tune.Tuner.restore(folder, climb).fit()] == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("rate", [lambda: 0.5, random.random], ids=["same config", "new config"])
def test_a_trial_that_ends_as_it_is_cloned_keeps_its_own_config_and_checkpoint(sweep, rate):
    scheduler = pbt(synch=True, custom_explore_fn=lambda config: config | {"rate": rate()})
    for result in sweep(tagged, POPULATION, scheduler=scheduler, **BEST):
        assert load_state(result.checkpoint)["score"] == result.metrics["score"]
        assert json.loads(Path(result.path, "params.json").read_text()) == result.config


def test_pbt_gives_a_function_notice_to_save(sweep, caplog):
    def train(config):
        for step in range(load_state(default=0) + 1, 8):
            metrics = {"score": config["rate"], "step": step}
            report_with_state(metrics, step) if tuneyard.should_checkpoint() else tune.report(
                metrics
            )

    results = sweep(train, POPULATION, scheduler=pbt(synch=True), paused_memory=0, **BEST)
    assert all(history(result, "step") == [*range(1, 8)] for result in results)
    assert results[0].config["family"] != 0
    assert not caplog.text
