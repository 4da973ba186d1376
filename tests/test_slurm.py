import signal
import subprocess
import sys

import pytest
from support import history, notes, repeated_steps, wait_until

import tuneyard
from tuneyard import tune
from tuneyard.engines.slurm import commands, settings

on_slurm = pytest.mark.slurm

SWEEP = """
    def train(config):
        step = load_state(default=0)
        note(HERE / "jobs", os.environ["SLURM_JOB_ID"], os.environ["SLURM_JOB_QOS"])
        while not (HERE / "enough").exists():
            step += 1
            note(HERE / "log", tune.get_trial_id(), step, os.getpid())
            time.sleep(0.3)
            report_with_state({"step": step}, step)

    trainable = tune.with_resources(train, {"cpu": 1, "gpu": 1})
    if sys.argv[1] == "restore":
        tune.Tuner.restore(HERE / "results/sweep", trainable).fit()
    else:
        tuning = tune.TuneConfig(num_samples=int(sys.argv[1]))
        tune.Tuner(trainable, tune_config=tuning, run_config=config()).fit()
"""
SCAVENGING = {"qos": "normal", "max_jobs": 1, "scavenger_qos": "scavenger", "max_scavenger_jobs": 3}


@pytest.fixture
def on(script, slurm):
    return lambda source=SWEEP, **options: script(
        source,
        f"tuneyard.init(engine=tuneyard.Slurm(**{ {'gpus': 1, 'memory': '500MB'} | options }))",
    )


@pytest.fixture
def starts(tmp_path):
    def at_least(count, process, timeout=60):
        wait_until(
            lambda: len(notes(tmp_path / "jobs")) >= count or process.poll() is not None, timeout
        )
        assert process.poll() is None, process.communicate()[0]
        return notes(tmp_path / "jobs")

    return at_least


@pytest.fixture
def finish(tmp_path, folder):
    def all_well(process):
        (tmp_path / "enough").touch()
        output = process.communicate()[0]
        assert process.returncode == 0, output
        results = tune.ExperimentAnalysis(folder)._grid
        assert results.num_terminated == len(results), output
        for steps in (history(result, "step") for result in results):
            assert steps == list(range(1, len(steps) + 1))
        return output

    return all_well


@on_slurm
@pytest.mark.parametrize("grace", [5, 0])
def test_a_rival_preempts_one_of_three_scavenger_jobs(on, slurm, starts, finish, tmp_path, grace):
    slurm.set_grace(grace)
    with on(**SCAVENGING).start(4) as process:
        assert sorted(qos for _, qos in starts(4, process)) == ["normal"] + ["scavenger"] * 3
        wait_until(
            lambda: len({trial for trial, step, _ in notes(tmp_path / "log") if step == "2"}) == 4
        )
        rival = slurm.rival()
        wait_until(lambda: rival in slurm.jobs("--states=running"))
        slurm.run("scancel", rival)
        starts(5, process)
        output = finish(process)
    assert repeated_steps(tmp_path / "log") <= (grace == 0)
    assert not grace or "was stored, and lost no work: Slurm is ending job" in output
    wait_until(lambda: not slurm.jobs())


@on_slurm
def test_a_time_limit_moves_the_trial_to_a_new_job(on, starts, finish, tmp_path):
    with on(time_limit=1).start(1) as process:
        first, second = starts(2, process, timeout=120)
        assert "nears its time limit" in finish(process)
    assert first != second
    assert repeated_steps(tmp_path / "log") == 0


@on_slurm
def test_a_cancelled_job_is_not_revived(on, slurm, starts):
    with on().start(1) as process:
        ((job, _),) = starts(1, process)
        slurm.run("scancel", job)
        assert f"Job {job} was cancelled, and is not replaced" in process.communicate()[0]
    wait_until(lambda: not slurm.jobs())


@on_slurm
def test_work_goes_on_while_the_controller_restarts(on, slurm, starts, finish, tmp_path):
    with on().start(1) as process:
        starts(1, process)
        slurm.stop_controller()
        try:
            before = len(notes(tmp_path / "log"))
            wait_until(lambda: len(notes(tmp_path / "log")) > before + 10)
        finally:
            slurm.start_controller()
        wait_until(slurm.jobs)
        finish(process)
    assert len(notes(tmp_path / "jobs")) == 1


@on_slurm
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"qos": "no; such $(qos)"}, "Invalid qos specification"),
        ({"setup": ["echo the module is missing >&2", "false"]}, "the module is missing"),
        ({"gpus": 2, "qos": "small"}, "would pend for ever. Slurm's reason is QOSMaxGRESPerUser"),
    ],
)
def test_a_job_that_cannot_work_is_reported_with_its_reason(on, slurm, options, reason):
    if options.get("qos") == "small":
        slurm.run("sacctmgr", "-i", "add", "qos", "small", "MaxTRESPerUser=gres/gpu=1")
        slurm.run("sacctmgr", "-i", "modify", "user", "root", "set", "QOS+=small")
    with on(**options).start(1) as process:
        assert reason in process.communicate()[0]
    assert process.returncode == 1
    wait_until(lambda: not slurm.jobs())


@on_slurm
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_no_job_of_an_ended_driver_outlasts_a_restore(on, slurm, starts, finish, folder, number):
    sweep = on(max_jobs=3)  # The QOS allows two, so one pends.
    with sweep.start(3) as process:
        starts(2, process)
        earlier = set(wait_until(lambda: len(slurm.jobs()) == 3 and slurm.jobs()))
        assert [path.stat().st_mode & 0o777 for path in folder.glob("slurm/.boot-*")] == [0o600]
        process.send_signal(number)
    if number == signal.SIGINT:
        wait_until(lambda: not slurm.jobs())
    with sweep.start("restore") as process:
        starts(4, process)
        assert not earlier & set(slurm.jobs("--states=running,pending"))
        finish(process)


@on_slurm
def test_many_trials_share_a_job_and_an_idle_one_is_given_back(on, slurm, tmp_path):
    source = """
        def train(config):
            note(HERE / "jobs", os.environ["SLURM_JOB_ID"])
            wait_until(lambda: len({job for (job,) in notes(HERE / "jobs")}) == 2)
            if tune.get_trial_id().endswith("19"):
                wait_until((HERE / "enough").exists)

        tune.Tuner(train, tune_config=tune.TuneConfig(num_samples=20), run_config=config()).fit()
    """
    with on(source, gpus=0, max_jobs=2).start() as process:
        wait_until(lambda: len(notes(tmp_path / "jobs")) == 20)
        wait_until(lambda: len(slurm.jobs()) == 1)
        (tmp_path / "enough").touch()
        assert process.wait() == 0
    assert len({job for (job,) in notes(tmp_path / "jobs")}) == 2


@on_slurm
def test_inside_an_allocation_term_means_checkpoint_and_exit(script, slurm, tmp_path, folder):
    sweep = script(SWEEP, "tuneyard.init(num_gpus=1)")  # NVML does not know the fake card.
    command = f"exec {sys.executable} {sweep.path} 2"
    job = slurm.run(
        "sbatch", "--parsable", "--gres=gpu:1", "--mem=500M", "-o/dev/null", f"--wrap={command}"
    )
    wait_until(lambda: len(notes(tmp_path / "log")) > 2)
    slurm.run("scancel", job.strip())
    wait_until(lambda: not slurm.jobs())
    assert len(notes(tmp_path / "jobs")) == 1
    assert len(history(tune.ExperimentAnalysis(folder)._grid[0], "step")) == len(
        notes(tmp_path / "log")
    )


@on_slurm
def test_a_job_command_takes_its_settings_from_the_toml_file(slurm, tmp_path):
    (tmp_path / "tuneyard.toml").write_text('[slurm]\ncpus = 2\nsetup = ["export WORD=set"]\n')
    command = [
        sys.executable,
        "-m",
        "tuneyard",
        "job",
        "--engine=slurm",
        f"--storage-path={tmp_path}",
        "--",
    ]
    command += ["sh", "-c", "echo $WORD $SLURM_CPUS_ON_NODE; exit 3"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "set 2\n"), done.stderr


def test_the_batch_script_and_its_options(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/my env/python")
    chosen = tuneyard.Slurm(
        gpus=2,
        gpu_type="a100",
        memory="8GiB",
        time_limit="1-12",
        account="a b",
        setup=["module load cuda"],
        **SCAVENGING,
    )
    assert commands.batch_script(chosen, "/runs/$(it's)/boot") == (
        "#!/bin/bash\nset -e\nmodule load cuda\n"
        "exec '/my env/python' -m tuneyard.agent.remote.main < '/runs/$(it'\"'\"'s)/boot'\n"
    )
    assert commands.options(chosen, True, "name", "/runs")[-6:] == [
        "--cpus-per-task=1",
        "--gres=gpu:a100:2",
        "--mem=8192M",
        "--time=2160",
        "--account=a b",
        "--qos=scavenger",
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[slurm]\npartiton = 'gpu'", "Did you mean 'partition'"),
        ("[slurm]\nscavenger_qos = 'low'", "together"),
        ("[slurm]\nsetup = 'module load x'", "must be a list"),
        ("[slurm]\nsbatch_options = ['--output=x']", "cannot hold"),
        ("gpus = 1", r"needs a \[slurm\] table"),
    ],
)
def test_a_mistake_in_the_toml_file_is_named(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(tune.TuneError, match=message):
        settings.load(tmp_path / "file")
