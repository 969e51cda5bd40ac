"""Summary figures from request records, whether simulated or measured."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import fsum

from kvsim.clock import PS_PER_S
from kvsim.experiments.load_figures import is_overloaded, is_paced, loaded_s, openers, session_times_s
from kvsim.experiments.percentile import percentile
from kvsim.experiments.summary import Distribution, FleetFigures, ReplicaFigures, RequestFigures, SourceFigures
from kvsim.experiments.targets import Targets
from kvsim.record import Record

_MANY = 50_000


def summarize(records: Sequence[Record], warmup: int, targets: Targets | None = None) -> RequestFigures:
    """Counts and the duration cover the whole run. The rest leaves out warm-up and rejected requests."""
    rejections = Counter(record.rejection for record in records if record.rejection)
    measured = measured_records(records, warmup)
    duration_s = (max(r.finish_ps or 0 for r in records) - min(r.sent_ps for r in records)) / PS_PER_S
    prompt_tokens = sum(record.request.prompt_tokens for record in measured)
    cached_tokens = sum(record.cached_tokens for record in measured)
    output_tokens = sum(record.request.output_tokens for record in measured)
    ttft_s = array("d", (((record.first_token_ps or 0) - record.sent_ps) / PS_PER_S for record in measured))
    warm = bytes(2 * record.cached_tokens >= record.request.prompt_tokens for record in measured)
    starts, busy_s, sessions_s = openers(records), loaded_s(records), session_times_s(records, warmup)
    paced = is_paced(starts)
    good = sum([not any(targets.misses(record, paced=paced)) for record in measured]) if targets else 0
    decoded = [record for record in measured if record.request.output_tokens > 1]
    return {
        "requests": len(records),
        "completed": len(records) - rejections.total(),
        "rejected": rejections.total(),
        "rejections": dict(rejections),
        "preemptions": sum(record.preemptions for record in records),
        "duration_s": duration_s,
        "measured_requests": len(measured),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        "hit_ratio": cached_tokens / prompt_tokens if measured else 0.0,
        "rehit_tokens": sum(record.rehit_tokens for record in measured),
        "requests_per_s": len(measured) / duration_s if duration_s else 0.0,
        "output_tokens_per_s": output_tokens / duration_s if duration_s else 0.0,
        "ttft_s": distribution(ttft_s),
        "tpot_s": distribution(record.tpot_s for record in decoded),
        "e2e_s": distribution(((record.finish_ps or 0) - record.sent_ps) / PS_PER_S for record in measured),
        "client_wait_s": distribution((record.sent_ps - record.arrival_ps) / PS_PER_S for record in measured),
        "queue_wait_s": distribution(
            (record.admitted_ps - record.sent_ps) / PS_PER_S for record in measured if record.admitted_ps is not None
        ),
        "warm_requests": sum(warm),
        "warm_ttft_s": distribution(time_s for time_s, is_warm in zip(ttft_s, warm, strict=True) if is_warm),
        "cold_ttft_s": distribution(time_s for time_s, is_warm in zip(ttft_s, warm, strict=True) if not is_warm),
        "tenant_fairness": _fairness(measured, ttft_s),
        "session_s": distribution(sessions_s) if sessions_s else None,
        "max_token_gap_s": distribution(record.max_token_gap_ps / PS_PER_S for record in decoded),
        "loaded_s": busy_s,
        "loaded_requests_per_s": len(measured) / busy_s if busy_s else 0.0,
        "loaded_output_tokens_per_s": output_tokens / busy_s if busy_s else 0.0,
        "attainment": good / max(len(records) - warmup, 1) if targets else None,
        "goodput_per_s": (good / duration_s if duration_s else 0.0) if targets else None,
        "overloaded": is_overloaded(records, starts),
    }


def measured_records(records: Sequence[Record], warmup: int) -> list[Record]:
    return [record for record in records[warmup:] if not record.rejection]


def fleet_figures(measured: Sequence[Record], replicas: int, *, by_prefill: bool = False) -> FleetFigures:
    """Hits and load per replica. `imbalance` is the busiest one's requests over the mean: 1 when they are even."""
    groups: list[list[Record]] = [[] for _ in range(replicas)]
    for record in measured:
        groups[(record.prefill_replica if by_prefill else record.replica) or 0].append(record)
    rows: list[ReplicaFigures] = []
    for index, group in enumerate(groups):
        prompt_tokens = sum(record.request.prompt_tokens for record in group)
        cached_tokens = sum(record.cached_tokens for record in group)
        waited_ps = sum((record.first_token_ps or 0) - record.sent_ps for record in group)
        rows.append(
            {
                "replica": index,
                "requests": len(group),
                "prompt_tokens": prompt_tokens,
                "cached_tokens": cached_tokens,
                "hit_ratio": cached_tokens / prompt_tokens if group else None,
                "ttft_mean_s": waited_ps / len(group) / PS_PER_S if group else None,
            }
        )
    imbalance = max(map(len, groups)) * replicas / len(measured) if measured and replicas > 1 else None
    return {"imbalance": imbalance, "per_replica": rows}


def source_figures(records: Sequence[Record], warmup: int) -> list[SourceFigures]:
    """For the records of a mix. Like the run's own, the counts cover the warm-up and the other figures do not."""
    from kvsim_traces.mixing import source_of

    rows: list[SourceFigures] = []
    for source in sorted({source_of(record.request.id) for record in records}):
        own = [record for record in records if source_of(record.request.id) == source]
        figures = summarize(own, warmup=sum(record.position < warmup for record in own))
        rows.append(
            {
                "source": source,
                "requests": figures["requests"],
                "rejected": figures["rejected"],
                "prompt_tokens": figures["prompt_tokens"],
                "cached_tokens": figures["cached_tokens"],
                "hit_ratio": figures["hit_ratio"] if figures["measured_requests"] else None,
                "ttft_s": figures["ttft_s"],
                "e2e_s": figures["e2e_s"],
            }
        )
    return rows


def distribution(values: Iterable[float]) -> Distribution:
    """With no values, every figure is None."""
    ordered = _sorted(values)
    if not ordered:
        return dict.fromkeys(("mean", "p50", "p90", "p99", "max"))
    percentiles = {f"p{percent}": percentile(ordered, percent) for percent in (50, 90, 99)}
    return {"mean": fsum(ordered) / len(ordered), **percentiles, "max": ordered[-1]}


def _sorted(values: Iterable[float]) -> Sequence[float]:
    """Many values are sorted in an array, which takes a fifth of a list's memory."""
    numbers = array("d", values)
    if len(numbers) < _MANY:
        return sorted(numbers)
    import numpy as np

    np.frombuffer(numbers).sort()
    return numbers


def _fairness(records: Sequence[Record], ttft_s: Sequence[float]) -> float | None:
    """Jain's index over the tenants' mean TTFTs: 1 when all are equal, 1/n when one tenant does all the waiting."""
    by_tenant: defaultdict[str | None, array[float]] = defaultdict(lambda: array("d"))
    for record, time_s in zip(records, ttft_s, strict=True):
        by_tenant[record.request.tenant].append(time_s)
    means = [fsum(times) / len(times) for times in by_tenant.values()]
    return fsum(means) ** 2 / (len(means) * fsum(mean * mean for mean in means)) if len(means) > 1 else None
