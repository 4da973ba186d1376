"""`tuneyard pool status`."""

from typing import TYPE_CHECKING, Annotated

import typer

from tuneyard.cli.arguments import AsJson
from tuneyard.cli.output import exit_on_error, format_amounts, format_duration, print_table
from tuneyard.common.text import printable

if TYPE_CHECKING:
    from tuneyard.pool.protocol import TeamStatus

_HEADER = ["team", "quota", "use", "borrowed", "waiting", "GPU-hours"]


def status(
    socket: Annotated[str, typer.Option(envvar="TUNEYARD_POOL", help="The daemon's socket.")],
    as_json: AsJson = False,
) -> None:
    """Show each team's quota, use, borrowing, waiting requests and GPU-hours."""
    from tuneyard.pool import protocol

    with exit_on_error():
        try:
            connection, answer = protocol.call(socket, protocol.AskStatus())
        except OSError as error:
            raise protocol.unreachable(socket, error) from error
    connection.close()
    assert isinstance(answer, protocol.Status)
    if as_json:
        typer.echo(protocol.encode(answer).decode(), nl=False)
        return
    typer.echo(f"The server has {format_amounts(answer.total)}.")
    print_table([_HEADER, *map(_row, answer.teams)])
    for trouble in answer.troubles:
        typer.echo(printable(trouble))


def _row(team: "TeamStatus") -> list[str]:
    borrowed = {name: max(0, amount - team.quota[name]) for name, amount in team.use.items()}
    waiting = f"{team.waiting}, for up to {format_duration(team.longest_wait)}"
    return [
        team.name,
        *map(format_amounts, (team.quota, team.use, borrowed)),
        waiting if team.waiting else "-",
        f"{team.gpu_hours:.2f}",
    ]
