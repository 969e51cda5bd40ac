"""Figures of a sweep."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim.experiments.display import metric_named
from kvsim.reporting.sources import Source, opened, origin
from kvsim.reporting.style import (
    GREY,
    INK,
    chosen,
    legend,
    name_rows,
    names_policy,
    new_figure,
    plain,
    restyled,
    set_axis,
    styles,
    unit_of,
)
from kvsim.sweeps.grid import label
from kvsim.sweeps.summary import SweepSummary
from kvsim_traces.errors import InputError, suggest

Cell = dict[str, Any]

_MOST_LINES = 8
_MOST_ROWS = 20
_BAND_ALPHA = 0.12
_PANELS = ["ttft_mean_s", "ttft_p99_s", "hit_ratio", "requests_per_s"]
_AXIS_NAMES = {
    "kv_tokens": "KV pool per replica (tokens)",
    "time_scale": "time_scale (load rises to the right)",
    "generator.rate_per_s": "load (arrivals/s)",
    "concurrency": "load (requests in flight)",
}


def plot_sweep(source: Source, x: str | None = None, *, metric: str | None = None, ax: Axes | None = None) -> Figure:
    """Latency, hit ratio and throughput against a numeric axis such as load or `kv_tokens`, by default the first.

    Each combination of the other axes is a line, with its 95% interval. A band is a mean's expected error, and
    overloaded cells are hollow.
    `metric` draws one panel, of any figure of the sweep's table. With `ax` it is the objective.
    """
    with opened(source, "sweep") as result:
        summary = result.summary
        choices = numeric_axes(summary)
        if not choices:
            raise InputError("No axis of this sweep has two numbers. Use plot_gains or plot_frontier.")
        if (x := x or choices[0]) not in choices:
            raise InputError(f"{x!r} is not a numeric axis of this sweep. {suggest(x, choices)}")
        lines = _lines(summary, x)
        is_single = metric or ax is not None
        metrics = [chosen(metric or summary["objective"], summary["cells"][0]["metrics"])] if is_single else _PANELS
    shown = dict(sorted(list(lines.items())[:_MOST_LINES], key=lambda line: line[1][0]["cell"]))
    title = f"Against {x}" + (f", {len(shown)} of {len(lines):,} lines" if len(shown) < len(lines) else "")
    grid: dict[str, Any] = {"ax": ax} if is_single else {"rows": 2, "columns": 2, "size": (8, 6.2), "sharex": True}
    figure, panels = new_figure(title, source=origin(result.runs.values()), **grid)
    values = [value for value in summary["experiment"]["axes"][x] if value is not None]
    for axes, metric in zip(panels, metrics, strict=True):
        unit = unit_of(metric)
        for name, style in styles(shown).items():
            _draw_line(axes, shown[name], x, metric, style | ({} if len(lines) > 1 else {"label": None}))
            _draw_band(axes, shown[name], x, metric, style["color"])
        means = [mean for cells in shown.values() for cell in cells if (mean := cell["metrics"][metric]["mean"])]
        wide = unit == "seconds" and bool(means) and max(means) > 10 * min(means)
        means += [end for cells in shown.values() for cell in cells for end in metric_named(metric).expected(cell)]
        if wide:  # an interval may reach zero, which would stretch a logarithmic axis without end
            axes.set_ylim(min(means) / 1.5, max(means) * 1.5)
        elif min(means, default=0) >= 0:
            axes.set_ylim(0, max(means, default=1) * 1.15)
        set_axis(axes.yaxis, plain(metric_named(metric).label), unit, log=wide)
    for axes in panels[-2:]:
        set_axis(axes.xaxis, _AXIS_NAMES.get(x, plain(x)), log=0 < 10 * min(values) <= max(values))
        axes.xaxis.set_inverted(x == "time_scale")
        if len(values) <= 6:
            axes.set_xticks(values)
    if any(cell["overloaded"] for cells in shown.values() for cell in cells):
        panels[-1].plot([], [], "o", color=GREY, markerfacecolor="white", label="overloaded")
    if any(axes.collections for axes in panels):
        panels[-1].fill_between([], [], color=GREY, alpha=2 * _BAND_ALPHA, linewidth=0, label="expected error")
    legend(figure, ax)
    return figure


def numeric_axes(summary: SweepSummary) -> list[str]:
    axes = {name: [v for v in values if v is not None] for name, values in summary["experiment"]["axes"].items()}
    return [name for name, values in axes.items() if len(values) > 1 and all(type(v) in (int, float) for v in values)]


def _lines(summary: SweepSummary, x: str) -> dict[str, list[Cell]]:
    """The cells of each line, by its label. Lines through the best cells and their baselines come first."""
    cells = summary["cells"]
    names = [label({name: value for name, value in cell["values"].items() if name != x}) for cell in cells]
    lines: dict[str, list[Cell]] = {
        names[n]: [] for best in summary["ranking"] for n in (cells[best]["baseline"], best)
    }
    for name, cell in zip(names, cells, strict=True):
        lines.setdefault(name, []).append(cell)
    return lines


def _draw_line(axes: Axes, cells: list[Cell], x: str, metric: str, style: dict[str, Any]) -> None:
    done = [
        (cell["values"][x], cell["metrics"][metric]) for cell in cells if cell["metrics"][metric]["mean"] is not None
    ]
    for at, figures in done:
        if at is None:  # the setting is left out, or this policy does not have it
            axes.axhline(figures["mean"], **restyled(style, marker=""))
    points = sorted((point for point in done if point[0] is not None), key=lambda point: point[0])
    if points:
        axes.plot([at for at, _ in points], [figures["mean"] for _, figures in points], **style)
    for cell in cells:
        if cell["overloaded"] and None not in (at := cell["values"][x], mean := cell["metrics"][metric]["mean"]):
            axes.plot(at, mean, **restyled(style, label=None, markerfacecolor="white", markersize=6, zorder=3))
    for at, figures in points:
        if figures["low"] is not None:
            axes.plot((at, at), (figures["low"], figures["high"]), "_-", color=style["color"], alpha=0.5, linewidth=1)


def _draw_band(axes: Axes, cells: list[Cell], x: str, metric: str, colour: str) -> None:
    ranges = ((cell["values"][x], metric_named(metric).expected(cell)) for cell in cells)
    if points := sorted((at, *ends) for at, ends in ranges if ends and at is not None):
        places, lows, highs = zip(*points, strict=True)
        axes.fill_between(places, lows, highs, color=colour, alpha=_BAND_ALPHA, linewidth=0)


def plot_gains(source: Source, *, metric: str | None = None, ax: Axes | None = None) -> Figure:
    """A sweep's 20 best cells: the objective, or `metric`, over the baseline's, with its paired 95% interval."""
    with opened(source, "sweep") as result:
        summary = result.summary
        objective = chosen(metric or summary["objective"], summary["cells"][0]["metrics"])
        ranked = [cell for cell, _ in result.top(len(summary["cells"]), objective)]
        cells = [cell for cell in ranked if cell["metrics"][objective]["ratio"] is not None][:_MOST_ROWS]
    title = "Each cell against its baseline" if len(cells) == len(ranked) else f"The best {len(cells)} cells"
    figure, (axes,) = new_figure(
        title, source=origin(result.runs.values()), size=(8, 1.4 + 0.28 * max(len(cells), 2)), ax=ax
    )
    axes.axvline(1, color=GREY)
    policies = styles(filter(names_policy, (cell["label"] for cell in summary["cells"])))
    for row, cell in enumerate(cells):
        figures = cell["metrics"][objective]
        colour = policies[cell["label"]]["color"] if cell["label"] in policies else INK
        axes.plot(
            figures["ratio"],
            row,
            "o",
            color=colour,
            markerfacecolor="white" if cell["overloaded"] else colour,
            zorder=3,
        )
        if figures["ratio_low"] is not None:
            axes.hlines(row, figures["ratio_low"], figures["ratio_high"], color=colour)
    name_rows(axes, [cell["label"] + " (overloaded)" * cell["overloaded"] for cell in cells])
    low, high = axes.dataLim.intervalx
    set_axis(axes.xaxis, f"{metric_named(objective).label} / its baseline's", log=high > 10 * low)
    return figure
