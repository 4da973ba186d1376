"""`tuneyard sweep`: its options, and whole sweeps from the command line."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from clusters import TUNEYARD, cli
from support import Process, history, notes, wait_until

from tuneyard import tune
from tuneyard.tune.sweep.options import SCHEDULERS
from tuneyard.tune.sweep.spaces import parse_parameter

BEST = "--metric=loss", "--mode=min"
pytestmark = pytest.mark.usefixtures("in_a_project")


@pytest.mark.parametrize(
    ("text", "space"),
    [
        ("1e-4", 0.0001),
        ("-3", -3),
        ("007", "007"),
        ("", ""),
        ("two words ", "two words "),
        ("it's $(a,b)", "it's $(a,b)"),
        ("'a,b'", "a,b"),
        ("[64, relu]", [64, "relu"]),
        ("1, 2.5,true,null,none,'4'", tune.grid_search([1, 2.5, True, None, "none", "4"])),
        ("3.1,3.10", tune.grid_search(["3.1", "3.10"])),
        ("[1,2],[3]", tune.grid_search([[1, 2], [3]])),
        ("choice(adam, sgd)", tune.choice(["adam", "sgd"])),
        ("choice(['a)', 2])", tune.choice(["a)", 2])),
        ("loguniform(1e-4,1e-1)", tune.loguniform(1e-4, 1e-1)),
        ("tune.qrandint(0, 8, q=2)", tune.qrandint(0, 8, 2)),
        ("randn()", tune.randn()),
    ],
)
def test_a_space_is_parsed(text, space):
    assert repr(parse_parameter(f"x={text}").space) == repr(space)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--param lr", "must be NAME=SPACE"),
        ("--param lr=1,", "missing beside a comma"),
        ("--param lr=1 --param lr=2", "given twice"),
        ("--param trial_dir=1", "cannot name a parameter"),
        ("--param 'lr=logunifrom(1,2)'", "Did you mean 'loguniform'"),
        ("--param 'lr=uniform(1,2'", "must end with the )"),
        ("--param 'lr=uniform(1)'", "Write uniform(lower,upper)"),
        ("--param 'lr=uniform(0,2**8)'", "takes numbers, not '2**8'"),
        ("--param 'lr=loguniform(0,1)'", "must start above 0"),
        ("--param \"lr=open('owned','w')\"", "There is no sampler 'open'"),
        ("--param rate=1", "has {lr}, but there is no such parameter"),
        ("--metric loss", "mode min or max"),
        ("--mode min", "--mode needs a --metric"),
        ("--metric loss --mode low", 'must be "min" or "max"'),
        ("--scheduler asha", "needs a metric"),
        ("--scheduler ahsa", "Did you mean 'asha'"),
        ("--metric loss --mode min --scheduler hyperband", "needs max-steps"),
        ("--metric loss --mode min --scheduler pbt --max-steps 5", "Pass {checkpoint_dir}"),
        ("--samples 0", "samples must be"),
        ("--gpus half", "a number or auto"),
        ("--gpus 3", "Ask for less with --cpus or --gpus"),
        ("--time-budget soon", "not a length of time"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(options, complaint):
    lr = [] if "--param" in options else ["--param", "lr=1,2"]
    assert complaint in cli("sweep", *lr, *shlex.split(options), "--", "touch", "{lr}")
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_a_dry_run_prints_each_command_with_values_as_they_were_typed():
    parameters = "--param=amp=true,false", "--param=v=1.10", "--param=note=$(a b)"
    output = cli("sweep", *parameters, "--dry-run", "train", "--seed", "{v}")
    assert list(map(shlex.split, output.splitlines())) == [
        ["train", "--seed", "1.10", f"--amp={amp}", "--note=$(a b)"] for amp in ("true", "false")
    ]
    assert not os.listdir()


def results():
    return tune.Tuner.restore("tuneyard_results/s").get_results()


def test_a_seed_makes_the_sweep_run_what_the_dry_run_has_shown():
    options = ["--param=x=uniform(0,1)", "--param=n=1,2", "--samples=2", "--seed=1", "--name=s"]
    shown = cli("sweep", *options, "--dry-run", "--", "echo", "loss={x}").splitlines()
    output = cli("sweep", *options, *BEST, "--", "echo", "loss={x}")
    assert [f"echo loss={r.metrics['loss']} --n={r.config['n']}" for r in results()] == shown
    assert f"\n  {min(shown)}\n" in output
    assert "4 of 4 trials" in cli("status", "tuneyard_results/s")


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_scheduler_finds_the_best(scheduler):
    source = 'for n in 1 2 3 4 5; do echo $n > "$1/step"; echo loss=$2; done'
    options = [f"--scheduler={scheduler}", "--max-steps=4", "--name=s", "--search=random"]
    command = "sh", "-c", source, "sh", "{checkpoint_dir}", "{x}"
    cli("sweep", "--param=x=1,3,4,2", *options, *BEST, "--", *command)
    assert not results().errors
    assert history(results()[0], "loss") == [1] * 4 or scheduler == "pbt"
    assert results().get_best_result().metrics["loss"] <= 1 or scheduler == "pbt"


def test_the_best_at_any_step_is_named_too_if_it_has_overfitted():
    command = "sh", "-c", "echo loss=$1; echo loss=$((9 - $1))", "sh", "{x}"
    options = "--param=x=1,4", "--scheduler=freeze-thaw", "--max-steps=1", "--name=s"
    assert "any step" not in cli("sweep", *options, *BEST, "--", *command)
    output = cli("sweep", *options, "--max-steps=2", "--fresh", *BEST, "--", *command)
    assert re.search(r"Best trial: \w+1, .*\n.*\nBest at any step: \w+0, with loss=1\n", output)
    best = json.loads(cli("best", "tuneyard_results/s", "--any-step", "--json"))
    assert (best["config"], best["score"]) == ({"x": 1}, 1)
    assert "1 at step 1\n" in cli("best", "tuneyard_results/s", "--any-step")
    alone = cli("sweep", "--param=x=1", *options[1:], "--max-steps=2", *BEST, "--", *command)
    assert re.search(r"with loss=8\n.*\nBest at any step: \w+, with loss=1\n", alone)


def test_a_model_chooses_among_the_values_of_a_grid():
    options = "--param=x=uniform(0,1)", "--param=n=a,b", "--search=optuna", "--samples=3"
    cli("sweep", *options, *BEST, "--name=s", "--", "echo", "loss={x}")
    assert [result.config["n"] in "ab" for result in results()] == [True] * 3


def test_a_best_trial_that_has_failed_or_is_missing_is_said_to_be(caplog):
    command = "sh", "-c", 'echo loss=$1; [ "$1" != 1 ]', "sh", "{x}"
    assert "loss=1, though it failed" in cli("sweep", "--param=x=1,2", *BEST, "--", *command)
    assert "Best" not in cli("sweep", "--param=x=nan", *BEST, "--", *command)
    assert "No trial has a finite number" in caplog.text


def test_a_sweep_in_which_all_fail_shows_why_and_exits_with_1():
    done = subprocess.run([*TUNEYARD, "sweep", "ls", "gone"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Its output ends:\n  ls: " in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_continue_goes_on_from_anywhere_and_repeats_no_finished_trial(tmp_path, ending):
    source = """import os, sys, time
print(sys.argv[1], file=open("ran", "a"), flush=True)
while sys.argv[1] == "--x=2" and not os.path.exists("go"):
    time.sleep(0.01)
print("loss", sys.argv[1][4:])
"""
    Path("train.py").write_text(source)
    options = "--param=x=3,2,1", "--max-concurrent=1", "--name=s", *BEST
    command = [*TUNEYARD, "sweep", *options, "--", sys.executable, "train.py"]
    with Process(command, stderr=subprocess.PIPE, text=True) as sweep:
        wait_until(lambda: len(notes(tmp_path / "ran")) == 2)
        sweep.send_signal(ending)
        advice = sweep.communicate()[1]
    folder = tmp_path / "tuneyard_results/s"
    assert sweep.returncode == (130 if ending == signal.SIGINT else -ending)
    assert ending == signal.SIGKILL or f"To go on: tuneyard continue {folder}" in advice
    Path("go").touch()
    done = subprocess.run([*TUNEYARD, "continue", folder], cwd="/", capture_output=True, text=True)
    assert "train.py --x=1\n" in done.stdout, done.stderr
    assert [x for (x,) in notes(tmp_path / "ran")] == ["--x=3", "--x=2", "--x=2", "--x=1"]
