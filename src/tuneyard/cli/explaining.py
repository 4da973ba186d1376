"""`tuneyard status`, `why`, `report`, `pause`, `resume` and `stop`."""

import importlib.util
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from tuneyard.cli.common import explained, fail, print_table
from tuneyard.common.text import printable
from tuneyard.store import lock, user_commands
from tuneyard.ui import status as views
from tuneyard.ui.experiment_view import opened
from tuneyard.ui.summary import params

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="storage_path/name")]
Which = Annotated[
    str | None,
    typer.Argument(metavar="[TRIAL]", help="Its number or id. By default, the whole experiment."),
]

_WATCH = 2.0
_PATIENCE = 30.0


class Mode(StrEnum):
    min = "min"
    max = "max"


def status(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Go on until the experiment ends.")
    ] = False,
    every: Annotated[
        bool, typer.Option("--all", help=f"List more than {views.ROWS} trials.")
    ] = False,
) -> None:
    """Show an experiment's trials, and what each waits for."""
    while True:
        with explained(), opened(folder) as record:
            pass
        if as_json:
            typer.echo(msgspec.json.encode(views.as_data(record)))
        else:
            if watch:
                typer.echo("\x1b[H\x1b[2J", nl=False)  # Dropped where it is no terminal.
            typer.echo("\n".join(map(printable, views.headlines(record))) + "\n")
            print_table(views.rows(record, None if every else views.ROWS))
            if not every and (more := len(record.trials) - views.ROWS) > 0:
                typer.echo(f"and {more:,} more; see them with --all")
        if not (watch and record.state == "running"):
            return
        time.sleep(_WATCH)


def why(folder: Folder, trial: Annotated[str, typer.Argument(help="Its number or id.")]) -> None:
    """Tell one trial's story, with the cause of each change."""
    with explained(), opened(folder) as record:
        found = record.trial(trial)
        story = views.story(record, found)
    typer.echo(printable(f"{found} {params(found)}"))
    print_table(story)


def report(
    folder: Folder,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("report.html"),
    metric: Annotated[str | None, typer.Option(show_default="the experiment's")] = None,
    mode: Annotated[Mode | None, typer.Option(show_default="the experiment's, or min")] = None,
) -> None:
    """Write the timeline, the curves and the trials into one HTML file."""
    if importlib.util.find_spec("plotly") is None:
        fail("The report needs plotly: pip install plotly, or tuneyard's report extra.")
    from tuneyard.ui.report import page

    with explained(), opened(folder) as record:
        text = page.render(record, metric, mode and mode.value)
    with explained(OSError):
        output.write_text(text, encoding="utf-8", errors="backslashreplace")
    typer.echo(printable(f"Wrote {output}"))


def pause(folder: Folder, trial: Which = None) -> None:
    """Pause a trial or all of them, each at its next report."""
    _steer(folder, "pause", trial)


def resume(folder: Folder, trial: Which = None) -> None:
    """Undo a pause."""
    _steer(folder, "resume", trial)


def stop(folder: Folder, trial: Which = None) -> None:
    """End a trial for good, or end the run so that it can be restored."""
    _steer(folder, "stop", trial)


def _steer(folder: Path, verb: Literal["pause", "resume", "stop"], name: str | None) -> None:
    with explained(), opened(folder) as record:
        trial = None if name is None else record.trial(name)
    if record.state != "running":
        fail(f"{folder} is not running ({record.state}). Tuner.restore() goes on with a run.")
    if trial and trial.is_finished():
        fail(f"{trial} has already ended.")
    with explained(OSError):
        posted = user_commands.post(
            folder, user_commands.UserCommand(verb, trial.number if trial else None)
        )
    deadline = time.monotonic() + _PATIENCE
    while posted.exists():
        if time.monotonic() > deadline or not lock.is_held(folder):
            posted.unlink(missing_ok=True)
            fail("The driver did not take the order. It has ended, or is stuck in a callback.")
        time.sleep(0.05)
    typer.echo(printable(f"Told {trial or folder} to {verb}."))
