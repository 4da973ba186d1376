"""`tuneyard pool` and `tuneyard simulate`."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from tuneyard.cli.common import explained, fail, print_table, seconds, span
from tuneyard.common.text import printable
from tuneyard.core.resources import CPU, GPU, WHOLE

pool = typer.Typer(no_args_is_help=True, help="Share one server between teams.")


@pool.command()
def serve(
    file: Path, check: Annotated[bool, typer.Option("--check", help="Only read the file.")] = False
) -> None:
    """Run the daemon."""
    from tuneyard.pool import daemon, settings

    with explained():
        loaded = settings.load(file)
        if not check:
            daemon.serve(loaded)
            return
    total = _amounts({CPU: loaded.server.amounts[CPU], GPU: WHOLE * len(loaded.uuids)})
    typer.echo(f"{total}, grace {loaded.grace:g} s, min_run {loaded.min_run:g} s")
    rows = [
        [t.name, _amounts(t.quota), f"{t.weight:g}", " ".join(loaded.users[t.name])]
        for t in loaded.teams
    ]
    print_table([["team", "quota", "weight", "users"], *rows])


@pool.command()
def status(
    socket: Annotated[str, typer.Option(envvar="TUNEYARD_POOL", help="The daemon's socket.")],
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Show each team's quota, use, borrowing, waits and GPU-hours."""
    from tuneyard.pool import protocol

    with explained():
        try:
            connection, answer = protocol.call(socket, protocol.AskStatus())
        except OSError as error:
            raise protocol.unreachable(socket, error) from error
    connection.close()
    assert isinstance(answer, protocol.Status)
    if as_json:
        typer.echo(protocol.encode(answer).decode(), nl=False)
        return
    rows = [["team", "quota", "use", "borrowed", "waiting", "GPU-hours"]]
    for team in answer.teams:
        borrowed = {name: max(0, amount - team.quota[name]) for name, amount in team.use.items()}
        waiting = f"{team.waiting}, for up to {span(team.longest_wait)}" if team.waiting else "-"
        rows.append(
            [
                team.name,
                *map(_amounts, (team.quota, team.use, borrowed)),
                waiting,
                f"{team.gpu_hours:.2f}",
            ]
        )
    typer.echo(f"The server has {_amounts(answer.total)}.")
    print_table(rows)
    for trouble in answer.troubles:
        typer.echo(printable(trouble))


class Policy(StrEnum):
    fixed = "fixed"
    kill = "kill"
    checkpoint = "checkpoint"
    suspend = "suspend"


def _time(text: str) -> Any:
    return typer.Option(parser=seconds, metavar="TIME", help=text)


def simulate(
    trace: Path,
    pool_file: Annotated[
        Path | None, typer.Option("--pool", help="Take GPUs, teams, grace and min_run from here.")
    ] = None,
    headroom: Annotated[
        float, typer.Option(min=0, max=100, help="Otherwise: a quota, over the team's mean use.")
    ] = 1.5,
    policy: Annotated[list[Policy] | None, typer.Option(show_default="all")] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=NAME", help="For submit, duration, start, end, gpus or team."),
    ] = None,
    date_format: Annotated[
        str | None, typer.Option(help="As strptime takes it, or seconds or days.")
    ] = None,
    grace: Annotated[float, _time("The longest that an owner waits.")] = 30,
    min_run: Annotated[float, _time("Shields new work from other borrowers.")] = 60,
    checkpoint_interval: Annotated[float, _time("Under the checkpoint policy.")] = 1800,
    restart_cost: Annotated[float, _time("To start again after a kill or a checkpoint.")] = 60,
    suspend_cost: Annotated[float, _time("To suspend, and again to resume.")] = 10,
    shared_slowdown: Annotated[
        float, typer.Option(min=1, max=100, help="Of a job that starts on a card in use.")
    ] = 1.2,
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Show what each way of sharing would have done with a trace of jobs."""
    from tuneyard.pool import settings
    from tuneyard.sim import comparison, traces
    from tuneyard.sim.replay import Assumptions

    named = dict(entry.partition("=")[::2] for entry in column or ())
    if not (named.keys() <= set(traces.ROLES) and all(named.values())):
        fail(f"--column takes ROLE=NAME, where ROLE is one of {', '.join(traces.ROLES)}.")
    if not checkpoint_interval:
        fail("--checkpoint-interval must be more than 0.")
    with explained():
        jobs, skipped = traces.read(trace, named, date_format)
        if pool_file:
            loaded = settings.load(pool_file)
            teams, cards, grace, min_run = (
                loaded.teams,
                len(loaded.uuids),
                loaded.grace,
                loaded.min_run,
            )
            comparison.check_teams(jobs, teams)
            comparison.refuse_limits(teams)
        else:
            teams = comparison.guess_teams(jobs, headroom)
            cards = sum(team.quota[GPU] for team in teams) // WHOLE
    if not cards:
        fail(f"{pool_file} has no GPUs. Add a line such as gpus = 8.")
    assumed = Assumptions(grace, min_run, restart_cost, shared_slowdown)
    results = list(
        comparison.compare(
            jobs, teams, cards, policy or list(Policy), assumed, checkpoint_interval, suspend_cost
        )
    )
    if as_json:
        typer.echo(json.dumps(results))
        return
    typer.echo(
        f"Simulated {len(jobs):,} jobs of {len(teams)} teams on {cards:,} GPUs. "
        f"Skipped {skipped:,} that used none. They arrive over "
        f"{span(jobs[-1].submit - jobs[0].submit)}."
    )
    print_table(
        [
            [label, *(show(result[key]) for result in results)]
            for key, (label, show) in _ROWS.items()
        ]
    )


_ROWS: dict[str, tuple[str, Any]] = {
    "policy": ("", str),
    "utilisation": ("utilisation", "{:.1%}".format),
    "busy_utilisation": ("  in the busiest quarter of weeks", "{:.1%}".format),
    "longest_owner_wait_s": ("longest wait of an owner for its quota", span),
    "mean_wait_in_quota_s": ("mean wait of jobs that start in quota", span),
    "mean_wait_borrowing_s": ("mean wait of jobs that start by borrowing", span),
    "evictions": ("evictions", "{:,}".format),
    "gpu_hours_lost": ("GPU-hours lost", "{:,.0f}".format),
    "never_ran": ("jobs too large to run", "{:,}".format),
}


def _amounts(amounts: Any) -> str:
    return (
        ", ".join(f"{amount / WHOLE:g} {name}" for name, amount in amounts.items() if amount) or "-"
    )
