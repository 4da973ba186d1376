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

    def __init__(self, summary: ProgressSummary) -> None:
        self.summary = summary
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

    def borrowing_changed(self, trial: Trial) -> None:
        """It has begun, or ceased, to run on borrowed capacity."""

    def ended(self, trial: Trial) -> None:
        pass

    def close(self) -> None:
        pass

    def headline(self) -> str:
        parts = (self.summary.elapsed(), self.summary.counts(), self.summary.best())
        return " | ".join(filter(None, parts))


class Lines(Reporter):
    """One line for each thing that happens, for a log or a pipe."""

    def __init__(self, summary: ProgressSummary, every_result: bool) -> None:
        super().__init__(summary)
        self._every_result = every_result

    def open(self) -> None:
        super().open()
        say(f"Experiment {self.summary.folder} | {self.summary.resources()}")

    def refresh(self) -> None:
        say(f"{self.headline()} | {self.summary.resources()}")

    def reported(self, trial: Trial) -> None:
        if self._every_result:
            say(f"{trial} step {trial.step}{self._score(trial)}")

    def borrowing_changed(self, trial: Trial) -> None:
        say(f"{trial} {'runs' if trial.borrowed else 'no longer runs'} on borrowed capacity")

    def ended(self, trial: Trial) -> None:
        verb = "failed" if trial.status == Trial.ERROR else "finished"
        say(f"{trial} {verb} at step {trial.step}{self._score(trial)} {params(trial)}".rstrip())

    def close(self) -> None:
        say(self.headline())

    def _score(self, trial: Trial) -> str:
        score = self.summary.score(trial)
        return "" if score is None else f" with {self.summary.metric}={show(score)}"


class Notebook(Reporter):
    """One line that updates itself, so that a cell's output stays short."""

    interval = 1.0

    def open(self) -> None:
        from IPython.display import display

        say(f"Experiment {self.summary.folder}")
        self._line = display({"text/plain": self.headline()}, raw=True, display_id=True)

    def refresh(self) -> None:
        self._line.update(
            {"text/plain": f"{self.headline()}\n{self.summary.resources()}"}, raw=True
        )

    def close(self) -> None:
        self._line.update({"text/plain": self.headline()}, raw=True)


def choose_reporter(summary: ProgressSummary, verbose: int) -> Reporter:
    if verbose == 0:
        return Reporter(summary)
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return Notebook(summary)
    if sys.stdout and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from tuneyard.ui.table import LiveTable

        return LiveTable(summary)
    return Lines(summary, every_result=verbose > 1)


def say(line: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    # A closed pipe or a full log is no reason to end an experiment.
    with contextlib.suppress(OSError):
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding), flush=True)
