"""How good a config each search finds within a budget, and how long freeze-thaw takes to choose."""

import functools
import itertools
import math
import pickle
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import tasks
from benchmarks.harness import measure, median, verdict

FULL_RUNS, HANDICAP, SEEDS = 10, 1.5, 20
OURS, PEER = "freeze-thaw", "Optuna"
METHODS = (OURS, PEER, "ASHA", "ASHA, promote=True", "BOHB", "random search")


def curves(options):
    print(f"The best validation loss after {FULL_RUNS} full runs' steps, over {SEEDS} seeds:")
    print(f"median (quartiles), and mean rank. {PEER} has {HANDICAP} times the steps.")
    outcomes = []
    for task in [*map(tasks.read, options.curves or ()), tasks.digits()]:
        outcomes.append((task, histories := _compare(task)))
        print(task.name)
        best = {method: [each[-1] for each in histories[method]] for method in METHODS}
        for method, losses in best.items():
            quartiles = "{1:.3f} ({0:.3f}-{2:.3f})".format(*statistics.quantiles(losses))
            print(f"  {method:20} {quartiles} {_mean_rank(task, losses):6.1f}")
        is_as_good = statistics.median(best[OURS]) <= statistics.median(best[PEER])
        print(f"  {OURS}", verdict(is_as_good, f"as good as {PEER}"))
    if options.plot:
        _plot(outcomes, options.plot)


def choices(options):
    runs = [measure(choose) for _ in range(options.rounds)]
    usual, slow = (1000 * median(runs, key) for key in ("seconds", "slowest"))
    print(f"One decision of {OURS}, with 200 trials: {usual:.1f} ms", verdict(usual < 50, "50 ms"))
    print(f"  the slowest of 100: {slow:.1f} ms")


def _compare(task):
    """By method and seed, the best loss so far after each step."""
    with tempfile.NamedTemporaryFile() as file, ThreadPoolExecutor(2) as pool:
        Path(file.name).write_bytes(pickle.dumps(task))

        def run(method, seed):
            losses = measure(search, path=file.name, method=method, seed=seed)["losses"]
            finite = (loss if math.isfinite(loss) else math.inf for loss in losses)
            return list(itertools.accumulate(finite, min))

        return {m: list(pool.map(functools.partial(run, m), range(SEEDS))) for m in METHODS}


def _mean_rank(task, losses):
    return statistics.geometric_mean(map(task.rank, losses))


def search(folder, path, method, seed):
    task = pickle.loads(Path(path).read_bytes())
    if method == PEER:
        return {"losses": on_optuna(task, seed, round(HANDICAP * FULL_RUNS * task.max_t))}
    from tuneyard.tune import schedulers
    from tuneyard.tune.search import BasicVariantGenerator
    from tuneyard.tune.search.bohb import TuneBOHB

    rungs = {"max_t": task.max_t, "reduction_factor": 3}
    scheduler = {
        OURS: schedulers.FreezeThawScheduler(task.max_t, seed, switch_cost=0),
        "ASHA": schedulers.ASHAScheduler(**rungs),
        "ASHA, promote=True": schedulers.ASHAScheduler(promote=True, **rungs),
        "BOHB": schedulers.HyperBandForBOHB(**rungs),
    }.get(method)
    searcher = TuneBOHB(seed=seed) if method == "BOHB" else BasicVariantGenerator(random_state=seed)
    budget = FULL_RUNS * task.max_t
    losses = _sweep(folder, task, scheduler, searcher, lambda seen: len(seen) >= budget)
    return {"losses": losses[:budget]}


def on_optuna(task, seed, budget):
    import optuna

    def objective(trial):
        config = {name: trial.suggest_float(name, 0, 1) for name in task.names}
        best = math.inf
        for step, loss in enumerate(task.curve(config), start=1):
            losses.append(loss)
            best = min(best, loss)
            trial.report(loss, step)
            if math.isnan(loss) or trial.should_prune():
                raise optuna.TrialPruned
        return best

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        study_name=f"seed {seed}",  # Its name decides each trial's bracket.
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.HyperbandPruner(1, task.max_t, reduction_factor=3),
    )
    losses = []
    while len(losses) < budget:
        study.optimize(objective, n_trials=1)
    return losses[:budget]


def choose(folder):
    """Time all that it does for each of 100 changes of trial, once there are 200 trials."""
    from tuneyard.tune.schedulers import FreezeThawScheduler

    def timed(method, begins):
        def call(self, controller, *arguments):
            began = time.perf_counter()
            answer = method(self, controller, *arguments)
            if begins and answer == self.PAUSE and len(controller.get_trials()) >= 200:
                seconds.append(0.0)
            if seconds and (answer == self.PAUSE or not begins):
                seconds[-1] += time.perf_counter() - began
            return answer

        return call

    seconds = []
    for hook in ("on_trial_result", "choose_trial_to_run", "_propose"):
        method = getattr(FreezeThawScheduler, hook)
        setattr(FreezeThawScheduler, hook, timed(method, begins=hook == "on_trial_result"))
    scheduler = FreezeThawScheduler(50, seed=0, switch_cost=0)
    _sweep(folder, tasks.made_up(), scheduler, None, lambda seen: len(seconds) > 100)
    return {"seconds": statistics.median(seconds), "slowest": max(seconds)}


def _sweep(folder, task, scheduler, searcher, is_enough):
    """Run one trial at a time, and return every loss in order."""
    import tuneyard
    from tuneyard import tune

    def replay(config):
        for loss in task.curve(config):
            tune.report({"loss": float(loss)})

    class Budget(tune.Stopper):
        def __call__(self, trial_id, result):
            seen.append(result["loss"])
            return False

        def stop_all(self):
            return is_enough(seen)

    seen = []
    tuneyard.init(num_cpus=1)
    tune.Tuner(
        replay,
        param_space=dict.fromkeys(task.names, tune.uniform(0, 1)),
        tune_config=tune.TuneConfig(
            metric="loss", mode="min", num_samples=-1, scheduler=scheduler, search_alg=searcher
        ),
        run_config=tune.RunConfig(storage_path=folder, verbose=0, stop=Budget()),
    ).fit()
    return seen


def _plot(outcomes, path):
    import matplotlib.pyplot as plt

    columns = min(3, len(outcomes))
    rows = math.ceil(len(outcomes) / columns)
    figure, grid = plt.subplots(
        rows, columns, figsize=(3.6 * columns, 3 * rows), squeeze=False, layout="constrained"
    )
    for axes, (task, histories) in zip(grid.flat, outcomes, strict=False):
        for method, runs in histories.items():
            steps = range(task.max_t // 2, len(runs[0]) + 1, task.max_t // 10)
            ranks = [_mean_rank(task, [run[step - 1] for run in runs]) for step in steps]
            width = 2.5 if method == OURS else 1.2
            axes.plot([step / task.max_t for step in steps], ranks, label=method, linewidth=width)
        axes.axvline(FULL_RUNS, color="grey", linestyle=":")
        axes.set(title=task.name, yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
    for unused in grid.flat[len(outcomes) :]:
        unused.set_axis_off()
    figure.supxlabel("Steps spent, in full runs")
    figure.supylabel("Rank of the best config found (1 is the best)")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(path, dpi=90)
