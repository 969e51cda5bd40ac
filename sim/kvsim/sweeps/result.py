"""What `kvsim.sweep` returns."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, Self, cast

import msgspec

from kvsim.experiments.display import METRICS, Section, metric_named, metrics_of
from kvsim.experiments.expected_error import LATENCIES
from kvsim.experiments.stored import (
    StoredResult,
    load_stored,
)
from kvsim.experiments.summary import RunSummary
from kvsim.sweeps.display import cell_table
from kvsim.sweeps.findings import is_latency, ratio, sign
from kvsim.sweeps.grid import label
from kvsim.sweeps.intervals import FIGURES, estimate, jackknife
from kvsim.sweeps.store import SWEEP_FORMAT, SweepStore
from kvsim.sweeps.summary import SweepSummary
from kvsim_traces.errors import InputError, suggest

if TYPE_CHECKING:
    import pandas as pd


_EXPECTED_COLUMNS = {
    f"{latency.removesuffix('_s')}_mean_s_expected_{name}": (latency, end)
    for latency in LATENCIES
    for end, name in enumerate(("low", "high"))
}


class RunEntry(msgspec.Struct, kw_only=True):
    seed: int
    key: str | None = None
    """None where the cell's settings were refused."""
    error: str | None = None


class CellEntry(msgspec.Struct, kw_only=True):
    values: dict[str, Any]
    workload: str
    settings: dict[str, Any]
    baseline: int
    runs: list[RunEntry]


class Experiment(msgspec.Struct, kw_only=True):
    fixed: dict[str, Any]
    axes: dict[str, list[Any]]
    seeds: list[int]


class Outline(msgspec.Struct, kw_only=True):
    """The part of `summary.json` that the rest is worked out from."""

    experiment: Experiment
    objective: str
    cells: list[CellEntry]
    reused: int = 0
    metrics: list[str] = []
    """The names of the user's own."""


class Sweep(StoredResult[SweepSummary]):
    """`summary` is the content of `summary.json`. `runs` holds each finished run's summary by its key."""

    _format = SWEEP_FORMAT

    def __init__(self, outline: Outline, runs: dict[str, RunSummary]) -> None:
        self.runs = runs
        self._outline = outline
        self._metrics = METRICS | {name: metric_named(name) for name in (*outline.metrics, outline.objective)}
        self._metrics |= metrics_of(runs.values())
        cells = [self._describe(position, cell) for position, cell in enumerate(outline.cells)]
        counts = Counter(run["status"] for cell in cells for run in cell["runs"])
        summary: SweepSummary = {
            **SWEEP_FORMAT.header(),
            "experiment": msgspec.to_builtins(outline.experiment),
            "objective": outline.objective,
            "metrics": outline.metrics,
            "completed": counts["completed"],
            "failed": counts["failed"],
            "pending": counts["pending"],
            "reused": outline.reused,
            "warnings": self._merged_warnings(),
            "cells": cells,
            "ranking": _ranking(cells, outline.objective),
        }
        super().__init__(summary)

    @property
    def table(self) -> "pd.DataFrame":
        """One row per run: its cell, axes, seed, status and figures."""
        import pandas as pd

        header, rows = self._run_table()
        return pd.DataFrame(rows, columns=header).astype(dict.fromkeys((*self._metrics, *_EXPECTED_COLUMNS), float))

    @property
    def cells(self) -> "pd.DataFrame":
        """One row per cell. Each figure's mean over seeds is followed by `_low`, `_high`, `_ratio` and its ends."""
        import pandas as pd

        columns = {(m, part): m if part == "mean" else f"{m}_{part}" for m in self._metrics for part in FIGURES}
        rows = [
            {"cell": cell["cell"], "label": cell["label"], **cell["values"], "baseline": cell["baseline"]}
            | {"seeds": sum(run["status"] == "completed" for run in cell["runs"])}
            | {column: cell["metrics"][metric][part] for (metric, part), column in columns.items()}
            | {"overloaded": cell["overloaded"]}
            | _expected_ends(cell)
            for cell in self.summary["cells"]
        ]
        frame = pd.DataFrame(rows).astype(dict.fromkeys((*columns.values(), *_EXPECTED_COLUMNS), float))
        return frame.set_index("cell").copy()  # in one block, or pandas warns whoever adds a column

    def top(self, count: int = 1, objective: str | None = None) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        """The cells that gain most on their baselines, each with that baseline, as entries of `summary["cells"]`.

        `kvsim.run(cell["workload"], **cell["settings"])` repeats one. Baselines are left out, and so is a cell that
        has an unfinished run or rejects more requests than its baseline. By a latency, overloaded cells come last.
        """
        cells = self.summary["cells"]
        ranking = _ranking(cells, check_objective(objective or self._outline.objective, self._metrics))
        return [(cells[position], cells[cells[position]["baseline"]]) for position in ranking[: max(count, 0)]]

    def _describe(self, position: int, cell: CellEntry) -> dict[str, Any]:
        baseline = self._outline.cells[cell.baseline]
        return {
            **{"cell": position, "label": label(cell.values), **msgspec.structs.asdict(cell)},
            "runs": [{**msgspec.structs.asdict(run), "status": self._status(run)} for run in cell.runs],
            "metrics": {name: self._estimate(cell, baseline, name) for name in self._metrics},
            "expected_error": {latency: self._expected(cell, latency) for latency in LATENCIES},
            "resampled": self._is_resampled(cell) and self._is_resampled(baseline),
            "overloaded": any(self.runs[run.key].get("overloaded") for run in cell.runs if run.key in self.runs),
        }

    def _estimate(self, cell: CellEntry, baseline: CellEntry, name: str) -> dict[str, float | None]:
        own, base, bounds = self._by_seed(cell, name), self._by_seed(baseline, name), self._metrics[name].bounds
        if not (self._is_resampled(cell) and self._is_resampled(baseline)):
            return estimate(own, base, bounds=bounds)
        seed, parts = cell.runs[0].seed, [self._resamples(side, name) for side in (cell, baseline)]
        if seed in own and parts[0]:
            return jackknife(own[seed], parts[0], base.get(seed), parts[1], bounds)
        return estimate({seed: own[seed]} if seed in own else {}, base, bounds=bounds)

    def _expected(self, cell: CellEntry, latency: str) -> list[float] | None:
        """The seeds err together, so each end is a mean over them."""
        ranges = [self.runs[r.key].get("expected_error", {}).get(latency) for r in cell.runs if r.key in self.runs]
        known = [ends for ends in ranges if ends]
        return [fmean(end) for end in zip(*known, strict=True)] if known and known == ranges else None

    def _is_resampled(self, cell: CellEntry) -> bool:
        """It is of a recorded trace, and the seeds changed nothing."""
        first = self.runs.get(cell.runs[0].key or "")
        return bool(first and first.get("resamples")) and len(set(self._by_seed(cell, "e2e_mean_s").values())) == 1

    def _resamples(self, cell: CellEntry, name: str) -> list[float]:
        values = [figures.get(name) for figures in self.runs[str(cell.runs[0].key)]["resamples"]]
        return [] if None in values else cast(list[float], values)

    def _status(self, run: RunEntry) -> str:
        return "completed" if run.key in self.runs else "failed" if run.error else "pending"

    def _by_seed(self, cell: CellEntry, metric: str) -> dict[int, float]:
        values = {run.seed: self._metrics[metric].value(self.runs.get(run.key or "", {})) for run in cell.runs}
        return {seed: value for seed, value in values.items() if value is not None}

    def _merged_warnings(self) -> list[str]:
        """Each warning once, after the labels of the cells that have it, unless all do."""
        cells = self._outline.cells
        found: dict[str, dict[str, None]] = {}
        for cell in cells:
            texts = [f"Failed: {run.error}" for run in cell.runs if self._status(run) == "failed"]
            texts += [text for run in cell.runs if run.key in self.runs for text in self.runs[run.key]["warnings"]]
            durations_s = list(self._by_seed(cell, "e2e_mean_s").values())
            if len(durations_s) > 1 and len(set(durations_s)) == 1 and not self._is_resampled(cell):
                texts.append("The seeds changed nothing, so the intervals mean nothing.")
            for text in texts:
                found.setdefault(text, {})[label(cell.values)] = None
        return [text if len(some) == len(cells) else f"{_some(list(some))}: {text}" for text, some in found.items()]

    def _run_table(self) -> tuple[list[str], list[list[object]]]:
        header = ["cell", *self._outline.experiment.axes, "seed", "status", *self._metrics, "error", "key"]
        return [*header, *_EXPECTED_COLUMNS], [
            [
                *(cell["cell"], *map(_flat, cell["values"].values()), run["seed"], run["status"]),
                *(metric.value(self.runs.get(run["key"], {})) for metric in self._metrics.values()),
                *(run["error"] if run["status"] == "failed" else None, run["key"]),
                *_expected_ends(self.runs.get(run["key"], {})).values(),
            ]
            for cell in self.summary["cells"]
            for run in cell["runs"]
        ]

    @classmethod
    def _from_folder(cls, summary: SweepSummary, folder: Path) -> Self:
        """Runs may have ended since the summary was written, so only its outline is used."""
        outline = msgspec.convert(summary, Outline)
        if not all(0 <= cell.baseline < len(outline.cells) for cell in outline.cells):
            raise msgspec.ValidationError("A cell's baseline is missing")
        check_objective(outline.objective, outline.metrics)
        keys = (run.key for cell in outline.cells for run in cell.runs if run.key)
        return cls(outline, SweepStore(folder).read_runs(keys))

    def _sections(self) -> list[Section]:
        return [cell_table(self.summary, self.runs)]


def load_sweep(folder: str | os.PathLike[str]) -> Sweep:
    """Open what `kvsim sweep --out` wrote, even while it runs or after it was killed."""
    return load_stored(Sweep, folder)


def check_objective(name: str, own: Iterable[str]) -> str:
    if name not in (known := {*METRICS, *own}):
        raise InputError(f"The objective cannot be {name!r}. {suggest(str(name), known)}")
    return name


def _ranking(cells: list[dict[str, Any]], objective: str) -> list[int]:
    direction, scores = sign(objective), {}
    for position, cell in enumerate(cells):
        own, base = cell["metrics"], cells[cell["baseline"]]["metrics"]
        finished = all(run["status"] == "completed" for run in cell["runs"])
        mean = own[objective]["mean"]
        if position == cell["baseline"] or not finished or None in (mean, base[objective]["mean"]):
            continue
        # Turning requests away flatters every latency. The figures under targets count those requests as missed.
        if own["rejected"]["mean"] <= base["rejected"]["mean"] or objective in ("attainment", "goodput_per_s"):
            scores[position] = (
                cell["overloaded"] and is_latency(objective),
                direction * ratio(own[objective], base[objective]),
                direction * mean,
            )
    return sorted(scores, key=scores.__getitem__)


def _expected_ends(run_or_cell: Mapping[str, Any]) -> dict[str, float | None]:
    ranges = run_or_cell.get("expected_error", {})
    return {column: (ranges.get(latency) or (None, None))[end] for column, (latency, end) in _EXPECTED_COLUMNS.items()}


def _flat(value: object) -> object:
    return msgspec.json.encode(value).decode() if isinstance(value, dict | list) else value


def _some(labels: list[str]) -> str:
    return ", ".join(labels[:3]) + (f" and {len(labels) - 3:,} more" if len(labels) > 3 else "")
