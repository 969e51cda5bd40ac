"""`make accuracy`: leave each model out of the fit in turn, and replay its unseen runs with the profile that results.

Usage: python -m accuracy.unseen_models H100_DATA MODERN_DATA OUT
"""

import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from accuracy.modern import GPUS
from accuracy.published import has_command
from accuracy.refit import evidence, read_factors, read_replicas, record, steers_the_fit, with_b300
from accuracy.serving_fit import ServingFit, with_factors
from accuracy.steps import PublishedSteps
from kvsim.experiments.config import resolve_config
from kvsim.experiments.expected_error import kind_of
from kvsim.hardware.profile import Profile, load_profile
from kvsim_traces.output import staged


def replay(h100_data: Path, modern_data: Path) -> Iterator[dict[str, Any]]:
    published, profiles = read_replicas(h100_data, modern_data), {gpu: load_profile(gpu) for gpu in GPUS}
    measurements = list(evidence(record(list(filter(steers_the_fit, published)), profiles), modern_data))
    fit = ServingFit(with_b300(profiles), measurements, read_factors())
    unseen = [each for each in published if each.split == "unseen" and has_command(each.row)]
    for model in sorted({each.row.architecture for each in unseen}):
        factors = fit.solve(without=model)
        refitted = {gpu: with_factors(profile, factors) for gpu, profile in profiles.items()}
        if model == "qwen3-32b":
            yield from _steps(modern_data, refitted["b200"])
        with tempfile.TemporaryDirectory() as folder:
            for gpu, profile in refitted.items():
                Path(folder, gpu).write_bytes(profile.to_json())
            for row, run, _ in (each for each in unseen if each.row.architecture == model):
                kind = kind_of(resolve_config(run.trace, run.settings(row.gpu)))
                for metric, predicted_s in run.simulate(str(Path(folder, row.gpu))).items():
                    error = predicted_s / run.measured_s[metric] - 1
                    yield {"id": row.id, "model": model, "kind": kind, "metric": metric, "error": error}


def _steps(modern_data: Path, b200: Profile) -> Iterator[dict[str, Any]]:
    for tp in (1, 2, 4, 8):
        published = PublishedSteps(modern_data, tp)
        errors, steps = np.expm1(published.log_ratios(b200, typical=False)), published.steps
        kinds = np.select(
            [steps.prefills == 0, steps.cached_tokens > 0, steps.decodes > 0],
            ["decode steps", "steps over a cached prefix", "other mixed steps"],
            "other prefill steps",
        )
        for step, kind, error in zip(steps.step, kinds, errors, strict=True):
            yield {"id": f"b300-tp{tp}-{step}", "kind": kind, "metric": "step", "error": error}


def summarise(points: pd.DataFrame) -> pd.DataFrame:
    """The median and p90 of the absolute error."""
    runs = points[points.metric != "step"]
    groups = [runs.assign(group="all"), points.assign(group=points.kind), runs.assign(group=runs.model)]
    errors = pd.concat(groups).assign(error=lambda table: table.error.abs()).groupby(["group", "metric"], sort=False)
    return errors.error.agg(count="size", median="median", p90=lambda values: values.quantile(0.9)).reset_index()


def main(h100_data: Path, modern_data: Path, out: Path) -> None:
    points = pd.DataFrame(replay(h100_data, modern_data))
    summary = summarise(points)
    for name, table in {"errors": summary, "runs": points[points.metric != "step"]}.items():
        with staged(out / f"{name}.csv", overwrite=True) as scratch:
            table.to_csv(scratch, index=False, float_format="%.4g")
    print(summary.round(3).to_string(index=False))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]))
