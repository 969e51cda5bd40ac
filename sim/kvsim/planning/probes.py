"""One run of a search, judged against the targets."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from kvsim.experiments.config import RunConfig, Workload, resolve_config
from kvsim.experiments.judging import Goal
from kvsim.experiments.loading import LoadedRun, load_run
from kvsim.experiments.result import Result
from kvsim.experiments.running import simulate
from kvsim.experiments.settings import Settings
from kvsim.experiments.simulation import Progress
from kvsim.experiments.summary import RunSummary
from kvsim.experiments.traces import TraceCache
from kvsim.planning.result import ProbeRow
from kvsim_traces.trace import Trace

_TYPICAL_PROBES = 10


@dataclass(frozen=True)
class Arrivals:
    """A trace's load. With sessions it counts their starts, since later turns follow the answers and not the clock."""

    count: int
    span_s: float
    unit: str
    prompt_tokens: int
    output_tokens: int

    @classmethod
    def of(cls, trace: Trace) -> "Arrivals":
        starts_s: dict[object, float] = {}
        for position, request in enumerate(trace.requests):
            starts_s.setdefault(position if request.session is None else request.session, request.arrival_s)
        unit = "requests/s" if len(starts_s) == len(trace.requests) else "sessions/s"
        tokens = (sum(r.prompt_tokens for r in trace.requests), sum(r.output_tokens for r in trace.requests))
        return cls(len(starts_s), max(starts_s.values()) - min(starts_s.values()), unit, *tokens)

    def serving_s(self, settings: Settings, run: RunSummary) -> float:
        """For how long the GPUs are paid. Pauses after the last session has started do not count."""
        span_s = 0.0 if settings.session_concurrency else self.span_s * settings.time_scale
        return span_s if span_s and self.unit == "requests/s" else max(span_s, run["loaded_s"])

    def is_paced(self, settings: Settings) -> bool:
        """Work arrives whatever the engines do."""
        return not settings.session_concurrency and self.rate_per_s(settings.time_scale) is not None

    def keeps_up(self, settings: Settings, run: RunSummary) -> bool:
        """It meets its targets, and not merely because the trace ends while its queue grows."""
        return run["judgement"]["holds"] and not (run["overloaded"] and self.is_paced(settings))

    def rate_per_s(self, time_scale: float) -> float | None:
        """None for a closed loop, in which everything is ready at once."""
        return (self.count - 1) / (self.span_s * time_scale) if self.span_s * time_scale else None


@dataclass(frozen=True)
class Probe:
    run: LoadedRun
    result: Result
    row: ProbeRow
    settings: Mapping[str, Any]


class Prober:
    """Reads the trace once, and keeps a row for each run."""

    def __init__(
        self, workload: Workload, settings: Mapping[str, Any], attainment: float, progress: Progress | None
    ) -> None:
        self.workload, self.settings, self.attainment = workload, dict(settings), attainment
        self.rows: list[ProbeRow] = []
        self.held: Probe | None = None
        """The latest probe that met the targets. A search then tries only harder cases, so this is its answer."""
        self.closest: Probe | None = None
        self.traces = TraceCache()
        self._progress = progress

    def load(self, **changes: Any) -> LoadedRun:
        config = resolve_config(self.workload, self.settings | changes)
        return load_run(replace(config, goal=Goal(self.attainment)), self.traces)

    def holds(self, **changes: Any) -> bool:
        run = self.load(**changes)
        result = simulate(run)
        probe = Probe(run, result, probe_row(run, result.summary, Arrivals.of(run.trace)), self.settings | changes)
        self.rows.append(probe.row)
        if probe.row["holds"]:
            self.held = probe
        elif self.closest is None or probe.row["attainment"] >= self.closest.row["attainment"]:
            self.closest = probe
        if self._progress:
            self._progress(len(self.rows), max(len(self.rows) + 1, _TYPICAL_PROBES))
        return probe.row["holds"]


def probe_row(config: RunConfig, summary: RunSummary, arrivals: Arrivals) -> ProbeRow:
    settings, judgement, tp = config.settings, summary["judgement"], config.deployment.tp
    ended_per_s = summary["requests"] / summary["duration_s"] if summary["duration_s"] else 0.0
    return {
        "rate_per_s": None if settings.session_concurrency else arrivals.rate_per_s(settings.time_scale),
        "time_scale": settings.time_scale,
        "concurrency": settings.concurrency,
        "gpus": config.gpus,
        "replicas": settings.replicas,
        "tp": tp,
        "kv_tokens": summary["kv_tokens"],
        "kv_gib": config.engine.kv_bytes(config.scheduler) * tp / 2**30,
        "holds": judgement["holds"],
        "attainment": judgement["attainment"],
        "goodput_per_s": (summary["attainment"] or 0.0) * ended_per_s,
        "ttft_tail_s": judgement["ttft_tail_s"],
        "tpot_tail_s": judgement["tpot_tail_s"],
        "hit_ratio": summary["hit_ratio"],
        "rejected": summary["rejected"],
        "session_concurrency": settings.session_concurrency,
        "overloaded": summary["overloaded"],
        "missed": None if judgement["holds"] else next(iter(judgement["misses"])),
    }
