"""Large checkpoints, and shares that are sized by measuring."""

import functools
import os
import sys
import time
from pathlib import Path

from benchmarks.harness import ROOT, measure, median, paired, peak_megabytes, ratio, verdict

MB = 10**6
WORST_CASES = {"memory": [470 * MB], "gpu": [0.25, 0.2]}
"""At 0.2 the largest trial has nothing to spare, and five of them fill the card to the byte."""


def checkpoints(options):
    run = measure(bohb, size=1400 * MB)
    print(f"BOHB, 36 trials, 1.4 GB checkpoints, paused_memory=0: {run['seconds']:.0f} s")
    print(f"  driver's peak {run['megabytes']:.0f} MB", verdict(run["megabytes"] < 200, "200 MB"))
    print(f"  {run['pauses']} pauses left {run['alive']} processes", verdict(not run["alive"], 0))


def sizing(options):
    for resource, label in (("memory", "Host memory"), ("gpu", "GPU memory (simulated)")):
        runs = paired(
            options.rounds,
            {
                share: functools.partial(measure, sized, resource=resource, share=share)
                for share in ("auto", *WORST_CASES[resource])
            },
        )
        auto = runs.pop("auto")
        failed = sum(run["failed"] for run in auto)
        print(f"{label}, varying eightfold: auto {median(auto):.1f} s, {failed} failed")
        for share, theirs in runs.items():
            times = ratio(theirs, auto)
            print(
                f"  reserving {share:,}: {median(theirs):.1f} s, so {times:.2f} times as soon",
                verdict(times >= 1.8 and not failed, 1.8),
            )


def bohb(folder, size):
    import psutil

    import tuneyard
    from tuneyard import tune
    from tuneyard.tune.schedulers import HyperBandForBOHB
    from tuneyard.tune.search.bohb import TuneBOHB

    class Model(tune.Trainable):
        def setup(self, config):
            self.weights = bytearray(b"w") * size

        def step(self):
            return {"loss": self.config["x"] ** 2 + 1 / (1 + self.iteration)}

        def save_checkpoint(self, checkpoint_dir):
            Path(checkpoint_dir, "weights").write_bytes(self.weights)

        def load_checkpoint(self, checkpoint_dir):
            with open(Path(checkpoint_dir, "weights"), "rb") as file:
                file.readinto(self.weights)

    class Census(tune.Callback):
        def on_step_end(self, trials, **info):
            for pid in (trial.last_result["pid"] for trial in trials if trial.status == "PAUSED"):
                paused[pid] = paused.get(pid) or psutil.pid_exists(pid)

    paused = {}
    tuneyard.init(num_cpus=2)
    policies = {"scheduler": HyperBandForBOHB(max_t=9), "search_alg": TuneBOHB(seed=0)}
    budget = tune.CheckpointConfig(max_total_size=8 * size + MB, checkpoint_at_end=False)
    began = time.perf_counter()
    results = tune.Tuner(
        Model,
        param_space={"x": tune.uniform(-1, 1)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=36, **policies),
        run_config=tune.RunConfig(
            storage_path=folder,
            verbose=0,
            paused_memory=0,
            checkpoint_config=budget,
            callbacks=[Census()],
        ),
    ).fit()
    assert results.num_terminated == 36
    figures = {"pauses": len(paused), "alive": sum(paused.values()), "megabytes": peak_megabytes()}
    return figures | {"seconds": time.perf_counter() - began}


def sized(folder, resource, share):
    """Steps sleep, as if they waited for a device."""
    import tuneyard
    from tuneyard import tune
    from tuneyard.tune.search import BasicVariantGenerator

    def train(config):
        if resource == "gpu":
            import torch

            # With its context of 0.5 GB, a trial takes from 1 GB to 8 GB of the card's 40.
            torch.cuda.use(int((1000 * config["width"] - 500) * MB))
        else:
            config["weights"] = bytearray(b"w") * int(50 * MB * config["width"])
        for _ in range(20):
            time.sleep(0.1)
            tune.report({})

    if resource == "gpu":
        os.environ["FAKE_GPU_GB"] = "40"
        sys.path.append(str(ROOT / "tests"))
        from fake_gpu import FakeGpus

        FakeGpus(Path(folder, "card"), 1).install()
    tuneyard.init(num_cpus=64, memory=1880 * MB)
    began = time.perf_counter()
    results = tune.Tuner(
        tune.with_resources(train, {"cpu": 1, resource: share}),
        param_space={"width": tune.loguniform(1, 8), "lr": tune.loguniform(1e-4, 1e-1)},
        tune_config=tune.TuneConfig(
            num_samples=100, search_alg=BasicVariantGenerator(random_state=0)
        ),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    ).fit()
    return {"seconds": time.perf_counter() - began, "failed": results.num_errors}
