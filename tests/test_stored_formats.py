"""Experiments that were cut short under each format must open, and go on, under today's code.

`python tests/test_stored_formats.py` writes the archive of a new format. Never write one again.
"""

import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest
from support import Crash, climb, history, load_state

import tuneyard
from tuneyard import tune
from tuneyard.store.journal import FORMAT
from tuneyard.tune import schedulers
from tuneyard.tune.search.bohb import TuneBOHB
from tuneyard.tune.search.optuna import OptunaSearch

ARCHIVES = Path(__file__).parent / "stored"
TRIALS, RESULTS_BEFORE_CRASH = 6, 7
RATE = tune.uniform(1, 2)
POLICIES = {
    "asha": (schedulers.ASHAScheduler(max_t=4), OptunaSearch(seed=0)),
    "promotion": (schedulers.ASHAScheduler(max_t=4, reduction_factor=2, promote=True), None),
    "bohb": (schedulers.HyperBandForBOHB(max_t=4, reduction_factor=2), TuneBOHB(seed=0)),
    "median": (schedulers.ResourceChangingScheduler(schedulers.MedianStoppingRule()), None),
    "pbt": (
        schedulers.PopulationBasedTraining(
            "training_iteration", perturbation_interval=2, hyperparam_mutations={"rate": RATE}
        ),
        None,
    ),
}


@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_experiment_opens_whole_and_finishes(version, name, tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVES / f"format_{version}.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)

    stored = tune.Tuner.restore(name, climb).get_results()
    reported = [result for result in stored if result.metrics]
    assert len(reported) >= 2
    for result in reported:
        assert result.metrics["score"] in history(result, "score")
        assert load_state(result.checkpoint)["score"] >= 1

    finished = tune.Tuner.restore(name, climb).fit()
    assert finished.num_terminated == TRIALS
    for before, after in zip(reported, finished, strict=False):
        assert before.metrics["score"] in history(after, "score")


def write_archive():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        tuneyard.init(num_cpus=1, num_gpus=0)
        for name, (scheduler, searcher) in POLICIES.items():
            tuner = tune.Tuner(
                climb,
                param_space={"rate": RATE, "steps": 4},
                tune_config=tune.TuneConfig(
                    metric="score",
                    mode="max",
                    num_samples=TRIALS,
                    scheduler=scheduler,
                    search_alg=searcher,
                ),
                run_config=tune.RunConfig(
                    name=name,
                    storage_path=".",
                    verbose=0,
                    stop={"training_iteration": 4},
                    callbacks=[Crash(f"{name}/crashed", RESULTS_BEFORE_CRASH)],
                ),
            )
            with contextlib.suppress(ConnectionAbortedError):
                tuner.fit()
        shutil.make_archive(ARCHIVES / f"format_{FORMAT}", "xztar", folder)


if __name__ == "__main__":
    write_archive()
