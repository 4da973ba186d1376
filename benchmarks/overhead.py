"""What a trial that does nothing costs."""

import time

from benchmarks.harness import measure, median, paired, peak_megabytes, ratio, verdict


def trials(options, count=200):
    runs = paired(
        options.rounds,
        {
            "tuneyard": lambda: measure(on_tuneyard, count=count),
            "ray": lambda: measure(on_ray, count=count, uses_ray=True),
            "optuna 1": lambda: measure(on_optuna, count=count, jobs=1),
            "optuna 2": lambda: measure(on_optuna, count=count, jobs=2),
        },
    )
    optuna = min(runs["optuna 1"], runs["optuna 2"], key=median)
    print(f"{count} empty trials: tuneyard {median(runs['tuneyard']):.2f} s")
    for peer, theirs, target in (
        ("Ray Tune, reuse_actors=True", runs["ray"], 10),
        ("Optuna on SQLite", optuna, 3),
    ):
        times = ratio(theirs, runs["tuneyard"])
        print(
            f"  {peer}: {median(theirs):.2f} s, so {times:.1f} times as fast",
            verdict(times >= target, target),
        )


def scale(options):
    runs = paired(
        options.rounds,
        {count: lambda n=count: measure(on_tuneyard, count=n) for count in (2_000, 20_000)},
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


def on_tuneyard(folder, count):
    import tuneyard
    from tuneyard import tune

    tuneyard.init(num_cpus=2)
    return _sweep(tune, folder, count) | {"megabytes": peak_megabytes()}


def on_ray(folder, count):
    import ray
    from ray import tune

    ray.init(num_cpus=2, include_dashboard=False)
    try:
        return _sweep(tune, folder, count, reuse_actors=True)
    finally:
        ray.shutdown()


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


def _sweep(tune, folder, count, **options):
    def empty(config):
        tune.report({"loss": config["x"] ** 2})

    tuner = tune.Tuner(
        empty,
        param_space={"x": tune.uniform(-1, 1)},
        tune_config=tune.TuneConfig(metric="loss", mode="min", num_samples=count, **options),
        run_config=tune.RunConfig(storage_path=folder, verbose=0),
    )
    began = time.perf_counter()
    results = tuner.fit()
    seconds = time.perf_counter() - began
    assert results.num_terminated == count
    return {"seconds": seconds, "each": seconds / count}
