"""`tuneyard status` and `tuneyard why`, as data and as lines."""

import datetime
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec

from tuneyard.common.nested import merit
from tuneyard.core.resources import CPU, GPU, MEMORY, WHOLE, Share, format_amount, format_bytes
from tuneyard.model.trial import Trial
from tuneyard.ui.experiment_view import ExperimentView
from tuneyard.ui.reasons import describe, describe_wait
from tuneyard.ui.summary import params, show

ROWS = 30

_ORDER = [Trial.RUNNING, Trial.PENDING, Trial.PAUSED, Trial.ERROR, Trial.TERMINATED]


def as_data(view: ExperimentView) -> dict[str, Any]:
    snapshot, live = view.snapshot, view.state == "running"
    return {
        "folder": str(view.folder.absolute()),
        "state": view.state,
        "metric": snapshot.metric,
        "mode": snapshot.mode,
        "total_trials": snapshot.total,
        "resources": {
            name: {"booked": booked * live, "total": total}
            for name, (booked, total) in snapshot.booked.items()
        },
        "paused_memory": {
            "used": snapshot.paused_memory[0] * live,
            "budget": snapshot.paused_memory[1],
        },
        "checkpoint_disk": {"used": _disk(view), "budget": snapshot.disk_budget},
        "next_trial_waits_for": (describe_wait(snapshot.next_waits_for) or None) if live else None,
        "trials": [_trial_data(view, trial) for trial in view.trials],
    }


def headlines(view: ExperimentView) -> Iterator[str]:
    data, snapshot = as_data(view), view.snapshot
    counts = Counter(trial["status"] for trial in data["trials"])
    of = "" if snapshot.total is None else f" of {snapshot.total}"
    yield f"{view.folder}: {view.state}"
    yield f"{len(view.trials)}{of} trials: " + ", ".join(
        f"{n} {word}" for word, n in counts.items()
    )
    if view.state == "running":
        booked = {
            name: pair
            for name, pair in snapshot.booked.items()
            if pair[0] or name in (CPU, GPU, MEMORY)
        }
        yield "booked: " + ", ".join(_part(name, *pair) for name, pair in booked.items())
        yield "paused memory: {} of {}".format(*map(format_bytes, snapshot.paused_memory))
    elif view.state != "finished":
        yield "To go on, use Tuner.restore()."
    budget = "" if snapshot.disk_budget is None else f" of {format_bytes(snapshot.disk_budget)}"
    yield f"checkpoints: {format_bytes(_disk(view))}{budget}"
    if data["next_trial_waits_for"]:
        yield f"next trial: {data['next_trial_waits_for']}"


def rows(view: ExperimentView, limit: int | None) -> list[list[str]]:
    """The unfinished trials first, and then the best."""

    def order(trial: Trial) -> tuple[int, float]:
        score = trial.scores.get(view.snapshot.metric or "", math.nan)
        return _ORDER.index(trial.status), -merit(
            score, view.snapshot.mode
        ) if trial.is_finished() else 0

    table = [["trial", "status", "step", view.snapshot.metric or "", "share", "uses", "note"]]
    for trial in sorted(view.trials, key=order)[:limit]:
        data, now = _trial_data(view, trial), view.snapshot.trials.get(trial.number)
        use = data["use"] or {}
        uses = [f"{format_bytes(size)} {place}" for place, size in use.items() if size]
        share = view.describe([now.share]) if now and data["share"] and now.share else ""
        note = data["waits_for"] or (data["error"] or "")[:100] or params(trial)
        status = "borrowing" if data["borrowed"] else data["status"]
        table.append(
            [
                f"{trial.number:05d}",
                status,
                str(trial.step),
                show(trial.scores.get(view.snapshot.metric or "")),
                share,
                ", ".join(uses),
                note,
            ]
        )
    return table


def story(view: ExperimentView, trial: Trial) -> list[list[str]]:
    table, held = [], list[Share]()
    for event in view.journal.events():
        if event.trial == trial.number:
            notes = [describe(event.reason)]
            if event.shares != held and event.shares:
                notes.append(f"holds {view.describe(event.shares)}")
            if event.lost:
                notes.append(f"{event.lost:.1f} s of work lost")
            moment = datetime.datetime.fromtimestamp(event.time).isoformat(" ", "milliseconds")
            table.append([moment, event.kind, "; ".join(filter(None, notes))])
            held = event.shares
    data = _trial_data(view, trial)
    return [
        *table,
        ["now", data["status"], data["waits_for"] or data["error"] or f"at step {trial.step}"],
    ]


def _trial_data(view: ExperimentView, trial: Trial) -> dict[str, Any]:
    live = view.state == "running" and not trial.is_finished()
    now = view.snapshot.trials.get(trial.number) if live else None
    score = trial.scores.get(view.snapshot.metric or "", math.nan)
    return {
        "number": trial.number,
        "id": trial.trial_id,
        "status": trial.status.lower() if live or trial.is_finished() else "unfinished",
        "step": trial.step,
        "attempts": trial.attempt,
        "score": score if math.isfinite(score) else None,
        "params": trial.evaluated_params,
        "share": msgspec.to_builtins(now.share) if now and now.share else None,
        "use": {"host": now.use.host, "gpu": now.use.gpu} if now and now.use else None,
        "borrowed": bool(now and now.borrowed),
        "waits_for": (describe_wait(now.waits_for) or None) if now else None,
        "error": trial.failure.summary if trial.failure and trial.status == Trial.ERROR else None,
    }


def _part(name: str, booked: int, total: int) -> str:
    part = format_bytes(booked) if name == MEMORY else f"{booked / WHOLE:g}"
    return f"{part} of {format_amount(name, total)}"


def _disk(view: ExperimentView) -> int:
    return sum(stored.size for trial in view.trials for stored in trial.checkpoints.values())
