"""Helpers that tests, and the trials that they start, share."""

import contextlib
import json
import tempfile
import time
from pathlib import Path

import psutil

from tuneyard import tune

MARK = "TUNEYARD_TEST_RUN"


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def marked_processes(mark):
    """Every live process that descends from the test, however it has detached itself."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process != psutil.Process() and process.environ().get(MARK) == str(mark):
                found.append(process)
    return found


def report_with_state(metrics, state, padding=0):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "state.json").write_text(json.dumps(state))
        if padding:
            Path(folder, "weights").write_bytes(bytes(padding))
        tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(folder))


def load_state(checkpoint=None, default=None):
    checkpoint = checkpoint or tune.get_checkpoint()
    return json.loads(Path(checkpoint.path, "state.json").read_text()) if checkpoint else default


def note(path, *words):
    """Append a line in one write, which other processes cannot tear."""
    with open(path, "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def notes(path):
    return [line.split() for line in Path(path).read_text().splitlines()] if path.exists() else []


def history(result, key):
    lines = Path(result.path, "result.json").read_text().splitlines()
    return [json.loads(line).get(key) for line in lines]


def checkpoints(result):
    return sorted(path.name for path in Path(result.path).glob("checkpoint_*"))


class Crash(tune.Callback):
    """Ends the driver's loop mid-turn, as a crash would, once for each `flag` file."""

    def __init__(self, flag, after_results):
        self.flag, self.left = Path(flag), after_results

    def on_trial_result(self, **info):
        self.left -= 1
        if self.left < 0 and not self.flag.exists():
            self.flag.touch()
            raise ConnectionAbortedError("the driver crashes")
