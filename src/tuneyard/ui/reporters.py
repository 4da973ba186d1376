"""Progress output: a live table on a terminal, lines in a log, one updating line in a notebook."""

import contextlib
import os
import sys
import time

from tuneyard.common.text import printable
from tuneyard.model.trial import Trial
from tuneyard.ui.summary import ProgressSummary, params, show


class Reporter:
    """Shows nothing. Subclasses override what they need."""

    interval = 10.0

    def __init__(self, tally: ProgressSummary) -> None:
        self.tally = tally
        self._due = 0.0

    def open(self) -> None:
        self._due = time.monotonic() + self.interval

    def tick(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + self.interval
            self.refresh()

    def refresh(self) -> None:
        pass

    def reported(self, trial: Trial) -> None:
        pass

    def lent(self, trial: Trial) -> None:
        """It has begun, or ceased, to run on borrowed capacity."""

    def ended(self, trial: Trial) -> None:
        pass

    def close(self) -> None:
        pass

    def summary(self) -> str:
        parts = (self.tally.elapsed(), self.tally.counts(), self.tally.best())
        return " | ".join(filter(None, parts))


class Lines(Reporter):
    def __init__(self, tally: ProgressSummary, every_result: bool) -> None:
        super().__init__(tally)
        self._every_result = every_result

    def open(self) -> None:
        super().open()
        say(f"Experiment {self.tally.folder} | {self.tally.resources()}")

    def refresh(self) -> None:
        say(f"{self.summary()} | {self.tally.resources()}")

    def reported(self, trial: Trial) -> None:
        if self._every_result:
            say(f"{trial} step {trial.step}{self._score(trial)}")

    def lent(self, trial: Trial) -> None:
        say(f"{trial} {'runs' if trial.borrowed else 'no longer runs'} on borrowed capacity")

    def ended(self, trial: Trial) -> None:
        verb = "failed" if trial.status == Trial.ERROR else "finished"
        say(f"{trial} {verb} at step {trial.step}{self._score(trial)} {params(trial)}".rstrip())

    def close(self) -> None:
        say(self.summary())

    def _score(self, trial: Trial) -> str:
        score = self.tally.score(trial)
        return "" if score is None else f" with {self.tally.metric}={show(score)}"


class Notebook(Reporter):
    interval = 1.0

    def open(self) -> None:
        from IPython.display import display

        say(f"Experiment {self.tally.folder}")
        self._line = display({"text/plain": self.summary()}, raw=True, display_id=True)

    def refresh(self) -> None:
        self._line.update({"text/plain": f"{self.summary()}\n{self.tally.resources()}"}, raw=True)

    def close(self) -> None:
        self._line.update({"text/plain": self.summary()}, raw=True)


def choose_reporter(tally: ProgressSummary, verbose: int) -> Reporter:
    if verbose == 0:
        return Reporter(tally)
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return Notebook(tally)
    if sys.stdout and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from tuneyard.ui.table import LiveTable

        return LiveTable(tally)
    return Lines(tally, every_result=verbose > 1)


def say(line: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    # A closed pipe or a full log is no reason to end an experiment.
    with contextlib.suppress(OSError):
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)
