"""Reading the text files, TOML settings and durations that users write."""

import codecs
import math
import re
import tomllib
from pathlib import Path
from typing import Any

from tuneyard.common.errors import TuneError

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = re.compile(
    r"(\d+\.?\d*|\.\d+)\s*(?:([smhdw])(?:ec(?:ond)?|in(?:ute)?|(?:ou)?r|ay|eek)?s?)?\s*"
)
_CLOCK = re.compile(r"(?:(\d+)(?:-| days?,? ))?(?:(\d+):)?(\d+):(\d+\.?\d*)")
_MAX_SETTINGS = 1_000_000


class InputError(TuneError):
    """A file that a user wrote cannot be used."""


def read_text(path: Path, limit: int) -> str:
    """Read a file of up to `limit` bytes, in any of the usual encodings and line endings."""
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1) if path.stat().st_size <= limit else None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if data is None or len(data) > limit:
        raise InputError(f"{path} is larger than the {limit // 10**6:,} MB that can be read.")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16", errors="replace")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, _MAX_SETTINGS)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        shown = f" The line is: {text.split(chr(10))[int(line[1]) - 1][:100]!r}." if line else ""
        raise InputError(
            f'{path} is not TOML: {error}.{shown} Text needs plain "quotes".'
        ) from None


def parse_seconds(value: Any) -> float:
    """From a number, from text such as "1h30m", or from a clock such as "2-03:00:00"."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf:
        return float(value)
    text = value.strip().lower() if isinstance(value, str) else ""
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (float(part or 0) for part in clock.groups())
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    spans = _SPAN.findall(text)
    if spans and not _SPAN.sub("", text) and (len(spans) == 1 or all(unit for _, unit in spans)):
        return sum(float(amount) * _SECONDS[unit] for amount, unit in spans)
    raise ValueError(f'{value!r} is not a length of time such as "30s", "10m" or "2h"')
