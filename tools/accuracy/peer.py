"""`make peer`: kvsim's errors beside those of NVIDIA's aisimulate, on the same unseen runs.

Usage: python -m accuracy.peer H100_DATA MODERN_DATA RESULTS [PEERS_VENV]

kvsim's predictions are those that `make accuracy` stored. With PEERS_VENV, the peer's missing ones are made.
"""

import random
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import pandas as pd

from accuracy.modern import read_modern
from accuracy.peer_runs import FIGURES, predict_missing, read_predictions
from accuracy.published import PublishedRun, has_command, read_published
from kvsim_traces.output import staged

SHARE = 0.5
_SIMULATORS = ("kvsim", "aisimulate")
_METRICS = {"tpot": "TPOT", "e2e": "E2E", "ttft": "TTFT"}
_SETS = {
    "accuracy": "older models",
    "accuracy-modern": "newer models and GPUs",
    "accuracy-deployments": "speculation, ranks and disaggregation",
}
_README = """\
# Beside aisimulate

`make peer` writes this folder. It sets kvsim and NVIDIA's aisimulate against the same published runs: a seeded random
half of those that [kvsim was not fitted to](../../docs/accuracy.md). The peer's release is
[pinned](../../benchmarks/peers.txt).

Each entry is the median absolute error and then its p90: kvsim's first, and aisimulate's in brackets.

{errors}

[errors.csv](errors.csv) adds the signed medians, and the share of runs in which kvsim is nearer.
[predictions.csv](predictions.csv) has aisimulate's answer for each run. `make peer-runs` installs it and adds the
missing ones, which takes about 12 CPU-minutes for all.

## Method

aisimulate's `predict` gets the same requests and load as kvsim, and from the launch command the parallelism, token
budget, batch limit, memory fraction, block size, KV type and speculation, with the same acceptance. Where the command
is silent, both get the engine's token budget and batch limit. Its model of SGLang's overlap scheduler is turned on for
plain replicas. A checkpoint that it does not bundle is replaced by one of the same shapes and types.

Where it refuses a run, it is asked again with looser settings. Its estimates for missing tables can be far off, which
the row "at its first try" leaves out. Missing configs are our limit and not its own: it could download them.

{counts}

## What each was fitted to

- **Kernels.** aisimulate interpolates NVIDIA's timings of single kernels, and kvsim is fitted to the same timings.
- **aisimulate ships most of these runs**, in `silicon_sample.csv`, which is where our copies of InferenceX's and
  NVIDIA's come from. None of its Python code reads that file, and we found no constant of `predict` that is said to be
  fitted to serving runs. Its memory margins and bandwidth factor are "based on observations" that it does not name.
- **Its older analytic estimator was fitted to serving runs.** Its source says that vLLM's TTFT there has two terms
  calibrated to the "silicon corpus": 0.8 ms a layer, and a queueing factor. That corpus probably includes these runs.
  `predict` does not use those terms, and we did not run that estimator.
- **kvsim has the advantage.** Its overheads were fitted to other shapes from the same publishers, models and GPUs, and
  its form was chosen with these errors in view. One row leaves each run's model out of that fit.
  kvsim is told each engine's version, while aisimulate offers only the kernels of recent releases, and takes no flag
  such as SGLang's `--scheduler-recv-interval`. aisimulate adds no time for the front end unless it is given one, and
  its TTFTs are mostly too low.
"""


def sample(h100: Path, modern: Path) -> dict[str, list[PublishedRun]]:
    """By folder of results. Each run's id seeds its own draw, so it stays in or out when others change."""
    read = (read_published(h100), read_modern(modern), read_modern(modern, deployments=True))
    return {
        folder: [run for run in runs if run.split == "unseen" and random.Random(run.row.id).random() < SHARE]
        for folder, (runs, _) in zip(_SETS, read, strict=True)
    }


def side_by_side(sampled: dict[str, list[PublishedRun]], results: Path) -> pd.DataFrame:
    """A row for each run and published figure, with both signed errors, or why there is none."""
    theirs = read_predictions(results / "peer" / "predictions.csv").set_index("id").astype({"refusal": object})
    rows = []
    for folder, runs in sampled.items():
        ours = pd.read_csv(results / folder / "runs.csv").set_index(["id", "metric"])["predicted_s"]
        for row, run, _ in runs:
            if row.id not in theirs.index:
                theirs.loc[row.id] = {"refusal": "it has not been asked"}
            answer = theirs.loc[row.id]
            labels = {
                "id": row.id,
                "set": _SETS[folder],
                "command": "command known" if has_command(row) else "command unknown",
                "source": row.source,
                "engine": row.engine,
                "package": f"{'in' if 'silicon_sample.csv' in row.origin else 'not in'} aisimulate's package",
                "fallback": answer["fallback"],
                "refusal": answer["refusal"],
            }
            for metric in FIGURES.keys() & run.measured_s:
                predicted_s = (ours.get((row.id, metric), float("nan")), answer[f"{metric}_s"])
                errors = (seconds / run.measured_s[metric] - 1 for seconds in predicted_s)
                rows.append(labels | {"metric": metric} | dict(zip(_SIMULATORS, errors, strict=True)))
    blind = pd.read_csv(results / "accuracy-models" / "runs.csv", usecols=["id", "metric", "error"])
    return pd.DataFrame(rows).merge(blind.rename(columns={"error": "without_model"}), how="left")


def summarise(points: pd.DataFrame) -> pd.DataFrame:
    """Over the runs that both can do."""
    both = points.dropna(subset=list(_SIMULATORS))
    groups = [("all", both), ("aisimulate at its first try", both[both["fallback"].isna()])]
    blind = both.assign(kvsim=both["without_model"]).dropna(subset="kvsim")
    groups.append(("kvsim fitted without the run's model", blind))
    for label in ("set", "command", "package", "source", "engine"):
        groups += [(str(name), group) for name, group in both.groupby(label, sort=label != "set")]
    rows = []
    for name, group in groups:
        row: dict[str, object] = {"group": name, "runs": group["id"].nunique()}
        for metric in _METRICS:
            errors = group[group["metric"] == metric]
            for simulator in _SIMULATORS:
                sizes, column = errors[simulator].abs(), f"{metric}_{simulator}"
                row |= {f"{column}_median": sizes.median(), f"{column}_p90": sizes.quantile(0.9)}
                row[f"{column}_signed_median"] = errors[simulator].median()
            row[f"{metric}_kvsim_nearer"] = (errors["kvsim"].abs() < errors["aisimulate"].abs()).mean()
        rows.append(row)
    return pd.DataFrame(rows)


def _error_table(summary: pd.DataFrame) -> str:
    def entry(row: dict[object, object], metric: str) -> str:
        ours, theirs = (f"{row[f'{metric}_{s}_median']:.1%} / {row[f'{metric}_{s}_p90']:.0%}" for s in _SIMULATORS)
        return f"{ours} ({theirs})"

    rows = ([row["group"], row["runs"], *(entry(row, m) for m in _METRICS)] for row in summary.to_dict("records"))
    return _markdown(["runs", "count", *_METRICS.values()], rows)


def _count_table(points: pd.DataFrame) -> str:
    runs = points.drop_duplicates("id")
    outcomes = ("both, aisimulate only with " + runs["fallback"].astype("string")).fillna("both")
    outcomes = outcomes.mask(runs["refusal"].notna(), "not aisimulate: " + runs["refusal"].astype("string"))
    counts = outcomes.mask(runs["kvsim"].isna(), "not kvsim").value_counts().sort_index()
    return _markdown(["which can do them", "runs"], [*counts.items(), ("all sampled", len(runs))])


def _markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


def main(h100: Path, modern: Path, results: Path, peers: Path | None = None) -> None:
    sampled, out = sample(h100, modern), results / "peer"
    if peers:
        runs = [run for runs in sampled.values() for run in runs]
        predict_missing(runs, peers / "bin" / "python", out / "predictions.csv")
    points = side_by_side(sampled, results)
    summary = summarise(points)
    with staged(out / "errors.csv", overwrite=True) as scratch:
        summary.to_csv(scratch, index=False, float_format="%.3g")
    with staged(out / "README.md", overwrite=True) as scratch:
        scratch.write_text(text := _README.format(errors=_error_table(summary), counts=_count_table(points)))
    print(text)


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*map(Path, sys.argv[1:]))
