"""The files in a trial's folder that analysis code reads. All can be rebuilt from the journal."""

import contextlib
import csv
import io
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tuneyard.common.nested import Config, Metrics, flatten
from tuneyard.common.text import spreadsheet_text
from tuneyard.model.trial import ERROR_FILE, Trial
from tuneyard.store.readable import readable

PARAMS_FILE = "params.json"
RESULTS_FILE = "result.json"
SUPERSEDED_FILE = "superseded.json"
PROGRESS_FILE = "progress.csv"
SAVED_SCRIPTS = ".saved_scripts"
"""A folder with links to the user's own files, which is not to be uploaded."""
NAMES = (PARAMS_FILE, RESULTS_FILE, SUPERSEDED_FILE, PROGRESS_FILE)

Columns = dict[str, None]
"""The headings of a `progress.csv`, in order."""

_PARAMS_LIMIT = 250_000
"""Characters of `params.json`. It is written only once, so it can hold more than a result does."""


class ResultFiles:
    """Appends a running trial's results to `result.json` and `progress.csv`, in batches."""

    def __init__(self, trial: Trial, columns: Columns) -> None:
        """`columns` are those that the CSV file has so far."""
        self.columns = columns
        self.unwritten: list[tuple[int, Metrics]] = []
        self._folder = trial.local_path
        self._lines = _JsonLines(trial)
        self._sizes = {}
        for name in (RESULTS_FILE, PROGRESS_FILE):
            with self._open(name) as file:
                self._sizes[name] = file.tell()
        self.stale = bool(self._sizes[PROGRESS_FILE]) != bool(columns)
        """A result could not simply be appended, so the files need rebuilding."""

    def flush(self) -> None:
        results, self.unwritten = self.unwritten, []
        if not results:
            return
        rows = [flatten(metrics) for _, metrics in results]
        writer = csv.writer(table := io.StringIO())
        if not self.columns:
            self.columns = dict.fromkeys(rows[0])
            writer.writerow(_cells(self.columns))
        self.stale |= not all(row.keys() <= self.columns.keys() for row in rows)
        writer.writerows(_cells(map(row.get, self.columns)) for row in rows)
        try:
            self._write(PROGRESS_FILE, table.getvalue())
            self._write(RESULTS_FILE, "".join(itertools.starmap(self._lines.line, results)))
        except FileNotFoundError:  # The trial has deleted its folder.
            self.stale = True

    def close(self) -> None:
        """If the trial has written a file of the same name, move that aside and mark ours stale."""
        self.flush()
        for name, size in self._sizes.items():
            path = f"{self._folder}/{name}"
            try:
                if os.stat(path).st_size != size:
                    self.stale = True
                    os.replace(path, f"{self._folder}/own_{name}")
            except FileNotFoundError:
                self.stale = True

    def _write(self, name: str, text: str) -> None:
        with self._open(name) as file:
            if file.tell() != self._sizes[name]:  # The trial has written to it.
                self.stale = True
                return
            data = text.encode(errors="backslashreplace")
            self._sizes[name] += len(data)
            while data:
                data = data[file.write(data) :]

    def _open(self, name: str) -> IO[bytes]:
        return open(f"{self._folder}/{name}", "ab", buffering=0)


class _JsonLines:
    """Makes the lines of `result.json`. It converts each config once, not once for each result."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._config: Config | None = None
        self._opening = ""

    def line(self, step: int, metrics: Metrics) -> str:
        """A result, with the config that its step was run with."""
        if (config := self._trial.config_at(step)) is not self._config:
            self._config, self._opening = config, f'{{"config": {json.dumps(readable(config))}, '
        if "config" in metrics:
            return json.dumps(metrics) + "\n"
        return f"{self._opening}{json.dumps(metrics)[1:]}\n"


def params_text(trial: Trial) -> str:
    return json.dumps(readable(trial.config, _PARAMS_LIMIT), indent=2, sort_keys=True)


def write_params(trial: Trial) -> None:
    os.makedirs(trial.local_path, exist_ok=True)
    with _open(trial.local_path, PARAMS_FILE, "w") as file:
        file.write(params_text(trial))


def write_error(trial: Trial) -> None:
    if trial.failure:
        os.makedirs(trial.local_path, exist_ok=True)
        with _open(trial.local_path, ERROR_FILE, "a") as file:
            text = trial.failure.details or trial.failure.summary
            print(f"Failure {max(trial.num_failures, 1)} of {trial}\n{text}\n", file=file)


def rebuild(trial: Trial, results: Callable[[bool], Iterable[tuple[int, Metrics]]]) -> Columns:
    """Write the result files anew. `results(True)` gives the superseded results, else the rest."""
    write_params(trial)
    lines = _JsonLines(trial)
    columns: Columns = {}
    with _replacing(trial.local_path, RESULTS_FILE) as file:
        for step, metrics in results(False):
            file.write(lines.line(step, metrics))
            columns.update(dict.fromkeys(flatten(metrics)))
    with _replacing(trial.local_path, PROGRESS_FILE) as file:
        writer = csv.writer(file)
        if columns:
            writer.writerow(_cells(columns))
        for flat in (flatten(metrics) for _, metrics in results(False)):
            writer.writerow(_cells(map(flat.get, columns)))
    if superseded := [lines.line(*result) for result in results(True)]:
        with _replacing(trial.local_path, SUPERSEDED_FILE) as file:
            file.writelines(superseded)
    return columns


def read_results(folder: str) -> Iterator[Metrics]:
    with contextlib.suppress(FileNotFoundError), _open(folder, RESULTS_FILE, "r") as file:
        yield from parse_results(file)


def parse_results(lines: Iterable[str]) -> Iterator[Metrics]:
    # A line without its end is still being written, or was cut short by a crash.
    return (json.loads(line) for line in lines if line.endswith("\n"))


def _cells(values: Iterable[Any]) -> list[Any]:
    return [spreadsheet_text(v) if type(v) is str and not v[:1].isalnum() else v for v in values]


def _open(folder: str, name: str, mode: str) -> IO[str]:
    path = os.path.join(folder, name)
    return open(path, mode, encoding="utf-8", errors="backslashreplace", newline="")


@contextlib.contextmanager
def _replacing(folder: str, name: str) -> Iterator[IO[str]]:
    draft = Path(folder, f".{name}.new")
    try:
        with _open(folder, draft.name, "w") as file:
            yield file
        draft.replace(draft.with_name(name))
    finally:
        draft.unlink(missing_ok=True)
