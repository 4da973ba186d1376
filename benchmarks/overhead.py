"""What trials, reports and pauses cost, beside Ray Tune and beside the floor."""

import functools
import importlib
import itertools
import math
import statistics
import time

from benchmarks import floor, workloads
from benchmarks.harness import measure, median, paired, peak_megabytes, ratio, verdict


def trials(options):
    run = functools.partial(measure, sweep, peer="tuneyard", work="empty", count=200)
    others = {f"optuna {n}": lambda n=n: measure(on_optuna, count=200, jobs=n) for n in (1, 2)}
    others["reuse"] = lambda: run(reuse_actors=True)
    runs = _compare(options, "200 empty trials", "empty", 200, target=3, others=others)
    optuna = min(runs["optuna 1"], runs["optuna 2"], key=median)
    _versus("Optuna on SQLite", optuna, runs["tuneyard"])
    print(f"200 empty trials, reuse_actors=True: tuneyard {median(runs['reuse']):.2f} s")
    _versus("Ray Tune, reuse_actors=True", runs["ray"], runs["reuse"], 30)


def reports(options):
    _compare(options, "2 trials of 2,000 reports", "chatty", 2, target=2.5)


def pytorch(options):
    _compare(options, "12 PyTorch trials of about a second", "pytorch", 12, target=1.15)


def sleepers(options):
    count, cpus = 10_000, 64
    seconds = measure(sweep, peer="tuneyard", work="sleepy", count=count, cpus=cpus)["seconds"]
    ideal = math.ceil(count / cpus)
    late = seconds / ideal - 1
    print(f"{count:,} trials that sleep 1 s, on {cpus} declared CPUs: {seconds:.1f} s")
    print(f"  ideal: {ideal} s, so {late:.1%} over that", verdict(late <= 0.05, "5%"))


def pauses(options):
    runs = paired(
        options.rounds,
        {
            peer: lambda p=peer: measure(paused, peer=p, uses_ray=p == "ray")
            for peer in ("tuneyard", "ray")
        },
    )
    print(f"Pause and resume of a PyTorch trial: tuneyard {1000 * median(runs['tuneyard']):.1f} ms")
    _versus("Ray Tune, default", runs["ray"], runs["tuneyard"], 100)


def scale(options):
    runs = paired(
        options.rounds,
        {
            n: lambda n=n: measure(sweep, peer="tuneyard", work="empty", count=n)
            for n in (2_000, 20_000)
        },
    )
    for count, theirs in runs.items():
        print(
            f"{count:,} empty trials: {1000 * median(theirs, 'each'):.2f} ms each, "
            f"driver's peak {median(theirs, 'megabytes'):.0f} MB"
        )
    growth = ratio(runs[20_000], runs[2_000], "each")
    print(f"  cost of a trial grows {growth:.2f} times", verdict(growth <= 1.3, "1.3"))
    peak = max(run["megabytes"] for run in runs[2_000])
    print(f"  highest peak on 2,000: {peak:.0f} MB", verdict(peak < 150, "150 MB"))


def _compare(options, title, work, count, target, others=None):
    run = functools.partial(measure, sweep, work=work, count=count)
    runs = paired(
        options.rounds,
        {
            "tuneyard": lambda: run(peer="tuneyard"),
            "ray": lambda: run(peer="ray", uses_ray=True, reuse_actors=True),
            "floor": lambda: measure(on_the_floor, work=work, count=count),
            **(others or {}),
        },
    )
    print(f"{title}: tuneyard {median(runs['tuneyard']):.2f} s")
    _versus("Ray Tune, reuse_actors=True", runs["ray"], runs["tuneyard"])
    if not options.skip_ray_default:  # It takes minutes, so it runs once.
        seconds = run(peer="ray", uses_ray=True)["seconds"]
        times = seconds / median(runs["tuneyard"])
        print(f"  Ray Tune, default: {seconds:.2f} s, so {times:.1f} times as fast")
    times = ratio(runs["tuneyard"], runs["floor"])
    print(
        f"  floor: {median(runs['floor']):.2f} s, so {times:.2f} times that",
        verdict(times <= target, target),
    )
    return runs


def _versus(peer, theirs, ours, target=None):
    times = ratio(theirs, ours)
    print(
        f"  {peer}: {median(theirs):.2f} s, so {times:.1f} times as fast",
        verdict(times >= target, target) if target else "",
    )


def sweep(folder, peer, work, count, cpus=2, **options):
    tune, train = _library(peer, cpus), workloads.by_value(work)
    tuner = tune.Tuner(
        lambda config: train(tune.report, config["x"]),
        param_space={"x": tune.uniform(-1, 1)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=count, **options),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    )
    began = time.perf_counter()
    results = tuner.fit()
    seconds = time.perf_counter() - began
    assert results.num_terminated == count
    return {"seconds": seconds, "each": seconds / count, "megabytes": peak_megabytes()}


def on_the_floor(folder, work, count):
    began = time.perf_counter()
    if work == "pytorch":  # Like the others, it has to import PyTorch, though only once.
        workloads.import_pytorch()
    floor.run(folder, count, lambda report: getattr(workloads, work)(lambda metrics: report(), 0.5))
    return {"seconds": time.perf_counter() - began}


def paused(folder, peer):
    """The median time from a step's end to the next one's start, with a pause in between."""
    tune = _library(peer)
    schedulers = importlib.import_module(f"{peer}.tune.schedulers")

    class AlwaysPause(schedulers.FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            steps.append(result)
            return self.PAUSE

    class Model(tune.Trainable):
        def setup(self, config):
            import torch

            self.torch, self.network = torch, torch.nn.Linear(256, 256)
            self.optimizer = torch.optim.Adam(self.network.parameters())

        def step(self):
            began = time.time()
            self.network(self.torch.ones(256)).sum().backward()
            self.optimizer.step()
            return {"began": began, "ended": time.time()}

        def save_checkpoint(self, folder):
            self.torch.save(
                (self.network.state_dict(), self.optimizer.state_dict()), f"{folder}/pt"
            )

        def load_checkpoint(self, folder):
            weights, moments = self.torch.load(f"{folder}/pt")
            self.network.load_state_dict(weights)
            self.optimizer.load_state_dict(moments)

    steps = []
    running = tune.RunConfig(storage_path=folder, verbose=0, stop={"training_iteration": 5})
    tuning = tune.TuneConfig(scheduler=AlwaysPause())
    assert tune.Tuner(Model, tune_config=tuning, run_config=running).fit().num_terminated
    gaps = [after["began"] - before["ended"] for before, after in itertools.pairwise(steps)]
    assert len(gaps) >= 3
    return {"seconds": statistics.median(gaps)}


def on_optuna(folder, count, jobs):
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        storage=f"sqlite:///{folder}/study.db", sampler=optuna.samplers.RandomSampler()
    )
    began = time.perf_counter()
    study.optimize(lambda trial: trial.suggest_float("x", -1, 1) ** 2, count, n_jobs=jobs)
    seconds = time.perf_counter() - began
    assert len(study.trials) == count
    return {"seconds": seconds}


def _library(peer, cpus=2):
    """Its start-up is not timed. Ray shuts down at exit."""
    options = {"include_dashboard": False} if peer == "ray" else {}
    importlib.import_module(peer).init(num_cpus=cpus, **options)
    return importlib.import_module(f"{peer}.tune")
