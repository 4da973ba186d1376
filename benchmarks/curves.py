"""How soon each scheduler finds a good config, on recorded learning curves."""

import json
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import measure

BUDGETS = (250, 500, 1000, 2000)
METHODS = ("random search", "ASHA", "ASHA, promote=True", "BOHB")
SEEDS = 20


def curves(options):
    if options.curves is None:
        print("Learning curves: skipped. Give --curves FILE, a TaskSet file from DPL.")
        return
    print(f"Best validation loss after {BUDGETS} steps: median (quartiles) of {SEEDS} seeds")
    for method in METHODS:

        def run(seed, method=method):
            return measure(search, path=str(options.curves.resolve()), method=method, seed=seed)

        with ThreadPoolExecutor(2) as pool:
            columns = zip(
                *(figures["best"] for figures in pool.map(run, range(SEEDS))), strict=True
            )
        cells = ("{1:.3f} ({0:.2f}-{2:.2f})".format(*statistics.quantiles(c)) for c in columns)
        print(f"  {method:20}", *cells, sep="  ")


def search(folder, path, method, seed):
    """Each config is answered with the curve of the nearest one that was recorded."""
    import numpy

    import tuneyard
    from tuneyard import tune
    from tuneyard.tune.schedulers import ASHAScheduler, HyperBandForBOHB
    from tuneyard.tune.search import BasicVariantGenerator
    from tuneyard.tune.search.bohb import TuneBOHB

    records = json.loads(Path(path).read_text())
    names = list(records[0]["hp"])
    # Ranks put each hyperparameter on the scale on which it was drawn.
    values = numpy.array([[record["hp"][name] for name in names] for record in records])
    places = values.argsort(axis=0).argsort(axis=0) / len(records)
    losses = numpy.array([record["valid"]["loss"][1:] for record in records])

    class Replay(tune.Trainable):
        def setup(self, config):
            self.curve = losses[((places - [config[n] for n in names]) ** 2).sum(axis=1).argmin()]

        def step(self):
            return {
                "loss": self.curve[self.iteration],
                "done": self.iteration + 1 == len(self.curve),
            }

        def save_checkpoint(self, checkpoint_dir):
            return {}

        def load_checkpoint(self, checkpoint):
            pass

    class Budget(tune.Stopper):
        def __call__(self, trial_id, result):
            seen.append(math.inf if math.isnan(result["loss"]) else result["loss"])
            return False

        def stop_all(self):
            return len(seen) >= BUDGETS[-1]

    seen = []
    shape = {"max_t": losses.shape[1], "reduction_factor": 3}
    schedulers = [
        None,
        ASHAScheduler(**shape),
        ASHAScheduler(promote=True, **shape),
        HyperBandForBOHB(**shape),
    ]
    tuneyard.init(num_cpus=1)
    tune.Tuner(
        Replay,
        param_space=dict.fromkeys(names, tune.uniform(0, 1)),
        tune_config=tune.TuneConfig(
            metric="loss",
            mode="min",
            num_samples=-1,
            scheduler=schedulers[METHODS.index(method)],
            search_alg=TuneBOHB(seed=seed)
            if method == "BOHB"
            else BasicVariantGenerator(random_state=seed),
        ),
        run_config=tune.RunConfig(storage_path=folder, verbose=0, stop=Budget(), paused_memory=0),
    ).fit()
    return {"best": [min(seen[:budget]) for budget in BUDGETS]}
