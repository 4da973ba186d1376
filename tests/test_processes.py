"""A trial is a fresh program, and nothing of it is left afterwards."""

import contextlib
import ctypes
import gzip
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import fake_gpu
import numpy as np
import psutil
import pytest
from msgspec.structs import replace
from support import history, marked_processes, note, notes, wait_until

import tuneyard
from tuneyard import tune
from tuneyard.agent import logs
from tuneyard.agent.agent import Agent
from tuneyard.agent.messages import ToProcess
from tuneyard.system.processes import is_running


@pytest.mark.slow
def test_trials_share_no_state_and_no_random_numbers(sweep):
    import random

    import torch

    calls = []

    def train(config):
        calls.append(1)
        return {"calls": len(calls), "draws": [random.random(), np.random.rand(), torch.rand(1)]}

    results = sweep(train, num_samples=4)
    assert [result.metrics["calls"] for result in results] == [1] * 4
    assert len({draw for result in results for draw in result.metrics["draws"]}) == 12


def test_the_users_own_modules_run_afresh_in_each_trial(script, tmp_path):
    (tmp_path / "helper.py").write_text(
        "import os, numpy\nnumpy.random.seed(0)\nPID = os.getpid()\n"
        "def draw(): return numpy.random.rand()\n"
    )
    output = script("""
        import helper
        os.environ["SET_BY_SCRIPT"] = "yes"
        def train(config):
            seen = (helper.PID == os.getpid(), sys.argv[1], os.environ["SET_BY_SCRIPT"])
            return {"seen": (*seen, round(helper.draw(), 4))}
        tuning = tune.TuneConfig(num_samples=5)
        results = tune.Tuner(train, tune_config=tuning, run_config=config(verbose=0)).fit()
        print({tuple(result.metrics["seen"]) for result in results})
    """).run("--flag")
    assert output == "{(True, '--flag', 'yes', 0.5488)}\n"


@pytest.mark.slow
def test_a_trial_may_pickle_and_pool_what_its_script_defines(script):
    output = script("""
        import multiprocessing, pickle
        class Net:
            pass
        def square(x):
            return x * x
        def train(config):
            with multiprocessing.get_context(config["method"]).Pool(1) as pool:
                squares = pool.map(square, [2, 3])
            return {"fine": squares == [4, 9] and type(pickle.loads(pickle.dumps(Net()))) is Net}
        if __name__ == "__main__":
            space = {"method": tune.grid_search(["fork", "spawn", "forkserver"])}
            results = tune.Tuner(train, param_space=space, run_config=config(verbose=0)).fit()
            print([result.metrics.get("fine") for result in results])
    """).run()
    assert output == "[True, True, True]\n"


@pytest.mark.slow
def test_spawning_from_a_script_with_no_guard_starts_no_second_sweep(script, folder):
    script("""
        import multiprocessing
        def train(config):
            child = multiprocessing.get_context("spawn").Process(target=print)
            child.start()
            child.join()
        tune.Tuner(train, run_config=config()).fit()
    """).run()
    [log] = folder.glob("*/output.log")
    assert 'if __name__ == "__main__"' in log.read_text()


def test_a_trial_ends_as_a_program_does(sweep):
    def train(config):
        import atexit

        sys.kept = [open("plain", "w"), gzip.open("packed", "wt")]  # noqa: SIM115
        for file in sys.kept:
            file.write("unflushed")
        atexit.register(Path("at_exit").touch)
        main = threading.main_thread()
        threading.Thread(target=lambda: (main.join(), Path("thread").touch())).start()
        signal.signal(signal.SIGUSR1, lambda *_: tune.report({"signalled": True}))
        signal.raise_signal(signal.SIGUSR1)
        print("out")
        print("err", file=sys.stderr)
        subprocess.run(["echo", "child"], check=True)
        ctypes.CDLL(None).puts(b"from C")

    [result] = sweep(train)
    files = Path(result.path)
    assert result.metrics["signalled"]
    assert (files / "plain").read_bytes() == b"unflushed"
    assert gzip.decompress((files / "packed").read_bytes()) == b"unflushed"
    assert {"at_exit", "thread"} <= set(os.listdir(files))
    assert (files / "output.log").read_text() == "out\nerr\nchild\nfrom C\n"


@pytest.mark.slow
def test_a_driver_that_has_computed_in_parallel_can_still_tune(sweep):
    import torch

    torch.ones(1000, 1000).exp().sum()
    trainable = tune.with_resources(lambda config: torch.ones(1000, 1000).relu().sum(), {"cpu": 2})
    assert [result.metrics["_metric"] for result in sweep(trainable, num_samples=2)] == [1e6] * 2


@pytest.mark.slow
def test_a_huge_closure_is_written_once_and_is_private_to_each_trial(sweep, folder):
    data = np.zeros(200_000_000, dtype=np.uint8)

    def train(config):
        data[0] += 1
        stored = sum(path.stat().st_size for path in folder.glob(".trainable-*"))
        return {"first": data[0], "copies": stored / data.size}

    results = sweep(train, num_samples=20)
    assert {(r.metrics["first"], round(r.metrics["copies"])) for r in results} == {(1, 1)}
    assert sum(path.stat().st_size for path in folder.rglob("*")) < data.size / 10


@pytest.mark.slow
def test_a_file_of_the_launch_directory_is_explained(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.csv").write_text("7")
    for read in (
        lambda config: int(Path("data.csv").read_text()),
        lambda c: np.loadtxt("data.csv"),
    ):
        error = Path(sweep(read)[0].path, "error.txt").read_text()
        assert "'data.csv' is in the launch directory" in error
        assert "chdir_to_trial_dir=False" in error
        assert sweep(read, chdir_to_trial_dir=False)[0].metrics["_metric"] == 7


def test_output_is_bounded_and_stored_once(sweep, capfd):
    def train(config):
        for _ in range(35):
            print("x" * 1_000_000)

    [result] = sweep(train)
    sizes = [path.stat().st_size for path in Path(result.path).glob("output.log*")]
    assert 0 < sum(sizes) <= 2 * logs.MAX_SIZE
    assert capfd.readouterr() == ("", "")


def test_log_to_file_splits_the_streams(sweep):
    [result] = sweep(lambda config: print("a") or print("b", file=sys.stderr), log_to_file=True)
    assert [Path(result.path, name).read_text() for name in ("stdout", "stderr")] == ["a\n", "b\n"]


@pytest.mark.parametrize(
    ("end", "says"),
    [
        (lambda: {}["key"], "KeyError"),
        (lambda: ctypes.string_at(0), "SIGSEGV"),
        (lambda: os.killpg(0, signal.SIGKILL), "SIGKILL"),
        (lambda: os._exit(3), "status 3"),
        (lambda: sys.exit("bad flag"), "SystemExit: bad flag"),
    ],
)
def test_a_trial_fails_alone_with_its_own_cause_and_is_retried(sweep, tmp_path, end, says):
    def train(config):
        if config["bad"]:
            note(tmp_path / "attempts", "one")
            end()
        wait_until(lambda: len(notes(tmp_path / "attempts")) == 3)
        return 1

    good, bad = sweep(train, {"bad": tune.grid_search([False, True])}, max_failures=2)
    assert (good.error, good.metrics["_metric"]) == (None, 1)
    assert says in repr(bad.error)
    report = Path(bad.path, "error.txt").read_text()
    assert "Failure 3 of" in report
    assert "Failure 4 of" not in report
    assert says not in ("KeyError", "SIGSEGV") or "in train" in report


def test_a_crash_shows_the_line_and_the_last_output_however_long_its_dump(sweep):
    def crash(depth):
        return crash(depth - 1) if depth else ctypes.string_at(0)

    def train(config):
        print("early " * 20_000, "the last batch", flush=True)
        crash(80)

    [result] = sweep(train)
    report = Path(result.path, "error.txt").read_text()
    assert "the last batch" in report
    assert "in string_at" in report
    assert report.count("early") < 1000


def test_fail_fast_starts_nothing_more(sweep):
    options = {"num_samples": 5, "max_concurrent_trials": 1}
    assert len(sweep(lambda config: 1 / 0, fail_fast=True, **options)) == 1
    with pytest.raises(ZeroDivisionError):
        sweep(lambda config: 1 / 0, fail_fast="raise", **options)


def test_an_early_stop_unwinds_the_trial_even_if_it_swallows_exceptions(sweep):
    def train(config):
        while True:
            with contextlib.suppress(BaseException):
                try:
                    tune.report({})
                finally:
                    note("unwound", "once")

    [result] = sweep(train, stop={"training_iteration": 2})
    assert (history(result, "training_iteration"), result.error) == ([1, 2], None)
    assert len(notes(Path(result.path, "unwound"))) == 2


@pytest.mark.parametrize("ending", ["return", "stop", "raise", "kill"])
@pytest.mark.slow
def test_no_descendant_is_alive_when_the_next_trial_starts(sweep, tmp_path, ending):
    def train(config):
        earlier = [int(pid) for (pid,) in notes(tmp_path / "daemons")]
        tune.report({"alive": sum(map(is_running, earlier))})
        daemon = f"setsid sh -c 'echo $$ >> {tmp_path}/daemons; exec sleep 1000' &"
        subprocess.run(daemon, shell=True, check=True)
        wait_until(lambda: len(notes(tmp_path / "daemons")) > len(earlier))
        if ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        assert ending != "raise"
        tune.report({"done": ending == "stop"})

    results = sweep(train, num_samples=10, max_concurrent_trials=1)
    assert [history(result, "alive")[0] for result in results] == [0] * 10


def test_a_daemon_lives_as_long_as_its_own_trial(sweep, tmp_path):
    def train(config):
        if config["n"]:
            wait_until((tmp_path / "started").exists)
            return note(tmp_path / "others", "ran")
        pid = int(subprocess.check_output("setsid sleep 1000 >/dev/null & echo $!", shell=True))
        (tmp_path / "started").touch()
        wait_until(lambda: len(notes(tmp_path / "others")) == 2)
        return {"alive": psutil.Process(pid).status() != psutil.STATUS_ZOMBIE}

    assert sweep(train, {"n": tune.grid_search(range(3))})[0].metrics["alive"]


def test_a_thread_that_never_ends_does_not_hold_the_sweep(sweep, monkeypatch):
    monkeypatch.setattr("tuneyard.agent.agent.EXIT_GRACE", 0.1)
    results = sweep(lambda config: threading.Thread(target=time.sleep, args=[1000]).start())
    assert results.num_terminated == 1


def test_the_death_of_a_template_costs_its_trials_one_attempt(sweep, tmp_path):
    def train(config):
        if not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            subprocess.Popen(["setsid", "sleep", "1000"])
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1000)

    [result] = sweep(train, max_failures=1)
    assert result.error is None
    assert "template" in Path(result.path, "error.txt").read_text()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_no_loader_worker_survives_the_driver(script, tmp_path, how):
    driver = script("""
        from torch.utils.data import DataLoader
        def train(config):
            for batch in DataLoader(range(100), num_workers=2):
                subprocess.Popen(["setsid", "sleep", "1000"])
                note(HERE / "asleep", "now")
                time.sleep(1000)
        tune.Tuner(train, tune_config=tune.TuneConfig(num_samples=2), run_config=config()).fit()
    """).start()
    with driver:
        wait_until(lambda: len(notes(tmp_path / "asleep")) == 2)
        assert len(marked_processes(tmp_path)) >= 9
        os.killpg(driver.pid, how)
        driver.communicate()
    wait_until(lambda: not marked_processes(tmp_path), timeout=5)


BLOCKING_IMPORT = """
    import ctypes, os, pathlib
    if {condition}:
        pathlib.Path({flag!r}).touch()
        ctypes.PyDLL(None).sleep(1000)  # It holds the GIL, so no handler or thread can run.
"""
IN_TEMPLATE = "os.getsid(0) == os.getppid()"


class StopOnceExists(tune.Stopper):
    """Stops the experiment as soon as a file exists."""

    def __init__(self, flag):
        self.flag = flag

    def stop_all(self):
        return self.flag.exists()


@pytest.fixture
def short_grace(monkeypatch):
    """Shortens every grace period that the driver gives to a process which is to exit."""
    handle = Agent.handle

    def handle_impatiently(agent, message):
        if isinstance(message, ToProcess) and message.kill_after:
            message = replace(message, kill_after=0.2)
        handle(agent, message)

    monkeypatch.setattr(Agent, "handle", handle_impatiently)


@pytest.mark.parametrize("importer", ["trial", "worker", "service"])
def test_a_process_in_a_slow_import_can_be_stopped(sweep, library, tmp_path, short_grace, importer):
    flag = tmp_path / "importing"
    library("probe", BLOCKING_IMPORT.format(condition=True, flag=str(flag)))

    class Importer:
        def __init__(self, config=None):
            import probe  # noqa: F401

    def train(config):
        if importer == "worker":
            tuneyard.run_workers(Importer)
        elif importer == "service":
            tuneyard.service(Importer, "slow")
        Importer()

    assert sweep(train, stop=StopOnceExists(flag)).num_terminated == 1


@pytest.mark.parametrize("next_process", ["worker", "service"])
@pytest.mark.parametrize("exits_by_itself", [False, True])
def test_trials_end_with_their_children_while_their_template_is_in_a_slow_import(
    sweep, library, tmp_path, short_grace, next_process, exits_by_itself
):
    flag = tmp_path / "importing"
    library("probe", BLOCKING_IMPORT.format(condition=IN_TEMPLATE, flag=str(flag)))

    def train(config):
        import probe  # noqa: F401

        def exit_once_importing():
            wait_until(flag.exists)
            os._exit(0)

        daemon = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        tune.report({"daemon": daemon.pid})
        if exits_by_itself:
            threading.Thread(target=exit_once_importing).start()
        # Before it forks this process, the template imports what the trial has imported.
        if next_process == "worker":
            tuneyard.run_workers(print)
        tuneyard.service(dict, "table")

    class Check(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            running.append(fake_gpu.is_alive(trial.last_result["daemon"]))

    running = []
    assert sweep(train, stop=StopOnceExists(flag), callbacks=[Check()]).num_terminated == 1
    assert running == [False]


@pytest.mark.parametrize("victims", ["supervisor", "its process group", "supervisor and template"])
def test_no_descendant_outlives_a_killed_supervisor(sweep, tmp_path, victims):
    def train(config):
        template = psutil.Process().parent()
        supervisor = template.parent()
        environment = None if "template" in victims else {}
        for detached in (False, True):
            child = subprocess.Popen(["sleep", "100"], start_new_session=detached, env=environment)
            note(tmp_path / "children", child.pid)
        if victims == "its process group":
            os.killpg(supervisor.pid, signal.SIGKILL)
        else:
            supervisor.kill()
        if "template" in victims:
            template.kill()
        time.sleep(1000)

    assert sweep(train).num_errors == 1
    assert [fake_gpu.is_alive(pid) for (pid,) in notes(tmp_path / "children")] == [False, False]


def test_a_class_that_restores_its_whole_dict_keeps_counting_iterations(sweep, tmp_path):
    class Saver(tune.Trainable):
        def step(self):
            if self.iteration == 1 and not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise RuntimeError("once")
            return {"seen": self.iteration}

        def save_checkpoint(self, checkpoint_dir):
            return self.__dict__

        def load_checkpoint(self, checkpoint):
            self.__dict__.update(checkpoint)

    [result] = sweep(Saver, stop={"training_iteration": 4}, checkpoint_frequency=1, max_failures=1)
    assert history(result, "seen") == [0, 1, 2, 3]
