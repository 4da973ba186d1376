"""The `tuneyard` command."""

import importlib.util
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tuneyard.common.errors import TuneError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """Hyperparameter sweeps on shared GPUs."""


@app.command()
def demo(
    trials: Annotated[int, typer.Option(min=1, help="How many configs to try.")] = 80,
    storage_path: Annotated[
        Path | None, typer.Option(help="Where results go.", show_default="~/tuneyard_results")
    ] = None,
) -> None:
    """Tune a neural network on the handwritten digits that come with scikit-learn."""
    if importlib.util.find_spec("sklearn") is None:
        _fail("The demo needs scikit-learn: pip install scikit-learn, or tuneyard's demo extra.")
    from tuneyard.cli import digits

    try:
        digits.main(trials, storage_path)
    except TuneError as error:
        _fail(str(error))


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)
