"""Watches one simulation for `explain`: the causes of misses, who evicted whom, and the state of the pools."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvsim.analysis.explain.causes import CHECKPOINT_CAUSES, PrefixCauses, SegmentCauses
from kvsim.analysis.explain.evictions import EvictionEvent, Evictions
from kvsim.cache.forest import Node
from kvsim.cache.memory import Memory
from kvsim.engines.output import SchedulerOutput
from kvsim.experiments.loading import LoadedRun
from kvsim.fleet.observer import Observer
from kvsim.fleet.replica import SimulatedReplica
from kvsim.hardware.kv_cache_spec import MambaSpec
from kvsim.record import Record


class Miss(NamedTuple):
    causes: Counter[str]
    evictions: list[tuple[int, EvictionEvent]]
    """Each eviction that shortened the request's hit, after the number of tokens that it took."""


@dataclass
class PoolHistory:
    """The evictions and the memory use of one replica's KV pool."""

    replica: SimulatedReplica
    evictions: Evictions = field(default_factory=Evictions)
    in_use_token_ps: float = 0.0
    cached_token_ps: float = 0.0
    peak_in_use_tokens: int = 0
    peak_running: int = 0
    decoding: int = 0
    _state: Memory = field(default=Memory(0, 0, 0))
    _sampled_ps: int = 0
    _steps: int = 0

    def sample(self, now_ps: int) -> None:
        replica, before, elapsed_ps = self.replica, self._state, max(now_ps - self._sampled_ps, 0)
        # Observers are not called for the decode steps inside a leap, each of which adds one token to every request.
        grown = min(self.decoding * max(replica.steps - self._steps - 1, 0), before.cached + before.empty)
        evicted = max(grown - before.empty, 0)
        self.in_use_token_ps += (before.in_use + grown / 2) * elapsed_ps
        self.cached_token_ps += (before.cached - (evicted * evicted / grown / 2 if evicted else 0)) * elapsed_ps
        self._state, self._sampled_ps, self._steps = (
            replica.scheduler.kv_cache_manager.memory(),
            self._sampled_ps + elapsed_ps,
            replica.steps,
        )
        self.peak_in_use_tokens = max(self.peak_in_use_tokens, before.in_use + grown, self._state.in_use)


class Watcher(Observer):
    def __init__(self, run: LoadedRun) -> None:
        self.records: dict[int, Record] = {}
        self.decoded_records: dict[int, Record] = {}
        self.misses: dict[int, Miss] = {}
        self.pools: dict[int | None, PoolHistory] = {}
        self._forest = run.forest
        self._causes: PrefixCauses | SegmentCauses = (
            SegmentCauses()
            if run.tiering and run.tiering.segments
            else PrefixCauses(
                run.trace,
                run.scheduler.block_tokens,
                caching=run.scheduler.prefix_caching,
                checkpoint_cause=_checkpoint_cause(run),
                decodes=run.scheduler.role != "prefill",
            )
        )

    def launched(self, replica: SimulatedReplica, scheduled: SchedulerOutput[Any], start_ps: int) -> None:
        pool, scheduler = self._pool(replica), replica.scheduler
        pool.sample(scheduler.now_ps)
        pool.decoding = len(scheduled.decodes)
        pool.peak_running = max(pool.peak_running, scheduler.kv_cache_manager.num_holders)
        for request, _, _ in scheduled.prefills:
            record, path = request.record, request.path
            if record.position not in self.misses:
                tiers = scheduler.connector.tiers if scheduler.connector else ()
                evicted = pool.evictions.take_back(path)
                causes = self._causes.classify(record, path, evicted, tiers)
                miss = self.misses[record.position] = Miss(causes, [])
                if causes["evicted"] and isinstance(self._causes, PrefixCauses):  # tiers report no evictions
                    start = record.cached_tokens
                    if any(causes[cause] for cause in CHECKPOINT_CAUSES):
                        start = max(start, int(min(evicted.first, evicted.reach - causes["evicted"])))
                    miss.evictions.extend(pool.evictions.losses(path, start, start + causes["evicted"]))

    def evicted(self, replica: SimulatedReplica, node: Node, start: int, end: int, room_for: Sequence[Record]) -> None:
        pool, now_ps = self._pool(replica), replica.scheduler.now_ps
        for record in replica.scheduler.finished:  # `ended` is called for these only after this scheduling pass
            self._note_release(record, pool)
        pool.evictions.add(node, start, end, room_for, now_ps)

    def ended(self, record: Record) -> None:
        if record.position in self.misses:
            pool = self.pools[record.replica]
            self._note_release(record, pool)
            if not pool.replica.scheduler.num_unfinished:
                pool.sample(pool.replica.scheduler.now_ps)
                pool.decoding = 0
        self.records[record.position] = record

    def decoded(self, record: Record) -> None:
        self.decoded_records[record.position] = record

    def _note_release(self, record: Record, pool: PoolHistory) -> None:
        if record.position not in self.records:
            self.records[record.position] = record
            pool.evictions.note_release(self._forest.output(record.position), pool.replica.scheduler.now_ps)

    def _pool(self, replica: SimulatedReplica) -> PoolHistory:
        if replica.index not in self.pools:
            self.pools[replica.index] = PoolHistory(replica)
        return self.pools[replica.index]


def _checkpoint_cause(run: LoadedRun) -> str | None:
    if not run.scheduler.is_hybrid:
        return None
    return (
        "no_state" if any(isinstance(spec, MambaSpec) for spec in run.deployment.kv_cache_specs) else "window_released"
    )
