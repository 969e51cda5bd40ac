"""smith against the better of stock and PEEK, on every preset and both engines.

Usage: python results/smith/presets.py MOONCAKE_TRACE
"""

import sys
from pathlib import Path
from statistics import geometric_mean

import pandas as pd

import kvsim
from kvsim_traces.workload_file import preset_names

SEEDS = range(30, 35)  # none of these was run while the defaults were chosen
RIVALS = ["stock", "peek"]
# Each figure, and the rival that it is set against: the quicker one, or the one with the longer tail.
FIGURES = {"e2e_mean_s": min, "requests_per_s": max, "e2e_p99_s": max, "ttft_p99_s": max, "ttft_mean_s": min}


def rows(mooncake):
    for preset in preset_names():
        settings = {"expected_error": False} | ({"data_path": mooncake} if preset.startswith("w4") else {})
        runs = kvsim.sweep(preset, engine=["vllm", "sglang"], policy=[*RIVALS, "smith"], seeds=SEEDS, **settings).table
        for engine, own in runs.groupby("engine", sort=False):
            means = own.groupby("policy")[list(FIGURES)].agg(geometric_mean)
            ratios = {
                f"{name}_ratio": means[name]["smith"] / pick(means[name][RIVALS]) for name, pick in FIGURES.items()
            }
            yield {"preset": preset, "engine": engine, **ratios, **means.loc["smith"]}


if __name__ == "__main__":
    table = pd.DataFrame(rows(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)))
    table.round(3).to_csv(Path(__file__).with_name("presets.csv"), index=False)
