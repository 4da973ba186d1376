"""The `tuneyard` command."""

import importlib.util
import signal
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tuneyard.cli import doctor, explaining, sharing
from tuneyard.cli.common import explained, fail

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_PASS_ON = {"allow_interspersed_args": False}


class EngineName(StrEnum):
    local = "local"
    ray = "ray"
    slurm = "slurm"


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
        fail("The demo needs scikit-learn: pip install scikit-learn, or tuneyard's demo extra.")
    from tuneyard.cli import digits

    with explained():
        digits.main(trials, storage_path)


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


@app.command(context_settings=_PASS_ON)
def job(
    command: Annotated[list[str], typer.Argument(metavar="-- CMD...")],
    cpus: Annotated[float, typer.Option(min=0)] = 1,
    gpus: Annotated[float, typer.Option(min=0)] = 0,
    on_recall: Annotated[
        str, typer.Option("--signal", help="Sent on a recall, if it cannot be frozen.")
    ] = "TERM",
    paused_memory: Annotated[
        str | None, typer.Option(help="The most that it may hold frozen; 0 never freezes.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="Of its experiment.")] = None,
    storage_path: Annotated[Path | None, typer.Option(show_default="~/tuneyard_results")] = None,
    engine: Annotated[EngineName | None, typer.Option(show_default="local")] = None,
) -> None:
    """Run a command in the foreground, on a share of this machine or of its pool."""
    from tuneyard.cli import jobs
    from tuneyard.driver import runtime

    number = getattr(signal.Signals, f"SIG{on_recall.upper().removeprefix('SIG')}", None)
    if number is None:
        fail(f"There is no signal {on_recall}. Name one such as TERM or USR1.")
    runtime.set_default_engine(engine and engine.value)
    settings = {"name": name, "storage_path": storage_path, "paused_memory": paused_memory}
    with explained(ValueError):
        status = jobs.run(command, {"cpu": cpus, "gpu": gpus}, int(number), **settings)
    raise typer.Exit(status)


app.add_typer(sharing.pool, name="pool")
for command in (
    explaining.status,
    explaining.why,
    explaining.report,
    explaining.pause,
    explaining.resume,
    explaining.stop,
    sharing.simulate,
    doctor.doctor,
):
    app.command()(command)
