import collections
import dataclasses
import datetime
import decimal
import enum
import json
import math
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import history, report_with_state
from typer.testing import CliRunner

import tuneyard
from tuneyard import tune
from tuneyard.cli import app
from tuneyard.common.plain import plain
from tuneyard.store.readable import readable
from tuneyard.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback
from tuneyard.tune.schedulers import ASHAScheduler


@dataclasses.dataclass
class Scores:
    f1: float


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.5), 0.5),
        (np.float64(0.5), 0.5),
        (np.longdouble(0.5), 0.5),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.str_("a"), "a"),
        (np.array([0.5]), 0.5),
        (np.eye(2, dtype=int), [[1, 0], [0, 1]]),
        (pd.Series({"a": 1.0}), {"a": 1.0}),
        (pd.DataFrame({"a": [1]}), {"a": {"0": 1}}),
        (collections.Counter({np.int64(1): 2}), {"1": 2}),
        ((1, {2}), [1, [2]]),
        (Scores(np.float16(1)), {"f1": 1.0}),
        (decimal.Decimal("0.5"), 0.5),
        (enum.Enum("Stage", {"TRAIN": "train"}).TRAIN, "train"),
        (datetime.timedelta(minutes=1), 60.0),
        (Path("a/b"), "a/b"),
        (2**70 + 1, 2**70 + 1),
        ("\udc80", "\\udc80"),
    ],
)
def test_metrics_become_plain_values(value, expected):
    assert repr(plain(value)) == repr(expected)


@pytest.mark.slow
def test_tensors_and_non_finite_values_reach_the_driver_as_numbers(sweep):
    import torch

    assert repr(plain(torch.tensor(0.5, requires_grad=True) * 1)) == "0.5"
    assert repr(plain(torch.tensor([1, 2], dtype=torch.bfloat16))) == "[1.0, 2.0]"

    def train(config):
        tune.report({"loss": torch.tensor(2.0, requires_grad=True), 7: math.inf, "n": math.nan})

    [result] = sweep(train, metric="loss", mode="min")
    assert (repr(result.metrics["loss"]), result.metrics["7"]) == ("2.0", math.inf)
    assert math.isnan(history(result, "n")[0])


@pytest.mark.slow
def test_a_report_past_the_limits_is_refused_by_key(sweep):
    def train(config):
        loop = {}
        loop["again"] = loop
        bulky = {"deep": loop, "long": "x" * 1_000_001, "wide": range(10**12)}
        tune.report({"fine": list(range(99_000))})
        tune.report({config["key"]: bulky[config["key"]]})

    for result in sweep(train, {"key": tune.grid_search(["deep", "long", "wide"])}):
        assert f"too large: '{result.config['key']}'" in str(result.error)
        assert len(result.metrics["fine"]) == 99_000


def test_an_unpicklable_trainable_is_named_before_anything_starts(sweep, folder):
    class Logger:
        def __init__(self):
            self.guard = threading.Lock()

    logger = Logger()
    with pytest.raises(TypeError, match=r"variable 'logger' -> attribute 'guard'.*there instead"):
        sweep(lambda config: logger)
    with pytest.raises(TypeError, match="argument 'log' -> attribute 'guard'"):
        sweep(tune.with_parameters(lambda config, log: 0, log=logger))
    with pytest.raises(TypeError, match="key 'param_space' -> key 'log'"):
        sweep(lambda config: 0, {"log": logger})
    assert not folder.exists()


@pytest.mark.slow
def test_an_unpicklable_callback_still_runs(sweep):
    class Waiter(tune.Callback):
        def __init__(self):
            self.done = threading.Event()

        def on_experiment_end(self, **info):
            self.done.set()

    with pytest.warns(UserWarning, match="restored run will be without it"):
        sweep(lambda config: 0, callbacks=[waiter := Waiter()])
    assert waiter.done.is_set()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tune.TuneConfig(num_sample=1), "Did you mean 'num_samples'"),
        (lambda: tune.TuneConfig(stop={}), "belongs in RunConfig"),
        (lambda: tune.Tuner(print, metric="loss"), "belongs in TuneConfig"),
        (lambda: tune.TuneConfig(mode="minimize"), '"min" or "max"'),
        (lambda: tune.TuneConfig(num_samples=2.5), "num_samples must be a whole number"),
        (lambda: tune.TuneConfig(scheduler=ASHAScheduler), "an instance, not a class"),
        (lambda: tune.RunConfig(storage_path="s3:/bucket"), "has lost a slash"),
        (lambda: tune.RunConfig(name="../up"), "leads out of storage_path"),
        (lambda: tune.RunConfig(stop=3), "a dict, a function or a Stopper"),
        (lambda: tune.CheckpointConfig(num_to_keep=0), "at least 1"),
        (lambda: tune.FailureConfig(2, fail_fast=True), "max_failures must be 0"),
        (lambda: tune.Tuner(lambda config, data: 0), "with_parameters"),
        (lambda: tune.Tuner("train"), "function of the config"),
        (lambda: tune.with_resources(print, {"gpu": 1.5}), "fraction of one card"),
        (lambda: tune.with_resources(print, {"cpu": -1}), "amount of cpu"),
        (lambda: tune.with_resources(print, {"cpu": 0}), "some resource"),
        (lambda: tuneyard.init(num_gpus=0.5), "num_gpus"),
    ],
)
def test_a_wrong_argument_is_named_with_the_way_out(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_function_cannot_be_told_when_to_checkpoint(sweep):
    with pytest.raises(ValueError, match="checkpoint_frequency needs a Trainable class"):
        sweep(lambda config: 0, checkpoint_frequency=1)


@pytest.mark.slow
def test_an_option_without_effect_is_ignored_with_one_warning(sweep):
    with pytest.warns(UserWarning, match="ignores reuse_actors") as caught:
        sweep(tune.command(["true"]), reuse_actors=True, num_samples=3)
    assert len(caught) == 1


@pytest.mark.slow
@pytest.mark.parametrize("samples", [1, -1])
def test_a_metric_that_never_appears_ends_the_run(sweep, samples):
    with pytest.raises(tune.TuneError, match=r"'val_los'.*Did you mean 'val_loss'"):
        sweep(lambda config: {"val_loss": 1}, metric="val_los", mode="min", num_samples=samples)


@pytest.mark.slow
def test_a_metric_that_is_not_a_number_is_named(sweep):
    with pytest.raises(tune.TuneError, match=r"as a number, not as '0\.5'"):
        sweep(lambda config: {"loss": "0.5"}, metric="loss", mode="min")


@pytest.mark.slow
def test_a_misspelt_stop_key_is_named_while_the_trial_runs(sweep, caplog):
    def train(config):
        while True:
            tune.report({"accuracy": 1})

    sweep(train, stop={"acuracy": 1, "training_iteration": 101})
    assert caplog.text.count("Did you mean 'accuracy'") == 1


@pytest.mark.slow
def test_a_metric_need_not_be_in_every_result(sweep, caplog):
    def train(config):
        for metrics in ({"train": 1}, {"val": config["v"]}, {"val": None}):
            tune.report(metrics)

    scheduler = ASHAScheduler(metric="val", mode="min")
    results = sweep(train, {"v": tune.grid_search([2, 1])}, scheduler=scheduler)
    assert results.get_best_result().config == {"v": 1}
    assert not caplog.text


@pytest.mark.slow
def test_users_text_stays_text_in_paths_and_spreadsheets(sweep, folder):
    def train(config):
        return {"=key": "=cmd()", "signed": "-1.5", "number": -2}

    [result] = sweep(train, {"path": tune.grid_search(["../../$(x)\n" * 50])})
    assert Path(result.path).parent == folder
    assert Path(result.path, "progress.csv").read_text().split("\n")[1][:16] == "'=cmd(),-1.5,-2,"
    assert "'=key" in pd.read_csv(Path(result.path, "progress.csv"))
    assert result.metrics_dataframe["=key"][0] == "=cmd()"


@pytest.mark.slow
def test_large_seeds_are_exact_everywhere(sweep, folder):
    def train(config):
        numbers = {"used": config["seed"], "timesteps_this_iter": 2**70}
        report_with_state(numbers | {"unsigned": np.uint64(2**64 - 1)}, None)

    seeds = [12345678901234567891, -(2**63) - 1, 2**128 + 1]
    live = sweep(train, {"seed": tune.grid_search(seeds)})
    for results in (live, tune.Tuner.restore(folder, train).get_results()):
        for seed, result in zip(seeds, results, strict=True):
            params = json.loads(Path(result.path, "params.json").read_text())
            seen = [params["seed"], history(result, "config")[0]["seed"], *history(result, "used")]
            seen += [result.metrics["used"], result.best_checkpoints[0][1]["used"]]
            assert [*seen, result.config["seed"]] == [seed] * 6
            assert result.metrics["unsigned"] == 2**64 - 1
    assert str(2**128 + 1) in CliRunner().invoke(app, ["status", str(folder), "--json"]).output


@pytest.mark.slow
@pytest.mark.parametrize(
    "bulk",
    [
        lambda: np.ones((300, 300)),
        lambda: {f"word{i}": i for i in range(50_000)},
        lambda: {f"layer{i}": [0.5] * 900 for i in range(100)},
        lambda: [["x" * 900] * 30] * 30,
    ],
)
def test_a_bulky_config_is_abridged_and_its_small_values_are_kept(bulk):
    value = bulk()
    for config in ({"data": {"bulk": value, "lr": 0.1}}, {"data": {"lr": 0.1}, "bulk": value}):
        shown = readable(config)
        assert len(json.dumps(shown)) < 30_000
        assert shown["data"]["lr"] == 0.1
    if isinstance(value, dict):
        assert len(json.dumps(readable(value))) < 30_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"param_space": {f"p{i}": tune.grid_search(range(10)) for i in range(20)}},
        {"param_space": {"a": tune.grid_search(range(10**20)), "b": tune.choice(range(10**20))}},
        {"param_space": {"a": tune.qrandint(0, 10**30, 2)}, "num_samples": 10**30},
    ],
)
def test_more_trials_than_can_be_counted_run_until_they_are_stopped(sweep, options):
    enough = tune.stopper.ExperimentPlateauStopper("loss", top=2)
    results = sweep(lambda config: {"loss": 1}, stop=enough, **options)
    assert (results.num_terminated >= 2, results.num_errors) == (True, 0)


def test_an_object_in_a_result_reaches_callbacks_and_the_results_and_is_stored_as_text(sweep):
    class Model:
        weight = 3

        def __str__(self):
            return "a model"

    class Watch(tune.Callback):
        def on_trial_result(self, result, **info):
            seen.append(result["fitted"]["1"][0].weight)

    def train(config):
        tune.report({"fitted": {1: [Model()]}, "unpicklable": (n for n in ())})

    seen = []
    callbacks = [Watch(), JsonLoggerCallback(), CSVLoggerCallback(), TBXLoggerCallback()]
    for options in {}, {"callbacks": callbacks}:
        (result,) = sweep(train, verbose=1, **options)
        assert result.metrics["fitted"]["1"][0].weight == 3
        assert result.metrics["unpicklable"].startswith("<generator")
        assert history(result, "fitted") == [{"1": ["a model"]}]
    assert seen == [3]
