"""`tuneyard best`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from tuneyard.cli.arguments import AsJson, Folder, Mode, RankingMetric
from tuneyard.cli.output import exit_on_error, fail, print_table

if TYPE_CHECKING:
    from tuneyard.model.trial import Trial


def best(
    folder: Folder,
    as_json: AsJson = False,
    metric: RankingMetric = None,
    mode: Annotated[
        Mode | None,
        typer.Option(help="Whether lower or higher wins.", show_default="the experiment's"),
    ] = None,
    any_step: Annotated[
        bool, typer.Option("--any-step", help="Rank by each trial's best value, not its last.")
    ] = False,
) -> None:
    """Show the trial with the best last score: its config, its checkpoint and its command."""
    from tuneyard.model.ranking import ranked
    from tuneyard.ui.experiment_view import opened
    from tuneyard.ui.summary import first_values

    with exit_on_error(), opened(folder) as view:
        own = view.snapshot
        metric = metric or own.metric
        direction = mode.value if mode else own.mode if metric == own.metric else None
        reported = ", ".join({name: None for t in view.trials for name in first_values(t)})
        hint = f" Its trials report {reported}." if reported else ""
        if not (metric and direction):
            fail(f"Say what is best, as in --metric loss --mode min.{hint}")
        steps = view.best_steps(metric, direction) if any_step else {}
        scores = {t: value for t, (_, value) in steps.items()} if any_step else view.scores(metric)
    if not (order := ranked(scores, direction)):
        fail(f"No trial of {view.storage} has a score for {metric}.{hint}")
    step = steps[order[0]][0] if any_step else None
    data = _as_data(order[0], metric, scores[order[0]], step)
    if as_json:
        typer.echo(msgspec.json.encode(data))
        return
    trial, so_far = order[0], "" if order[0].is_finished() else ", unfinished"
    failed = ", failed" if trial.status == trial.ERROR else so_far
    rows = [
        ["trial", f"{trial} (step {trial.step}{failed})"],
        [metric, f"{data['score']:g}" + (f" at step {step}" if step else "")],
        ["config", msgspec.json.encode(data["config"]).decode()],
        ["checkpoint", data["checkpoint"] or "none"],
        ["folder", data["folder"]],
    ]
    print_table([*rows, ["command", trial.command]] if trial.command else rows)


def _as_data(trial: "Trial", metric: str, score: float | None, step: int | None) -> dict[str, Any]:
    """The checkpoint is that of `step` if there is one, and else the latest."""
    of_step = (each for each in trial.checkpoints.values() if each.progress.step == step)
    stored, folder = next(of_step, trial.resume_point), trial.remote or Path(trial.local_path)
    return {
        "trial": trial.trial_id,
        "number": trial.number,
        "config": trial.config,
        "metric": metric,
        "score": score,
        "metrics": trial.last_metrics(),
        "checkpoint": stored and str(folder / stored.name),
        "folder": str(folder),
        "command": trial.command or None,
    }
