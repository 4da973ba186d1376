"""The report's charts. Plotly reads tags in text, so users' words are escaped."""

import html
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import plotly.graph_objects as go
from plotly.colors import qualitative

from tuneyard.common.nested import flatten, number
from tuneyard.model.history import EventKind, Sample
from tuneyard.model.trial import Trial
from tuneyard.ui.experiment_view import ExperimentView
from tuneyard.ui.reasons import describe
from tuneyard.ui.report.timeline import Timeline
from tuneyard.ui.summary import params

T = TypeVar("T")

MAX_BANDS = 30_000
_BEST, _OTHERS, _POINTS, _DOTS, _PARAMS = 10, 200, 200, 2_000, 12
_COLOURS = qualitative.Safe[:-1]  # The last is grey, which stands for idle.
_GAP = 1.15
_MARKS = {EventKind.PAUSED: ("line-ns", "#222"), EventKind.EVICTED: ("x-thin", "#c00")}


def timeline(line: Timeline) -> Any:
    unit, scale = _time_unit(line.end - line.start)
    floors = {id(lane): -index * _GAP for index, lane in enumerate(line.lanes)}
    bands = [(lane, band) for lane in line.lanes for band in lane.bands]
    bands = sorted(bands, key=lambda entry: entry[1].start - entry[1].end)[:MAX_BANDS]
    figure = _figure(min(2400, 110 + 120 * len(line.lanes)), f"{unit} from the start")
    figure.add_bar(
        orientation="h",
        base=[round((band.start - line.start) / scale, 4) for _, band in bands],
        x=[round((band.end - band.start) / scale, 4) for _, band in bands],
        y=[round(floors[id(lane)] + (b.bottom + b.height / 2) / lane.size, 4) for lane, b in bands],
        width=[band.height / lane.size for lane, band in bands],
        marker={
            "color": [_COLOURS[band.trial % len(_COLOURS)] for _, band in bands],
            "line": {"width": 0.5 * (len(bands) < 2000), "color": "white"},
        },
        customdata=[[band.trial, band.height / 1000] for _, band in bands],
        text=[band.trial for _, band in bands] if len(bands) < 300 else None,
        textposition="inside",
        insidetextanchor="middle",
        textangle=0,
        hovertemplate="trial %{customdata[0]} holds %{customdata[1]}<extra></extra>",
        showlegend=False,
    )
    for kind, (symbol, colour) in _MARKS.items():
        marks = _thinned([mark for mark in line.marks if mark.event.kind is kind], _DOTS)
        figure.add_scatter(
            name=kind.value,
            mode="markers",
            showlegend=True,
            x=[(mark.event.time - line.start) / scale for mark in marks],
            y=[floors[id(mark.lane)] + mark.level / mark.lane.size for mark in marks],
            marker={"symbol": symbol, "size": 11, "line": {"width": 2, "color": colour}},
            hovertext=[
                html.escape(f"trial {m.event.trial}: {describe(m.event.reason)}") for m in marks
            ],
            hoverinfo="text",
        )
    for floor in floors.values():
        figure.add_hrect(y0=floor, y1=floor + 1, fillcolor="#eee", line_width=0, layer="below")
    labels = [html.escape(lane.label) for lane in line.lanes]
    figure.update_yaxes(
        tickvals=[floor + 0.5 for floor in floors.values()],
        ticktext=labels,
        showgrid=False,
        zeroline=False,
    )
    return figure.update_layout(barmode="overlay")


def memory(samples: Sequence[Sample], line: Timeline) -> Any:
    unit, scale = _time_unit(line.end - line.start)
    figure = _figure(300, f"{unit} from the start").update_yaxes(title="GB", rangemode="tozero")
    times = [max(0, sample.time - line.start) / scale for sample in samples]
    series = {
        "reserved": "host, reserved",
        "used": "host, used",
        "gpu_reserved": "GPU, reserved",
        "gpu_used": "GPU, used",
    }
    for index, (key, name) in enumerate(series.items()):
        if any(values := [getattr(sample, key) / 1e9 for sample in samples]):
            style = {
                "color": _COLOURS[index // 2],
                "dash": "solid" if index % 2 else "dot",
                "shape": "hv",
            }
            figure.add_scatter(
                x=times, y=values, name=name, mode="lines", line=style, showlegend=True
            )
    return figure if figure.data else None


def curves(view: ExperimentView, ranked: list[Trial], metric: str) -> Any:
    figure = _figure(380, "step").update_yaxes(title=html.escape(metric))
    background: list[tuple[int | None, float | None]] = []
    for trial in _thinned(ranked[_BEST:], _OTHERS):
        background += [*_curve(view, trial, metric), (None, None)]
    grey = {"color": "#ccc", "width": 1}
    figure.add_scatter(
        x=[x for x, _ in background],
        y=[y for _, y in background],
        name="others",
        line=grey,
        mode="lines+markers",
        marker={"size": 3},
        hoverinfo="skip",
    )
    for trial in ranked[:_BEST]:
        points = _curve(view, trial, metric)
        figure.add_scatter(
            x=[x for x, _ in points],
            y=[y for _, y in points],
            name=f"{trial.number:05d}",
            mode="lines" if len(points) > 1 else "markers",
            line={"color": _COLOURS[trial.number % len(_COLOURS)]},
            hovertext=html.escape(params(trial)),
        )
    return figure


def hyperparameters(ranked: list[Trial], scores: dict[Trial, float], metric: str) -> Iterator[Any]:
    shown = [*ranked[:_BEST], *_thinned(ranked[_BEST:], _DOTS)]
    for name in list({name: None for trial in shown for name in trial.evaluated_params})[:_PARAMS]:
        trials = [trial for trial in shown if name in trial.evaluated_params]
        values = [trial.evaluated_params[name] for trial in trials]
        numeric = all(type(value) in (int, float) for value in values)
        wide = numeric and 0 < min(values) < max(values) / 50
        figure = _figure(260, html.escape(name)).update_yaxes(title=html.escape(metric))
        figure.add_scatter(
            x=values if numeric else [html.escape(str(value)[:30]) for value in values],
            y=[scores[trial] for trial in trials],
            mode="markers",
            marker={"color": _COLOURS[4], "opacity": 0.7, "size": 7 if len(trials) < 300 else 4},
            hovertext=[f"trial {trial.number}" for trial in trials],
        )
        yield figure.update_xaxes(type="log" if wide else "linear" if numeric else "category")


def _curve(view: ExperimentView, trial: Trial, metric: str) -> list[tuple[int, float]]:
    values = (
        (step, number(flatten(result).get(metric))) for step, result in view.journal.results(trial)
    )
    return _thinned([(s, v) for s, v in values if v is not None and math.isfinite(v)], _POINTS)


def _thinned(items: list[T], most: int) -> list[T]:
    """Evenly spaced, with the first and the last."""
    if len(items) <= most:
        return items
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]


def _time_unit(seconds: float) -> tuple[str, float]:
    return (
        ("hours", 3600)
        if seconds > 10_000
        else ("minutes", 60)
        if seconds > 300
        else ("seconds", 1)
    )


def _figure(height: int, x_title: str) -> Any:
    margin = {"l": 70, "r": 10, "t": 10, "b": 45}
    return go.Figure(
        layout={
            "template": "none",
            "height": height,
            "margin": margin,
            "xaxis": {"title": x_title, "zeroline": False},
            "yaxis": {"automargin": True, "zeroline": False},
        }
    )
