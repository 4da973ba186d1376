import json
import os
import random
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import (
    Crash,
    checkpoints,
    history,
    load_state,
    marked_processes,
    note,
    notes,
    report_with_state,
    wait_until,
)

from tuneyard import tune
from tuneyard.tune.error import StorageError
from tuneyard.tune.schedulers import ASHAScheduler
from tuneyard.tune.search import BasicVariantGenerator, Searcher

RESUMABLE = """
    def train(config):
        for step in range(load_state(default=0) + 1, STEPS + 1):
            note(HERE / "log", "ran", config["n"], step)
            report_with_state({"step": step}, step)
            note(HERE / "log", "acknowledged", config["n"], step)
    if tune.Tuner.can_restore(HERE / "results/sweep"):
        tuner = tune.Tuner.restore(HERE / "results/sweep", train)
    else:
        keep = tune.CheckpointConfig(num_to_keep=1)
        space = {"n": tune.grid_search(range(TRIALS))}
        tuner = tune.Tuner(train, param_space=space, run_config=config(checkpoint_config=keep))
    tuner.fit()
"""


def train(config):
    """Has the name that the scripts' trainable has, which is all that a restore checks."""
    for step in range(load_state(default=0) + 1, 4):
        report_with_state({"step": step}, step)


def stored(folder):
    return tune.Tuner.restore(folder, train).get_results()


@pytest.mark.slow
def test_kill_9_at_random_moments_loses_and_doubles_nothing(script, tmp_path, folder):
    trials, steps, kills = 12, 60, 12
    program = script(f"    TRIALS, STEPS = {trials}, {steps}" + RESUMABLE)
    rng, log = random.Random(0), tmp_path / "log"
    for _ in range(kills):
        enough = len(notes(log)) + rng.randrange(1, 50)
        with program.start() as driver:
            wait_until(lambda: len(notes(log)) >= enough or driver.poll() is not None)  # noqa: B023
            driver.kill()
        wait_until(lambda: not marked_processes(tmp_path), timeout=5)
        safe = {r.config["n"]: r.metrics.get("step", 0) for r in stored(folder)}
        assert all(safe[int(n)] >= int(step) for what, n, step in notes(log) if what != "ran")
        note(log, "ran", -1, -1)
    program.run()

    results = stored(folder)
    assert [result.config["n"] for result in results] == list(range(trials))
    for result in results:
        assert history(result, "step") == history(result, "training_iteration")
        assert history(result, "step") == list(range(1, steps + 1))
        assert len(Path(result.path, "progress.csv").read_text().splitlines()) == steps + 1
        assert len(checkpoints(result)) == 1
    assert not list(folder.glob("**/.staging-*"))
    assert len([path for path in folder.iterdir() if path.is_dir()]) == trials
    run, repeats, seen = 0, set(), set()
    for what, n, step in notes(log):
        run += n == "-1"
        if what == "ran" and n != "-1":
            assert ("acknowledged", n, step) not in seen
            if (what, n, step) in seen:
                assert (run, n) not in repeats
                repeats.add((run, n))
        seen.add((what, n, step))


@pytest.mark.slow
@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_a_signal_saves_stops_and_says_how_to_go_on(script, tmp_path, folder, how, status):
    program = script("""
        def train(config):
            note(HERE / "log", config["n"], load_state(default="fresh"))
            while not (HERE / "go").exists():
                if tuneyard.should_checkpoint():
                    report_with_state({}, "saved")
                time.sleep(0.01)
        if sys.argv[1:]:
            tune.Tuner.restore(sys.argv[1], train).fit()
        else:
            space = {"n": tune.grid_search(range(4))}
            tune.Tuner(train, param_space=space, run_config=config()).fit()
    """)
    with program.start() as driver:
        wait_until(lambda: len(notes(tmp_path / "log")) == 2)
        os.killpg(driver.pid, how)
        output = driver.communicate()[0]
    assert driver.returncode == status
    assert f"To go on: tuneyard continue {folder}" in output
    assert "Traceback" not in output
    (tmp_path / "go").touch()
    program.run(folder)
    starts = [" ".join(words) for words in sorted(notes(tmp_path / "log"))]
    assert starts == ["0 fresh", "0 saved", "1 fresh", "1 saved", "2 fresh", "3 fresh"]
    assert stored(folder).num_terminated == 4


def test_a_handler_of_the_users_is_left_alone(script):
    output = script("""
        signal.signal(signal.SIGTERM, lambda *_: print("mine"))
        driver = os.getpid()
        def train(config):
            os.kill(driver, signal.SIGTERM)
        tuner = tune.Tuner(train, run_config=config(verbose=0))
        print(tuner.fit().num_terminated, signal.getsignal(signal.SIGINT).__name__)
    """).run()
    assert output == "mine\n1 default_int_handler\n"


@pytest.mark.slow
def test_restore_brings_back_the_searcher_and_the_scheduler(sweep, folder, tmp_path):
    def climb(config):
        for step in range(load_state(default=0) + 1, 10):
            report_with_state({"score": config["x"] * step}, step)

    def run(**options):
        return sweep(
            climb,
            {"x": tune.uniform(0, 1)},
            search_alg=BasicVariantGenerator(random_state=3, max_concurrent=1),
            scheduler=ASHAScheduler(metric="score", mode="max", max_t=8, reduction_factor=2),
            num_samples=12,
            **options,
        )

    expected = [history(result, "score") for result in run(name="whole")]
    assert len({len(curve) for curve in expected}) > 1
    with pytest.raises(ConnectionAbortedError):
        run(callbacks=[Crash(tmp_path / "crashed", sum(map(len, expected[:6])))])
    restored = tune.Tuner.restore(folder, climb).fit()
    assert [history(result, "score") for result in restored] == expected


class ByAttributes(Searcher):
    made = 0

    def suggest(self, trial_id):
        self.made += 1
        return {"n": self.made}


class ByFile(ByAttributes):
    def save(self, checkpoint_path):
        Path(checkpoint_path).write_text(str(self.made))

    def restore(self, checkpoint_path):
        self.made = int(Path(checkpoint_path).read_text())


class Tally(tune.Callback):
    def __init__(self, path):
        self.path, self.count = path, 0

    def on_trial_result(self, **info):
        self.count += 1

    def on_experiment_end(self, **info):
        self.path.write_text(str(self.count))

    def get_state(self):
        return self.count

    def set_state(self, state):
        self.count = state


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ByAttributes, ByFile])
def test_a_users_searcher_and_callback_come_back(sweep, folder, tmp_path, kind):
    callbacks = [Tally(tmp_path / "count"), Crash(tmp_path / "crashed", 7)]
    with pytest.raises(ConnectionAbortedError):
        sweep(train, search_alg=kind(), num_samples=6, callbacks=callbacks)
    results = tune.Tuner.restore(folder, train).fit()
    assert [result.config["n"] for result in results] == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "count").read_text() == "18"


def test_steps_run_again_replace_the_old_ones_which_are_kept_aside(sweep):
    def flaky(config):
        again = os.path.exists("tried")
        Path("tried").touch()
        for step in range(2 if again else 3):
            tune.report({"mark": f"{step}{'b' if again else 'a'}"})
        assert again

    [result] = sweep(flaky, max_failures=1)
    assert history(result, "mark") == ["0b", "1b"]
    aside = Path(result.path, "superseded.json").read_text().splitlines()
    assert [json.loads(line)["mark"] for line in aside] == ["0a", "1a", "2a"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "since"),
    [({}, [1]), ({"resume_errored": True}, [1, 1, 2]), ({"restart_errored": True}, [1, 2, 3])],
)
def test_what_a_restore_does_with_a_failed_trial(sweep, folder, tmp_path, option, since):
    def fragile(config):
        for step in range(load_state(default=0) + 1, 4):
            report_with_state({}, step)
            assert (tmp_path / "fixed").exists()

    sweep(fragile)
    (tmp_path / "fixed").touch()
    [result] = tune.Tuner.restore(folder, fragile, **option).fit()
    assert history(result, "iterations_since_restore") == since
    assert isinstance(result.error, AssertionError) == (not option)


def test_unfinished_trials_can_be_left_as_they_are(sweep, folder, tmp_path):
    with pytest.raises(ConnectionAbortedError):
        sweep(train, num_samples=2, max_concurrent_trials=1, callbacks=[Crash(tmp_path / "c", 1)])
    results = tune.Tuner.restore(folder, train, resume_unfinished=False).fit()
    assert [history(result, "step") for result in results] == [[1], [1, 2, 3]]


def test_a_moved_experiment_goes_on_from_the_checkpoints_that_are_left(sweep, folder, tmp_path):
    with pytest.raises(ConnectionAbortedError):
        sweep(train, callbacks=[Crash(tmp_path / "crashed", 2)])
    moved = folder.rename(tmp_path / "odd name?#%")
    for checkpoint in moved.glob("*/checkpoint_00000[12]"):
        shutil.rmtree(checkpoint)
    [result] = tune.Tuner.restore(moved, train).fit()
    assert history(result, "iterations_since_restore") == [1, 1, 2]
    assert Path(result.checkpoint.path).is_relative_to(moved)


def test_restore_refuses_what_does_not_match(sweep, folder, tmp_path):
    assert not tune.Tuner.can_restore(folder)
    with pytest.raises(tune.TuneError, match="holds no experiment"):
        tune.Tuner.restore(folder, train)
    sweep(train, {"x": tune.uniform(0, 1)})
    with pytest.raises(ValueError, match="was run with train"):
        tune.Tuner.restore(folder, lambda config: 0)
    with pytest.raises(ValueError, match="differs from the stored one"):
        tune.Tuner.restore(folder, train, param_space={"y": tune.uniform(0, 1)})


@pytest.mark.slow
def test_a_second_driver_is_refused_by_name_while_readers_are_not(script, folder, tmp_path):
    program = script("""
        def train(config):
            while not (HERE / "go").exists():
                tune.report({})
                (HERE / "reporting").touch()
        print(tune.Tuner(train, run_config=config(verbose=0)).fit().num_terminated)
    """)
    with program.start() as driver:
        wait_until((tmp_path / "reporting").exists)
        with pytest.raises(StorageError, match=f"being run by process {driver.pid} on"):
            tune.Tuner.restore(folder, train).fit()
        seen = [stored(folder)[0].metrics["training_iteration"] for _ in range(20)]
        (tmp_path / "go").touch()
        assert driver.communicate()[0] == "1\n"
    assert seen == sorted(seen)


@pytest.mark.slow
@pytest.mark.extended
def test_32_runs_can_start_at_once_in_one_storage_path(sweep):
    with ThreadPoolExecutor(32) as pool:
        grids = list(pool.map(lambda n: sweep(lambda config: n, name=None), range(32)))
    assert [grid[0].metrics["_metric"] for grid in grids] == list(range(32))
    assert len({grid.experiment_path for grid in grids}) == 32


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"not a database" * 1000,
        lambda data: data[:8192] + b"\xff" * (len(data) - 8192),
    ],
)
def test_a_damaged_journal_is_left_alone_and_its_spare_goes_on(sweep, folder, tmp_path, damage):
    with pytest.raises(ConnectionAbortedError):
        sweep(train, callbacks=[Crash(tmp_path / "crashed", 2)])
    journal = folder / "journal.db"
    journal.write_bytes(broken := damage(journal.read_bytes()))
    with pytest.raises(StorageError, match=r"is damaged.*copy journal\.db\.spare"):
        tune.Tuner.restore(folder, train)
    assert journal.read_bytes() == broken
    shutil.copy(folder / "journal.db.spare", journal)
    assert history(tune.Tuner.restore(folder, train).fit()[0], "step") == [1, 2, 3]


def test_a_journal_of_a_later_format_is_refused(sweep, folder):
    sweep(train)
    with closing(sqlite3.connect(folder / "journal.db")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match="Upgrade tuneyard"):
        tune.Tuner.restore(folder, train)


@pytest.mark.slow
@pytest.mark.parametrize("filled_by", ["checkpoints", "results"])
def test_a_full_disk_stops_the_run_and_a_restore_finishes_it(script, small_disk, filled_by):
    output = script("""
        ballast = HERE / "results/ballast"
        def train(config):
            for step in range(load_state(default=0) + 1, 13):
                if step == 6 and not (HERE / "filled").exists():
                    (HERE / "filled").touch()
                    subprocess.run(f"cat /dev/zero > {ballast}", shell=True)
                if sys.argv[1] == "results" and step >= 6:
                    tune.report({"step": step, "text": "x" * 10_000})
                else:
                    report_with_state({"step": step}, step, padding=100_000)
        try:
            tune.Tuner(train, run_config=config(verbose=0)).fit()
        except tune.TuneError as error:
            print(error)
        tuner = tune.Tuner.restore(HERE / "results/sweep", train)
        print("kept", tuner.get_results()[0].metrics["step"])
        ballast.unlink()
        [result] = tune.Tuner.restore(HERE / "results/sweep", train).fit()
        print(history(result, "step") == list(range(1, 13)), result.error)
    """).run(filled_by, under=small_disk)
    assert "No space left" in output or "disk is full" in output
    assert output.endswith("Tuner.restore().\nkept 5\nTrue None\n")


def test_checkpoints_are_staged_on_the_storage_volume(script, small_disk, tmp_path):
    output = script("""
        os.environ["TMPDIR"] = str(HERE / "results")
        class Large(tune.Trainable):
            def step(self):
                return {}
            def save_checkpoint(self, folder):
                Path(folder, "weights").write_bytes(bytes(6_000_000))
        keep = tune.CheckpointConfig(num_to_keep=1, checkpoint_frequency=1)
        running = tune.RunConfig("sweep", HERE / "large", checkpoint_config=keep, verbose=0)
        running.stop = {"training_iteration": 3}
        print(checkpoints(tune.Tuner(Large, run_config=running).fit()[0]))
    """).run(under=small_disk)
    assert output == "['checkpoint_000002']\n"


def test_what_a_callback_adds_to_a_result_is_kept(sweep, folder):
    class Adds(tune.Callback):
        def on_trial_result(self, result, **info):
            result["double"] = 2 * result["loss"]

    def train(config):
        return {"loss": 3}

    sweep(train, callbacks=[Adds()])
    assert tune.Tuner.restore(folder, train).get_results()[0].metrics["double"] == 6


def test_a_trial_may_delete_its_own_folder(sweep):
    def train(config):
        tune.report({"loss": 1})
        shutil.rmtree(os.getcwd(), ignore_errors=True)
        tune.report({"loss": 2})

    assert history(sweep(train)[0], "loss") == [1, 2]


def test_a_trials_own_files_do_not_clash_with_ours(sweep):
    def train(config):
        os.mkdir("checkpoint_000000")
        report_with_state({"loss": 1}, "state")
        with open("result.json", "w") as file:
            file.write("mine")

    (result,) = sweep(train)
    assert load_state(result.checkpoint) == "state"
    assert history(result, "loss") == [1]
    assert Path(result.path, "own_result.json").read_text() == "mine"


@pytest.mark.slow
def test_a_term_to_the_whole_job_during_a_slow_callback_fails_no_trial(script, folder, tmp_path):
    program = script("""
        import psutil

        def train(config):
            note(HERE / "pids", os.getpid())
            wait_until(lambda: len(notes(HERE / "pids")) == 2)
            tune.report({})
            time.sleep(600)

        class Terminates(tune.Callback):
            def on_trial_result(self, **info):
                for pid in (os.getpid(), *(int(pid) for (pid,) in notes(HERE / "pids"))):
                    if psutil.pid_exists(pid):
                        os.kill(pid, signal.SIGTERM)
                time.sleep(2)  # Longer than the agent holds back such an exit.

        running = config(callbacks=[Terminates()])
        tune.Tuner(train, tune_config=tune.TuneConfig(num_samples=2), run_config=running).fit()
    """)
    with program.start() as process:
        output = process.communicate()[0]
    assert process.returncode == 128 + signal.SIGTERM, output
    assert [trial.status for trial in tune.ExperimentAnalysis(folder).trials] == ["PENDING"] * 2


@pytest.mark.parametrize(
    ("options", "is_warned"), [("rw,localflock", True), ("rw,local_lock=none", False)]
)
def test_a_driver_is_warned_if_the_mount_would_hide_another_machines_lock(
    sweep, folder, monkeypatch, caplog, options, is_warned
):
    mounts = [
        SimpleNamespace(mountpoint="/", opts="nolock"),
        SimpleNamespace(mountpoint=str(folder.parent), opts=options),
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    sweep(lambda config: 0)
    sweep(lambda config: 0)
    assert "locks" not in caplog.text
    (folder / "driver.lock").write_text("process 1 on another-node")
    sweep(lambda config: 0)
    assert ("Its last driver was process 1 on another-node" in caplog.text) == is_warned
