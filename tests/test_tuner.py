import functools
import json
import os
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import checkpoints, history, load_state, report_with_state

from tuneyard import tune


@pytest.mark.slow
def test_a_quadratic_over_a_hundred_samples(sweep):
    results = sweep(
        lambda config: {"loss": (config["x"] - 1) ** 2},
        {"x": tune.uniform(-2, 2)},
        num_samples=100,
        metric="loss",
        mode="min",
    )
    assert results.num_terminated == len({result.metrics["pid"] for result in results}) == 100
    assert results.get_best_result().metrics["loss"] == results.get_dataframe()["loss"].min()


@pytest.mark.slow
def test_every_form_of_function_reports(sweep):
    def generator(config):
        yield {"_metric": 1}
        yield 2
        return 3

    async def coroutine(config):
        return 4

    class Object:
        def __call__(self, config):
            tune.report({"_metric": 5})
            sys.exit()

    forms = [generator, coroutine, Object(), functools.partial(lambda n, config: n, 6)]
    found = [history(sweep(form, name=str(n))[0], "_metric") for n, form in enumerate(forms)]
    assert found == [[1, 2, 3], [4], [5], [6]]


def test_results_and_files_have_tunes_keys(sweep):
    def train(config):
        tune.report({"loss": 2, "n": {"m": 1}, "timesteps_this_iter": 5})
        report_with_state({"loss": 1, "late": "new", "timesteps_this_iter": 5}, 0)

    results = sweep(train, {"a": tune.grid_search([1]), "b": {"c": 0.5}})
    [result] = results
    automatic = {
        *("timestamp", "checkpoint_dir_name", "done", "training_iteration", "trial_id", "date"),
        *("time_this_iter_s", "time_total_s", "pid", "hostname", "node_ip", "time_since_restore"),
        *("iterations_since_restore", "should_checkpoint", "timesteps_total"),
    }
    own = {"loss", "late", "timesteps_this_iter"}
    assert set(result.metrics) == automatic | own | {"config", "experiment_tag"}
    expected = {"done": True, "timesteps_total": 10, "experiment_tag": "0_a=1"}
    assert result.metrics.items() >= expected.items()
    assert json.loads(Path(result.path, "params.json").read_text()) == {"a": 1, "b": {"c": 0.5}}
    assert history(result, "config") == [result.config] * 2
    assert history(result, "checkpoint_dir_name") == [None, "checkpoint_000000"]
    progress = pd.read_csv(Path(result.path, "progress.csv"))
    assert set(progress) == automatic | own | {"n/m"}
    assert progress["loss"].tolist() == result.metrics_dataframe["loss"].tolist() == [2, 1]
    assert set(results.get_dataframe()) == automatic | own | {"config/a", "config/b/c", "logdir"}


def test_the_best_trial_by_each_scope(sweep):
    curves = {"last": [9, 9, 2], "all": [1, 9, 9], "avg": [3, 3, 3], "nan": [float("nan")]}

    def train(config):
        for loss in curves[config["name"]]:
            tune.report({"val": {"loss": loss}})
        tune.report({"note": "a last result without the metric"})

    results = sweep(train, {"name": tune.grid_search(curves.keys())})
    for scope in ("last", "all", "avg"):
        assert results.get_best_result("val/loss", "min", scope).config["name"] == scope
    assert results.get_dataframe("val/loss", "min")["val/loss"].tolist()[:3] == [2, 1, 3]
    with pytest.raises(RuntimeError, match="Did you mean 'note'"):
        results.get_best_result("notes", "min")
    with pytest.raises(ValueError, match="Say what is best"):
        results.get_best_result()


def test_a_trial_knows_its_context(sweep):
    def train(config):
        context = tune.get_context()
        return {
            "seen": [context.get_experiment_name(), context.get_trial_name(), os.getcwd()],
            "own": [context.get_trial_id(), context.get_trial_dir()],
            "resources": context.get_trial_resources().required_resources,
        }

    results = sweep(
        tune.with_resources(train, {"cpu": 2}),
        num_samples=2,
        trial_name_creator=lambda trial: "mine",
        trial_dirname_creator=lambda trial: "same",
    )
    assert len({result.path for result in results}) == 2
    for result in results:
        assert result.metrics["seen"] == ["sweep", "mine", result.path]
        assert result.metrics["own"] == [result.metrics["trial_id"], result.path]
        assert result.metrics["resources"] == {"CPU": 2}


def test_a_trainable_can_be_called_by_hand():
    assert tune.get_checkpoint() is None
    assert tune.report({"loss": 1}) is None
    assert tune.with_parameters(lambda config, k: config["x"] * k, k=2)({"x": 3}) == 6


def test_retention_keeps_the_best_and_the_latest(sweep):
    def train(config):
        for loss in (5, 1, float("nan"), 3, 9):
            report_with_state({"validation": {"loss": loss}}, loss)

    [result] = sweep(
        train,
        num_to_keep=2,
        checkpoint_score_attribute="validation/loss",
        checkpoint_score_order="min",
    )
    assert checkpoints(result) == [f"checkpoint_00000{number}" for number in (1, 3, 4)]
    assert [load_state(checkpoint) for checkpoint, _ in result.best_checkpoints] == [1, 3, 9]
    assert load_state(result.checkpoint) == 9
    assert load_state(result.get_best_checkpoint("validation/loss", "min")) == 1


def test_a_checkpoint_is_a_copy_even_of_the_trials_own_folder(sweep, tmp_path):
    def train(config):
        for step in range(2):
            Path("state.json").write_text(str(step))
            tune.report({}, checkpoint=tune.Checkpoint.from_directory("."))
            assert load_state() == step

    [result] = sweep(train)
    assert result.error is None
    assert [load_state(checkpoint) for checkpoint, _ in result.best_checkpoints] == [0, 1]
    assert not list(Path(result.checkpoint.path).glob("checkpoint_*"))
    result.checkpoint.update_metadata({"a": 1})
    copy = tune.Checkpoint(result.checkpoint.to_directory(tmp_path / "copy"))
    assert (load_state(copy), copy.get_metadata()) == (1, {"a": 1})


class Counter(tune.Trainable):
    def setup(self, config, stride=1):
        self.count, self.stride = 0, stride

    def step(self):
        if self.iteration == 3 and self.config.get("fails") and not os.path.exists("failed"):
            Path("failed").touch()
            raise RuntimeError("once")
        self.count += self.stride
        return {"count": self.count, "done": self.count >= 50}

    def save_checkpoint(self, checkpoint_dir):
        return {"count": self.count}

    def load_checkpoint(self, checkpoint):
        self.count = checkpoint["count"]

    def cleanup(self):
        if self.trial_resources:
            Path(self.logdir, "cleaned").touch()


def test_a_class_checkpoints_on_schedule_and_at_the_end_and_resumes(sweep):
    trainable = tune.with_resources(tune.with_parameters(Counter, stride=10), {"cpu": 2})
    [result] = sweep(trainable, {"fails": True}, checkpoint_frequency=2, max_failures=1)
    assert history(result, "count") == [10, 20, 30, 40, 50]
    assert history(result, "iterations_since_restore") == [1, 2, 1, 2, 3]
    assert [metrics["count"] for _, metrics in result.best_checkpoints] == [20, 40, 50]
    assert Path(result.path, "cleaned").exists()
    by_hand = Counter()
    by_hand.restore(result.checkpoint)
    assert by_hand.train().items() >= {"count": 51, "training_iteration": 6}.items()


def test_a_class_can_be_told_not_to_checkpoint_at_the_end(sweep):
    [result] = sweep(Counter, stop={"count": 2}, checkpoint_at_end=False)
    assert (result.metrics["count"], result.checkpoint) == (2, None)


def test_callbacks_hear_a_trials_story_in_order(sweep):
    heard = []
    hooks = [name for name in vars(tune.Callback) if name[:3] == "on_" and "step" not in name]
    methods = {hook: lambda self, hook=hook, **info: heard.append(hook[3:]) for hook in hooks}

    def train(config):
        if not tune.get_checkpoint():
            report_with_state({}, 0)
            raise RuntimeError

    sweep(train, callbacks=[type("Listener", (tune.Callback,), methods)()], max_failures=1)
    assert heard == [
        *("trial_start", "trial_result", "checkpoint", "trial_save", "trial_recover"),
        *("trial_start", "trial_restore", "trial_complete", "experiment_end"),
    ]


@pytest.mark.slow
def test_a_second_run_under_one_name_leaves_the_first_whole(sweep, folder, caplog):
    first = sweep(lambda config: 1)
    second = sweep(lambda config: 2)
    assert (history(first[0], "_metric"), history(second[0], "_metric")) == ([1], [2])
    assert len(list(folder.glob("journal-*.db"))) == 1
    assert "holds an earlier run" in caplog.text


def test_importing_the_api_loads_no_heavy_library(script):
    output = script("""
        from tuneyard.tune import Tuner, schedulers, search, stopper
        print(sorted({"numpy", "optuna", "pandas", "ray", "rich"} & set(sys.modules)))
    """).run()
    assert output == "[]\n"
