"""`kvsim.hitrate`: the cache alone, with requests one at a time."""

import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from kvsim.analysis.hitrate.accesses import Access, Run, Totals, prefix_accesses, segment_accesses
from kvsim.analysis.hitrate.curves import Curves, EvictionChoice
from kvsim.analysis.hitrate.options import (
    SETTINGS,
    HitrateConfig,
    read_block_size,
    read_capacities,
    read_evictions,
    read_target,
    resolve_hitrate_config,
)
from kvsim.analysis.hitrate.result import HITRATE_FORMAT, CurvePoint, HitCurve, HitCurveSummary
from kvsim.cache.forest import Forest
from kvsim.cache.segments import check_segmented, quality_notice
from kvsim.experiments.keywords import GivenWorkload, OfTheCache, takes_settings
from kvsim.experiments.settings import read_options
from kvsim.experiments.traces import load_trace
from kvsim.hardware.sizing import GIB
from kvsim_traces.collector import collector_paused
from kvsim_traces.output import check_writable
from kvsim_traces.trace import Trace

if TYPE_CHECKING:
    from kvsim.analysis.hitrate.engine_curves import EngineCurves
    from kvsim.experiments.config import RunConfig

_DEFAULT_BLOCK_TOKENS = 16
Capacities = float | str | Iterable[float | str | None] | None


@takes_settings(SETTINGS)
def hitrate(
    workload: GivenWorkload,
    *,
    capacity_tokens: Capacities = None,
    capacity_gib: Capacities = None,
    block_size: int | None = None,
    eviction: str | type | Iterable[str | type] = "lru",
    target: float | str | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
    **settings: Unpack[OfTheCache],
) -> HitCurve:
    """The hit ratio at each capacity (default: a whole curve) under each eviction policy.

    `target` is a hit ratio, for which the smallest cache is found. `settings` are `model`, `serve`, `server_log`,
    `engine`, `engine_version`, `reuse` and the options for reading a trace. Bad input raises `kvsim.InputError`.
    """
    if out is not None:
        check_writable(Path(out))
    block_size = None if block_size is None else read_block_size(block_size)
    config, evictions = resolve_hitrate_config(workload, settings, block_size), read_evictions(eviction)
    capacities = [] if capacity_tokens is None else read_capacities("capacity_tokens", capacity_tokens)
    if capacity_gib is not None:
        capacities += read_capacities("capacity_gib", capacity_gib, GIB / config.kv_bytes_per_token)
    ratio = None if target is None else read_target(target)

    with collector_paused():
        trace = load_trace(workload, read_options(config.settings), config.frontend)
        simulation = _CacheSimulation(trace, config, block_size)
    curve = HitCurve(simulation.summary(evictions, capacities, ratio, progress))
    if out is not None:
        curve.save(out)
    return curve


class _CacheSimulation:
    def __init__(self, trace: Trace, config: HitrateConfig, block_tokens: int | None) -> None:
        self._trace, self._config = trace, config
        engines_block_tokens = config.hybrid.scheduler.block_tokens if config.hybrid else None
        self._block_tokens = size = engines_block_tokens or block_tokens or trace.block_tokens or _DEFAULT_BLOCK_TOKENS
        self._warnings = list(trace.warnings)
        self._several_share = None
        if config.settings.reuse == "segment":
            self._warnings += check_segmented(trace)
            accesses = segment_accesses(trace, size)
            unjoined: Callable[[], Sequence[Access]] = accesses.copy
            self._several_share = _share_combining_several(accesses)
            self._warnings.append(f"{quality_notice(self._several_share)} That is with an unbounded cache.")
        else:
            unjoined = partial(prefix_accesses, trace, size, forest := Forest(trace.requests))
            accesses = prefix_accesses(trace, size, forest, joined=True)
        if trace.block_tokens and size < trace.block_tokens:
            self._warnings.append(
                f"The trace shows sharing only in blocks of {trace.block_tokens} tokens, so what smaller blocks would "
                "gain is not seen."
            )
        self._curves: Curves | EngineCurves = Curves(accesses, unjoined, size, config.settings.seed)
        if config.hybrid:
            self._curves = self._engine_curves(config.hybrid)
        self._total_tokens = sum(request.prompt_tokens for request in trace.requests)
        self._total_blocks = sum(run.blocks for access in accesses for run in access.wanted)

    def _engine_curves(self, run: "RunConfig") -> "EngineCurves":
        from kvsim.analysis.hitrate.engine_curves import EngineCurves  # it imports the engines, which are slow to load

        curves = EngineCurves(self._trace, run, self._curves.distinct_blocks)
        self._warnings += run.warnings
        self._warnings.append(
            f"A hit on {self._config.model} needs more than a shared prefix, so these hits are by the rules of "
            f"{run.engine.title} {run.engine.version}, in its blocks of {self._block_tokens:,} tokens."
        )
        if rejected := curves.rejected:
            self._warnings.append(f"{len(rejected):,} requests count as misses at any size: {rejected[0].rejection}.")
        return curves

    def summary(
        self,
        evictions: Sequence[EvictionChoice],
        capacities: Sequence[int | None],
        target: float | None,
        progress: Callable[[int, int], None] | None,
    ) -> HitCurveSummary:
        curves, size = self._curves, self._block_tokens
        asked = {each: capacities or [*(n * size for n in curves.whole_curve(each)), None] for each in evictions}
        points = []
        for eviction, sizes in asked.items():
            blocks = [None if tokens is None else tokens // size for tokens in sizes]
            for tokens, totals in zip(sizes, curves.totals(eviction, blocks), strict=True):
                points.append(self._point(eviction, tokens, totals))
                if progress:
                    progress(len(points), sum(map(len, asked.values())))
            if eviction.policy and eviction.policy.oracle:
                self._warnings.append(f"Policy {eviction.label} is an oracle: it sees later requests.")
        smallest = [] if target is None else self._smallest(evictions, target)
        return {
            **HITRATE_FORMAT.header(),
            "workload": self._trace.name,
            "model": self._config.model,
            "kv_bytes_per_token": self._config.kv_bytes_per_token,
            "block_size": size,
            "reuse": self._config.settings.reuse,
            "several_documents_share": self._several_share,
            "requests": len(self._trace.requests),
            "total_tokens": self._total_tokens,
            "total_blocks": self._total_blocks,
            "distinct_tokens": curves.distinct_blocks * size,
            "points": points,
            "target": target,
            "smallest": smallest,
            "warnings": self._warnings,
        }

    def _smallest(self, evictions: Sequence[EvictionChoice], target: float) -> list[CurvePoint]:
        points = []
        for eviction in evictions:
            found = self._curves.smallest(eviction, lambda totals: totals.tokens / self._total_tokens >= target)
            if found is None:
                most = self._curves.unbounded.tokens / self._total_tokens
                self._warnings.append(f"No cache reaches {target:.2%}: an unbounded one hits {most:.2%}.")
                break
            points.append(self._point(eviction, found[0] * self._block_tokens, found[1]))
        return points

    def _point(self, eviction: EvictionChoice, tokens: int | None, totals: Totals) -> CurvePoint:
        return {
            "capacity_tokens": tokens,
            "capacity_gib": None if tokens is None else tokens * self._config.kv_bytes_per_token / GIB,
            "eviction": eviction.label,
            "cached_tokens": totals.tokens,
            "computed_tokens": self._total_tokens - totals.tokens,
            "hit_ratio": totals.tokens / self._total_tokens,
            "block_hit_ratio": totals.blocks / self._total_blocks if self._total_blocks else 0.0,
            "request_hit_ratio": round(totals.request_shares / len(self._trace.requests), 12),  # summed in any order
        }


def _share_combining_several(accesses: Sequence[Access]) -> float:
    seen: set[Run] = set()
    several = 0
    for access in accesses:
        several += sum(run in seen for run in access.wanted[1:]) >= 2
        seen.update(access.stored)
    return several / len(accesses)
