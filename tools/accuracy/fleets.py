"""`make accuracy` for fleets: replay llm-d's ladders. Usage: python -m accuracy.fleets DATA OUT"""

import sys
from collections.abc import Hashable, Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

import loky
import pandas as pd

from accuracy.fleet_runs import Ladder, read_ladders
from kvsim.cli.console import print_table, progress_bar
from kvsim_traces.output import staged

BLOWN_UP_S = 5.0
"""A stage's mean TTFT above this is queueing: no prompt here takes half as long to compute."""
MARGIN = 0.1
"""Two TTFTs within this share of the larger count as equal."""
_UNLOADED_S = 0.5
_SOURCES = ("measured", "predicted")


def blow_ups(stages: pd.DataFrame) -> pd.DataFrame:
    """Per ladder, the first rate at which TTFT blows up. One that never does counts as a stage past its last."""
    rows = []
    for (report, arm), ladder in stages.groupby(["report", "arm"], sort=False):
        rates = [*ladder.rate_per_s, None]
        first = {source: [*(ladder[f"{source}_s"] > BLOWN_UP_S), True].index(True) for source in _SOURCES}
        rows.append(
            {"report": report, "arm": arm}
            | {f"{source}_rate_per_s": rates[stage] for source, stage in first.items()}
            | {"stages_late": first["predicted"] - first["measured"]}
            | {
                f"{source}_s": (ladder[f"{source}_s"] * ladder.requests).sum() / ladder.requests.sum()
                for source in _SOURCES
            }
        )
    return pd.DataFrame(rows)


def router_pairs(ladders: pd.DataFrame) -> pd.DataFrame:
    """Each two routers of a report, by their mean TTFTs over the whole ladder."""
    rows = []
    for report, routers in ladders[~ladders.arm.isin(["GPU only", "host tier"])].groupby("report", sort=False):
        for one, other in combinations(routers.to_dict("records"), 2):
            better = {source: _better(one, other, f"{source}_s") for source in _SOURCES}
            rows.append({"report": report, "one": one["arm"], "other": other["arm"], **better})
    return pd.DataFrame(rows)


def offload_stages(stages: pd.DataFrame) -> pd.DataFrame:
    """Each stage that was run with and without a host tier: which was better, and the ratio of their TTFTs."""
    rows = []
    arms = (stages[stages.arm == arm].to_dict("records") for arm in ("host tier", "GPU only"))
    for tiered, plain in zip(*arms, strict=True):
        rows.append(
            {"report": tiered["report"], "rate_per_s": tiered["rate_per_s"]}
            | {source: _better(tiered, plain, f"{source}_s") for source in _SOURCES}
            | {f"{source}_ratio": tiered[f"{source}_s"] / plain[f"{source}_s"] for source in _SOURCES}
        )
    return pd.DataFrame(rows)


def with_gateway(stages: pd.DataFrame) -> pd.DataFrame:
    """The errors if each request were also delayed by the median shortfall of the other reports' unloaded stages."""
    unloaded = stages[stages.measured_s < _UNLOADED_S]
    shortfalls_s = unloaded.measured_s - unloaded.predicted_s
    gateway_s = pd.Series([shortfalls_s[unloaded.report != report].median() for report in stages.report], stages.index)
    return stages.assign(
        gateway_s=gateway_s, error_with_gateway=(stages.predicted_s + gateway_s) / stages.measured_s - 1
    )


def _better(one: Mapping[Hashable, Any], other: Mapping[Hashable, Any], column: str) -> str:
    faster, slower = sorted((one, other), key=lambda row: row[column])
    return str(faster["arm"]) if faster[column] < (1 - MARGIN) * slower[column] else "neither"


def plot(stages: pd.DataFrame, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 8), layout="constrained")
    figure.suptitle("llm-d's H100 fleets: mean TTFT as published (solid) and as simulated (dashed)")
    colours = {arm: f"C{number}" for number, arm in enumerate(stages.arm.unique())}
    for number, (report, ladders) in enumerate(stages.groupby("report", sort=False), 1):
        axes = figure.add_subplot(2, 4, number)
        for arm, ladder in ladders.groupby("arm", sort=False):
            axes.plot(ladder.rate_per_s, ladder.measured_s, "o-", color=colours[arm], markersize=3, label=arm)
            axes.plot(ladder.rate_per_s, ladder.predicted_s, "--", color=colours[arm])
        axes.axhline(BLOWN_UP_S, color="0.7", linewidth=1, zorder=0)
        axes.set(yscale="log", ylim=(0.02, 300), xlabel="requests/s", ylabel="mean TTFT (s)")
        axes.set_title(str(report), fontsize="medium")
        axes.legend(fontsize="small")
    figure.savefig(path, format="png", dpi=90, metadata={"Software": None})


def main(data: Path, out: Path) -> None:
    ladders, frames = read_ladders(data), []
    with progress_bar("Replaying") as progress, loky.ProcessPoolExecutor() as pool:
        for frame in pool.map(Ladder.simulate, ladders):
            frames.append(frame)
            if progress:
                progress(len(frames), len(ladders))
    report(pd.concat(frames, ignore_index=True), out)


def report(stages: pd.DataFrame, out: Path) -> None:
    ladders, offload = blow_ups(stages), offload_stages(stages)
    pairs = router_pairs(ladders)
    stages["error"] = stages.predicted_s / stages.measured_s - 1
    simulated = with_gateway(stages).drop(columns=["measured_s"])
    for name, table in {"stages": simulated, "ladders": ladders, "routers": pairs, "offload": offload}.items():
        with staged(out / f"{name}.csv", overwrite=True) as scratch:
            table.to_csv(scratch, index=False, float_format="%.4g")
    with staged(out / "ttft_vs_rate.png", overwrite=True) as scratch:
        plot(stages, scratch)

    print_table(
        ["report", "arm", "blows up at", "simulated", "stages late", "mean TTFT (s)", "simulated"],
        ([*row[:2], *("never" if pd.isna(v) else f"{v:.3g}" for v in row[2:])] for row in ladders.to_numpy().tolist()),
        text_columns=2,
    )
    ranked, helped = pairs[pairs.measured != "neither"], offload[offload.measured == "host tier"]
    print(
        f"\nRouters rank as measured in {(ranked.predicted == ranked.measured).sum()} of {len(ranked)} pairs.\n"
        f"Offload helps in {(helped.predicted == helped.measured).sum()} of the {len(helped)} stages where it did.\n"
        f"TTFT blows up within one stage in {(ladders.stages_late.abs() <= 1).sum()} of {len(ladders)} ladders.\n"
        f"A stage's mean TTFT is off by {stages.error.abs().median():.0%} at the median, and by "
        f"{stages.error.abs().quantile(0.9):.0%} at p90, over {len(stages)} stages. Wrote {out}."
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
