"""Each measurement runs in a new interpreter, with an empty folder for its files."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent

_CALL = """
import importlib, json, pathlib, sys
module, name, folder, arguments = sys.argv[1:]
figures = getattr(importlib.import_module(module), name)(folder, **json.loads(arguments))
pathlib.Path(folder, "figures.json").write_text(json.dumps(figures))
"""


def measure(function, *, uses_ray=False, under=None, **arguments):
    """Call `function(folder, **arguments)` elsewhere, and return the dict that it returns."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        target = [function.__module__, function.__name__, folder, json.dumps(arguments)]
        command, environment = [sys.executable, "-c", _CALL, *target], dict(os.environ)
        if uses_ray:
            command, environment = _keep_ray_local(command, environment, folder)
        if under:
            command = [ROOT / "scripts" / under, *command]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{function.__name__} failed:\n{done.stderr[-3000:]}")
        return json.loads(Path(folder, "figures.json").read_text())


def can_run(script):
    trial = subprocess.run([ROOT / "scripts" / script, "true"], capture_output=True)
    return trial.returncode == 0


def paired(rounds, contenders):
    """Run the contenders in turn, round after round, so that a slow minute hits them all."""
    figures = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            figures[name].append(run())
    return figures


def median(runs, key="seconds"):
    return statistics.median(run[key] for run in runs)


def ratio(above, below, key="seconds"):
    return statistics.median(a[key] / b[key] for a, b in zip(above, below, strict=True))


def verdict(met, target):
    return f"(target: {target}, {'met' if met else 'MISSED'})"


def peak_megabytes():
    """Of this process alone. `ru_maxrss` would count what its parent held before the exec."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def _keep_ray_local(command, environment, folder):
    """By default Ray calls out. scripts/loopback-only says how, and needs root to fence it in."""
    if can_run("loopback-only"):
        return [ROOT / "scripts" / "loopback-only", *command], environment
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    return command, environment | {
        "HOME": folder,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
