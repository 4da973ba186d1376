"""The contract of an engine. Each has one node with 2 CPUs and a GPU that is only declared."""

import signal

import pytest
from fake_gpu import is_alive
from support import history, notes, repeated_steps, wait_until

from tuneyard import tune


@pytest.fixture(
    params=[
        "local",
        pytest.param("ray", marks=pytest.mark.ray),
        pytest.param("slurm", marks=pytest.mark.slurm),
    ]
)
def program(request, script):
    if request.param == "local":
        return lambda source: script(source, "tuneyard.init(num_cpus=2, num_gpus=1)")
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


def test_a_request_that_can_never_fit_fails_at_once(program):
    output = program("""
        try:
            tune.Tuner(tune.with_resources(lambda config: 0, {"gpu": 3}), run_config=config()).fit()
        except tune.TuneError as error:
            print(error)
    """).run()
    assert "can never run: it needs 3 GPU" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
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
