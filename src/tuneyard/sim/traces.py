"""Reads a trace of jobs from the output of `sacct -P`, or from a CSV file."""

import csv
import datetime
import io
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tuneyard.common.placement import MAX_GPUS
from tuneyard.common.user_files import InputError, parse_seconds, read_text
from tuneyard.core.resources import WHOLE

MAX_BYTES = 500_000_000

_ALIASES = {
    "submit": ("submit", "timestamp", "creation_time", "submit_time"),
    "duration": ("duration", "elapsedraw", "elapsed"),
    "start": ("start", "scheduled_time", "start_time"),
    "end": ("end", "deletion_time", "end_time"),
    "gpus": (
        "num_gpus",
        "gpus",
        "num_gpu",
        "alloctres",
        "alloc_tres",
        "reqtres",
        "allocgres",
        "reqgres",
    ),
    "team": ("team", "account", "user", "cluster", "qos"),
}
ROLES = tuple(_ALIASES)
_DELIMITERS = "|\t;,"
_SPREADSHEET_DAYS = 36_000, 60_000
"""Spreadsheets store a date as a number of days. This range covers 1998 to 2064."""
_MILLISECONDS = 1e11
_UNITS = {"milliseconds": 0.001, "seconds": 1, "days": 86400}
_HEADER_WITHIN = 20
_BLANK = {"", "unknown", "none", "n/a", "na", "nan", "null", "invalid", "-"}
_TRES = re.compile(r"(?:^|,)(?:gres/)?gpu(:[^=,:]+)?[=:](\d+)")


class Job(NamedTuple):
    """One job of a trace. Times are in seconds."""

    submit: float
    duration: float
    gpus: int
    """In thousandths of a GPU."""
    team: str


class Trace(NamedTuple):
    """The GPU jobs of a file, in order of submission."""

    jobs: list[Job]
    skipped: int
    """The number of jobs that never ran, or used no GPU."""


def read(path: Path, named: Mapping[str, str], date_format: str | None = None) -> Trace:
    """Read a trace. `named` maps a role such as "team" to its column; the rest are guessed."""
    lines = read_text(path, MAX_BYTES).split("\n")
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} is empty. It needs a header line, and a line for each job.")
    start, delimiter, header = _find_header(path, lines, named)
    reader = _RowReader(header, _columns(header, named), delimiter, date_format)
    quoting: Any = (
        csv.QUOTE_NONE if delimiter == "|" and '"' not in lines[start] else csv.QUOTE_MINIMAL
    )
    rows = csv.reader(
        io.StringIO("\n".join(lines[start + 1 :])),
        delimiter=delimiter,
        quoting=quoting,
        strict=True,
        skipinitialspace=True,
    )
    jobs, skipped = [], 0
    try:
        for row in rows:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (
                reader.is_step(cells) or list(map(_column_name, cells)) == header
            ):
                job = reader.job(cells)
                jobs += [job] if job else []
                skipped += job is None
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path}, line {start + 1 + rows.line_num}: {error}.") from None
    if not jobs:
        raise InputError(f"{path} has no job that ran on a GPU.")
    first, last = min(jobs).submit, max(jobs).submit
    if not date_format and _SPREADSHEET_DAYS[0] < first <= last < _SPREADSHEET_DAYS[1]:
        raise InputError(
            f"{path}: times such as {first:g} could be seconds, or a spreadsheet's days. Say which "
            "with --date-format seconds or --date-format days."
        )
    if not date_format and first > _MILLISECONDS:
        raise InputError(
            f"{path}: {first:.0f} is too large for seconds. Try --date-format milliseconds."
        )
    return Trace(sorted(jobs), skipped)


def _find_header(
    path: Path, lines: list[str], named: Mapping[str, str]
) -> tuple[int, str, list[str]]:
    """The header's line number, delimiter and column names. A title may come before it."""
    candidates = [
        (
            number,
            delimiter,
            [
                _column_name(cell)
                for cell in next(
                    csv.reader(
                        [line[:100_000].replace("\0", "")],
                        delimiter=delimiter,
                        skipinitialspace=True,
                    ),
                    [],
                )
            ],
        )
        for number, line in enumerate(lines[:_HEADER_WITHIN])
        for delimiter in _DELIMITERS
    ]
    best = max(
        candidates,
        key=lambda candidate: (len(_columns(candidate[2], named)), len(candidate[2]) > 1),
    )
    found = _columns(best[2], named)
    timed = "duration" in found or {"start", "end"} <= found.keys()
    for role in (*named, "submit", "gpus", "team", *(() if timed else ("duration",))):
        if role not in found:
            wanted = repr(named[role]) if role in named else f"for {role}"
            raise InputError(
                f"{path} has no column {wanted}; it has {best[2][:30]}. "
                f"Name one with --column {role}=NAME."
            )
    return best


def _columns(header: list[str], named: Mapping[str, str]) -> dict[str, int]:
    found = {}
    for role, aliases in _ALIASES.items():
        names = [_column_name(named[role])] if role in named else aliases
        if role == "duration" and role not in named and {"start", "end"} <= named.keys():
            continue
        if name := next((name for name in names if name in header), None):
            found[role] = header.index(name)
    return found


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


class _RowReader:
    """Turns the cells of each row into a `Job`."""

    def __init__(
        self, header: list[str], columns: dict[str, int], delimiter: str, date_format: str | None
    ) -> None:
        self._header, self._columns, self._date_format = header, columns, date_format
        self._ambiguous = {",": "", ";": ",."}.get(delimiter, ",")
        """The marks that could be either a decimal point or a thousands separator."""
        self._id = next((header.index(n) for n in ("jobid", "jobidraw") if n in header), None)
        self._last_id = ""
        self._milli = header.index("gpu_milli") if "gpu_milli" in header else None

    def is_step(self, cells: list[str]) -> bool:
        """Whether a row is a step of the job above it, such as 7.batch, and not a job itself."""
        own = "" if self._id is None else "".join(cells[self._id : self._id + 1])
        if self._last_id and own.startswith(f"{self._last_id}."):
            return True
        self._last_id = own
        return False

    def job(self, cells: list[str]) -> Job | None:
        if any(cells[len(self._header) :]):
            raise ValueError(f"it has {len(cells)} cells under {len(self._header)} columns")
        cells = cells + [""] * (len(self._header) - len(cells))
        if (submit := self._get(cells, "submit", self._timestamp)) is None:
            column = self._header[self._columns["submit"]]
            raise ValueError(f"{column} has no value. Fill it in, or delete the line")
        if (duration := self._get(cells, "duration", self._seconds)) is None:
            start, end = (self._get(cells, role, self._timestamp) for role in ("start", "end"))
            duration = None if start is None or end is None else end - start
        gpus = self._get(cells, "gpus", self._gpu_count) or 0
        if gpus == 1 and self._milli is not None and cells[self._milli]:
            gpus = self._number(cells[self._milli]) / WHOLE
        if (duration or 0) < 0 or gpus < 0 or gpus > MAX_GPUS or (gpus > 1 and gpus % 1):
            raise ValueError(f"a job cannot run for {duration} s on {gpus:g} GPUs")
        units = round(gpus * WHOLE)
        return (
            Job(submit, duration, units, cells[self._columns["team"]] or "(none)")
            if duration and units
            else None
        )

    def _get(self, cells: list[str], role: str, parse: Callable[[str], float]) -> float | None:
        if role not in self._columns or (text := cells[self._columns[role]]).lower() in _BLANK:
            return None
        try:
            return parse(text)
        except ValueError as error:
            raise ValueError(f"{self._header[self._columns[role]]}: {error}") from None

    def _number(self, text: str) -> float:
        if self._ambiguous and re.fullmatch(rf"[1-9]\d{{0,2}}[{self._ambiguous}]\d{{3}}", text):
            raise ValueError(f"{text!r} could be two numbers. Save it without thousands separators")
        if re.fullmatch(r"\d{1,3}([,\s']\d{3})+(\.\d+)?", text) and text[0] != "0":
            text = re.sub(r"[,\s']", "", text)
        elif re.fullmatch(r"\d{1,3}([.\s']\d{3})*,\d+|\d+,\d+", text):
            text = re.sub(r"[.\s']", "", text).replace(",", ".")
        try:
            if math.isfinite(value := float(text)):
                return value
        except ValueError:
            pass
        raise ValueError(f"{text[:40]!r} is not a number")

    def _seconds(self, text: str) -> float:
        return parse_seconds(text) if re.search(r"[:a-df-z]", text.lower()) else self._number(text)

    def _gpu_count(self, text: str) -> float:
        if not re.search("[=:]", text):
            return self._number(text)
        counts = [(kind, int(count)) for kind, count in _TRES.findall(text)]
        return next((n for kind, n in counts if not kind), sum(n for _, n in counts))

    def _timestamp(self, text: str) -> float:
        if self._date_format in _UNITS:
            return self._number(text) * _UNITS[self._date_format]
        if not self._date_format and re.fullmatch(r"\d+[.,]\d+", text):
            return self._number(text)  # If this is ambiguous, advice about dates would mislead.
        try:
            if self._date_format:
                moment = datetime.datetime.strptime(text, self._date_format)
            elif re.match(r"\d{4}[-/]\d", text):
                moment = datetime.datetime.fromisoformat(text.replace("/", "-"))
            else:
                return self._number(text)
        except ValueError:
            raise ValueError(
                f"{text[:40]!r} is neither seconds nor a date such as 2024-01-31 09:00:00. "
                'Give its form, as in --date-format "%d/%m/%Y %H:%M"'
            ) from None
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
