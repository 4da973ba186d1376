"""What a call to a service costs, beside a call to a Ray actor."""

import statistics
import time

from benchmarks.harness import measure, median, paired, ratio, verdict


def calls(options):
    runs = paired(
        options.rounds,
        {"tuneyard": lambda: measure(on_tuneyard), "ray": lambda: measure(on_ray, uses_ray=True)},
    )
    for key, label, target in (("small", "A small call", 3), ("large", "A 100 MB argument", 1)):
        times = ratio(runs["ray"], runs["tuneyard"], key)
        ours, theirs = (1000 * median(runs[name], key) for name in ("tuneyard", "ray"))
        print(f"{label}: tuneyard {ours:.3f} ms, Ray actor {theirs:.3f} ms")
        print(f"  {times:.1f} times as fast", verdict(times >= target, target))


def on_tuneyard(folder):
    import tuneyard

    return _time(tuneyard.service(_adder(), "adder").add)


def on_ray(folder):
    import ray

    ray.init(num_cpus=2, include_dashboard=False)
    try:
        actor = ray.remote(_adder()).remote()
        return _time(lambda values: ray.get(actor.add.remote(values)))
    finally:
        ray.shutdown()


def _adder():
    class Adder:
        def add(self, values):
            return float(values.sum())

    return Adder


def _time(call):
    import numpy

    figures = {}
    for key, size, count in (("small", 4, 2000), ("large", 12_500_000, 20)):
        values, seconds = numpy.ones(size), []
        for _ in range(count):
            began = time.perf_counter()
            total = call(values)
            seconds.append(time.perf_counter() - began)
            assert total == size
        figures[key] = statistics.median(seconds)
    return figures
