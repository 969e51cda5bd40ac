"""`make accuracy`: turn the measured errors into those that results print, and test them on runs left out.

Usage: python -m accuracy.ranges H100_DATA MODERN_DATA RESULTS
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from accuracy.modern import read_modern
from accuracy.published import has_command, read_published
from kvsim.experiments.config import resolve_config
from kvsim.experiments.expected_error import EVIDENCE_FILE, LATENCIES, kind_of
from kvsim_traces.output import staged

_FEWEST_RUNS = 30
_ENOUGH_MODELS = 8


def read_errors(h100_data: Path, modern_data: Path, results: Path) -> Iterator[dict[str, Any]]:
    """Of the unseen runs whose command is known, as a user's is. Where it was tried, their model is unseen too."""
    of_unseen_models = pd.read_csv(results / "accuracy-models" / "runs.csv")
    for folder, (published, _) in {
        "accuracy": read_published(h100_data),
        "accuracy-modern": read_modern(modern_data),
        "accuracy-deployments": read_modern(modern_data, deployments=True),
    }.items():
        errors = pd.read_csv(results / folder / "runs.csv")
        errors = pd.concat([of_unseen_models, errors[~errors.id.isin(of_unseen_models.id)]])
        for row, run, split in published:
            if split == "unseen" and has_command(row) and len(own := errors[errors.id == row.id]):
                kind = kind_of(resolve_config(run.trace, run.settings(row.gpu)))
                labels = {"kind": kind, "model": row.architecture, "is_closed": row.load == "closed"}
                for metric, error in zip(own.metric, own.error, strict=True):
                    yield labels | {"latency": f"{metric}_s", "log": -math.log1p(error)}


def ends(logs: "pd.Series[float]") -> tuple[float, float]:
    """A range always holds the simulated figure itself."""
    low, high = map(float, logs.quantile([0.1, 0.9]))
    return round(min(low, 0), 3), round(max(high, 0), 3)


def ends_of_kind(errors: pd.DataFrame, kind: object) -> tuple[float, float]:
    """A few models say little about the next one, so their range is at least that of all plain replicas."""
    own, plain = errors[errors.kind == kind], errors[errors.kind.isin(["dense", "mixture of experts"])]
    groups = [own] if own.model.nunique() >= _ENOUGH_MODELS else [own, plain]
    ranges = [ends(runs.log) for runs in groups if len(runs)]
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def by_kind(errors: pd.DataFrame) -> dict[str, Any]:
    """A closed loop's E2E is in proportion to the time of its steps."""
    figures = {name: errors[errors.latency == name] for name in LATENCIES}
    figures["step"] = figures["e2e_s"][figures["e2e_s"].is_closed]
    kinds = [kind for kind, runs in figures["e2e_s"].groupby("kind") if len(runs) >= _FEWEST_RUNS]
    return {str(kind): {name: ends_of_kind(runs, kind) for name, runs in figures.items()} for kind in kinds}


def models_left_out(errors: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Each model's runs, against the ranges that the other models give."""
    for (kind, latency, model), runs in errors.groupby(["kind", "latency", "model"]):
        low, high = ends_of_kind(errors[(errors.latency == latency) & (errors.model != model)], kind)
        for log in runs.log:
            yield {"runs": kind, "latency": latency, "covered": low <= log <= high, "width": math.exp(high - low)}


def main(h100_data: Path, modern_data: Path, results: Path) -> None:
    errors = pd.DataFrame(read_errors(h100_data, modern_data, results))
    attention = pd.read_csv(results / "accuracy" / "attention.csv").query("group == 'cached prefix'")
    extrapolated = round(attention.error.map(math.log1p).abs().quantile(0.8), 3)
    stages = pd.read_csv(results / "accuracy-fleet" / "stages.csv")
    stages = stages.assign(kind="fleets", latency="ttft_s", model=stages.report, log=-stages.error.map(math.log1p))
    evidence = {"kinds": by_kind(errors), "fleet_ttft": ends(stages.log), "extrapolated": extrapolated}
    with staged(EVIDENCE_FILE, overwrite=True) as scratch:
        scratch.write_text(json.dumps(evidence) + "\n")
    replicas, fleets = pd.DataFrame(models_left_out(errors)), pd.DataFrame(models_left_out(stages))
    tests = pd.concat([replicas.assign(runs="all but fleets"), replicas, fleets]).groupby(["runs", "latency"])
    table = tests.agg(count=("covered", "size"), covered=("covered", "mean"), median_width=("width", "median"))
    with staged(results / "accuracy" / "ranges.csv", overwrite=True) as scratch:
        table.to_csv(scratch, float_format="%.3g")
    print(table.round(2))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]))
