"""The trade between mean and tail latency."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim.reporting.sources import Source, opened, origin
from kvsim.reporting.style import GREY, Unit, chosen, draw_expected, legend, new_figure, restyled, set_axis, styles
from kvsim.sweeps.grid import label

_POLICY_AXES = ("policy", "admission", "eviction", "router")
_MOST_NAMED = 8
_NAMES = {
    "ttft_s": "TTFT",
    "tpot_s": "TPOT",
    "e2e_s": "E2E",
    "session_s": "session time",
    "max_token_gap_s": "token gap",
}


class Point(NamedTuple):
    mean: float
    p99: float
    label: str
    policy: str = ""
    """What it is listed under, where there are too many points to name each."""
    overloaded: bool = False
    expected: Sequence[float] = ()


def plot_frontier(source: Source, *, metric: str = "ttft_s", ax: Axes | None = None) -> Figure:
    """Mean against p99 TTFT for a comparison's arms or a sweep's cells, with a line through those that none beats.

    `metric` may also be "tpot_s", "e2e_s", "session_s" or "max_token_gap_s". Overloaded points are hollow, and a bar
    shows the expected error of each named mean. Where a sweep also varies the conditions, each cell is divided by its
    own baseline, and has no bar.
    """
    name = _NAMES[chosen(metric, _NAMES)]
    with opened(source, "comparison", "sweep") as result:
        summary = result.summary
        relative = len({cell["baseline"] for cell in summary.get("cells", ())}) > 1
        points = (
            _cells(summary["cells"], metric, relative) if summary["kind"] == "sweep" else _arms(summary["arms"], metric)
        )
        runs = result.runs.values() if summary["kind"] == "sweep" else [arm["summary"] for arm in summary["arms"]]
    points = [point for point in points if point.mean and point.p99]
    figure, (axes,) = new_figure("Mean against tail", source=origin(runs), ax=ax)
    best = undominated(points)
    if len(best) > 1:
        axes.step([p.mean for p in best], [p.p99 for p in best], where="post", color=GREY, label="frontier")
    named = points if len(points) <= _MOST_NAMED else best[:: math.ceil(len(best) / _MOST_NAMED)]
    series: dict[str, list[Point]] = {point.label: [point] for point in named}
    for point in points:
        if point not in named:
            series.setdefault(f"{point.policy}, the rest" if point.policy else point.label, []).append(point)
    for group, style in styles(series).items():
        own = series[group]
        look: dict[str, Any] = (
            {"markersize": 7, "zorder": 3} if own[0] in named or not own[0].policy else {"marker": ".", "alpha": 0.6}
        )
        if all(point.overloaded for point in own):
            look |= {"markerfacecolor": "none", "label": f"{style['label']} (overloaded)"}
        axes.plot([p.mean for p in own], [p.p99 for p in own], **restyled(style, linestyle="", **look))
    for point in named:
        draw_expected(axes, point.p99, point.expected, styles(series)[point.label]["color"])
    axes.margins(0.12)
    unit: Unit = "count" if relative else "seconds"
    for axis, statistic, values in (
        (axes.xaxis, "mean", [p.mean for p in points]),
        (axes.yaxis, "p99", [p.p99 for p in points]),
    ):
        wide = bool(values) and max(values) > 10 * min(values)
        set_axis(axis, f"{name} {statistic}" + " / its baseline's" * relative, unit, log=wide)
    legend(figure, ax)
    return figure


def undominated(points: Iterable[Point]) -> list[Point]:
    best: list[Point] = []
    for point in sorted(points):
        if not best or point.p99 < best[-1].p99:
            best.append(point)
    return best


def _arms(arms: list[dict[str, Any]], metric: str) -> list[Point]:
    return [
        Point(
            figures["mean"],
            figures["p99"],
            arm["label"],
            "",
            bool(run.get("overloaded")),
            run.get("expected_error", {}).get(metric) or (),
        )
        for arm in arms
        if (figures := (run := arm["summary"]).get(metric))
    ]


def _cells(cells: list[dict[str, Any]], metric: str, relative: bool) -> list[Point]:
    names = [f"{metric.removesuffix('_s')}_{statistic}_s" for statistic in ("mean", "p99")]
    points = [Point(1, 1, "baselines")] * relative
    for cell in cells:
        if relative and cell["cell"] == cell["baseline"]:
            continue
        mean, p99 = (cell["metrics"][name]["ratio" if relative else "mean"] for name in names)
        policies = {name: value for name, value in cell["values"].items() if name in _POLICY_AXES}
        expected = () if relative else cell["expected_error"].get(metric) or ()
        group = label(policies) if policies else "cells"
        points.append(Point(mean, p99, cell["label"], group, cell["overloaded"], expected))
    return points
