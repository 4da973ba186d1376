"""The contract of an engine. Each has one node with 2 CPUs and a GPU that is only declared."""

import contextlib
import getpass
import os
import random
import signal
import subprocess
from collections import Counter

import psutil
import pytest
from clusters import POOL_FILE, cli
from fake_gpu import is_alive
from support import history, notes, repeated_steps, story, wait_until

from tuneyard import tune


@pytest.fixture(
    params=[
        "local",
        "pool",
        pytest.param("ray", marks=pytest.mark.ray),
        pytest.param("slurm", marks=pytest.mark.slurm),
    ]
)
def program(request, script):
    if request.param == "local":
        return lambda source: script(source, "tuneyard.init(num_cpus=2, num_gpus=1)")
    if request.param == "pool":
        text = (
            POOL_FILE.format(grace="5s", user=getpass.getuser())
            .replace("cpus = 8", "cpus = 2")
            .replace("gpus = 2", "gpus = 1")
        )
        request.getfixturevalue("pool").start(
            text=text.replace("cpu = 4, gpu = 1", "cpu = 1, gpu = 0.5")
        )
        return lambda source: script(source, "")
    if request.param == "slurm":
        request.getfixturevalue("slurm")
        engine = "tuneyard.Slurm(cpus=2, gpus=1, memory='2GB')"
        return lambda source: script(source, f"tuneyard.init(engine={engine})")
    request.getfixturevalue("ray_environment")
    init = request.getfixturevalue("ray_cluster").init
    return lambda source: script(source, init)


def stored(folder):
    return tune.ExperimentAnalysis(folder)._grid


def test_trials_report_checkpoint_fail_and_are_retried(program, folder):
    program("""
        def train(config):
            climb(config | {"steps": 2})
            if config["rate"] == 2 and not (HERE / "failed").exists():
                (HERE / "failed").touch()
                os.kill(os.getpid(), signal.SIGSEGV)
            assert config["rate"] < 3, "too fast"
            climb(config | {"steps": 3})

        retries = tune.FailureConfig(max_failures=1)
        space = {"rate": tune.grid_search([1, 2, 3])}
        tune.Tuner(train, param_space=space, run_config=config(failure_config=retries)).fit()
    """).run()
    results = stored(folder)
    assert [history(result, "score") for result in results] == [[1, 2, 3], [2, 4, 6], [3, 6]]
    assert ["too fast" in str(error) for error in results.errors] == [True]


@pytest.mark.parametrize("saves", [False, True])
def test_pausing_repeats_no_step(program, folder, tmp_path, saves):
    program(f"""
        from tuneyard.tune.schedulers import HyperBandScheduler

        space = dict(rate=tune.grid_search([1, 2, 3]), saves={saves}, log=HERE / "log")
        tuning = tune.TuneConfig("max", "score", scheduler=HyperBandScheduler(max_t=3))
        running = config(paused_memory=0 if {saves} else None)
        tune.Tuner(climb, param_space=space, tune_config=tuning, run_config=running).fit()
    """).run()
    assert [result.metrics["score"] for result in stored(folder)] == [1, 2, 9]
    assert repeated_steps(tmp_path / "log") == 0


def test_a_process_is_reused_and_cleaned_up(program, folder, tmp_path):
    program("""
        class Model(tune.Trainable):
            def step(self):
                return {"done": True}

            def reset_config(self, new_config):
                return True

            def cleanup(self):
                note(HERE / "cleaned", os.getpid())

        tuning = tune.TuneConfig(num_samples=6, max_concurrent_trials=1, reuse_actors=True)
        tune.Tuner(Model, tune_config=tuning, run_config=config()).fit()
    """).run()
    pids = sorted({result.metrics["pid"] for result in stored(folder)})
    assert sorted(int(pid) for (pid,) in notes(tmp_path / "cleaned")) == pids
    assert len(pids) < 6


def test_a_command_runs_where_it_was_launched_and_is_paused_without_loss(program, folder, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "for step in 1, 2, 3:\n"
        "    print(sys.argv[1], step, os.getpid(), file=open('log', 'a'), flush=True)\n"
        "    print('score', step * int(sys.argv[1]))\n"
    )
    program("""
        from tuneyard.tune.schedulers import HyperBandScheduler

        command = tune.command([sys.executable, "train.py", "{rate}"])
        space = {"rate": tune.grid_search([1, 2, 3])}
        tuning = tune.TuneConfig("max", "score", scheduler=HyperBandScheduler(max_t=3))
        tune.Tuner(command, param_space=space, tune_config=tuning, run_config=config()).fit()
    """).run()
    assert [history(result, "score") for result in stored(folder)] == [[1], [2], [3, 6, 9]]
    assert repeated_steps(tmp_path / "log") == 0


def test_a_share_of_a_gpu_changes_in_place(program, folder):
    program("""
        from tuneyard.tune.schedulers import ResourceChangingScheduler

        def train(config):
            for wanted in (0.2, 0.6, 0.6):
                while (share := tune.get_trial_resources().required_resources["GPU"]) != wanted:
                    tune.report({"wanted": wanted})
            return {"share": share, "device": os.environ["CUDA_VISIBLE_DEVICES"]}

        def allocate(controller, trial, result, scheduler):
            return {"cpu": 1, "gpu": result.get("wanted", 0.6)}

        tuning = tune.TuneConfig(scheduler=ResourceChangingScheduler(None, allocate))
        trainable = tune.with_resources(train, {"cpu": 1, "gpu": 0.4})
        tune.Tuner(trainable, tune_config=tuning, run_config=config()).fit()
    """).run()
    (result,) = stored(folder)
    assert (result.metrics["share"], result._trial.attempt) == (0.6, 1)
    assert result.metrics["device"]


def test_workers_and_a_service_run_without_a_cap(program, folder):
    program("""
        class Total:
            value = 0

            def add(self, amount):
                self.value += amount
                return self.value

        def work():
            return tuneyard.service(Total, "total", {"gpu": 0.1}).add(1)

        def train(config):
            return {"most": max(tuneyard.run_workers(work, 2))}

        tune.Tuner(train, tune_config=tune.TuneConfig(num_samples=3), run_config=config()).fit()
    """).run()
    assert max(result.metrics["most"] for result in stored(folder)) == 6


def test_a_live_edit_runs_the_first_days_code_and_prints_reach_the_console(
    program, folder, tmp_path
):
    (tmp_path / "model.py").write_text("SCALE = 10")
    sweep = program("""
        def train(config):
            import model

            print("scale is", model.SCALE)
            note(HERE / "started", config["x"])
            wait_until((HERE / "go").exists)
            return {"score": config["x"] * model.SCALE}

        tune.Tuner(train, param_space={"x": tune.grid_search([1])}, run_config=config()).fit()
    """)
    with sweep.start() as process:
        wait_until(lambda: notes(tmp_path / "started"))
        (tmp_path / "model.py").write_text("SCALE = -1")
        assert "1 of 2 trials are yet to start" in cli("edit", folder, "--param=x=1,2")
        (tmp_path / "go").touch()
        assert "00001) scale is 10" in process.communicate()[0]
    assert [result.metrics["score"] for result in stored(folder)] == [10, 20]


def test_a_request_that_can_never_fit_fails_at_once(program):
    output = program("""
        try:
            tune.Tuner(tune.with_resources(lambda config: 0, {"gpu": 3}), run_config=config()).fit()
        except tune.TuneError as error:
            print(error)
    """).run()
    assert "can never run: it needs 3 GPU" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_the_drivers_end_leaves_no_process_and_a_restore_goes_on(program, folder, tmp_path, number):
    sweep = program("""
        def train(config):
            climb({"rate": 1, "steps": 2, "log": HERE / "log"})
            if not (HERE / "again").exists():
                note(HERE / "pids", os.getpid(), subprocess.Popen(["setsid", "sleep", "600"]).pid)
                time.sleep(600)
            climb({"rate": 1, "steps": 4, "log": HERE / "log"})

        if (HERE / "again").exists():
            tune.Tuner.restore(HERE / "results/sweep", train).fit()
        else:
            tune.Tuner(train, tune_config=tune.TuneConfig(num_samples=2), run_config=config()).fit()
    """)
    with sweep.start() as process:
        wait_until(lambda: len(notes(tmp_path / "pids")) == 2)
        process.send_signal(number)
        process.communicate()
    pids = [int(pid) for line in notes(tmp_path / "pids") for pid in line]
    wait_until(lambda: not any(map(is_alive, pids)))
    (tmp_path / "again").touch()
    sweep.run()
    assert [history(result, "score") for result in stored(folder)] == [[1, 2, 3, 4]] * 2
    assert repeated_steps(tmp_path / "log") == 0


SOAK = """
    import logging, random
    from tuneyard.tune.schedulers import TrialScheduler

    class Fickle(TrialScheduler):
        rng = random.Random(int(sys.argv[1]))

        def on_trial_result(self, controller, trial, result):
            if self.rng.random() < 0.2:
                cpus, gpus = self.rng.choice([1, 1, 2]), self.rng.choice([0.2, 0.5, 0.8])
                trial.update_resources({"cpu": cpus, "gpu": gpus})
            return self.PAUSE if self.rng.random() < 0.2 else self.CONTINUE

    def train(config):
        tune.get_trial_resources()  # Read only once, so another number of CPUs takes a restart.
        for step in range(load_state(default=0) + 1, 11):
            note(HERE / "pids", os.getpid())
            time.sleep(0.05)
            report_with_state({"step": step}, step)
            note(HERE / "acknowledged", tune.get_trial_id(), step, os.getpid())

    tuning = tune.TuneConfig(scheduler=Fickle(), num_samples=-1)
    running = config(failure_config=tune.FailureConfig(-1), paused_memory="25MB", verbose=0)
    logging.disable()
    trainable = tune.with_resources(train, {"cpu": 1, "gpu": 0.5})
    space = {"x": tune.uniform(0, 1)}
    tune.Tuner(trainable, param_space=space, tune_config=tuning, run_config=running).fit()
"""


def recall(request, engine, victim):
    """Take capacity away as each engine's world would. On one machine, its template dies."""
    if engine == "pool":
        with request.getfixturevalue("pool").job("b", "true", "--gpus=0.5") as owner:
            assert owner.wait() == 0
    elif engine == "slurm":
        subprocess.run(["scancel", "--signal=USR1", "--state=running", "--user=student"])
    else:
        victim.parent().kill()


def edit(rng, folder, added):
    """Each kind of edit, and one that is refused. `added` counts the points that were accepted."""
    change = rng.choice(
        [
            ("edit", f"--max-concurrent={rng.randint(1, 3)}"),
            ("edit", f"--gpus={rng.choice([0.2, 0.5])}"),
            ("edit", f"--param=x=uniform(0,{rng.randint(1, 9)})", "--time-budget=1h"),
            ("edit", "--param=x=-5", "--cpus=99"),
            ("add", "x=-1"),
        ]
    )
    added += ["the user added"] * ("the user added" in cli(change[0], folder, *change[1:]))


def faults_seen(folder, engine):
    """How often each kind of trouble has really struck a trial, by the experiment's own history."""
    events = story(folder)
    errors = [path.read_text() for path in folder.glob("*/error.txt")]
    is_recalled = engine in ("pool", "slurm")
    return Counter(
        kill=sum("SIGKILL" in error for error in errors),
        pause=sum(kind == "paused" for _, kind, _ in events),
        resize=sum(kind == "resized" for _, kind, _ in events),
        edit=sum(kind == "edited" for _, kind, _ in events),
        restart=sum("its new share" in reason for *_, reason in events),
        recall=sum(kind == "evicted" for _, kind, _ in events)
        if is_recalled
        else sum("template" in error for error in errors),
    )


@pytest.mark.slow
@pytest.mark.timeout(0 if "SOAK_TRIALS" in os.environ else 240)
def test_soak_with_random_kills_pauses_resizes_recalls_and_edits(
    request, program, folder, tmp_path
):
    seed, count = int(os.environ.get("SOAK_SEED", 0)), int(os.environ.get("SOAK_TRIALS", 10))
    rng, engine, seen = random.Random(seed), request.node.callspec.params["program"], 0
    faults, added, has_end = Counter(), [], False
    with program(SOAK).start(seed) as process:
        while process.poll() is None:
            goal = seen + rng.randint(3, 15)
            wait_until(
                lambda goal=goal: (
                    len(notes(tmp_path / "pids")) >= goal or process.poll() is not None
                )
            )
            seen = len(pids := notes(tmp_path / "pids"))
            with contextlib.suppress(psutil.NoSuchProcess):
                victim = psutil.Process(int(pids[-1][0]))
                if "tuneyard.agent" in " ".join(victim.parent().cmdline()):
                    recall(request, engine, victim) if rng.random() < 0.3 else victim.kill()
            faults |= faults_seen(folder, engine)
            if len(faults) < 6:
                edit(rng, folder, added)
            elif not has_end:
                samples = max(count, len(stored(folder)) + 1)
                has_end = "samples changed" in cli("edit", folder, f"--samples={samples}")
        assert process.returncode == 0, process.communicate()[0]
    print(dict(faults))
    assert faults.keys() == {"kill", "pause", "resize", "restart", "recall", "edit"}
    results = stored(folder)
    assert results.num_terminated == len(results) >= count
    assert [r.config["x"] for r in results if r.config["x"] < 0] == [-1] * len(added)
    assert all(history(result, "step") == list(range(1, 11)) for result in results)
    assert repeated_steps(tmp_path / "acknowledged") == 0
    wait_until(lambda: not any(is_alive(pid) for (pid,) in notes(tmp_path / "pids")))
