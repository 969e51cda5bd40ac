"""A router's view of the caches when it hears of them only now and then."""

from collections.abc import Sequence
from typing import cast

import simpy

from kvsim.cache.forest import Node, Path, path_to
from kvsim.fleet.alarm import CLIENT, Alarm
from kvsim.fleet.replica import SimulatedReplica
from kvsim.policies import Request
from kvsim.record import Record


class StaleReplica:
    """A `kvsim.policies.Replica` whose cache contents and KV use are as of the last refresh. Its counts are live."""

    def __init__(self, replica: SimulatedReplica) -> None:
        self.index = replica.index
        self.block_tokens = replica.block_tokens
        self.kv_tokens = replica.kv_tokens
        self.kv_used_tokens = 0
        self._replica = replica
        self._reach: dict[Node, int] = {}  # up to where each node's blocks were cached
        self._is_hybrid = replica.scheduler.is_hybrid
        self._reach_before_end: dict[Node, int] = {}  # for a hybrid model, the hit of a prompt that ends there
        self._sent: list[tuple[Record, Path, int]] = []  # each with its hit at the last refresh
        self._changed: set[Node] = set()
        self._manager = replica.scheduler.kv_cache_manager
        self._manager.eviction_listeners.append(lambda node, start, end: self._changed.add(node))

    @property
    def in_flight(self) -> int:
        return self._replica.in_flight

    @property
    def waiting(self) -> int:
        return self._replica.waiting

    def cached_tokens(self, request: Request) -> int:
        size, cached = self.block_tokens, 0
        if self._is_hybrid:  # a node may have no checkpoint although a deeper one has
            *above, last = cast(Path, request._tokens.keys)
            return max([self._reach_before_end.get(last, 0), *[self._reach.get(node, 0) for node in above]])
        for node, end in zip(*request._tokens, strict=True):
            if end // size * size > cached:
                cached = max(cached, self._reach.get(node, 0))  # type: ignore[call-overload]
                if cached < end // size * size:
                    break
        return cached

    def offloaded_tokens(self, request: Request) -> int:
        return self._replica.offloaded_tokens(request)

    def note_sent(self, record: Record, path: Path) -> None:
        self._sent.append((record, path if path[-1].is_reusable_output else path[:-1], 0))

    def refresh(self) -> bool:
        """Returns whether anything may change before the next request is sent here."""
        self.kv_used_tokens = self._replica.kv_used_tokens
        sent = [(r, path, hit if r.admitted_ps is None else self._follow(path, hit)) for r, path, hit in self._sent]
        self._sent = [each for each in sent if each[0].finish_ps is None]
        if self._is_hybrid:  # nobody hears when a checkpoint is evicted
            self._changed.update(self._reach)
        for node in self._changed:
            reach = self._manager.num_cached_tokens(path_to(node), node.end)
            if reach > node.start // self.block_tokens * self.block_tokens:
                self._reach[node] = reach
                if self._is_hybrid:
                    self._reach_before_end[node] = self._manager.num_cached_tokens(path_to(node), node.end - 1)
            else:
                self._reach.pop(node, None)
                self._reach_before_end.pop(node, None)
        self._changed.clear()
        return bool(self._sent)

    def _follow(self, path: Path, last_hit: int) -> int:
        """One lookup gives the reach of a whole path, and only the nodes beyond its last hit can have gained."""
        if self._is_hybrid:
            self._changed.update(path)
            return 0
        size, hit = self.block_tokens, self._manager.num_cached_tokens(path, path[-1].end)
        for node in reversed(path):
            if node.end <= min(hit, last_hit):
                break
            if (reach := min(hit, node.end // size * size)) > node.start // size * size:
                self._reach[node] = reach
            else:
                self._reach.pop(node, None)
        return hit


class Refresher:
    """Refreshes every view at each multiple of the period, and sleeps while the fleet is idle."""

    def __init__(self, env: simpy.Environment, views: Sequence[StaleReplica], period_ps: int) -> None:
        self._env = env
        self._views = views
        self._period_ps = period_ps
        self._awake = False

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            Alarm(self._env, (int(self._env.now) // self._period_ps + 1) * self._period_ps, CLIENT - 1, self._refresh)

    def _refresh(self, alarm: Alarm) -> None:
        self._awake = False
        if sum(view.refresh() for view in self._views):
            self.wake()
