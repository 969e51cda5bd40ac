"""`make accuracy`: whole distributions and expected ranges, against published records of single requests.

Usage: python -m accuracy.distributions MODERN_DATA OUT

These are open loops, and nothing in a shipped profile or in the expected error was fitted to them.
"""

import runpy
import sys
import tempfile
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import ks_2samp

import kvsim
from kvsim.hardware.profile import shipped_gpus
from kvsim_traces.output import staged
from kvsim_traces.trace import Trace, TraceRequest

_CHECKS = Path(__file__).parents[2] / "results" / "check" / "generate.py"
_PERCENTILES = (10, 50, 90, 99)


def compare(earlier: list[TraceRequest], stage: list[TraceRequest], **settings: Any) -> Iterator[dict[str, Any]]:
    """A row for each latency of the `stage`. The `earlier` requests fill the cache and the queue."""
    result = kvsim.run(Trace(name="log", requests=earlier + stage), warmup=len(earlier), ignore_eos=True, **settings)
    logs = [(r.logged.ttft_s, r.logged.e2e_s, r.output_tokens) for r in stage if r.logged]
    published = pd.DataFrame(logs, columns=["ttft_s", "e2e_s", "tokens"])
    published["tpot_s"] = ((published.e2e_s - published.ttft_s) / (published.tokens - 1)).where(published.tokens > 1)
    for latency in ("ttft_s", "tpot_s", "e2e_s"):
        real, simulated = published[latency].dropna(), result.requests[latency].iloc[len(earlier) :].dropna()
        errors = np.percentile(simulated, _PERCENTILES) / np.percentile(real, _PERCENTILES) - 1
        row = {"latency": latency, "simulated_s": simulated.mean(), "mean_error": simulated.mean() / real.mean() - 1}
        row |= {f"p{percentile}_error": error for percentile, error in zip(_PERCENTILES, errors, strict=True)}
        row["ks_distance"] = ks_2samp(real, simulated, method="asymp").statistic
        if ends := result.summary["expected_error"][latency]:
            row |= {"covered": float(ends[0] <= real.mean() <= ends[1]), "width": ends[1] / ends[0]}
        yield row


def replay(folder: Path) -> Iterator[dict[str, Any]]:
    for name, _, log, settings, memory_gib in runpy.run_path(str(_CHECKS))["published_logs"](folder):
        requests, gpu = list(log.requests), name.partition("_")[0]
        if gpu in shipped_gpus():
            stages = [list(stage) for _, stage in groupby(requests, lambda request: request.id.partition("-")[0])]
            for number, (earlier, stage) in enumerate(zip([[], *stages], stages, strict=False)):
                labels = {"run": name, "profile": gpu, "stage": number}
                yield from (labels | row for row in compare(earlier, stage, gpu=gpu, **settings))
            continue
        with tempfile.TemporaryDirectory() as scratch:
            profile, half = Path(scratch, "fitted.json"), len(requests) // 2
            kvsim.check(log, fit=profile, fit_share=0.5, memory_gib=memory_gib, **settings)
            rows = list(compare(requests[:half], requests[half:], gpu=str(profile), **settings))
        yield from ({"run": name, "profile": "fitted to the first half", "stage": 0} | row for row in rows)


def main(data: Path, out: Path) -> None:
    stages = pd.DataFrame(replay(data / "truth" / "requests"))
    with staged(out / "distributions.csv", overwrite=True) as scratch:
        stages.to_csv(scratch, index=False, float_format="%.3g")
    medians = dict.fromkeys([*stages.filter(like="_error"), "ks_distance", "width"], "median")
    summary = stages.groupby(["run", "latency"]).agg(medians | {"covered": "mean", "stage": "size"})
    print(summary.round(2).to_string())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:3]))
