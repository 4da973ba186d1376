"""`reuse_actors`: which trials share a process, and what they share with it."""

import atexit
import os
import subprocess
import threading
from pathlib import Path

import numpy
import pytest
from support import history, note, notes, wait_until

import tuneyard
from tuneyard import tune
from tuneyard.agent import idle
from tuneyard.system.processes import is_running
from tuneyard.tune.schedulers import ASHAScheduler, PopulationBasedTraining

IN_TURN = {"reuse_actors": True, "max_concurrent_trials": 1}
CALLS = []


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(idle, "_PATIENCE", 60)


def processes(results):
    """Each trial's process, numbered in the order of their first use."""
    pids = [result.metrics["pid"] for result in results]
    return [list(dict.fromkeys(pids)).index(pid) for pid in pids]


def test_trials_share_globals_but_not_parameters_folders_logs_or_counts(sweep, tmp_path):
    def train(config, data, weights):
        CALLS.append(config["n"])
        data.append(config["n"])
        weights += 1
        atexit.register(note, tmp_path / "exits", config["n"])
        print("trial", config["n"], end="")
        Path("mine").write_text(tune.get_context().get_trial_id())
        assert tune.get_checkpoint() is None
        tune.report({"calls": len(CALLS), "data": data, "weight": weights[0]})

    given = tune.with_parameters(train, data=[], weights=numpy.zeros(100_000))
    space = {"n": tune.grid_search(range(3))}
    results = sweep(tune.with_resources(given, {"cpu": 1}), space, **IN_TURN)
    assert processes(results) == [0, 0, 0]
    for n, result in enumerate(results):
        keys = "calls", "data", "weight", "training_iteration"
        assert [result.metrics[key] for key in keys] == [n + 1, [n], 1, 1]
        assert Path(result.path, "output.log").read_text() == f"trial {n}"
        assert Path(result.path, "mine").read_text() == result.metrics["trial_id"]
    assert notes(tmp_path / "exits") == [["2"], ["1"], ["0"]]


def test_a_process_is_not_reused_after_a_failure_or_with_something_left_running(sweep):
    def train(config):
        child = subprocess.Popen(["sleep", "600"]).pid if config["does"] == "child" else 0
        tune.report({"child": child})
        if config["does"] == "thread":
            threading.Thread(target=threading.main_thread().join).start()
        if config["does"] == "daemon":
            threading.Thread(target=report_and_stay, daemon=True).start()
            wait_until(lambda: CALLS)
        assert config["does"] != "fail"

    def report_and_stay():
        tune.report({})
        CALLS.append("reported")
        threading.Event().wait()

    space = {"does": tune.grid_search(["", "fail", "", "child", "", "thread", "daemon", ""])}
    results = sweep(train, space, **IN_TURN)
    assert processes(results) == [0, 0, 1, 1, 2, 2, 3, 4]
    assert len(results.errors) == 1
    assert not is_running(results[3].metrics["child"])


def test_a_thread_of_an_earlier_trial_cannot_report_for_a_later_one(sweep):
    def train(config):
        CALLS.append(config["n"])
        if config["n"] == 0:
            threading.Thread(target=report_late, daemon=True).start()
        else:
            wait_until(lambda: len(CALLS) == 3)
        return {"n": config["n"], "error": CALLS[-1]}

    def report_late():
        wait_until(lambda: len(CALLS) == 2)
        try:
            tune.report({"n": "late"})
        except RuntimeError as error:
            CALLS.append(str(error))

    results = sweep(train, {"n": tune.grid_search([0, 1])}, **IN_TURN)
    assert [history(result, "n") for result in results] == [[0], [1]]
    assert "a trial that has ended" in results[1].metrics["error"]


def test_each_trial_starts_in_the_launch_directory_if_that_is_asked_for(sweep):
    def train(config):
        tune.report({"cwd": os.getcwd()})
        os.chdir("/")

    results = sweep(train, num_samples=2, chdir_to_trial_dir=False, **IN_TURN)
    assert processes(results) == [0, 0]
    assert {result.metrics["cwd"] for result in results} == {os.getcwd()}


def test_only_an_equal_share_reuses_it_and_others_wait_until_its_card_is_free(sweep, gpus):
    gpus(1)

    def train(config):
        import fake_gpu, fake_libcuda, torch  # noqa: E401, F401, I001

        others = set(fake_gpu.holdings()) - {os.getpid()}
        torch.cuda.use(10**9)
        return {"others": len(others)}

    trainable = tune.with_resources(train, lambda config: {"gpu": config["gpu"]})
    results = sweep(trainable, {"gpu": tune.grid_search([1, 1, 0.5, 0.5])}, **IN_TURN)
    assert processes(results) == [0, 0, 1, 1]
    assert [result.metrics["others"] for result in results] == [0] * 4


def test_trials_that_are_stopped_early_hand_their_process_on(sweep, tmp_path):
    def train(config):
        try:
            while True:
                tune.report({"loss": config["x"]})
        finally:
            note(tmp_path / "ends", config["x"])

    scheduler = ASHAScheduler(metric="loss", mode="min", max_t=4)
    results = sweep(train, {"x": tune.grid_search([1, 2, 0])}, scheduler=scheduler, **IN_TURN)
    assert processes(results) == [0, 0, 0]
    assert [len(history(result, "loss")) for result in results] == [4, 1, 4]
    assert notes(tmp_path / "ends") == [["1"], ["2"], ["0"]]


def test_an_idle_process_does_not_wait_long(sweep, monkeypatch):
    monkeypatch.setattr(idle, "_PATIENCE", 0)

    class Slow(tune.Callback):
        def on_trial_complete(self, trial, **info):
            wait_until(lambda: not is_running(trial.last_result["pid"]))

    assert processes(sweep(lambda config: 1, num_samples=2, callbacks=[Slow()], **IN_TURN)) == [
        0,
        1,
    ]


class Counter(tune.Trainable):
    def setup(self, config):
        self.total = 0
        note(config["log"], "setup", config["rate"])

    def step(self):
        self.total += self.config["rate"]
        assert self.config["rate"] >= 0
        return {"score": self.total, "id": self.trial_id, "done": self.iteration >= 5}

    def save_checkpoint(self, checkpoint_dir):
        return {"total": self.total}

    def load_checkpoint(self, checkpoint):
        self.total = checkpoint["total"]

    def cleanup(self):
        note(self.config["log"], "cleanup", self.config["rate"])


class Resetting(Counter):
    def reset_config(self, new_config):
        self.total = 0
        note(new_config["log"], "reset", new_config["rate"])
        return new_config["rate"] != 3


@pytest.mark.parametrize(
    ("kind", "calls"),
    [
        (Counter, "setup 1 cleanup 1 setup 2 cleanup 2 setup 3 cleanup 3 setup -1 cleanup -1"),
        (Resetting, "setup 1 reset 2 reset 3 cleanup 2 setup 3 reset -1 cleanup -1"),
    ],
)
def test_a_class_is_reset_if_it_can_be_and_is_always_cleaned_up(sweep, tmp_path, kind, calls):
    space = {"rate": tune.grid_search([1, 2, 3, -1, 4]), "log": str(tmp_path / "log")}
    results = [result for result in sweep(kind, space, **IN_TURN) if not result.error]
    assert (tmp_path / "log").read_text().split() == f"{calls} setup 4 cleanup 4".split()
    assert processes(results) == [0, 0, 0, 1]
    for result in results:
        assert history(result, "score") == [n * result.config["rate"] for n in range(1, 7)]
        assert result.metrics["id"] == result.metrics["trial_id"]


def test_a_late_cleanup_belongs_to_its_own_trial_and_fails_no_other(sweep, caplog):
    class Declines(tune.Trainable):
        def step(self):
            CALLS.append(self.trial_id)
            return {"calls": len(CALLS), "done": True}

        def reset_config(self, new_config):
            pass

        def cleanup(self):
            Path(self.logdir, "model").write_text(f"{self.config['n']} {Path.cwd()}")
            raise ValueError("no room")

    results = sweep(Declines, {"n": tune.grid_search([0, 1])}, **IN_TURN)
    assert not results.errors
    for n, result in enumerate(results):
        assert Path(result.path, "model").read_text() == f"{n} {result.path}"
        assert result.metrics["calls"] == n + 1
    for warning in ("did not return True", "cleanup() raised ValueError", "last cleanup"):
        assert warning in caplog.text


@pytest.mark.parametrize("reset", [lambda: False, lambda: 1 / 0], ids=["declines", "fails"])
def test_a_cleanup_after_a_reset_has_its_own_config_and_log(sweep, reset):
    class Model(tune.Trainable):
        def step(self):
            print("step", self.config["n"])
            return {"done": True}

        def reset_config(self, new_config):
            return reset()

        def cleanup(self):
            print("cleanup", self.config["n"], end="")

    first, second = sweep(Model, {"n": tune.grid_search([0, 1])}, **IN_TURN)
    assert Path(first.path, "output.log").read_text() == "step 0\ncleanup 0"
    assert "cleanup 0" not in Path(second.path, "output.log").read_text()


def test_each_setup_gets_fresh_parameters(sweep):
    class Appends(tune.Trainable):
        def setup(self, config, data):
            data.append(0)
            self.data = data

        def step(self):
            return {"data": self.data, "done": True}

    given = tune.with_resources(tune.with_parameters(Appends, data=[]), {"cpu": 1})
    assert [each.metrics["data"] for each in sweep(given, num_samples=2, **IN_TURN)] == [[0]] * 2


def test_pbt_moves_its_population_through_one_instance(sweep, tmp_path):
    tuneyard.init(num_cpus=1)
    scheduler = PopulationBasedTraining(
        "training_iteration", "score", "max", 2, custom_explore_fn=lambda config: config
    )
    space = {"rate": tune.grid_search([1, 2, 4, 5]), "log": str(tmp_path / "log")}
    results = sweep(Resetting, space, scheduler=scheduler, paused_memory=0, reuse_actors=True)
    assert [call for call, _ in notes(tmp_path / "log") if call != "reset"] == ["setup", "cleanup"]
    assert history(results[3], "score") == [5, 10, 15, 20, 25, 30]
    assert results[0].config["rate"] > 1
