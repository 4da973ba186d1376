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
from tuneyard.model.trial import ERROR_FILE, Trial

PARAMS_FILE = "params.json"
RESULTS_FILE = "result.json"
SUPERSEDED_FILE = "superseded.json"
PROGRESS_FILE = "progress.csv"

_MAX_CONFIG_VALUE = 10_000


class ResultFiles:
    """Appends a running trial's results to `result.json` and `progress.csv`."""

    def __init__(self, trial: Trial) -> None:
        self.stale = False
        """A result could not simply be appended, so the files need rebuilding."""
        self._trial = trial
        self._configs = _Configs(trial)
        self._files = {
            name: open(os.path.join(trial.path, name), "ab", buffering=0)  # noqa: SIM115
            for name in (RESULTS_FILE, PROGRESS_FILE)
        }
        self._sizes = {name: file.tell() for name, file in self._files.items()}
        self._rows = csv.writer(_Echo)
        self._columns: dict[str, None] = {}
        if self._sizes[PROGRESS_FILE]:
            with _open(trial.path, PROGRESS_FILE, "r") as file:
                self._columns = dict.fromkeys(next(csv.reader(file)))

    def append(self, step: int, metrics: Metrics) -> None:
        flat, heading = flatten(metrics), ""
        if not self._columns:
            self._columns = dict.fromkeys(flat)
            heading = self._rows.writerow(_cells(flat))
        self.stale |= not flat.keys() <= self._columns.keys()
        self._write(
            PROGRESS_FILE, heading + self._rows.writerow(_cells(map(flat.get, self._columns)))
        )
        self._write(RESULTS_FILE, self._configs.line(step, metrics))

    def _write(self, name: str, text: str) -> None:
        data = text.encode(errors="backslashreplace")
        self._sizes[name] += len(data)
        while data:
            data = data[self._files[name].write(data) :]

    def close(self) -> None:
        """If the trial has written a file of the same name, move that aside and mark ours stale."""
        with self._files[RESULTS_FILE], self._files[PROGRESS_FILE]:
            pass
        for name, size in self._sizes.items():
            path = os.path.join(self._trial.path, name)
            try:
                if os.stat(path).st_size != size:
                    self.stale = True
                    os.replace(path, os.path.join(self._trial.path, f"own_{name}"))
            except FileNotFoundError:
                self.stale = True


class _Echo:
    """Makes `writerow` return its line."""

    write = str


class _Configs:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._config: Config | None = None
        self._opening = ""

    def line(self, step: int, metrics: Metrics) -> str:
        """A line of `result.json`, with the config that the step was run with."""
        if (config := self._trial.config_at(step)) is not self._config:
            self._config, self._opening = config, f'{{"config": {json.dumps(readable(config))}, '
        if "config" in metrics:
            return json.dumps(metrics) + "\n"
        return f"{self._opening}{json.dumps(metrics)[1:]}\n"


def write_params(trial: Trial) -> None:
    os.makedirs(trial.path, exist_ok=True)
    with _open(trial.path, PARAMS_FILE, "w") as file:
        file.write(json.dumps(readable(trial.config), indent=2, sort_keys=True))


def write_error(trial: Trial) -> None:
    if trial.failure:
        os.makedirs(trial.path, exist_ok=True)
        with _open(trial.path, ERROR_FILE, "a") as file:
            text = trial.failure.details or trial.failure.summary
            print(f"Failure {max(trial.num_failures, 1)} of {trial}\n{text}\n", file=file)


def rebuild(trial: Trial, results: Callable[[bool], Iterable[tuple[int, Metrics]]]) -> None:
    """Write the result files anew, given the current results or, with True, the superseded."""
    write_params(trial)
    configs = _Configs(trial)
    columns: dict[str, None] = {}
    with _replacing(trial.path, RESULTS_FILE) as file:
        for step, metrics in results(False):
            file.write(configs.line(step, metrics))
            columns.update(dict.fromkeys(flatten(metrics)))
    with _replacing(trial.path, PROGRESS_FILE) as file:
        writer = csv.writer(file)
        if columns:
            writer.writerow(_cells(columns))
        for flat in (flatten(metrics) for _, metrics in results(False)):
            writer.writerow(_cells(map(flat.get, columns)))
    if superseded := [configs.line(*result) for result in results(True)]:
        with _replacing(trial.path, SUPERSEDED_FILE) as file:
            file.writelines(superseded)


def read_results(folder: str) -> Iterator[Metrics]:
    with contextlib.suppress(FileNotFoundError), _open(folder, RESULTS_FILE, "r") as file:
        # A line without its end is still being written, or was cut short by a crash.
        yield from (json.loads(line) for line in file if line.endswith("\n"))


def _cells(values: Iterable[Any]) -> list[Any]:
    return [spreadsheet_text(v) if type(v) is str and not v[:1].isalnum() else v for v in values]


def readable(config: Config) -> Config:
    """A config as JSON can hold it. A bulky value is abridged, since every result repeats it."""
    as_json = {}
    for key, value in config.items():
        try:
            converted = readable(value) if type(value) is dict else plain(value)
        except LimitError:
            converted = reprlib.repr(value)
        if isinstance(converted, list | str) and len(converted) > _MAX_CONFIG_VALUE:
            converted = reprlib.repr(converted)
        as_json[str(key)] = converted
    return as_json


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
