"""The range in which a run's real means should lie, four times out of five.

It is the error that was measured on published runs of the same kind, widened by how strongly this run reacts to the
time of a step, and by how much of its prefill is extrapolated.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvsim.clock import PS_PER_S
from kvsim.experiments.config import RunConfig
from kvsim.experiments.load_figures import openers
from kvsim.experiments.loading import LoadedRun
from kvsim.hardware.profile import shipped_gpus
from kvsim.record import Record

EVIDENCE_FILE = Path(__file__).with_name("measured_errors.json")
LATENCIES = ("ttft_s", "tpot_s", "e2e_s")
_MOST_ESTIMATED = 2  # a sensitivity above this is measured, by a second run
_KINDS = ("pipeline parallelism", "context parallelism", "disaggregation", "speculation", "data parallelism")

Range = tuple[float, float]
Figures = Mapping[str, Any]


class Evidence(NamedTuple):
    """The 10th and 90th percentiles of the logarithm of published over simulated."""

    kinds: dict[str, dict[str, Range]]
    """By kind of run: of each latency, and of a `step`."""
    fleet_ttft: Range
    extrapolated: float
    """The like, to either side, for attention over a long context."""


@cache
def evidence() -> Evidence:
    return Evidence(**msgspec.json.decode(EVIDENCE_FILE.read_bytes()))


def kind_of(config: RunConfig) -> str:
    feature = next((name for name in _KINDS if name in config.features), None)
    return feature or ("mixture of experts" if config.deployment.model.moe else "dense")


def measured_errors(config: RunConfig) -> dict[str, Range] | None:
    """None where no published run is like this one."""
    settings = config.settings
    is_shipped = settings.gpu.lower() in shipped_gpus()
    if not (is_shipped and settings.expected_error and settings.slowdown == 1 and settings.reuse == "prefix"):
        return None
    return evidence().kinds.get(kind_of(config))


def expected_error(
    run: LoadedRun, figures: Figures, records: Sequence[Record], slowed: Callable[[float], Figures] | None
) -> dict[str, list[float] | None]:
    """`records` are the measured ones. `slowed` gives the figures of the same run with a slowdown."""
    errors, ranges = measured_errors(run), dict[str, list[float] | None].fromkeys(LATENCIES)
    if errors is None or not records:
        return ranges
    means = {name: mean for name in LATENCIES if (mean := figures[name]["mean"])}
    stretches, (quicker, slower) = _stretches(run, figures, records), errors["step"]
    span_s = _span_s(run, records)
    # A queue cannot grow by more than the extra work that came before, so a burst or a closed loop has no leverage.
    sensitivities = {name: min(stretches[name], 1 + span_s / 2 / mean) for name, mean in means.items()}
    if slowed and span_s and max(sensitivities.values()) > _MOST_ESTIMATED:
        again = slowed(math.exp(slower))
        sensitivities = {n: max(math.log((again[n]["mean"] or mean) / mean) / slower, 1) for n, mean in means.items()}
    unsure = evidence().extrapolated * _extrapolated_share(run, records)
    for name, mean in means.items():
        (low, high), more = errors[name], sensitivities[name] - 1
        low = math.hypot(low, unsure) + min(more * -quicker, math.log(stretches[name]))  # no quicker than when idle
        ranges[name] = [mean * math.exp(-low), mean * math.exp(math.hypot(high, unsure) + more * slower)]
    if (ttft := ranges["ttft_s"]) and (e2e := ranges["e2e_s"]):  # E2E contains the TTFT
        e2e[1] = max(ttft[1], e2e[1])
    if run.settings.replicas > 1:
        _widen_for_router(ranges, means["ttft_s"])
    return ranges


def _widen_for_router(ranges: Mapping[str, list[float] | None], ttft_s: float) -> None:
    """Real fleets' TTFTs are further off than a replica's, and E2E contains the TTFT."""
    ttft, e2e = ranges["ttft_s"], ranges["e2e_s"]
    assert ttft is not None and e2e is not None
    for end, widest in enumerate((min, max)):
        wider_s = widest(ttft[end], ttft_s * math.exp(evidence().fleet_ttft[end]))
        e2e[end], ttft[end] = max(e2e[end] + wider_s - ttft[end], wider_s), wider_s


def _stretches(run: LoadedRun, figures: Figures, records: Sequence[Record]) -> dict[str, float]:
    """Each mean over its value on an idle engine. In a queue, that is also the power by which it follows a step."""
    ttft_s, e2e_s, wait_s = (figures[name]["mean"] or 0.0 for name in ("ttft_s", "e2e_s", "queue_wait_s"))
    alone_s = run.idle_tpot_s(max(figures["prompt_tokens"] // len(records), 1))
    decode = max((figures["tpot_s"]["mean"] or 0) / alone_s, 1)
    first = max(ttft_s / max(ttft_s - wait_s, alone_s), decode)
    return {"ttft_s": first, "tpot_s": decode, "e2e_s": e2e_s / (ttft_s / first + (e2e_s - ttft_s) / decode)}


def _span_s(run: LoadedRun, records: Sequence[Record]) -> float:
    """For how long new work arrives whatever the engine does."""
    if run.settings.session_concurrency:
        return 0.0
    starts = openers(records)
    return (max(r.arrival_ps for r in starts) - min(r.arrival_ps for r in starts)) / PS_PER_S


def _extrapolated_share(run: LoadedRun, records: Sequence[Record]) -> float:
    limit = run.deployment.fitted.kernels.max_prefill_context_tokens
    computed = beyond = 0
    for record in records:
        computed += record.request.prompt_tokens - record.cached_tokens
        beyond += max(record.request.prompt_tokens - max(record.cached_tokens, limit), 0)
    return beyond / max(computed, 1)
