"""The cost of one decision of the core, on a simulated cluster that is kept full."""

import random
import time

from benchmarks.harness import measure, median, paired, ratio, verdict


def decisions(options):
    runs = paired(options.rounds, {n: lambda n=n: measure(churn, gpus=n) for n in (1_000, 10_000)})
    costs = (f"{1e6 * median(theirs):.0f} µs at {gpus:,}" for gpus, theirs in runs.items())
    print("One decision, by simulated GPUs:", ", ".join(costs))
    growth = ratio(runs[10_000], runs[1_000])
    print(f"  grows {growth:.2f} times", verdict(growth <= 2, 2))


def churn(folder, gpus, count=5_000):
    """A random trial ends, and new ones of mixed sizes are submitted until one has to wait."""
    from tuneyard.core import commands, events
    from tuneyard.core.core import Core
    from tuneyard.core.lifecycle import Outcome
    from tuneyard.core.resources import Grant, Request
    from tuneyard.core.state import Rules

    rng, core, running, made = random.Random(0), Core(Rules()), [], 0
    for node in range(gpus // 8):
        core.handle(
            events.Granted(Grant(str(node), {"CPU": 64_000}, dict.fromkeys("01234567", 1000)))
        )

    def tell(event):
        orders = core.handle(event) + core.decide()
        running.extend(order.trial for order in orders if isinstance(order, commands.Start))

    def fill():
        nonlocal made
        while len(core.trials) == len(running):
            tell(events.Submitted(made, Request({"CPU": 1000}, (rng.choice([250, 500, 1000]),))))
            made += 1

    fill()
    began, before = time.perf_counter(), made
    for _ in range(count):
        index = rng.randrange(len(running))
        running[index], running[-1] = running[-1], running[index]
        tell(events.Exited(running.pop(), 1, Outcome.RETURNED))
        fill()
    return {"seconds": (time.perf_counter() - began) / (count + made - before)}
