"""`python -m benchmarks [NAME...]`. docs/benchmarks.md has the method and the last figures."""

import argparse
import os
from pathlib import Path

from benchmarks import (
    commands,
    curves,
    decisions,
    growth,
    memory,
    overhead,
    packing,
    page,
    services,
    slurm,
)

BENCHMARKS = {
    "trials": overhead.trials,
    "reports": overhead.reports,
    "pytorch": overhead.pytorch,
    "sleepers": overhead.sleepers,
    "pauses": overhead.pauses,
    "scripts": commands.scripts,
    "commands": commands.commands,
    "decisions": decisions.decisions,
    "scale": overhead.scale,
    "growth": growth.growth,
    "checkpoints": memory.checkpoints,
    "sizing": memory.sizing,
    "packing": packing.packing,
    "calls": services.calls,
    "page": page.page,
    "slurm": slurm.slurm,
    "curves": curves.curves,
    "choices": curves.choices,
}

parser = argparse.ArgumentParser(prog="python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--curves", type=Path, nargs="+", metavar="FILE", help="recorded curves")
parser.add_argument("--plot", type=Path, metavar="FILE", help="in curves: draw the result here")
parser.add_argument("--sweep", type=Path, metavar="DIR", help="in page: keep its sweep here")
parser.add_argument("--skip-ray-default", action="store_true", help="in trials, reports, pytorch")
options = parser.parse_args()
for name in set(options.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {name!r}")

os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
for name in options.names or BENCHMARKS:
    BENCHMARKS[name](options)
