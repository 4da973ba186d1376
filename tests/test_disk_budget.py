import contextlib
import json
import os

import pytest
from clusters import cli
from support import checkpoints, climb, load_state, report_with_state

import tuneyard
from tuneyard import tune
from tuneyard.tune.error import StorageError
from tuneyard.tune.schedulers import FreezeThawScheduler, HyperBandForBOHB
from tuneyard.tune.search.bohb import TuneBOHB

BEST = {"metric": "score", "mode": "max"}


class Watch(tune.Callback):
    """Weighs every checkpoint on disk, staged ones too, on each turn of the driver."""

    def __init__(self, folder):
        self.folder, self.most = folder, 0

    def on_step_begin(self, **info):
        total = 0
        for parent, _, names in os.walk(self.folder):
            with contextlib.suppress(OSError):
                total += os.stat(f"{parent}/weights").st_size if "weights" in names else 0
        self.most = max(self.most, total)


@pytest.mark.slow
def test_bohb_with_36_trials_stays_inside_260_mb(sweep, folder):
    watch = Watch(folder)
    results = sweep(
        climb,
        {"rate": tune.uniform(0, 1), "size": 20_000_000},
        num_samples=36,
        scheduler=HyperBandForBOHB(max_t=9),
        search_alg=TuneBOHB(seed=0),
        max_total_size="260MB",
        callbacks=[watch],
        **BEST,
    )
    assert results.num_terminated == 36
    assert 200_000_000 <= watch.most <= 260_000_000
    assert load_state(results.get_best_result().checkpoint)["step"] == 9


def test_superseded_checkpoints_go_first_and_then_those_of_the_worst_trials(sweep):
    tuneyard.init(num_cpus=1)
    space = {"rate": tune.grid_search([5, 1, 4, 2, 3]), "steps": 3, "size": 10_000}
    results = sweep(climb, space, max_total_size=41_000, **BEST)
    assert [len(checkpoints(result)) for result in results] == [1, 0, 1, 0, 2]
    assert results[1].checkpoint is None


def test_of_equal_trials_the_one_that_is_named_best_keeps_its_checkpoint(sweep):
    tuneyard.init(num_cpus=1)
    space = {"rate": 1, "steps": 2, "size": 10_000}
    results = sweep(climb, space, num_samples=6, max_total_size=31_000, **BEST)
    assert results.get_best_result().checkpoint
    assert not results[3].checkpoint


def overfit(config):
    """The better a trial is at step 3, the worse it ends."""
    for step in range(load_state(default={"step": 0})["step"] + 1, 9):
        score = config["rate"] * (3 - abs(step - 3)) + step / 100
        report_with_state({"score": score}, {"step": step}, 100_000)


@pytest.mark.parametrize("room", [6, 9])
@pytest.mark.parametrize("scheduler", ["fifo", "freeze_thaw"])
def test_the_best_by_last_result_and_the_best_at_any_step_both_stay(sweep, folder, scheduler, room):
    tuneyard.init(num_cpus=room - 5)
    watch = Watch(folder)
    results = sweep(
        overfit,
        {"rate": tune.grid_search([n / 14 for n in range(14, 0, -1)])},
        scheduler=FreezeThawScheduler(8, 0, 0) if scheduler == "freeze_thaw" else None,
        max_total_size=room * 101_000,
        checkpoint_score_attribute="score",
        callbacks=[watch],
        **BEST,
    )
    assert results.num_terminated == 14
    assert watch.most <= room * 100_000
    assert results.get_best_result().checkpoint
    winner = results.get_best_result(scope="all")
    assert winner.config["rate"] == 1
    assert load_state(winner.get_best_checkpoint("score", "max"))["step"] == 3
    named = json.loads(cli("best", folder, "--any-step", "--json"))["checkpoint"]
    assert load_state(tune.Checkpoint(named))["step"] == 3


def test_a_class_is_held_to_the_budget_though_its_size_is_not_known_ahead(sweep, folder):
    class Model(tune.Trainable):
        def step(self):
            return {"score": self.config["rate"]}

        def save_checkpoint(self, checkpoint_dir):
            with open(f"{checkpoint_dir}/weights", "wb") as file:
                file.write(bytes(1_000_000))

    watch = Watch(folder)
    options = {"checkpoint_frequency": 1, "stop": {"training_iteration": 4}, "callbacks": [watch]}
    results = sweep(
        Model,
        {"rate": tune.uniform(0, 1)},
        num_samples=6,
        max_total_size="4.1MB",
        **options,
        **BEST,
    )
    assert results.num_terminated == 6
    assert watch.most <= 4_000_000


def test_a_budget_that_is_too_small_says_so_and_a_restore_can_raise_it(sweep, folder):
    with pytest.raises(StorageError, match=r"max_total_size \(15 kB\) is too small to go on"):
        sweep(climb, {"rate": 1, "steps": 3, "size": 10_000}, max_total_size=15_000, **BEST)
    (result,) = tune.Tuner.restore(folder, climb, max_total_size="25kB").fit()
    assert result.metrics["score"] == 3
