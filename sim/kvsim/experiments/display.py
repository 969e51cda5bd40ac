"""How summaries are put into words, for the terminal and for Jupyter."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1e3:.1f} ms"
    return f"{seconds:.2f} s" if seconds < 100 else f"{seconds:,.0f} s"


class Metric(NamedTuple):
    label: str
    keys: tuple[str, ...]
    spell: Callable[[float], str]
    per_request: bool = False
    """It is a mean, a share or a percentile, so a part of the requests gives an estimate of it."""
    bounds: tuple[float, float] = (0, math.inf)

    def value(self, summary: Mapping[str, Any]) -> float | None:
        found: Any = summary
        for key in self.keys:
            found = found.get(key) if found is not None else None
        return found  # type: ignore[no-any-return]

    def text(self, summary: Mapping[str, Any]) -> str:
        value = self.value(summary)
        return "-" if value is None else self.spell(value)

    def expected(self, summary: Mapping[str, Any]) -> Sequence[float]:
        """The ends of its expected error, in a run or a sweep's cell. Empty but for the means that have one."""
        return (self.keys[1:] == ("mean",) and summary.get("expected_error", {}).get(self.keys[0])) or ()


def _latency(label: str, key: str, statistic: str) -> Metric:
    return Metric(label, (key, statistic), duration, per_request=statistic != "max")


def _rate(per_s: float) -> str:
    return f"{per_s:,.2f}" if per_s >= 0.1 else f"{per_s:.2g}"


METRICS = {
    "hit_ratio": Metric("hit ratio", ("hit_ratio",), "{:.1%}".format, True, (0, 1)),
    "imbalance": Metric("imbalance", ("imbalance",), "{:.2f}".format, bounds=(1, math.inf)),
    "ttft_mean_s": _latency("TTFT mean", "ttft_s", "mean"),
    "ttft_p50_s": _latency("TTFT p50", "ttft_s", "p50"),
    "ttft_p99_s": _latency("TTFT p99", "ttft_s", "p99"),
    "warm_ttft_mean_s": _latency("TTFT mean, warm", "warm_ttft_s", "mean"),
    "cold_ttft_mean_s": _latency("TTFT mean, cold", "cold_ttft_s", "mean"),
    "longest_wait_s": _latency("longest wait in queue", "queue_wait_s", "max"),
    "tpot_mean_s": _latency("TPOT mean", "tpot_s", "mean"),
    "tpot_p99_s": _latency("TPOT p99", "tpot_s", "p99"),
    "e2e_mean_s": _latency("E2E mean", "e2e_s", "mean"),
    "e2e_p99_s": _latency("E2E p99", "e2e_s", "p99"),
    "requests_per_s": Metric("requests/s", ("requests_per_s",), _rate),
    "output_tokens_per_s": Metric("output tokens/s", ("output_tokens_per_s",), "{:,.0f}".format),
    "tenant_fairness": Metric("tenant fairness", ("tenant_fairness",), "{:.2f}".format, True, (0, 1)),
    "preemptions": Metric("preemptions", ("preemptions",), "{:,.0f}".format),
    "rejected": Metric("rejected", ("rejected",), "{:,.0f}".format),
    "session_mean_s": _latency("session time mean", "session_s", "mean"),
    "session_p99_s": _latency("session time p99", "session_s", "p99"),
    "max_token_gap_mean_s": _latency("longest token gap mean", "max_token_gap_s", "mean"),
    "max_token_gap_p99_s": _latency("longest token gap p99", "max_token_gap_s", "p99"),
    "loaded_requests_per_s": Metric("requests/s while loaded", ("loaded_requests_per_s",), _rate),
    "attainment": Metric("within targets", ("attainment",), "{:.1%}".format, True, (0, 1)),
    "goodput_per_s": Metric("goodput/s", ("goodput_per_s",), _rate),
}
"""The figures of every run, by their column names in tables of several runs."""
OVERLOAD = "Work piled up for as long as it kept coming, so these latencies depend on the trace's length."
EXPECTED = "Four times in five, the real mean should lie in the expected range."
_COUNTER = "count."


def overload_mark(run: Mapping[str, Any]) -> str:
    """For a table's row. `overload_note` explains it."""
    return " *" if run.get("overloaded") else ""


def overload_note(runs: Iterable[Mapping[str, Any]]) -> list[str]:
    return [f"* Overloaded. {OVERLOAD}"] if any(map(overload_mark, runs)) else []


def metric_named(name: str) -> Metric:
    """One of `METRICS`, a policy's counter as `count.NAME`, or a user's metric."""
    keys = ("policy_counters", name.removeprefix(_COUNTER)) if name.startswith(_COUNTER) else ("metrics", name)
    return METRICS.get(name) or Metric(name, keys, "{:,.6g}".format, bounds=(-math.inf, math.inf))


def metrics_of(summaries: Iterable[Mapping[str, Any]]) -> dict[str, Metric]:
    """`METRICS`, and then the users' metrics and policies' counters that any of those runs has."""
    own = ((*s.get("metrics", ()), *(_COUNTER + name for name in s.get("policy_counters", ()))) for s in summaries)
    return METRICS | {name: metric_named(name) for names in own for name in names}


def shown_metrics(summaries: Sequence[Mapping[str, Any]]) -> dict[str, Metric]:
    """Those that say something about these runs."""
    shown = {name: m for name, m in metrics_of(summaries).items() if any(m.value(s) is not None for s in summaries)}
    if not any(map(has_idle_time, summaries)):
        shown.pop("loaded_requests_per_s", None)
    return shown


def has_idle_time(summary: Mapping[str, Any]) -> bool:
    return bool(summary.get("loaded_s", math.inf) < 0.9 * summary["duration_s"])


def describe(summary: Mapping[str, Any]) -> str:
    """What ran, in one line."""
    config = summary["config"]
    workload = "standard input" if config["workload"] == "-" else config["workload"]
    workers = _workers(config, summary["kv_tokens"])
    if prefill := summary.get("prefill"):
        workers = f"prefill on {_workers(prefill['config'], prefill['kv_tokens'])}; decode on {workers}"
    return (
        f"{workload}, {summary['source']}: {config['engine']} {config['engine_version']}, {config['model']}, {workers}"
    )


def _workers(config: Mapping[str, Any], kv_tokens: int) -> str:
    gpus, ranks = config.get("gpus_per_replica", config["tp"]), config.get("ranks", 1)
    unit = "per replica" if ranks == 1 else f"in each of {ranks} ranks"
    return f"{config['replicas']} x {gpus} {config['gpu']}, {kv_tokens:,} KV tokens {unit}"


def expected_range(summary: Mapping[str, Any], metric: Metric) -> str:
    if not (ends := metric.expected(summary)):
        return ""
    scale, unit = (1e3, "ms") if ends[1] < 1 else (1, "s")
    low, high = (f"{float(f'{end * scale:.2g}'):,g}" for end in ends)
    return f"{low} to {high} {unit}"


def mean_columns(
    metrics: Iterable[Metric], summaries: Sequence[Mapping[str, Any]], *, most: int | None
) -> list[Metric]:
    """The first `most` of those figures that a table follows with a column of expected ranges."""
    return [metric for metric in metrics if any(map(metric.expected, summaries))][:most]


def run_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    rows = [("requests completed", f"{summary['completed']:,} of {summary['requests']:,}")]
    for metric in shown_metrics([summary]).values():
        rows.append((metric.label, metric.text(summary)))
        if expected := expected_range(summary, metric):
            rows.append((f"{metric.label}, expected", expected))
    rows += [("overloaded", "yes")] * bool(summary.get("overloaded"))
    for part in summary.get("per_source", ()):
        metrics = [METRICS[name] for name in ("hit_ratio", "ttft_mean_s", "ttft_p99_s")]
        rows += [(f"{part['source']}: {m.label}", m.text(part)) for m in metrics if m.value(part) is not None]
    return rows


def merged_warnings(by_arm: Mapping[str, Iterable[str]]) -> list[str]:
    """Each warning once, after the labels of the arms that have it, unless all do."""
    arms: dict[str, list[str]] = {}
    for label, warnings in by_arm.items():
        for warning in warnings:
            arms.setdefault(warning, []).append(label)
    return [text if len(some) == len(by_arm) else f"{', '.join(some)}: {text}" for text, some in arms.items()]


class Section(NamedTuple):
    """A part of a result as it is shown. Any of the title, the table and the notes may be left out."""

    title: str = ""
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    text_columns: int = 1
    """How many leading columns a terminal aligns left."""

    def text(self) -> str:
        return "\n".join(filter(None, [self.title, _as_text(self.header, self.rows) if self.rows else "", *self.notes]))

    def html(self) -> str:
        title = f"<h4>{escape(self.title)}</h4>" if self.title else ""
        table = as_html(self.header, self.rows) if self.rows else ""
        return title + table + "".join(f"<p>{escape(note)}</p>" for note in self.notes)


def _as_text(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in lines)


def as_html(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table><thead>{row('th', header)}</thead><tbody>{''.join(row('td', r) for r in rows)}</tbody></table>"
