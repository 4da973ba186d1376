"""`tuneyard pool`. Each subcommand has a file of its own, and is registered here."""

import typer

from tuneyard.cli.pool import serve, status

app = typer.Typer(no_args_is_help=True, help="Share one server between teams.")
app.command()(serve.serve)
app.command()(status.status)
