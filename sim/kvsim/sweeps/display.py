"""A sweep's cells as a table, the same in a terminal, a notebook and a report."""

from collections.abc import Mapping
from typing import Any

from kvsim.experiments.display import (
    EXPECTED,
    Section,
    expected_range,
    mean_columns,
    metric_named,
    overload_mark,
    overload_note,
)
from kvsim.experiments.summary import RunSummary
from kvsim.sweeps.findings import findings
from kvsim.sweeps.summary import SweepSummary

_SHOWN = ("hit_ratio", "ttft_mean_s", "ttft_p99_s", "tpot_mean_s", "requests_per_s")
_MOST_SHOWN = 40


def cell_table(summary: SweepSummary, runs: Mapping[str, RunSummary], *, whole: bool = False) -> Section:
    """Of a large grid, only the best cells. The last two notes are the counts of runs and the headline.

    One mean has its expected range, or with `whole` each.
    """
    objective = summary["objective"]
    cells, notes = summary["cells"], []
    if len(cells) > _MOST_SHOWN:
        cells = ([cells[position] for position in summary["ranking"]] or cells)[:_MOST_SHOWN]
        notes.append(f"These are the best {len(cells)} of {len(summary['cells']):,} cells.")
    shown = list(dict.fromkeys((*_SHOWN, *summary["metrics"], objective)))
    shown += [
        n
        for n in ("imbalance", "rejected", "attainment")
        if n != objective and any(c["metrics"][n]["mean"] for c in cells)
    ]
    ranged = mean_columns(map(metric_named, (objective, *shown)), cells, most=None if whole else 1)
    columns = [("cell", [cell["label"] + overload_mark(cell) for cell in cells])]
    for name in shown:
        metric = metric_named(name)
        columns.append((metric.label, [_spell(name, cell["metrics"][name]["mean"]) for cell in cells]))
        if metric in ranged:
            columns.append(
                (f"{metric.label}, expected" if whole else "expected", [expected_range(cell, metric) for cell in cells])
            )
    columns.append((f"{metric_named(objective).label} / baseline", [_gain(cell, objective) for cell in cells]))
    header, rows = [title for title, _ in columns], list(zip(*(texts for _, texts in columns), strict=True))
    notes += overload_note(cells) + [EXPECTED] * bool(ranged)
    seeds = len(summary["experiment"]["seeds"])
    intervals = f"Means of {seeds} seeds, with paired 95% intervals." if seeds > 1 else "One seed gives no intervals."
    if any(cell["resampled"] for cell in cells):
        intervals = "A recorded trace's 95% intervals come from leaving out each tenth of it in turn."
    notes.append(
        f"Simulated runs: {summary['completed']:,} completed ({summary['reused']:,} reused), "
        f"{summary['failed']:,} failed, {summary['pending']:,} pending. {intervals}"
    )
    notes.append(next(findings(summary, runs)))
    return Section(header=header, rows=rows, notes=notes)


def _gain(cell: dict[str, Any], objective: str) -> str:
    figures = cell["metrics"][objective]
    if statuses := {run["status"] for run in cell["runs"]} - {"completed"}:
        return str(min(statuses))
    if cell["cell"] == cell["baseline"] or figures["ratio"] is None:
        return "baseline" if cell["cell"] == cell["baseline"] else "-"
    interval = "" if figures["ratio_low"] is None else f" ({figures['ratio_low']:.3g} to {figures['ratio_high']:.3g})"
    return f"{figures['ratio']:.3g}x{interval}"


def _spell(metric: str, value: float | None) -> str:
    return "-" if value is None else metric_named(metric).spell(value)
