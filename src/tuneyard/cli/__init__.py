"""The `tuneyard` command."""

import importlib.util
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from tuneyard.common.errors import TuneError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_PASS_ON = {"allow_interspersed_args": False}


class EngineName(StrEnum):
    local = "local"
    ray = "ray"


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


@app.command(context_settings=_PASS_ON)
def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, metavar="SCRIPT")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARG]...")] = None,
    engine: Annotated[
        EngineName | None, typer.Option(show_default="ray if the script starts it")
    ] = None,
) -> None:
    """Run a Ray Tune script unchanged."""
    from tuneyard.cli import scripts

    scripts.run(str(script), arguments or [], engine and engine.value)


def _fail(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(1)
