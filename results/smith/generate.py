"""smith against PEEK and its other rivals, on workloads that it was not tuned on, and the frontier of all policies.

Usage: python results/smith/generate.py TRACES_FOLDER
"""

import math
import sys
from pathlib import Path

import pandas as pd

import kvsim
from kvsim.reporting.style import legend, new_figure, restyled, save_figure, set_axis, styles

HERE = Path(__file__).parent
SEEDS = range(30, 35)  # none of these was run while the defaults were chosen
ENGINES = ["vllm", "sglang"]
RIVALS = ["peek", "smith", "hrrn:fallback_above=none", "shortest-prefill", "lpm:fallback_above=none"]
OTHERS = ["fcfs", "clpm", "dfs-weight", "k-lpm", "vtc", "dlpm"]
BESIDE_WINDOW = ["stock", "cache-aware-window", "peek", "smith"]
PATIENCES = [f"smith:patience={patience}" for patience in (0.5, 1, 4, 8)]
FRONTIER_WORKLOAD = "mixed prefixes"
FIGURES = [f"{name}{part}" for name in ("ttft_mean_s", "ttft_p99_s") for part in ("", "_low", "_high")]
RATIOS = [
    f"{name}_ratio{part}" for name in ("ttft_mean_s", "ttft_p99_s", "requests_per_s") for part in ("", "_low", "_high")
]


def workloads(traces):
    """Recorded traces have no seeds. Their times are scaled until they about saturate one replica."""
    mooncake = traces / "mooncake" / "conversation_trace.jsonl"
    return {
        "equal prefixes": ("w1-c", {"seeds": SEEDS}),
        FRONTIER_WORKLOAD: ("mixed-prefixes", {"seeds": SEEDS}),
        "Mooncake": (str(mooncake), {"seeds": 1, "limit": 3000, "time_scale": 3.2}),
        "agents": ("agents", {"seeds": SEEDS, "generator": "rate_per_s=0.2,requests=1500"}),
        "RAGPulse": (str(traces / "ragpulse"), {"seeds": 1, "limit": 2000, "time_unit": "ms"}),
    }


def measure(traces):
    frames = []
    for name, (workload, settings) in workloads(traces).items():
        policies = RIVALS + (PATIENCES + OTHERS) * (name == FRONTIER_WORKLOAD)
        cells = kvsim.sweep(workload, engine=ENGINES, policy=policies, expected_error=False, **settings).cells
        frames.append(
            cells.assign(workload=name)[["workload", "engine", "policy", "seeds", "hit_ratio", *FIGURES, *RATIOS]]
        )
    return pd.concat(frames)


def against_vllms_window(traces):
    """What vLLM gives without kvsim, and the two plug-ins, each over stock. Only recent releases have the window."""
    frames = []
    for name, (workload, settings) in workloads(traces).items():
        engine = {"engine": "vllm", "engine_version": "0.36.0"}
        cells = kvsim.sweep(workload, policy=BESIDE_WINDOW, expected_error=False, **engine, **settings).cells
        frames.append(cells.assign(workload=name)[["workload", "policy", "seeds", "hit_ratio", *FIGURES, *RATIOS]])
    return pd.concat(frames)


def verdicts(cells):
    """Each rival over PEEK, across all workloads and engines."""
    return (
        cells[cells["policy"].isin(RIVALS[1:])]
        .groupby("policy", sort=False)
        .agg(
            mean_ttft_geometric_mean=("ttft_mean_s_ratio", lambda ratios: math.prod(ratios) ** (1 / len(ratios))),
            mean_ttft_worst=("ttft_mean_s_ratio", "max"),
            p99_ttft_worst=("ttft_p99_s_ratio", "max"),
            throughput_worst=("requests_per_s_ratio", "min"),
        )
    )


def draw(cells):
    cells = cells[cells["workload"] == FRONTIER_WORKLOAD].assign(name=lambda c: c["policy"].str.split(":").str[0])
    title = f"Mean against tail on mixed-prefixes, with 95% intervals over {len(SEEDS)} seeds"
    figure, panels = new_figure(title, source="simulated", columns=2, size=(10, 5))
    for axes, engine in zip(panels, ENGINES, strict=True):
        for name, style in styles(cells["name"].unique()).items():
            own = cells[(cells["engine"] == engine) & (cells["name"] == name)].sort_values("ttft_mean_s")
            mean, p99 = own["ttft_mean_s"], own["ttft_p99_s"]
            axes.hlines(p99, own["ttft_mean_s_low"], own["ttft_mean_s_high"], style["color"], alpha=0.3)
            axes.vlines(mean, own["ttft_p99_s_low"], own["ttft_p99_s_high"], style["color"], alpha=0.3)
            label, line = ("smith, patience 0.5 to 8", "-") if name == "smith" else (name, "")
            axes.plot(mean, p99, **restyled(style, label=label, linestyle=line, markersize=7))
        axes.set(title={"vllm": "vLLM", "sglang": "SGLang"}[engine], xlim=(0, None), ylim=(0, None))
        set_axis(axes.xaxis, "mean TTFT", "seconds")
        set_axis(axes.yaxis, "p99 TTFT", "seconds")
    legend(figure)
    return figure


if __name__ == "__main__":
    traces = Path(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
    against_vllms_window(traces).round(3).to_csv(HERE / "window.csv", index=False)
    cells = measure(traces)
    cells.round(3).to_csv(HERE / "cells.csv", index=False)
    verdicts(cells).round(3).to_csv(HERE / "verdicts.csv")
    save_figure(draw(cells), HERE / "frontier.png", overwrite=True)
