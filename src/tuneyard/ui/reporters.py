"""Progress output: a live table on a terminal, lines in a log, one updating line in a notebook."""

import contextlib
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence

from tuneyard.common.text import printable
from tuneyard.model.trial import Trial
from tuneyard.ui.summary import ProgressSummary, params, show


class Reporter:
    """Shows nothing. Subclasses override what they need."""

    interval = 10.0
    output_interval = 0.0
    """The least time between two calls of `show_output`."""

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

    def show_output(self, lines: Sequence[str]) -> None:
        """Show what trials have printed."""
        write("".join(f"{line}\n" for line in lines))

    def hide(self, hidden: bool) -> None:
        """Leave the terminal to a debugger, or take it back."""

    def close(self) -> None:
        pass

    def headline(self) -> str:
        parts = (self.summary.elapsed(), self.summary.counts(), self.summary.best())
        return " | ".join(filter(None, parts))


class Lines(Reporter):
    """One line for each thing that happens, for a log or a pipe. They are written at a tick."""

    def __init__(
        self, summary: ProgressSummary, every_result: bool, say: Callable[[str], None]
    ) -> None:
        super().__init__(summary)
        self._every_result = every_result
        self._say = say
        self._unsaid: deque[str] = deque()

    def open(self) -> None:
        super().open()
        self._say(f"Experiment {self.summary.folder} | {self.summary.resources()}")

    def tick(self) -> None:
        while self._unsaid:
            self._say(self._unsaid.popleft())
        super().tick()

    def refresh(self) -> None:
        self._say(f"{self.headline()} | {self.summary.resources()}")

    def reported(self, trial: Trial) -> None:
        if self._every_result:
            self._unsaid.append(f"{trial} step {trial.step}{self._score(trial)}")

    def borrowing_changed(self, trial: Trial) -> None:
        verb = "runs" if trial.borrowed else "no longer runs"
        self._unsaid.append(f"{trial} {verb} on borrowed capacity")

    def ended(self, trial: Trial) -> None:
        verb = "failed" if trial.status == Trial.ERROR else "finished"
        line = f"{trial} {verb} at step {trial.step}{self._score(trial)} {params(trial)}"
        self._unsaid.append(line.rstrip())

    def close(self) -> None:
        for line in [*self._unsaid, self.headline()]:
            self._say(line)

    def _score(self, trial: Trial) -> str:
        score = self.summary.score(trial)
        return "" if score is None else f" with {self.summary.metric}={show(score)}"


class Several(Reporter):
    """Tells each of some reporters."""

    def __init__(self, *reporters: Reporter) -> None:
        super().__init__(reporters[0].summary)
        self._reporters = reporters

    def open(self) -> None:
        for reporter in self._reporters:
            reporter.open()

    def tick(self) -> None:
        for reporter in self._reporters:
            reporter.tick()

    def reported(self, trial: Trial) -> None:
        for reporter in self._reporters:
            reporter.reported(trial)

    def borrowing_changed(self, trial: Trial) -> None:
        for reporter in self._reporters:
            reporter.borrowing_changed(trial)

    def ended(self, trial: Trial) -> None:
        for reporter in self._reporters:
            reporter.ended(trial)

    def close(self) -> None:
        for reporter in self._reporters:
            reporter.close()


def choose_reporter(summary: ProgressSummary, verbose: int) -> Reporter:
    if verbose == 0:
        return Reporter(summary)
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        from tuneyard.ui.notebook import NotebookTable

        return NotebookTable(summary)
    if sys.stdout and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
        from tuneyard.ui.table import LiveTable

        return LiveTable(summary)
    return Lines(summary, verbose > 1, say)


def say(line: str) -> None:
    write(f"{printable(line)}\n")


def write(text: str) -> None:
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    # A closed pipe or a full log is no reason to end an experiment.
    with contextlib.suppress(OSError):
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
