"""Whether ten times the work costs the driver more than ten times the CPU."""

import functools
import time

from benchmarks.harness import measure, median, paired, ratio, verdict

TRIALS, STEPS = 60, 9
FEW_TRIALS, MANY_STEPS = 4, 100
BY_TRIALS = (
    *("FIFO", "ASHA", "ASHA, promote=True", "HyperBand", "BOHB", "median rule", "PBT"),
    *("PBT, synch=True", "resizing", "freeze-thaw", "max_total_size", "paused_memory"),
)
BY_CHECKPOINTS = ("FIFO", "median rule", "PBT", "freeze-thaw", "num_to_keep", "max_total_size")
_SIZE = 1000


def growth(options):
    print(f"The driver's CPU time, for {TRIALS} and {10 * TRIALS} trials of {STEPS} steps")
    for case in BY_TRIALS:
        _compare(options, case, (TRIALS, STEPS), (10 * TRIALS, STEPS))
    print(f"The same, for {FEW_TRIALS} trials of {MANY_STEPS} and {10 * MANY_STEPS:,} checkpoints")
    for case in BY_CHECKPOINTS:
        _compare(options, case, (FEW_TRIALS, MANY_STEPS), (FEW_TRIALS, 10 * MANY_STEPS))


def _compare(options, case, small, large):
    sizes = {
        size: functools.partial(measure, sweep, case=case, size=size) for size in (small, large)
    }
    runs = paired(options.rounds, sizes)
    times = ratio(runs[large], runs[small])
    print(
        f"  {case:20} {median(runs[small]):5.2f} and {median(runs[large]):5.2f} s: "
        f"{times:4.1f} times",
        verdict(times <= 13, 13),
    )


def sweep(folder, case, size):
    import tuneyard
    from tuneyard import tune

    trials, steps = size

    class Model(tune.Trainable):
        def step(self):
            return {"loss": self.config["x"] + self.config["y"] / (self.iteration + 1)}

        def save_checkpoint(self, checkpoint_dir):
            return {"weights": bytes(_SIZE)}

        def load_checkpoint(self, checkpoint):
            pass

    space = {"x": tune.uniform(0, 1), "y": tune.uniform(0, 1)}
    budgets = {
        "num_to_keep": {"num_to_keep": steps // 2},
        "max_total_size": {"max_total_size": trials * steps * _SIZE // 2},
    }
    keep = {"checkpoint_score_attribute": "loss", "checkpoint_score_order": "min"}
    tuneyard.init(num_cpus=2)
    tuner = tune.Tuner(
        Model,
        param_space=space,
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", num_samples=trials, **_policies(case, steps, space)
        ),
        run_config=tune.RunConfig(
            storage_path=folder,
            verbose=0,
            stop={"training_iteration": steps},
            paused_memory="50MB" if case == "paused_memory" else None,
            checkpoint_config=tune.CheckpointConfig(
                checkpoint_frequency=1, **keep, **budgets.get(case, {})
            ),
        ),
    )
    began = time.process_time()
    results = tuner.fit()
    seconds = time.process_time() - began
    assert results.num_terminated == trials
    return {"seconds": seconds}


def _policies(case, steps, space):
    from tuneyard.tune import schedulers
    from tuneyard.tune.search import BasicVariantGenerator
    from tuneyard.tune.search.bohb import TuneBOHB

    rungs = {"max_t": steps, "reduction_factor": 3}
    population = functools.partial(
        schedulers.PopulationBasedTraining,
        "training_iteration",
        perturbation_interval=3,
        hyperparam_mutations=space,
    )
    make = {
        "ASHA": lambda: schedulers.ASHAScheduler(**rungs),
        "ASHA, promote=True": lambda: schedulers.ASHAScheduler(promote=True, **rungs),
        "paused_memory": lambda: schedulers.ASHAScheduler(promote=True, **rungs),
        "HyperBand": lambda: schedulers.HyperBandScheduler(**rungs),
        "BOHB": lambda: schedulers.HyperBandForBOHB(**rungs),
        "median rule": lambda: schedulers.MedianStoppingRule(
            "training_iteration", grace_period=steps // 2
        ),
        "PBT": population,
        "PBT, synch=True": lambda: population(synch=True),
        "resizing": schedulers.ResourceChangingScheduler,
        "freeze-thaw": lambda: schedulers.FreezeThawScheduler(steps, seed=0),
    }.get(case, schedulers.FIFOScheduler)
    searcher = TuneBOHB(seed=0) if case == "BOHB" else BasicVariantGenerator(random_state=0)
    return {"scheduler": make(), "search_alg": searcher}
