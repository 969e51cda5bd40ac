"""smith against stock and two policies for agents, on recorded sessions of a coding agent.

Usage: python results/smith/agents.py WEKA_FOLDER
"""

import sys
from pathlib import Path

import pandas as pd

import kvsim
from kvsim.reporting.style import legend, new_figure, save_figure, set_axis, styles

HERE = Path(__file__).parent
POLICIES = ["stock", "active-sessions", "continuum", "smith"]
COMMANDS = {
    "vllm": "vllm serve {} --tensor-parallel-size 2 --max-model-len 262144",
    "sglang": "python -m sglang.launch_server --model-path {} --tp-size 2 --context-length 262144",
}
MODEL = "Qwen/Qwen3-30B-A3B"
SETUPS = {
    "one replica": (MODEL, {"session_gap_s": [15, 25, 35, 40, 45, 60, 80]}),  # of these, only 40 was tuned on
    "hybrid model": ("Qwen/Qwen3.5-27B", {"session_gap_s": [25, 45]}),
    "host tier": (MODEL, {"session_gap_s": [15, 25], "host_tier": "64GiB"}),
    "2 replicas": (MODEL, {"session_gap_s": [8, 12], "replicas": 2, "router": ["round-robin", "cache-aware"]}),
}
FIGURES = ["hit_ratio", "e2e_mean_s", "e2e_p99_s", "ttft_p99_s", "session_mean_s", "rejected"]


def measure(trace):
    for setup, (model, settings) in SETUPS.items():
        for engine, command in COMMANDS.items():
            serve = command.format(model)
            runs = kvsim.sweep(trace, serve=serve, policy=POLICIES, seeds=1, expected_error=False, **settings).table
            print(f"Simulated {setup} on {engine}.", flush=True)
            columns = ["setup", "engine", "router", "session_gap_s", "policy", *FIGURES]
            yield runs.assign(setup=setup, engine=engine).reindex(columns=columns)


def draw(runs):
    title = "A coding agent's recorded sessions, on Qwen3-30B-A3B and two H100s"
    figure, panels = new_figure(title, source="simulated", columns=2, size=(9, 3.6), sharey=True)
    for axes, (engine, name) in zip(panels, {"vllm": "vLLM", "sglang": "SGLang"}.items(), strict=True):
        own = runs[(runs["setup"] == "one replica") & (runs["engine"] == engine)]
        for policy, style in styles(POLICIES).items():
            line = own[own["policy"] == policy]
            axes.plot(60 / line["session_gap_s"], line["e2e_mean_s"], **style)
        axes.set_title(name)
        set_axis(axes.xaxis, "new sessions a minute")
        set_axis(axes.yaxis, "mean E2E", "seconds", log=True)
    legend(figure)
    return figure


if __name__ == "__main__":
    runs = pd.concat(measure(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__)))
    runs.round(3).to_csv(HERE / "agents.csv", index=False)
    save_figure(draw(runs), HERE / "agents.png", overwrite=True)
