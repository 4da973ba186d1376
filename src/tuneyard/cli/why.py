"""`tuneyard why`. What it says is decided in ui/."""

from typing import Annotated

import typer

from tuneyard.cli.arguments import Folder
from tuneyard.cli.output import exit_on_error, print_table
from tuneyard.common.text import printable


def why(
    folder: Folder, trial: Annotated[str, typer.Argument(help="A trial's number, id or name.")]
) -> None:
    """Show one trial's history, with the cause of each change."""
    from tuneyard.ui import status as views
    from tuneyard.ui.experiment_view import opened
    from tuneyard.ui.summary import params

    with exit_on_error(), opened(folder) as view:
        found = view.trial(trial)
        story = views.story(view, found)
    typer.echo(printable(f"{found} {params(found)}"))
    print_table(story)
