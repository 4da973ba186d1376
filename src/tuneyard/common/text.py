"""Making users' text safe for a terminal, a file name or a spreadsheet."""

import re

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_NAME = re.compile(r"[^A-Za-z0-9_.,=+-]+")
_FORMULA = re.compile(r"[\t\r]|\s*[=@]|\s*[+-](?!\d+\.?\d*(e[+-]?\d+)?$)")


def printable(text: str, width: int | None = None) -> str:
    """One line of at most `width` characters, with control characters escaped."""
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    return text if width is None or len(text) <= width else text[: width - 3] + "..."


def file_name(text: str) -> str:
    return _UNSAFE_IN_NAME.sub("_", text).strip("_.")


def spreadsheet_text(text: str) -> str:
    """A cell that a spreadsheet will not run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
