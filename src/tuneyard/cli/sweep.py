"""`tuneyard sweep`."""

import itertools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from tuneyard.cli.arguments import (
    Detach,
    Engine,
    NoBorrow,
    NoRerun,
    Profile,
    Quiet,
    StoragePath,
    set_console,
    set_terms,
)
from tuneyard.cli.output import exit_on_error
from tuneyard.common.text import printable

if TYPE_CHECKING:
    from tuneyard.trial.command.trainable import Command
    from tuneyard.tune.sweep.options import SweepOptions

_FILE_SUFFIXES = (".yaml", ".yml", ".json")
_SHOWN_OF_ENDLESS = 10


class SweepCommand(TyperCommand):
    """Options may follow a sweep file. Those that follow a program are that program's own."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = self.make_parser(ctx).parse_args(list(args))[0].get("command")
        ctx.allow_interspersed_args = isinstance(words, tuple) and _names_a_file(words)
        return super().parse_args(ctx, args)


def _option(help: str, metavar: str, default: str | bool = False) -> Any:
    return typer.Option(help=help, metavar=metavar, show_default=default)


def sweep(
    command: Annotated[list[str], typer.Argument(metavar="FILE.yaml | -- CMD...")],
    param: Annotated[
        list[str] | None,
        _option("One value, a grid a,b,c, or a sampler such as loguniform(1e-4,1).", "NAME=SPACE"),
    ] = None,
    metric: Annotated[
        str | None, _option("A name that the program prints or logs.", "NAME")
    ] = None,
    mode: Annotated[str | None, _option("Whether low or high is better.", "min|max")] = None,
    samples: Annotated[
        int | None, _option("How many configs, or passes through the grid. -1: no end.", "N", "1")
    ] = None,
    search: Annotated[
        str | None, _option("random, grid, optuna, bayes, hyperopt or bohb.", "NAME", "random")
    ] = None,
    scheduler: Annotated[
        str | None,
        _option(
            "fifo, asha, asha-promote, freeze-thaw, hyperband, bohb, median or pbt.", "NAME", "fifo"
        ),
    ] = None,
    max_steps: Annotated[
        int | None, _option("Stop a trial once it has given the metric this often.", "N")
    ] = None,
    pattern: Annotated[
        str | None, _option("Finds the metric in a line, with a group around it.", "REGEX")
    ] = None,
    cpus: Annotated[float | None, _option("For each trial.", "N", "1")] = None,
    gpus: Annotated[
        str | None, _option("For each trial: whole cards, a fraction of one, or auto.", "N", "0")
    ] = None,
    max_concurrent: Annotated[int | None, _option("The most trials at once.", "N")] = None,
    time_budget: Annotated[str | None, _option("End the sweep after 90s or 2h.", "TIME")] = None,
    seed: Annotated[int | None, _option("Makes the search repeatable.", "N")] = None,
    name: Annotated[str | None, _option("The name of its results folder.", "NAME")] = None,
    storage_path: StoragePath = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Start a new Python for each trial.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the commands, and run none.")
    ] = False,
    engine: Engine = None,
    profile: Profile = None,
    no_borrow: NoBorrow = False,
    no_rerun: NoRerun = False,
    detach: Detach = False,
    quiet: Quiet = False,
) -> None:
    """Sweep any program as it is, or what a W&B sweep file describes.

    In CMD, {NAME} stands for a parameter, {trial_dir} for a folder for outputs, and
    {checkpoint_dir} for one to save in. Other parameters are appended as --NAME=VALUE.
    """
    given = {
        "metric": metric,
        "mode": mode,
        "samples": samples,
        "search": search,
        "scheduler": scheduler,
        "max_steps": max_steps,
        "cpus": cpus,
        "gpus": gpus,
        "max_concurrent": max_concurrent,
        "time_budget": time_budget,
        "seed": seed,
        "name": name,
        "storage_path": storage_path,
    }
    from tuneyard.tune.sweep.command_line import read_command_line
    from tuneyard.tune.sweep.outcome import run_to_the_end

    set_terms(engine, profile, no_borrow, no_rerun)
    set_console(detach and not dry_run, quiet)
    with exit_on_error(ValueError):
        file, words = (Path(command[0]), command[1:]) if _names_a_file(command) else (None, command)
        chosen = {option: value for option, value in given.items() if value is not None}
        trainable, options = read_command_line(file, words, param or [], chosen, pattern, fresh)
        tuner = options.tuner(trainable)
        if dry_run:
            _print_commands(trainable, options)
        else:
            run_to_the_end(tuner)


def _names_a_file(words: "list[str] | tuple[str, ...]") -> bool:
    return bool(words) and words[0].lower().endswith(_FILE_SUFFIXES)


def _print_commands(trainable: "Command", options: "SweepOptions") -> None:
    configs, count = options.configs()
    for config in itertools.islice(configs, _SHOWN_OF_ENDLESS if count is None else None):
        typer.echo(printable(shlex.join(trainable.line(config, "TRIAL_ID", "TRIAL_DIR"))))
    if count is None:
        typer.echo("... and so on, until the sweep is stopped.", err=True)
