"""Writes an archive of experiments with whichever tuneyard and Optuna this Python imports.

An archive shows what a release really stored, so write one for each new format and never again:

    python tests/stored/generate.py tests/stored/format_2.tar.xz
    pip install --no-deps --target /tmp/oldest optuna==4.0.0
    PYTHONPATH=/tmp/oldest python tests/stored/generate.py \\
        tests/stored/format_2_oldest_optuna.tar.xz optuna optuna_samplers optuna_grid bohb

The archives `format_1_*` were written in this way with release 0.1.0 (commit ab14195) installed,
on Python 3.11; that release cannot store `optuna_samplers` under Optuna 5. Names after the
archive's choose among `cases`.
"""

import datetime
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

TRIALS, RESULTS_BEFORE_KILL = 5, 7


def cases():
    """For each experiment, the arguments in which it differs from the usual one in `run`."""
    import optuna
    import stored_program as program

    from tuneyard import tune
    from tuneyard.tune import schedulers, search, stopper
    from tuneyard.tune.search.bohb import TuneBOHB
    from tuneyard.tune.search.hyperopt import HyperOptSearch
    from tuneyard.tune.search.optuna import OptunaSearch

    class InScript(schedulers.HyperBandScheduler):
        """Stored by value, since no module has it."""

    samplers, halving = optuna.samplers, {"max_t": program.STEPS, "reduction_factor": 2}
    optimizers = tune.choice([program.Optimizer("adam"), program.Optimizer("sgd")])
    objects = {"optimizer": optimizers, "kind": program.Optimizer, "shape": (2, 3)}
    genetic = samplers.NSGAIISampler(
        population_size=2,
        seed=0,
        crossover=samplers.nsgaii.BLXAlphaCrossover(0.3),
        constraints_func=program.no_constraint,
    )
    plateau = stopper.TrialPlateauStopper("score"), stopper.ExperimentPlateauStopper("score")
    return {
        "finished": {"space": objects, "kill": False},
        "run_twice": {"kill": False, "runs": 2},
        "failed": {
            "space": {"fails": tune.grid_search([False, True])},
            "num_samples": 1,
            "kill": 0,
        },
        "killed": {"space": objects, "keep": 1},
        "paused": {"scheduler": schedulers.ASHAScheduler(**halving, promote=True)},
        "hyperband": {"scheduler": schedulers.HyperBandScheduler(**halving)},
        "median": {
            "scheduler": schedulers.ResourceChangingScheduler(
                schedulers.MedianStoppingRule("training_iteration", grace_period=1)
            )
        },
        "pbt": {
            "scheduler": schedulers.PopulationBasedTraining(
                "training_iteration",
                perturbation_interval=1,
                hyperparam_mutations={"rate": tune.uniform(1, 2)},
            ),
        },
        "stoppers": {
            "stop": stopper.CombinedStopper(
                *plateau,
                stopper.MaximumIterationStopper(program.STEPS),
                stopper.FunctionStopper(program.never),
                stopper.TimeoutStopper(3600),
                stopper.NoopStopper(),
            ),
            "time_budget_s": datetime.timedelta(hours=1),
        },
        "optuna": {
            "search_alg": search.ConcurrencyLimiter(OptunaSearch(seed=0), 1),
            "scheduler": schedulers.ASHAScheduler(**halving),
        },
        "optuna_samplers": {
            "search_alg": OptunaSearch(sampler=samplers.PartialFixedSampler({"n": 1}, genetic)),
            "space": {"n": optuna.distributions.IntDistribution(0, 9)},
        },
        "optuna_grid": {
            "search_alg": OptunaSearch(
                sampler=samplers.GridSampler({"rate": [1.1, 1.2, 1.3, 1.4, 1.5]}, seed=3)
            )
        },
        "bohb": {"scheduler": schedulers.HyperBandForBOHB(**halving), "search_alg": TuneBOHB()},
        "hyperopt": {"search_alg": HyperOptSearch(n_initial_points=2)},
        "repeater": {"search_alg": search.Repeater(search.BasicVariantGenerator(), 2)},
        "own_policies": {
            "scheduler": program.OwnASHA(),
            "search_alg": search.ConcurrencyLimiter(program.OwnSearcher(), 2),
        },
        "in_script": {"scheduler": InScript(**halving)},
        "service": {"trainable": program.count, "num_samples": 1, "kill": 2},
    }


def run(name):
    import stored_program as program

    import tuneyard
    from tuneyard import tune

    case = {"num_samples": TRIALS} | cases()[name]
    kill, runs = case.pop("kill", RESULTS_BEFORE_KILL), case.pop("runs", 1)
    tuneyard.init(num_cpus=1, num_gpus=0)
    tuner = tune.Tuner(
        case.pop("trainable", program.climb),
        param_space={"rate": tune.uniform(1, 2)} | case.pop("space", {}),
        run_config=tune.RunConfig(
            name=name,
            storage_path=".",
            verbose=0,
            stop=case.pop("stop", {"step": program.STEPS}),
            checkpoint_config=tune.CheckpointConfig(num_to_keep=case.pop("keep", 2)),
            callbacks=[program.CountResults(), *([program.Kill(kill)] if kill else [])],
        ),
        tune_config=tune.TuneConfig(metric="score", mode="max", **case),
    )
    for _ in range(runs):
        tuner.fit()


def write_archive(archive, names):
    import stored_program as program

    with tempfile.TemporaryDirectory() as folder, tarfile.open(archive, "w:xz") as tar:
        # Pickles and tracebacks name source files, so the code runs from a copy.
        for source in (__file__, program.__file__):
            Path(folder, Path(source).name).write_bytes(Path(source).read_bytes())
        for name in names:
            command = [sys.executable, "-W", "ignore", "generate.py", name]
            ended = subprocess.run(command, cwd=folder, env=os.environ | {program.GENERATING: "1"})
            assert ended.returncode in (0, -signal.SIGKILL), name
        for name in names:
            tar.add(Path(folder, name), name)


if __name__ == "__main__":
    if sys.argv[1].endswith(".tar.xz"):
        sys.path.append(str(Path(__file__).parents[1]))
        write_archive(sys.argv[1], sys.argv[2:] or list(cases()))
    else:
        run(sys.argv[1])
