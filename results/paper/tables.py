"""Gains, errors and the Markdown report."""

import pandas as pd

from kvsim.experiments.display import duration
from kvsim_traces.output import staged

KEYS = ("engine", "workload", "policy")
COMPARED = ("hit_ratio", "ttft_mean_s", "e2e_mean_s", "requests_per_s")
FIGURES = (*COMPARED, "ttft_p99_s", "longest_wait_s", "warm_ttft_mean_s", "cold_ttft_mean_s", "tpot_mean_s")
PUBLISHED = {name: f"published_{name}" for name in COMPARED}
GAINS = {"ttft_mean_s": "TTFT gain", "e2e_mean_s": "E2E gain", "requests_per_s": "throughput gain"}
TITLES = {"sglang": "SGLang 0.5.9", "vllm": "vLLM 0.19.1"}
MAX_HIT_ERROR, MAX_GAIN_ERROR = 0.04, 0.2

REPORT = """\
# PEEK's paper, simulated

`make paper` writes this folder, and [docs/peek.md](../../docs/peek.md) discusses it. Figures are simulated on H100s, as
means over three seeds. Those in brackets are published by Xie, Wang, Tanaka and Zhen (arXiv 2607.02525). A gain is over
the baseline of the same cell, and above 1 is better. [table.csv](table.csv) adds E2E, TPOT, and cold and warm TTFT.

## Error against the published figures

{errors}

The presets give vLLM 40,000 KV tokens in W1 and W2, an estimate that was known to fit the baselines' hit ratios.
The rows "from the flags alone" let kvsim size that pool too, so they are the blind test.

![Simulated against published](agreement.png)

## Cells

![The ablation on SGLang](ablation-sglang.png)

![The ablation on vLLM](ablation-vllm.png)

{cells}

## vLLM with the pool from the flags alone

{flags}

## Settings that the paper does not state

These are not predictions. Each row supposes one thing of all cells on both engines, and takes the pool from the flags
unless it gives one. Its figures are the median and the worst error of the baseline and PEEK, over 8 published rows.
Decoding is E2E less TTFT. [unstated.csv](unstated.csv) has every cell.

{supposed}

The next table is of cells whose published figures were not at hand. Each entry is the baseline's hit ratio and PEEK's,
and then how many points each change to the preset moves them.

{levers}
"""


def with_errors(table):
    """Adds `gain_NAME` for each figure, simulated or published, and the signed `error_NAME` of hits and gains."""
    cell = ["engine", "workload", "pool"]
    baselines = table[cell].merge(table[table["policy"] == "baseline"], how="left", on=cell)
    added = {"error_hit_ratio": table["hit_ratio"] - table["published_hit_ratio"]}
    for name in GAINS:
        for column in (name, PUBLISHED[name]):
            ratio = (table[column] / baselines[column]).where(table["policy"] != "baseline")
            added[f"gain_{column}"] = ratio if name == "requests_per_s" else 1 / ratio
        added[f"error_{name}"] = added[f"gain_{name}"] / added[f"gain_{PUBLISHED[name]}"] - 1
    return table.assign(**added)


def write_report(table, supposed, path):
    """Returns the table of errors."""
    own, flags = (table[table["pool"] == pool] for pool in ("preset", "flags"))
    has_published = supposed["published_hit_ratio"].notna()
    parts = {
        "errors": _errors(own, pd.concat([own[own["engine"] == "sglang"], flags])),
        "cells": "\n\n".join(f"### {TITLES[engine]}\n\n{_cells(rows)}" for engine, rows in own.groupby("engine")),
        "flags": _cells(flags),
        "supposed": _supposed(supposed[has_published]),
        "levers": _levers(supposed[~has_published], own),
    }
    with staged(path, overwrite=True) as scratch:
        scratch.write_text(REPORT.format(**parts))
    return parts["errors"]


def _supposed(table):
    rows = []
    for (workloads, supposed), own in table.groupby([table["workload"].str[:2].str.upper(), "supposed"], sort=False):
        points = 100 * (own["hit_ratio"] - own["published_hit_ratio"]).abs()
        decoding, published = (own[f"{side}e2e_mean_s"] - own[f"{side}ttft_mean_s"] for side in ("", "published_"))
        ratios = [own[name] / own[PUBLISHED[name]] for name in ("requests_per_s", "ttft_mean_s")]
        errors = [(ratio - 1).abs() for ratio in (*ratios, decoding / published)]
        hits = f"{points.median():.1f} / {points.max():.1f} points"
        rows.append([workloads, supposed, hits, *(f"{e.median():.0%} / {e.max():.0%}" for e in errors)])
    rows.sort(key=lambda row: row[0])
    return _markdown(["", "supposed", "hit ratio", "throughput", "mean TTFT", "decoding"], rows)


def _levers(table, presets):
    start = 100 * presets.set_index(list(KEYS))["hit_ratio"]
    cells = list(table.groupby(["engine", "workload"]).groups)

    def pairs(hits, spell):
        return [", ".join(spell(hits[(*cell, arm)]) for arm in ("baseline", "peek")) for cell in cells]

    rows = [["the preset", *pairs(start, "{:.1f}%".format)]]
    for supposed, own in table.groupby("supposed", sort=False):
        rows.append([supposed, *pairs(100 * own.set_index(list(KEYS))["hit_ratio"] - start, "{:+.1f}".format)])
    return _markdown(["", *(f"{engine} {workload}" for engine, workload in cells)], rows)


def _errors(own, blind):
    subsets = {}
    for label, table in (("presets", own), ("from the flags alone", blind)):
        in_w1 = table["workload"].str.startswith("w1")
        subsets |= {f"**{label}**": table, f"{label}: W1 A and C": table[in_w1], f"{label}: W2": table[~in_w1]}
        subsets[f"{label}: baseline and PEEK only"] = table[table["policy"].isin(["baseline", "peek"])]
    rows = [["target for the median", "", f"{100 * MAX_HIT_ERROR:.0f} points", *[f"{MAX_GAIN_ERROR:.0%}"] * len(GAINS)]]
    for label, subset in subsets.items():
        points = 100 * subset["error_hit_ratio"].abs()
        gains = [subset[f"error_{name}"].abs() for name in GAINS]
        hits = f"{points.median():.1f} / {points.max():.1f} points"
        rows.append([label, str(points.count()), hits, *(f"{e.median():.0%} / {e.max():.0%}" for e in gains)])
    return _markdown(["absolute error, median / worst", "rows", "hit ratio", *GAINS.values()], rows)


def _cells(table):
    def beside(row, name, spell, prefix=""):
        ours, theirs = row[prefix + name], row[prefix + PUBLISHED[name]]
        return ("" if pd.isna(ours) else spell(ours)) + ("" if pd.isna(theirs) else f" ({spell(theirs)})")

    rows = [
        [
            f"{row['workload']}, {row['kv_tokens']:,.0f}" if row["policy"] == "baseline" else "",
            row["policy"],
            beside(row, "hit_ratio", "{:.1%}".format),
            beside(row, "ttft_mean_s", duration),
            beside(row, "requests_per_s", "{:.3g}".format),
            *(beside(row, name, "{:.2f}".format, "gain_") for name in GAINS),
            duration(row["ttft_p99_s"]),
            duration(row["longest_wait_s"]),
        ]
        for _, row in table.sort_values("workload", kind="stable").iterrows()
    ]
    header = ["workload, KV tokens", "policy", "hit ratio", "mean TTFT", "requests/s", *GAINS.values()]
    return _markdown([*header, "p99 TTFT", "worst wait"], rows)


def _markdown(header, rows):
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])
