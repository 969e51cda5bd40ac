"""`kvsim.compare`: one workload under several settings."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

from kvsim.engines.command import public_serve
from kvsim.experiments.config import resolve_config
from kvsim.experiments.display import (
    METRICS,
    Metric,
    Section,
    expected_range,
    mean_columns,
    merged_warnings,
    metrics_of,
    overload_mark,
    overload_note,
    shown_metrics,
)
from kvsim.experiments.keywords import GivenWorkload, OneOrMany, takes_settings
from kvsim.experiments.loading import load_run
from kvsim.experiments.policy_choice import object_label
from kvsim.experiments.ranking import ranking_note
from kvsim.experiments.result import Result, load_result
from kvsim.experiments.running import simulate
from kvsim.experiments.simulation import Progress, part_of
from kvsim.experiments.stored import FormatKeys, SavableResult, StoredFormat, load_stored
from kvsim.experiments.summary import RunSummary
from kvsim.experiments.table import write_csv
from kvsim.experiments.traces import TraceCache
from kvsim.experiments.user_metrics import GivenMetrics, load_metrics
from kvsim.policies._objects import is_policy_object
from kvsim_traces.errors import InputError
from kvsim_traces.output import check_writable

if TYPE_CHECKING:
    import pandas as pd

_MOST_ARMS = 32
_MOST_COLUMNS = 3
_IN_ROWS = (
    "hit_ratio",
    "ttft_mean_s",
    "ttft_p99_s",
    "tpot_mean_s",
    "e2e_mean_s",
    "requests_per_s",
    "attainment",
    "rejected",
)


class ComparedArm(TypedDict):
    label: str
    ratios: dict[str, float | None]
    summary: RunSummary


class ComparisonSummary(FormatKeys):
    baseline: str
    arms: list[ComparedArm]


class Comparison(SavableResult[ComparisonSummary]):
    """`results` holds each arm's result by its label. The first arm is the baseline.

    `save` writes `summary.json`, `table.csv` and each arm's run, as `arm-1` and so on.
    """

    _format = StoredFormat("comparison", 1)

    def __init__(self, results: dict[str, Result]) -> None:
        self.results = results

    @property
    def table(self) -> "pd.DataFrame":
        """One row per arm, one column per figure."""
        return _frame(self._figures())

    @property
    def ratios(self) -> "pd.DataFrame":
        """`table` divided by the baseline's row."""
        return _frame({arm["label"]: arm["ratios"] for arm in self.summary["arms"]})

    @property
    def summary(self) -> ComparisonSummary:  # type: ignore[override]  # it follows `results`, so it cannot be set
        """What `kvsim compare --json` prints."""
        baseline, figures = next(iter(self.results)), self._figures()
        arms: list[ComparedArm] = [
            {"label": label, "ratios": _ratios(figures[label], figures[baseline]), "summary": result.summary}
            for label, result in self.results.items()
        ]
        return {**self._format.format_keys(), "baseline": baseline, "arms": arms}

    @classmethod
    def _from_folder(cls, summary: ComparisonSummary, folder: Path) -> Self:
        return cls({arm["label"]: load_result(folder / f"arm-{n}") for n, arm in enumerate(summary["arms"], 1)})

    def _write_tables(self, folder: Path) -> None:
        rows = [(label, *figures.values()) for label, figures in self._figures().items()]
        write_csv(folder / "table.csv", ("arm", *self._metrics()), rows)
        for number, result in enumerate(self.results.values(), 1):
            result.save(folder / f"arm-{number}")

    def _metrics(self) -> dict[str, Metric]:
        return metrics_of(result.summary for result in self.results.values())

    def _figures(self) -> dict[str, dict[str, float | None]]:
        metrics = self._metrics().items()
        return {label: {name: m.value(r.summary) for name, m in metrics} for label, r in self.results.items()}

    def _sections(self) -> list[Section]:
        return [comparison_table(self.summary)]

    def _warnings(self) -> list[str]:
        return comparison_warnings(self.summary)


def comparison_table(summary: ComparisonSummary, *, whole: bool = False) -> Section:
    """One row per figure, and after each value its ratio. Many arms are rows instead, with the main figures."""
    baseline, *others = arms = summary["arms"]
    runs = [arm["summary"] for arm in arms]
    metrics = {n: m for n, m in shown_metrics(runs).items() if any(map(m.value, runs)) or n == "hit_ratio"}
    labels = [arm["label"] + overload_mark(arm["summary"]) for arm in arms]
    notes = overload_note(runs)
    notes += ranking_note({arm["label"]: arm["summary"] for arm in arms})
    if len(arms) > _MOST_COLUMNS:
        return _arms_as_rows(arms, labels, metrics, notes, whole=whole)
    rows = []
    for name, metric in metrics.items():
        cells = (cell for arm in others for cell in (metric.text(arm["summary"]), _times(arm["ratios"][name])))
        rows.append([metric.label, metric.text(baseline["summary"]), *cells])
        if any(ranges := [expected_range(run, metric) for run in runs]):
            rows.append(["  expected", ranges[0], *(cell for text in ranges[1:] for cell in (text, ""))])
    return Section("", ["", labels[0], *(cell for label in labels[1:] for cell in (label, "ratio"))], rows, notes)


def _arms_as_rows(
    arms: list[ComparedArm], labels: list[str], metrics: dict[str, Metric], notes: list[str], *, whole: bool
) -> Section:
    shown = [m for name, m in metrics.items() if whole or name in _IN_ROWS or name not in METRICS]
    ranged = mean_columns(shown, [arm["summary"] for arm in arms], most=None if whole else 1)
    header = ["arm", "ratio"]
    rows = [[label, _times(arm["ratios"]["ttft_mean_s"])] for label, arm in zip(labels, arms, strict=True)]
    for metric in shown:
        header += [metric.label] + [f"{metric.label}, expected" if whole else "expected"] * (metric in ranged)
        for row, run in zip(rows, (arm["summary"] for arm in arms), strict=True):
            row.extend([metric.text(run)] + [expected_range(run, metric)] * (metric in ranged))
    rest = "" if whole else " --json and --out have every figure."
    notes = [*notes, f"The ratio is of the mean TTFT, to {arms[0]['label']}.{rest}"]
    return Section("", header, rows, notes)


def comparison_warnings(summary: ComparisonSummary) -> list[str]:
    return merged_warnings({arm["label"]: arm["summary"]["warnings"] for arm in summary["arms"]})


@takes_settings()
def compare(
    workload: GivenWorkload,
    *,
    out: str | os.PathLike[str] | None = None,
    timeline: bool = False,
    progress: Progress | None = None,
    metrics: GivenMetrics = None,
    **settings: Unpack[OneOrMany],
) -> Comparison:
    """Like `kvsim.run`, but a setting that is a list takes each value in turn, in every combination.

    With no such list, the policies that are given are compared with stock; with none given, stock with no cache.
    """
    if out is not None:
        check_writable(Path(out))
    arms, own = comparison_arms(settings), load_metrics(metrics)
    configs = {label: replace(resolve_config(workload, arm), metrics=own) for label, arm in arms.items()}
    traces, results = TraceCache(), {}
    for position, (label, config) in enumerate(configs.items()):
        share = part_of(progress, position, len(configs))
        results[label] = simulate(load_run(config, traces), share, timeline=timeline or out is not None, may_rerun=True)
    comparison = Comparison(results)
    if out is not None:
        comparison.save(out)
    return comparison


def load_comparison(folder: str | os.PathLike[str]) -> Comparison:
    """Open what `Comparison.save` or `kvsim compare --out` wrote."""
    return load_stored(Comparison, folder)


def comparison_arms(settings: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The settings of each arm, by its label. The first is the baseline."""
    lists = {name: _as_list(value) for name, value in settings.items() if value is not None}
    fixed = {name: values[0] for name, values in lists.items() if len(values) == 1}
    axes = {name: values for name, values in lists.items() if len(values) > 1}
    if not axes:
        chosen: dict[str, Any] = {
            name: fixed.pop(name) for name in ("policy", "admission", "eviction") if name in fixed
        }
        if chosen and chosen != {"policy": "stock"}:
            label = " ".join(_label(name, value) for name, value in chosen.items())
            return {"stock": {**fixed, "policy": "stock"}, label: {**fixed, **chosen}}
        axes = {"policy": ["no-cache", "stock"]}
    if (count := math.prod(map(len, axes.values()))) > _MOST_ARMS:
        raise InputError(f"That makes {count:,} arms, and a comparison shows {_MOST_ARMS}. Use `kvsim sweep`.")
    arms = {}
    for values in product(*axes.values()):
        varied = dict(zip(axes, values, strict=True))
        label = " ".join(_label(name, value) for name, value in varied.items())
        if label in arms:
            raise InputError(f"The arm {label} is given twice. Give each value once.")
        arms[label] = {**fixed, **varied}
    return arms


def _as_list(value: Any) -> Sequence[Any]:
    return list(value) if isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1 else [value]


def _label(name: str, value: object) -> str:
    if is_policy_object(value):
        value = object_label(value)
    elif name == "serve":
        return public_serve(str(value))
    elif name == "prefill_serve" and value is not None:
        value = public_serve(str(value))
    return str(value) if name == "policy" else f"{name}={value}"


def _ratios(figures: Mapping[str, float | None], base: Mapping[str, float | None]) -> dict[str, float | None]:
    return {name: v / below if (below := base[name]) and v is not None else None for name, v in figures.items()}


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.{2 if ratio >= 0.1 else 3}f}x"


def _frame(rows: dict[str, dict[str, float | None]]) -> "pd.DataFrame":
    import pandas as pd

    return pd.DataFrame.from_dict(rows, orient="index", dtype=float).rename_axis("arm")
