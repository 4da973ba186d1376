"""Shrink each trial from 0.4 of a GPU to 0.2 after its first step, without restarting it.

    python examples/shrinking_shares.py [STORAGE_PATH]

More trials then fit on the GPU at once. The GPU is only declared and the training is simulated, so
this runs on any machine. To have tuneyard measure the trials and resize them for you, ask for
{"gpu": "auto"} and leave out the ResourceChangingScheduler.
"""

import math
import sys
import tempfile
import time
from pathlib import Path

import tuneyard
from tuneyard import tune
from tuneyard.tune.schedulers import ASHAScheduler, ResourceChangingScheduler
from tuneyard.tune.search.optuna import OptunaSearch


def train(config):
    checkpoint = tune.get_checkpoint()
    done = int(Path(checkpoint.path, "epoch").read_text()) if checkpoint else 0
    for epoch in range(done + 1, 13):
        time.sleep(0.1)
        loss = (math.log10(config["lr"]) + 2) ** 2 + 1 / epoch
        share = tune.get_context().get_trial_resources().required_resources["GPU"]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "epoch").write_text(str(epoch))
            tune.report(
                {"validation": {"loss": loss}, "share": share},
                checkpoint=tune.Checkpoint.from_directory(folder),
            )


def halve(tune_controller, trial, result, scheduler):
    """Called after each result. Returns the resources that the trial should have from now on."""
    first = scheduler._base_trial_resources.required_resources
    return tune.PlacementGroupFactory([{"GPU": first["GPU"] / 2}])


class ConcurrencyCounter(tune.Callback):
    """Records the largest number of trials that ran at once."""

    most = 0

    def on_step_end(self, iteration, trials, **info):
        self.most = max(self.most, sum(trial.status == "RUNNING" for trial in trials))


tuneyard.init(num_gpus=1)
counter = ConcurrencyCounter()
results = tune.Tuner(
    tune.with_resources(train, {"gpu": 0.4}),
    param_space={"lr": tune.loguniform(1e-4, 1)},
    tune_config=tune.TuneConfig(
        metric="validation/loss",
        mode="min",
        num_samples=10,
        search_alg=OptunaSearch(seed=0),
        scheduler=ResourceChangingScheduler(ASHAScheduler(max_t=12, grace_period=6), halve),
    ),
    run_config=tune.RunConfig(
        storage_path=sys.argv[1] if sys.argv[1:] else None,
        callbacks=[counter],
        failure_config=tune.FailureConfig(max_failures=2),
        checkpoint_config=tune.CheckpointConfig(
            num_to_keep=1,
            checkpoint_score_attribute="validation/loss",
            checkpoint_score_order="min",
        ),
    ),
).fit()

restarts = sum(result.metrics_dataframe["pid"].nunique() - 1 for result in results)
shares = sorted({result.metrics["share"] for result in results})
print(f"Final shares {shares}, {restarts} restarts, up to {counter.most} trials at once.")
