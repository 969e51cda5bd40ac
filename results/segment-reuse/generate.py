"""Hits and TTFT against the store's capacity, by segment and by prefix, on the `kv-repurpose` preset."""

from itertools import product
from pathlib import Path

import pandas as pd

import kvsim
from kvsim.reporting.style import legend, new_figure, save_figure, set_axis, styles
from kvsim_traces.workload import workload_settings

HERE = Path(__file__).parent
CAPACITIES_GB = (10, 30, 100, 300, 1000)
ARMS = {"prefix": ("prefix", ""), "segment": ("segment", ""), "segment, selective": ("segment", ",write=selective")}
PUBLISHED = (("segment", 30, 0.639), ("prefix", 30, 0.033), ("prefix", 1000, 0.179))  # by KV-Repurpose
DOCUMENTS, EXPONENTS, SEEDS = (20, 30, 100, 1000), (1.0, 1.25, 1.5, 1.75), range(5)
KV_TYPES = {"bf16": "", "fp8": " --kv-cache-dtype fp8"}


def curve():
    rows = []
    for arm, (reuse, write) in ARMS.items():
        tiers = [f"{gb}GB{write}" for gb in CAPACITIES_GB]
        table = kvsim.compare("kv-repurpose", reuse=reuse, nvme_tier=tiers).table
        rows.append(table[["hit_ratio", "ttft_mean_s", "e2e_mean_s"]].assign(reuse=arm, capacity_gb=CAPACITIES_GB))
    return pd.concat(rows).set_index(["reuse", "capacity_gb"])


def sensitivity():
    """What was not published, at the three published points. These are of the cache alone, and means over seeds."""
    rows, serve = [], workload_settings("kv-repurpose", engine="vllm")["serve"]
    for documents, skew, dtype, seed in product(DOCUMENTS, EXPONENTS, KV_TYPES, SEEDS):
        row = {"documents": documents, "zipf_exponent": skew, "kv_dtype": dtype}
        settings = {"generator": f"documents={documents},skew={skew}", "serve": serve + KV_TYPES[dtype], "seed": seed}
        for reuse, gb, _ in PUBLISHED:
            points = kvsim.hitrate("kv-repurpose", reuse=reuse, capacity_gib=gb * 1e9 / 2**30, **settings).points
            row[f"{reuse}_hit_ratio_{gb}_gb"] = points["hit_ratio"].item()
        rows.append(row)
    draws = pd.DataFrame(rows).groupby(["documents", "zipf_exponent", "kv_dtype"])
    means = draws.mean()
    worst = (means - [ratio for _, _, ratio in PUBLISHED]).abs().max(axis=1)
    return means.assign(worst_error=worst, segment_stdev=draws.std()["segment_hit_ratio_30_gb"])


def draw(table):
    figure, (hits, ttft) = new_figure("GPT-OSS-120B on an H200, with KV on NVMe", source="simulated", columns=2)
    for arm, style in styles(ARMS).items():
        hits.plot([gb * 1e9 for gb in CAPACITIES_GB], table.loc[arm, "hit_ratio"], **style)
        ttft.plot([gb * 1e9 for gb in CAPACITIES_GB], table.loc[arm, "ttft_mean_s"], **style)
    for reuse, gb, ratio in PUBLISHED:
        hits.plot(gb * 1e9, ratio, "*", color="black", markersize=10, label="published")
        side = {"xytext": (-6, 7), "ha": "right"} if gb == CAPACITIES_GB[-1] else {"xytext": (0, 8), "ha": "center"}
        hits.annotate(f"{reuse} {ratio:.1%}", (gb * 1e9, ratio), textcoords="offset points", fontsize=9, **side)
    ttft.set_ylim(bottom=0)
    for axes, label, unit in ((hits, "hit ratio", "share"), (ttft, "mean TTFT", "seconds")):
        set_axis(axes.xaxis, "capacity", "bytes", log=True)
        axes.set_xticks([gb * 1e9 for gb in CAPACITIES_GB])
        set_axis(axes.yaxis, label, unit)
    legend(figure)
    return figure


if __name__ == "__main__":
    table = curve()
    table.round(4).to_csv(HERE / "curve.csv")
    sensitivity().round(4).to_csv(HERE / "sensitivity.csv")
    save_figure(draw(table), HERE / "curve.png", overwrite=True)
