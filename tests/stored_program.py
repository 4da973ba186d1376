"""The user's code behind the experiments in tests/stored, which name its classes and functions.

Add to it freely, but rename nothing. It uses public names only, so that every release can run it.
"""

import json
import os
import pickle
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

import tuneyard
from tuneyard import tune
from tuneyard.tune import schedulers, search

STEPS = 4
GENERATING = "TUNEYARD_GENERATING"
"""Set only while an archive is written, so that a restored experiment is not killed again."""


def load(checkpoint):
    return json.loads(Path(checkpoint.path, "state.json").read_text())


def climb(config):
    """Gains `rate` with each step, and saves after each."""
    state = load(start) if (start := tune.get_checkpoint()) else {"step": 0, "score": 0.0}
    while state["step"] < STEPS:
        state = {"step": state["step"] + 1, "score": state["score"] + config["rate"]}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.json").write_text(json.dumps(state))
            tune.report(state, checkpoint=tune.Checkpoint.from_directory(folder))
        if config.get("fails"):
            raise tune.TuneError("it was told to fail")


class Counter:
    def __init__(self, origin):
        self.origin, self.count = origin, 0

    def add(self):
        self.count += 1
        return self.count, type(self.origin).__name__

    def save_checkpoint(self, folder):
        Path(folder, "count").write_text(str(self.count))

    def load_checkpoint(self, folder):
        self.count = int(Path(folder, "count").read_text())


def count(config):
    """Keeps a service's handle in its checkpoints, so that the service returns from its files."""
    if start := tune.get_checkpoint():
        step, counter = pickle.loads(Path(start.path, "handle").read_bytes())
    else:
        step, counter = 0, tuneyard.service(Counter, "counter", args=(tune.Checkpoint("/"),))
    for step in range(step + 1, STEPS + 1):  # noqa: B020
        score, origin = counter.add()
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "handle").write_bytes(pickle.dumps((step, counter)))
            Path(folder, "state.json").write_text(json.dumps({"step": step, "score": score}))
            result = {"step": step, "score": score, "origin": origin}
            tune.report(result, checkpoint=tune.Checkpoint.from_directory(folder))


@dataclass(frozen=True)
class Optimizer:
    name: str


class Kill(tune.Callback):
    """Kills the driver at a result, once every service has saved its state."""

    def __init__(self, after_results):
        self.left = after_results

    def on_trial_result(self, trial, **info):
        self.left -= 1
        if self.left < 0 and GENERATING in os.environ:
            for service in Path(trial.path).parent.glob("services_*/*"):
                while not (service / "checkpoint").exists():
                    os.sched_yield()
            os.kill(os.getpid(), signal.SIGKILL)


class CountResults(tune.Callback):
    seen = 0

    def on_trial_result(self, result, **info):
        self.seen += 1
        result["seen"] = self.seen

    def get_state(self):
        return self.seen

    def set_state(self, state):
        self.seen = state


class OwnASHA(schedulers.ASHAScheduler):
    """Holds our objects, and two names for one list, in its attributes."""

    def __init__(self):
        super().__init__(max_t=STEPS, reduction_factor=2, promote=True)
        self.domain, self.origin = tune.randn(), tune.Checkpoint("/")
        self.added = self.alias = []

    def on_trial_add(self, tune_controller, trial):
        self.controller = tune_controller
        self.added.append(trial)
        assert self.alias == tune_controller.get_trials()


class OwnSearcher(search.Searcher):
    made = 0

    def suggest(self, trial_id):
        self.made += 1
        return {"rate": 1 + self.made / 10}


def never(trial_id, result):
    return False


def no_constraint(trial):
    return [0.0]
