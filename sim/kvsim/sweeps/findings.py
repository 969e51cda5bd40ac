"""A sweep's conclusion in words, the same in a terminal, a notebook and a report."""

from collections.abc import Iterator, Mapping
from typing import Any

from kvsim.experiments.display import OVERLOAD, duration, expected_range, metric_named
from kvsim.experiments.ranking import survives_error
from kvsim.experiments.summary import RunSummary
from kvsim.sweeps.summary import SweepSummary

HIGHER_IS_BETTER = (
    "hit_ratio",
    "requests_per_s",
    "output_tokens_per_s",
    "tenant_fairness",
    "loaded_requests_per_s",
    "attainment",
    "goodput_per_s",
)
SAME = 0.01
"""A smaller relative change is not worth a headline."""


def findings(summary: SweepSummary, runs: Mapping[str, RunSummary]) -> Iterator[str]:
    """Sentences, of which the first serves alone as a headline."""
    if not summary["ranking"]:
        yield "No cell can be ranked: that takes a finished baseline, and another cell that serves as many requests."
        return
    cell = summary["cells"][summary["ranking"][0]]
    baseline, objective = summary["cells"][cell["baseline"]], summary["objective"]

    def both(name: str) -> str:
        own, base = (metric_named(name).spell(side["metrics"][name]["mean"]) for side in (cell, baseline))
        return f"{own}, against {base} for {baseline['label']}"

    figures, label = cell["metrics"][objective], metric_named(objective).label
    low, high = figures["ratio_low"], figures["ratio_high"]
    but = caveat(runs[cell["runs"][0]["key"]], cell["metrics"]["ttft_p99_s"]["ratio"], baseline)
    if cell["overloaded"] and is_latency(objective):
        yield f"No winner in {label}: every cell that could be ranked is overloaded. {OVERLOAD}"
        yield f"The least slow is {cell['label']}: {both(objective)}. Lower the load, or rank by requests_per_s."
    elif sign(objective) * (ratio(figures, baseline["metrics"][objective]) - 1) > -SAME:
        passed_over = any(summary["cells"][place]["overloaded"] for place in summary["ranking"])
        which = "cell that is not overloaded" if passed_over and is_latency(objective) else "cell"
        yield f"No {which} beats its baseline in {label} by {SAME:.0%} or more."
        yield f"The nearest is {cell['label']}: {both(objective)}."
    elif low is not None and low <= 1 <= high:
        yield f"{cell['label']} leads in {label}, but the interval cannot tell it from its baseline.{but}"
        yield f"{label}: {both(objective)}."
    else:
        verdict = _verdict(cell, baseline, objective, runs)
        yield f"{cell['label']} gains most in {label}: {both(objective)}.{verdict}{but}"
    if expected := expected_range(cell, metric_named(objective)):
        yield f"Four times in five, its real {label} should be {expected}."
    if low is not None:
        how = "by resampling the trace" if cell["resampled"] else "over paired seeds"
        yield f"The ratio is {figures['ratio']:.3g}x, with a 95% interval of {low:.3g} to {high:.3g} {how}."
    elif figures["ratio"] is not None:
        yield f"The ratio is {figures['ratio']:.3g}x, from one seed."
    for name in ("hit_ratio", "ttft_mean_s", "ttft_p99_s"):
        if name != objective and None not in (cell["metrics"][name]["mean"], baseline["metrics"][name]["mean"]):
            yield f"{metric_named(name).label}: {both(name)}."


def _verdict(
    cell: Mapping[str, Any], baseline: Mapping[str, Any], objective: str, runs: Mapping[str, RunSummary]
) -> str:
    """Whether a gain outlasts the expected error. Empty where the objective has none."""
    metric = metric_named(objective)
    if not (metric.expected(cell) and metric.expected(baseline)):
        return ""
    better, worse = (
        {
            **next(runs[run["key"]] for run in side["runs"] if run["key"] in runs),
            "expected_error": side["expected_error"],
        }
        for side in (cell, baseline)
    )
    if survives_error(better, worse, metric.keys[0]):
        return " The gain survives the expected error."
    return " Within the expected error, its baseline may match it."


def caveat(run: Mapping[str, Any], tail_ratio: float | None, baseline: Mapping[str, Any]) -> str:
    """What a headline that praises this run may not leave out. `tail_ratio` is of its p99 TTFT to its baseline's."""
    tail = f" Its p99 TTFT is worse ({tail_ratio:.2f}x)." if tail_ratio and tail_ratio > 1 + SAME else ""
    if run.get("overloaded") or baseline.get("overloaded"):
        who = "The baseline is" if not run.get("overloaded") else "Both are" if baseline.get("overloaded") else "It is"
        tail += f" {who} overloaded, so the ratio depends on the trace's length."
    return tail + " It changes answers." * ("segment_reuse" in run) + " It is an oracle." * bool(run["oracle"])


def is_latency(objective: str) -> bool:
    return metric_named(objective).spell is duration


def sign(objective: str) -> int:
    return -1 if objective in HIGHER_IS_BETTER else 1


def ratio(own: Mapping[str, Any], base: Mapping[str, Any]) -> float:
    """Where a zero leaves no paired ratio, that of the means."""
    if own["ratio"] is not None:
        return float(own["ratio"])
    return float(own["mean"] / base["mean"] if base["mean"] else "inf" if own["mean"] else 1)
