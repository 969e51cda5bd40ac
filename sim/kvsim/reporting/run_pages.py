"""The reports of a run and of a comparison."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from kvsim.experiments.comparison import Comparison, comparison_table, comparison_warnings
from kvsim.experiments.display import METRICS, OVERLOAD, describe, duration, expected_range, run_rows
from kvsim.experiments.ranking import ranking_note
from kvsim.experiments.result import Result
from kvsim.experiments.settings import Settings
from kvsim.reporting.frontier import plot_frontier
from kvsim.reporting.page import PageSection, PageTable, Report, settings_section
from kvsim.reporting.run_figures import MOST_GROUPS, group_name, has_timeline, plot_groups, plot_timeline, plot_ttft
from kvsim.reporting.sources import arms
from kvsim.sweeps.findings import SAME, caveat

_RESOLVED = ("command", "admission", "eviction", "router")
_TIER_SIZES = {"capacity_bytes": "capacity (GiB)", "read_bytes": "GiB read", "written_bytes": "GiB written"}


def run_report(result: Result) -> Report:
    summary = result.summary
    figures = PageTable(("", summary["source"]), run_rows(summary))
    sections = [
        PageSection("Figures", table=figures),
        *_shared_sections(result),
        settings_section(run_settings(summary)),
    ]
    return Report(list(_run_findings(result)), summary["warnings"], describe(summary), sections)


def comparison_report(comparison: Comparison) -> Report:
    summaries = {label: result.summary for label, result in comparison.results.items()}
    baseline, table = next(iter(summaries)), comparison_table(comparison.summary, whole=True)
    sections = [
        PageSection("Figures", " ".join([f"The baseline is {baseline}.", *table.notes]), table=PageTable.of(table)),
        *_shared_sections(comparison),
    ]
    if len(summaries) > 2:
        sections.append(PageSection("Frontier", "Lower left is better.", {"frontier": plot_frontier(comparison)}))
    sections.append(settings_section(run_settings(summaries[baseline]), f"Of the baseline, {baseline}."))
    findings = list(_comparison_findings(summaries))
    return Report(findings, comparison_warnings(comparison.summary), describe(summaries[baseline]), sections)


def run_settings(summary: Mapping[str, Any]) -> dict[str, Any]:
    """The resolved command and policies, then the other settings that differ from their defaults."""
    config, defaults = summary["config"], msgspec.structs.asdict(Settings())
    given = {name: value for name, value in config["settings"].items() if value != defaults.get(name)}
    return {name: config.get(name) for name in _RESOLVED} | {
        n: v for n, v in given.items() if n not in (*_RESOLVED, "serve")
    }


def _run_findings(result: Result) -> Iterator[str]:
    summary, ttft_s = result.summary, result.summary["ttft_s"]
    if ttft_s["mean"] is None or ttft_s["p99"] is None:
        yield f"No request was measured: {summary['rejected']:,} of {summary['requests']:,} were rejected."
        return
    yield (
        f"The cache serves {summary['hit_ratio']:.1%} of prompt tokens. TTFT is {duration(ttft_s['mean'])} on average "
        f"and {duration(ttft_s['p99'])} at p99."
    ) + f" It is overloaded. {OVERLOAD}" * bool(summary.get("overloaded"))
    if expected := expected_range(summary, METRICS["ttft_mean_s"]):
        yield f"Four times in five, the real mean TTFT should be {expected}."
    if (wait_s := summary["queue_wait_s"]["mean"]) is not None:
        yield f"Waiting in the engine's queue makes up {wait_s / ttft_s['mean']:.0%} of the mean TTFT."
    warm_s, cold_s = summary["warm_ttft_s"]["mean"], summary["cold_ttft_s"]["mean"]
    if warm_s and cold_s:
        yield (
            f"The {summary['warm_requests']:,} requests that find at least half their prompt cached average "
            f"{duration(warm_s)}; the others {duration(cold_s)}."
        )
    if summary["preemptions"]:
        yield f"The engine made {summary['preemptions']:,} preemptions."
    if len(tenants := result.by("tenant")["ttft_mean_s"]) > 1:
        yield (
            f"Among the tenants, mean TTFT ranges from {duration(tenants.min())} for {group_name(tenants.idxmin())} "
            f"to {duration(tenants.max())} for {group_name(tenants.idxmax())}."
        )


def _comparison_findings(summaries: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    (baseline, base), *others = summaries.items()
    # Turning requests away flatters every latency.
    unfair = [label for label, s in others if s["rejected"] > base["rejected"] or s["ttft_s"]["mean"] is None]
    rivals = {label: summary for label, summary in others if label not in unfair}
    if base["ttft_s"]["mean"] is None:
        yield f"The baseline, {baseline}, served no measured request, so there is nothing to compare with."
    elif not rivals:
        yield f"No arm serves as many requests as {baseline}."
    else:
        label = min(rivals, key=lambda name: rivals[name]["ttft_s"]["mean"])
        mean_s, base_s = rivals[label]["ttft_s"]["mean"], base["ttft_s"]["mean"]
        tail = rivals[label]["ttft_s"]["p99"] / base["ttft_s"]["p99"]
        if mean_s < base_s * (1 - SAME):
            yield (
                f"{label} has the lowest mean TTFT: {duration(mean_s)}, against {duration(base_s)} "
                f"for {baseline} ({mean_s / base_s:.2g}x)." + caveat(rivals[label], tail, base)
            )
        else:
            yield f"No arm lowers the mean TTFT of {baseline}, {duration(base_s)}, by {SAME:.0%} or more."
            yield f"The nearest is {label}, with {duration(mean_s)}."
        if expected := expected_range(rivals[label], METRICS["ttft_mean_s"]):
            yield f"Four times in five, its real mean TTFT should be {expected}."
        yield from ranking_note(summaries)
        for name in ("hit_ratio", "ttft_p99_s", "tpot_mean_s", "requests_per_s"):
            metric = METRICS[name]
            yield f"{metric.label}: {metric.text(rivals[label])} with {label}, {metric.text(base)} with {baseline}."
    if unfair:
        yield f"Not ranked, because they serve fewer requests than the baseline: {', '.join(unfair)}."
    yield "Each arm ran once. For intervals over seeds, use kvsim sweep."


def _shared_sections(result: Result | Comparison) -> Iterator[PageSection]:
    runs = arms(result)
    yield PageSection("Latency", "Warm-up and rejected requests are left out.", {"ttft": plot_ttft(result)})
    if has_timeline(result):
        note = "Sampled at even intervals and summed over the replicas, so a brief peak may not show."
        yield PageSection("Memory and queue", note, {"timeline": plot_timeline(result)})
    for by in ("tenant", "template", "endpoint", "replica"):
        if any(len(run.by(by)) > 1 for run in runs.values()):
            table = _group_table(result, by) if isinstance(result, Result) else None
            yield PageSection(f"{by.capitalize()}s", "", {f"{by}s": plot_groups(result, by)}, table)
    tiers = [
        (label, tier["name"], f"{tier['hit_ratio']:.1%}", *(f"{tier[key] / 2**30:,.1f}" for key in _TIER_SIZES))
        for label, run in runs.items()
        for tier in run.summary.get("tiers", ())
    ]
    if tiers:
        table = PageTable(("arm", "tier", "hit ratio", *_TIER_SIZES.values()), tiers)
        yield PageSection("Tiers", "These hits are part of the whole hit ratio.", table=table)


def _group_table(result: Result, by: str) -> PageTable:
    frame = result.by(by)
    largest = frame.nlargest(MOST_GROUPS, "requests") if len(frame) > MOST_GROUPS else frame
    figures = ("hit_ratio", "ttft_mean_s", "ttft_p99_s")
    rows = [
        (group_name(name), f"{row['requests']:,}", *(METRICS[figure].spell(row[figure]) for figure in figures))
        for name, row in zip(largest.index, largest.to_dict("records"), strict=True)
    ]
    return PageTable((by, "requests", *(METRICS[figure].label for figure in figures)), rows)
