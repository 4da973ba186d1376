"""The files in a trial's folder that analysis code reads. All can be rebuilt from the journal."""

import contextlib
import csv
import json
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from tuneyard.common.nested import Config, Metrics, flatten
from tuneyard.common.plain import LimitError, plain
from tuneyard.common.text import spreadsheet_text
from tuneyard.store.trial import ERROR_FILE, Trial

PARAMS_FILE = "params.json"
RESULTS_FILE = "result.json"
SUPERSEDED_FILE = "superseded.json"
PROGRESS_FILE = "progress.csv"

_MAX_CONFIG_VALUE = 10_000


class ResultFiles:
    """Appends a running attempt's results to `result.json` and `progress.csv`."""

    def __init__(self, trial: Trial) -> None:
        self.stale = False
        """A result could not simply be appended, so the files need rebuilding."""
        self._config = _readable(trial.config)
        self._json = _open(trial.path, RESULTS_FILE, "a")
        self._csv = _open(trial.path, PROGRESS_FILE, "a+")
        self._csv.seek(0)
        self._columns = dict.fromkeys(next(csv.reader(self._csv), ()))
        self._csv.seek(0, os.SEEK_END)
        self._writer = csv.writer(self._csv)

    def append(self, metrics: Metrics) -> None:
        flat = flatten(metrics)
        if not self._columns:
            self._columns = dict.fromkeys(flat)
            self._writer.writerow(map(_cell, flat))
        self.stale |= not flat.keys() <= self._columns.keys()
        self._writer.writerow([_cell(flat.get(column)) for column in self._columns])
        self._json.write(_line(metrics, self._config))
        self._csv.flush()
        self._json.flush()

    def close(self) -> None:
        with self._json, self._csv:
            pass


def write_params(trial: Trial) -> None:
    os.makedirs(trial.path, exist_ok=True)
    with _open(trial.path, PARAMS_FILE, "w") as file:
        file.write(json.dumps(_readable(trial.config), indent=2, sort_keys=True))


def write_error(trial: Trial) -> None:
    if trial.failure:
        os.makedirs(trial.path, exist_ok=True)
        with _open(trial.path, ERROR_FILE, "a") as file:
            text = trial.failure.details or trial.failure.summary
            print(f"Failure {max(trial.num_failures, 1)} of {trial}\n{text}\n", file=file)


def rebuild(trial: Trial, results: Callable[[bool], Iterable[Metrics]]) -> None:
    """Write the result files anew, given the current results or, with True, the superseded."""
    config = _readable(trial.config)
    columns: dict[str, None] = {}
    with _replacing(trial.path, RESULTS_FILE) as file:
        for metrics in results(False):
            file.write(_line(metrics, config))
            columns.update(dict.fromkeys(flatten(metrics)))
    with _replacing(trial.path, PROGRESS_FILE) as file:
        writer = csv.writer(file)
        if columns:
            writer.writerow(map(_cell, columns))
        for flat in map(flatten, results(False)):
            writer.writerow([_cell(flat.get(column)) for column in columns])
    if superseded := [_line(metrics, config) for metrics in results(True)]:
        with _replacing(trial.path, SUPERSEDED_FILE) as file:
            file.writelines(superseded)


def read_results(folder: str) -> Iterator[Metrics]:
    with contextlib.suppress(FileNotFoundError), _open(folder, RESULTS_FILE, "r") as file:
        # A line without its end is still being written, or was cut short by a crash.
        yield from (json.loads(line) for line in file if line.endswith("\n"))


def _line(metrics: Metrics, config: Config) -> str:
    return json.dumps({"config": config, **metrics}) + "\n"


def _cell(value: Any) -> Any:
    return spreadsheet_text(value) if type(value) is str else value


def _readable(config: Config) -> Config:
    """A config as JSON can hold it. A bulky value is abridged, since every result repeats it."""
    readable = {}
    for key, value in config.items():
        try:
            converted = _readable(value) if type(value) is dict else plain(value)
        except LimitError:
            converted = reprlib.repr(value)
        if isinstance(converted, list | str) and len(converted) > _MAX_CONFIG_VALUE:
            converted = reprlib.repr(converted)
        readable[str(key)] = converted
    return readable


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
