"""Figures of a run, or of the runs in a comparison."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from kvsim.experiments.display import METRICS
from kvsim.experiments.result import Result, timeline_samples
from kvsim.reporting.sources import Source, arms, opened, origin
from kvsim.reporting.style import (
    chosen,
    draw_expected,
    legend,
    name_rows,
    new_figure,
    plain,
    restyled,
    set_axis,
    styles,
    unit_of,
)
from kvsim_traces.errors import InputError

MOST_GROUPS = 16
LATENCIES = {
    "ttft_s": ("TTFT", "Time to first token"),
    "tpot_s": ("TPOT", "Time per output token"),
    "e2e_s": ("E2E", "End-to-end time"),
    "max_token_gap_s": ("longest gap", "Longest wait between two tokens"),
}
_OVER_TIME = {
    **{"waiting": "requests\nwaiting", "running": "requests\nrunning"},
    **{"in_use_tokens": "KV tokens in use", "cached_tokens": "KV tokens cached"},
}
_BY_GROUP = ["hit_ratio", "ttft_mean_s", "ttft_p99_s"]
_MOST_TIMELINES = 6
_CURVE_POINTS = 500
_STEPS = (1, 2, 2.5, 5, 10)
_MEMORY_COLOURS = ("#3d4f5d", "#a9c7d9", "#e4e4e4")  # none of them is a policy's


def plot_ttft(source: Source, *, metric: str = "ttft_s", ax: Axes | None = None) -> Figure:
    """The distribution of TTFT, or of "tpot_s", "e2e_s" or "max_token_gap_s", in a run or a comparison.

    Where a mean has an expected error, a dot on the curve marks the mean, and a bar that error.
    """
    title = LATENCIES[chosen(metric, LATENCIES)][1]
    with opened(source, "run", "comparison") as result:
        runs = arms(result)
        figure, (axes,) = new_figure(title, source=_source(runs), ax=ax)
        for label, style in _styles(runs).items():
            draw_latency(axes, [runs[label]], style, metric)
        for label, style in styles(runs).items():
            _draw_mean(axes, runs[label], style["color"], metric)
    name_latency_axes(axes, metric)
    legend(figure, ax)
    return figure


def _draw_mean(axes: Axes, run: Result, colour: str, metric: str) -> None:
    summary: Mapping[str, Any] = run.summary
    if ends := summary.get("expected_error", {}).get(metric):
        mean_s, times_s = summary[metric]["mean"], run.requests[metric][run.requests["measured"]].dropna()
        share = float((times_s <= mean_s).mean())
        draw_expected(axes, share, ends, colour)
        axes.scatter(mean_s, share, s=20, color=colour, zorder=3, clip_on=False)


def draw_latency(axes: Axes, runs: Sequence[Result], style: dict[str, Any], metric: str) -> None:
    """One cumulative curve through the measured requests of all `runs`."""
    ordered = np.sort(np.concatenate([run.requests[metric][run.requests["measured"]].dropna() for run in runs]))
    ranks = np.unique(np.linspace(0, len(ordered) - 1, min(len(ordered), _CURVE_POINTS)).round().astype(int))
    times_s, shares = [*ordered[:1], *ordered[ranks]], [0.0] * bool(len(ordered)) + list((ranks + 1) / len(ordered))
    axes.plot(times_s, shares, **restyled(style, marker="", drawstyle="steps-post"))


def name_latency_axes(axes: Axes, metric: str) -> None:
    axes.set_ylim(0, 1.02)
    set_axis(axes.xaxis, LATENCIES[metric][0], "seconds", log=axes.dataLim.minposx < math.inf)
    set_axis(axes.yaxis, f"requests with at most this {LATENCIES[metric][0]}", "share")


def plot_timeline(source: Source, *, metric: str | None = None, ax: Axes | None = None) -> Figure:
    """KV memory in use, cached and empty, and the requests that wait and run, over time. Of six arms at most.

    `metric` draws one panel: "waiting", "running", "in_use_tokens" or "cached_tokens". With `ax` it is "waiting".
    """
    single = chosen(metric or "waiting", _OVER_TIME) if metric or ax is not None else None
    with opened(source, "run", "comparison") as result:
        every = arms(result)
        runs = every if single else dict(list(every.items())[:_MOST_TIMELINES])
        if not has_timeline(result):
            raise InputError("This result has no timeline. Run it with timeline=True, or store it with --out.")
        title = "Memory and queue over time" + (f", first {len(runs)} arms" if len(runs) < len(every) else "")
        columns, stacks = ([single], {}) if single else (["waiting", "running"], runs)
        rows, size = len(stacks) + len(columns), (8, 1.3 * len(stacks) + 3.7)
        figure, panels = new_figure(title, source=_source(runs), rows=rows, size=size, ax=ax, sharex=True)
        for axes, (label, run) in zip(panels, stacks.items(), strict=False):
            _draw_memory(axes, run)
            axes.set_title(plain(label), loc="left", fontsize=10)
        for axes, column in zip(panels[len(stacks) :], columns, strict=True):
            for label, style in _styles(runs).items():
                line = restyled(style, marker="", linewidth=1.2, label=style["label"] if len(runs) > 1 else None)
                axes.plot(runs[label].timeline["time_s"], runs[label].timeline[column], **line)
            axes.set_ylim(0, max(1, axes.get_ylim()[1]))
            axes.locator_params(axis="y", integer=True, nbins=4)
            set_axis(axes.yaxis, _OVER_TIME[column])
    panels[-1].set_xlim(left=0)
    set_axis(panels[-1].xaxis, "time since the start", "seconds")
    legend(figure, ax)
    return figure


def has_timeline(result: Any) -> bool:
    return all(timeline_samples(run) for run in arms(result).values())


def _draw_memory(axes: Axes, run: Result) -> None:
    tokens = run.timeline[["in_use_tokens", "cached_tokens", "empty_tokens"]].to_numpy().T
    labels = ("memory in use", "cached, evictable", "empty")
    axes.stackplot(run.timeline["time_s"], tokens / tokens.sum(axis=0), labels=labels, colors=_MEMORY_COLOURS)
    axes.set_ylim(0, 1)
    set_axis(axes.yaxis, "KV pool", "share")


def plot_groups(source: Source, by: str = "tenant", *, metric: str | None = None, ax: Axes | None = None) -> Figure:
    """Hit ratio and TTFT of the 16 largest tenants, or by "replica", "template", "endpoint" or "session".

    `metric` draws one panel: "hit_ratio", "ttft_mean_s" or "ttft_p99_s". With `ax` it is "ttft_mean_s".
    """
    shown = [chosen(metric or "ttft_mean_s", _BY_GROUP)] if metric or ax is not None else _BY_GROUP
    with opened(source, "run", "comparison") as result:
        runs = arms(result)
        frames = {label: run.by(by) for label, run in runs.items()}
        sizes = max(frames.values(), key=len)["requests"]
        names = sizes.nlargest(MOST_GROUPS).index if len(sizes) > MOST_GROUPS else sizes.index
        title = f"By {by}" + (f", the {len(names)} largest of {len(sizes):,}" if len(names) < len(sizes) else "")
        size = (8, 2 + len(names) * min(0.2 + 0.06 * len(runs), 0.6))
        figure, panels = new_figure(title, source=_source(runs), columns=len(shown), size=size, ax=ax, sharey=True)
    height = 0.8 / len(runs)
    for position, (label, style) in enumerate(_styles(runs).items()):
        frame = frames[label].reindex(names)
        rows = np.arange(len(names)) - 0.4 + (position + 0.5) * height
        hatch = None if style["linestyle"] == "-" else "///"
        for axes, column in zip(panels, shown, strict=True):
            values = frame[column].to_numpy(dtype=float, na_value=np.nan)
            axes.barh(rows, values, height, color=style["color"], hatch=hatch, label=style["label"])
    name_rows(panels[0], list(map(group_name, names)))
    for axes, column in zip(panels, shown, strict=True):
        shortest, longest, unit = float(axes.dataLim.minposx), float(axes.dataLim.xmax), unit_of(column)
        wide = unit == "seconds" and longest > 30 * shortest  # or an overloaded arm would leave the others no bar
        axes.set_xlim(shortest / 3 if wide else 0, longest * 1.5 if wide else None)
        set_axis(axes.xaxis, METRICS[column].label + " (log scale)" * wide, unit, log=wide)
        axes.xaxis.set_major_locator(LogLocator(numticks=4) if wide else MaxNLocator(3, steps=_STEPS))
    legend(figure, ax)
    return figure


def _styles(runs: dict[str, Result]) -> dict[str, dict[str, Any]]:
    found = styles(runs)
    for label, style in found.items():
        style["label"] += " (overloaded)" * bool(runs[label].summary.get("overloaded"))
    return found


def group_name(name: object) -> str:
    return str(name) if isinstance(name, str | int | np.integer) else "(none)"


def _source(runs: dict[str, Result]) -> str:
    return origin(run.summary for run in runs.values())
