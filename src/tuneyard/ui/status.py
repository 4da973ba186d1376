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
from tuneyard.ui.summary import params, show

ROWS = 30

_ORDER = [Trial.RUNNING, Trial.PENDING, Trial.PAUSED, Trial.ERROR, Trial.TERMINATED]


def as_data(record: ExperimentView) -> dict[str, Any]:
    snapshot, live = record.snapshot, record.state == "running"
    return {
        "folder": str(record.folder.absolute()),
        "state": record.state,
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
        "checkpoint_disk": {"used": _disk(record), "budget": snapshot.disk_budget},
        "next_trial_waits_for": (snapshot.next_waits_for or None) if live else None,
        "trials": [_trial_data(record, trial) for trial in record.trials],
    }


def headlines(record: ExperimentView) -> Iterator[str]:
    data, snapshot = as_data(record), record.snapshot
    counts = Counter(trial["status"] for trial in data["trials"])
    of = "" if snapshot.total is None else f" of {snapshot.total}"
    yield f"{record.folder}: {record.state}"
    yield f"{len(record.trials)}{of} trials: " + ", ".join(
        f"{n} {word}" for word, n in counts.items()
    )
    if record.state == "running":
        booked = {
            name: pair
            for name, pair in snapshot.booked.items()
            if pair[0] or name in (CPU, GPU, MEMORY)
        }
        yield "booked: " + ", ".join(_part(name, *pair) for name, pair in booked.items())
        yield "paused memory: {} of {}".format(*map(format_bytes, snapshot.paused_memory))
    elif record.state != "finished":
        yield "To go on, use Tuner.restore()."
    budget = "" if snapshot.disk_budget is None else f" of {format_bytes(snapshot.disk_budget)}"
    yield f"checkpoints: {format_bytes(_disk(record))}{budget}"
    if data["next_trial_waits_for"]:
        yield f"next trial: {data['next_trial_waits_for']}"


def rows(record: ExperimentView, limit: int | None) -> list[list[str]]:
    """The unfinished trials first, and then the best."""

    def order(trial: Trial) -> tuple[int, float]:
        score = trial.scores.get(record.snapshot.metric or "", math.nan)
        return _ORDER.index(trial.status), -merit(
            score, record.snapshot.mode
        ) if trial.is_finished() else 0

    table = [["trial", "status", "step", record.snapshot.metric or "", "share", "uses", "note"]]
    for trial in sorted(record.trials, key=order)[:limit]:
        data, sight = _trial_data(record, trial), record.snapshot.trials.get(trial.number)
        use = data["use"] or {}
        uses = [f"{format_bytes(size)} {place}" for place, size in use.items() if size]
        share = record.describe([sight.share]) if sight and data["share"] and sight.share else ""
        note = data["waits_for"] or (data["error"] or "")[:100] or params(trial)
        status = "borrowing" if data["borrowed"] else data["status"]
        table.append(
            [
                f"{trial.number:05d}",
                status,
                str(trial.step),
                show(trial.scores.get(record.snapshot.metric or "")),
                share,
                ", ".join(uses),
                note,
            ]
        )
    return table


def story(record: ExperimentView, trial: Trial) -> list[list[str]]:
    table, held = [], list[Share]()
    for event in record.journal.events():
        if event.trial == trial.number:
            notes = [event.reason]
            if event.shares != held and event.shares:
                notes.append(f"holds {record.describe(event.shares)}")
            if event.lost:
                notes.append(f"{event.lost:.1f} s of work lost")
            moment = datetime.datetime.fromtimestamp(event.time).isoformat(" ", "milliseconds")
            table.append([moment, event.kind, "; ".join(filter(None, notes))])
            held = event.shares
    data = _trial_data(record, trial)
    return [
        *table,
        ["now", data["status"], data["waits_for"] or data["error"] or f"at step {trial.step}"],
    ]


def _trial_data(record: ExperimentView, trial: Trial) -> dict[str, Any]:
    live = record.state == "running" and not trial.is_finished()
    sight = record.snapshot.trials.get(trial.number) if live else None
    score = trial.scores.get(record.snapshot.metric or "", math.nan)
    return {
        "number": trial.number,
        "id": trial.trial_id,
        "status": trial.status.lower() if live or trial.is_finished() else "unfinished",
        "step": trial.step,
        "attempts": trial.attempt,
        "score": score if math.isfinite(score) else None,
        "params": trial.evaluated_params,
        "share": msgspec.to_builtins(sight.share) if sight and sight.share else None,
        "use": {"host": sight.use.host, "gpu": sight.use.gpu} if sight and sight.use else None,
        "borrowed": bool(sight and sight.borrowed),
        "waits_for": (sight.waits_for or None) if sight else None,
        "error": trial.failure.summary if trial.failure and trial.status == Trial.ERROR else None,
    }


def _part(name: str, booked: int, total: int) -> str:
    part = format_bytes(booked) if name == MEMORY else f"{booked / WHOLE:g}"
    return f"{part} of {format_amount(name, total)}"


def _disk(record: ExperimentView) -> int:
    return sum(stored.size for trial in record.trials for stored in trial.checkpoints.values())
