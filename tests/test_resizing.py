import copy
import os

import numpy
import pytest
from support import (
    Crash,
    climb,
    history,
    load_state,
    most_at_once,
    new_trials_that_jumped_the_queue,
    note,
    notes,
    repeated_steps,
    report_with_state,
    restarts,
    wait_until,
)

import tuneyard
from tuneyard import tune
from tuneyard.tune.schedulers import ResourceChangingScheduler, TrialScheduler
from tuneyard.tune.schedulers.resource_changing_scheduler import DistributeResources


def share():
    return tune.get_context().get_trial_resources().required_resources


def resizing_to(resources):
    return ResourceChangingScheduler(resources_allocation_function=lambda *_: resources)


def test_a_gpu_fraction_shrinks_in_place_and_makes_room(sweep, folder, tmp_path):
    def train(config):
        tune.report(share())
        note(tmp_path / "shrunk", os.getpid())
        wait_until(lambda: len(notes(tmp_path / "shrunk")) >= 4)
        tune.report(share())

    def halve(controller, trial, result, scheduler):
        assert trial in controller.get_live_trials()
        return {"gpu": scheduler._base_trial_resources.required_resources["GPU"] / 2}

    tuneyard.init(num_gpus=1)
    scheduler = ResourceChangingScheduler(resources_allocation_function=halve)
    results = sweep(tune.with_resources(train, {"gpu": 0.4}), num_samples=10, scheduler=scheduler)
    assert all(history(result, "GPU") == [0.4, 0.2] for result in results)
    assert all(len(set(history(result, "pid"))) == 1 for result in results)
    assert most_at_once(folder, "running") == 4
    assert most_at_once(folder, "paused") == 0


def reads_its_cpus_once(config):
    cpus = share()["CPU"]
    climb(config)
    return {"cpus": cpus}


@pytest.mark.slow
def test_resized_trials_restart_at_the_head_of_the_queue(sweep, folder, tmp_path):
    tuneyard.init(num_cpus=4, num_gpus=4)
    space = {"rate": 1, "steps": 3, "log": tmp_path / "log"}
    results = sweep(climb, space, num_samples=200, scheduler=resizing_to({"cpu": 2, "gpu": 1}))
    assert results.num_terminated == 200
    assert (restarts(tmp_path / "log"), repeated_steps(tmp_path / "log")) == (200, 0)
    assert new_trials_that_jumped_the_queue(folder) == []
    assert most_at_once(folder, "queued", "paused") <= 4


def test_a_trainable_that_reads_its_cpus_only_at_its_start_is_restarted_for_more(sweep, tmp_path):
    space = {"rate": 1, "steps": 4, "log": tmp_path / "log"}
    (result,) = sweep(reads_its_cpus_once, space, scheduler=resizing_to({"cpu": 2}))
    assert result.metrics["cpus"] == 2
    assert (restarts(tmp_path / "log"), repeated_steps(tmp_path / "log")) == (1, 0)


def test_without_a_checkpoint_it_runs_on_and_the_user_is_told(sweep, tmp_path, caplog):
    space = {"rate": 1, "steps": 4, "saves": False, "log": tmp_path / "log"}
    sweep(reads_its_cpus_once, space, scheduler=resizing_to({"cpu": 2}))
    assert restarts(tmp_path / "log") == 0
    assert "keeps running until it has a checkpoint" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("own_count", [None, "1"])
def test_thread_pools_follow_a_new_number_of_cpus_in_place(sweep, monkeypatch, own_count):
    def train(config):
        import threadpoolctl
        import torch

        for _ in range(2):
            pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
            counts = {*pools, torch.get_num_threads(), int(os.environ["OMP_NUM_THREADS"])}
            tune.report({"threads": sorted(counts), "cpus": share()["CPU"]})

    if own_count:
        monkeypatch.setenv("OMP_NUM_THREADS", own_count)
    (result,) = sweep(train, scheduler=resizing_to({"cpu": 2}))
    assert history(result, "threads") == [[1], [1 if own_count else 2]]
    assert (history(result, "cpus"), len(set(history(result, "pid")))) == ([1, 2], 1)


def test_growth_that_does_not_fit_waits_and_cannot_deadlock(sweep, tmp_path):
    def train(config):
        note(tmp_path / "started", 1)
        wait_until(lambda: len(notes(tmp_path / "started")) == 2)
        for _ in range(3):
            tune.report(share())
        while config["patient"] and share()["GPU"] < 0.9:
            tune.report(share())
        return share()

    tuneyard.init(num_gpus=1)
    space = {"patient": tune.grid_search([False, True])}
    hasty, patient = sweep(
        tune.with_resources(train, {"gpu": 0.5}), space, scheduler=resizing_to({"gpu": 0.9})
    )
    assert set(history(hasty, "GPU")) == {0.5}
    assert patient.metrics["GPU"] == 0.9


def test_a_share_that_could_never_fit_is_refused_and_the_trial_goes_on(sweep, caplog):
    (result,) = sweep(
        lambda config: [tune.report(share()) for _ in range(2)] and None,
        scheduler=resizing_to({"cpu": 64}),
    )
    assert history(result, "CPU") == [1, 1]
    assert "keeps its share: it needs 64 CPU and this machine has 2 CPU" in caplog.text


def sharing(config):
    for step in range(load_state(default=0), 4):
        report_with_state(share(), step + 1)


@pytest.mark.parametrize(
    ("options", "bundles"),
    [
        ({}, [{"CPU": 8}]),
        ({"increase_by": {"CPU": 2}, "increase_by_times": 2}, [{"CPU": 5}]),
        ({"add_bundles": True, "reserve_resources": {"CPU": 5}}, [{"CPU": 1}] * 3),
    ],
)
def test_distribute_resources_gives_a_lone_trial_what_is_free(sweep, options, bundles):
    tuneyard.init(num_cpus=8)
    scheduler = ResourceChangingScheduler(
        resources_allocation_function=DistributeResources(**options)
    )
    (result,) = sweep(sharing, scheduler=scheduler)
    assert result._trial.placement_group_factory.bundles == bundles
    assert history(result, "CPU") == [1] + [sum(bundle["CPU"] for bundle in bundles)] * 3


def test_a_restore_keeps_the_share_that_the_scheduler_chose(sweep, folder, tmp_path):
    with pytest.raises(ConnectionAbortedError):
        sweep(
            sharing, scheduler=ResourceChangingScheduler(), callbacks=[Crash(tmp_path / "flag", 2)]
        )
    (result,) = tune.Tuner.restore(folder, sharing).fit()
    assert history(result, "CPU") == [1, 2, 2, 2]


def test_a_grown_trial_can_be_restored_on_a_smaller_machine(sweep, folder, tmp_path):
    tuneyard.init(num_cpus=4)
    with pytest.raises(ConnectionAbortedError):
        sweep(
            sharing, scheduler=ResourceChangingScheduler(), callbacks=[Crash(tmp_path / "flag", 2)]
        )
    tuneyard.init(num_cpus=2)
    assert tune.Tuner.restore(folder, sharing).fit().num_terminated == 1


class Edits(TrialScheduler):
    def __init__(self, edit):
        self.edit = edit

    def on_trial_result(self, tune_controller, trial, result):
        if result["training_iteration"] == 1:
            self.edit(trial)
        return self.CONTINUE


def set_and_undo(trial):
    config = trial.config
    trial.set_config(config | {"rate": 5})
    trial.set_config(config)


def change_in_place(trial):
    trial.config["rate"] = 5
    trial.set_config(trial.config)


@pytest.mark.parametrize(
    ("edit", "restarted"),
    [
        (lambda trial: trial.set_config(dict(reversed(copy.deepcopy(trial.config).items()))), 0),
        (set_and_undo, 0),
        (lambda trial: trial.update_resources({"cpu": 1, "gpu": 0.5}), 0),
        (lambda trial: trial.update_resources({"gpu": 0.25}), 0),
        (lambda trial: trial.update_resources({"cpu": 2, "gpu": 1, "memory": 1000}), 0),
        (lambda trial: trial.update_resources({"cpu": 1, "gpu": 2}), 1),
        (lambda trial: trial.update_resources({"cpu": 1}), 1),
        (lambda trial: trial.set_config(trial.config | {"rate": 1.0}), 1),
        (change_in_place, 1),
    ],
)
def test_only_a_change_of_devices_or_config_restarts_a_trial(sweep, tmp_path, edit, restarted):
    tuneyard.init(num_cpus=2, num_gpus=2)
    space = {"rate": 1, "steps": 3, "log": tmp_path / "log", "table": numpy.eye(2)}
    space["tags"] = set("abcdefghijklmnopqr")
    train = tune.with_resources(climb, {"cpu": 1, "gpu": 0.5})
    assert sweep(train, space, scheduler=Edits(edit)).num_terminated == 1
    assert (restarts(tmp_path / "log"), repeated_steps(tmp_path / "log")) == (restarted, 0)
