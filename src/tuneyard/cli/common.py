"""What the commands share."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NoReturn

import typer

from tuneyard.common.errors import TuneError
from tuneyard.common.text import printable
from tuneyard.common.user_files import parse_seconds


def fail(message: str) -> NoReturn:
    typer.echo("\n".join(map(printable, message.splitlines())), err=True)
    raise typer.Exit(1)


@contextlib.contextmanager
def explained(also: type[Exception] = TuneError) -> Iterator[None]:
    try:
        yield
    except (TuneError, also) as error:
        fail(str(error))


def seconds(text: str) -> float:
    try:
        return parse_seconds(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def print_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        typer.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def span(length: float) -> str:
    for unit, size in ("d", 86400), ("h", 3600), ("min", 60):
        if length >= 2 * size:
            return f"{length / size:.1f} {unit}"
    return f"{length:.0f} s"
