"""Simulate the workloads of PEEK's paper, and set the results beside the published ones. `make paper` runs this."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import pandas as pd
import unstated
from figures import draw_ablation, draw_agreement
from tables import FIGURES, KEYS, PUBLISHED, with_errors, write_report

import kvsim
from kvsim.experiments.display import METRICS
from kvsim.reporting.style import save_figure
from kvsim_traces.output import staged

FOLDER = Path(__file__).parent
SEEDS = (0, 1, 2)
ENGINES = ("sglang", "vllm")
ARMS = {  # the admission policy, and whether PEEK's eviction is on
    "baseline": (None, False),
    "baseline+pe": (None, True),
    "clpm": ("clpm", False),
    "clpm+gm": ("clpm:group_major=true", False),
    "clpm+gm+dl": ("peek", False),
    "clpm+gm+pe": ("clpm:group_major=true", True),
    "peek": ("peek", True),
    "lpm, no fallback": ("lpm:fallback_above=none", False),
}
PEEK_EVICTION = {"sglang": "peek", "vllm": "peek:window_blocks=256"}  # as in the authors' release
ABLATED = ("w1-a", "w1-c")
PAIRED = ("w3-b", "w3-c", "w3-c-dp2", "w5-short", "w5-long")
ON_MOONCAKE = ("w4", "w4-shared")
W2 = ("w2-moderate", "w2-heavy")
WITH_LPM = ("w1-b", "w1-d", *W2)


def cells(mooncake):
    """(engine, workload, policy, pool). The pool is the preset's, or what the "flags" alone give."""
    pair = ("baseline", "peek")
    grids = [
        (ENGINES, ABLATED, ARMS, ["preset"]),
        (ENGINES, WITH_LPM, (*pair, "lpm, no fallback"), ["preset"]),
        (ENGINES, PAIRED + (ON_MOONCAKE if mooncake else ()), pair, ["preset"]),
        (["vllm"], ABLATED, list(ARMS)[:-1], ["flags"]),  # SGLang's presets leave the pool to the flags anyway
        (["vllm"], W2, pair, ["flags"]),
    ]
    return [cell for grid in grids for cell in product(*grid)]


def simulate(cell, seed, settings):
    """`cell` ends in its pool, or in the name of what is supposed."""
    engine, workload, arm, _ = cell
    admission, evicts = ARMS[arm]
    policies = {"admission": admission, "eviction": PEEK_EVICTION[engine] if evicts else None}
    summary = kvsim.run(workload, engine=engine, seed=seed, expected_error=False, **policies, **settings).summary
    return *cell, summary["kv_tokens"], *(METRICS[name].value(summary) for name in FIGURES)


def settings_of(cell, mooncake):
    engine, workload, _, pool = cell
    settings = {"data_path": mooncake} if workload in ON_MOONCAKE else {}
    return settings | (unstated.from_flags(engine, workload) if pool == "flags" else {})


def simulate_all(settings_by_cell, last_key, jobs):
    with ProcessPoolExecutor(jobs) as pool:
        futures = [pool.submit(simulate, cell, seed, own) for cell, own in settings_by_cell.items() for seed in SEEDS]
        runs = pd.DataFrame([future.result() for future in futures], columns=[*KEYS, last_key, "kv_tokens", *FIGURES])
    return runs.groupby([*KEYS, last_key], sort=False).mean().reset_index()


def published(file):
    """The paper's figures: from the file if there is one, else as the last table quoted them."""
    if not file.is_file():
        return pd.read_csv(FOLDER / "table.csv")[[*KEYS, *PUBLISHED.values()]].dropna().drop_duplicates()
    frame = pd.read_csv(file)
    frame = frame.assign(hit_ratio=frame["hit_percent"] / 100, requests_per_s=frame["throughput_rps"])
    return frame[[*KEYS, *PUBLISHED]].rename(columns=PUBLISHED)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--published", type=Path, default=Path("../shared/peek/measured.csv"))
    parser.add_argument("--mooncake", type=Path, default=Path("../shared/traces/mooncake/conversation_trace.jsonl"))
    parser.add_argument("--jobs", type=int, help="worker processes; default: one per core")
    parser.add_argument("--redraw", action="store_true", help="keep the CSV files, and only write the rest again")
    options = parser.parse_args()
    if not options.redraw:
        if not options.mooncake.is_file():
            print(f"W4 is left out: there is no {options.mooncake}. Name Mooncake's conversations with --mooncake.")
        quoted = published(options.published)
        mooncake = options.mooncake if options.mooncake.is_file() else None
        for name, last_key, settings in (
            ("table.csv", "pool", {cell: settings_of(cell, mooncake) for cell in cells(mooncake)}),
            ("unstated.csv", "supposed", unstated.settings_by_cell()),
        ):
            means = simulate_all(settings, last_key, options.jobs)
            with staged(FOLDER / name, overwrite=True) as scratch:
                means.merge(quoted, how="left").to_csv(scratch, index=False, float_format="%.5g")
    table = with_errors(pd.read_csv(FOLDER / "table.csv"))
    for engine in ENGINES:
        ablation = table[(table["engine"] == engine) & (table["pool"] == "preset") & table["workload"].isin(ABLATED)]
        save_figure(draw_ablation(ablation), FOLDER / f"ablation-{engine}.png", overwrite=True)
    save_figure(draw_agreement(table), FOLDER / "agreement.png", overwrite=True)
    print(write_report(table, pd.read_csv(FOLDER / "unstated.csv"), FOLDER / "README.md"))


if __name__ == "__main__":
    main()
