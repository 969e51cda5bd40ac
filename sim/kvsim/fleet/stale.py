"""A router's view of the caches when it hears of them only now and then."""

from collections.abc import Callable
from typing import cast

from kvsim._compiled import Extensible
from kvsim.cache.forest import Node, Path, path_to
from kvsim.fleet.replica import SimulatedReplica
from kvsim.policies import Request
from kvsim.record import Record


class Lag:
    """A router's view is as of the last *tick*, which is a multiple of the period."""

    def __init__(self, period_ps: int) -> None:
        self.period_ps = period_ps
        self.earliest_route_ps: Callable[[], int] = lambda: 0
        self._tick_ps, self._is_seen = -1, True

    def may_be_seen(self, tick_ps: int) -> bool:
        """Whether a request may yet be routed before the tick after that one."""
        if tick_ps != self._tick_ps:
            self._tick_ps, self._is_seen = tick_ps, self.earliest_route_ps() < tick_ps + self.period_ps
        return self._is_seen


class StaleReplica(Extensible):
    """A `kvsim.policies.Replica` whose cache contents and KV use are as of the last tick. Its counts are live.

    A tick is no event. The view is refreshed when the router looks, or before the replica changes if it may yet look.
    """

    def __init__(self, replica: SimulatedReplica, lag: Lag) -> None:
        self.index = replica.index
        self.block_tokens = replica.block_tokens
        self.kv_tokens = replica.kv_tokens
        self.kv_used_tokens = 0
        self.on_loss: Callable[[Node], None] = lambda node: None
        """It is told of each node of which less may be cached."""
        self._replica = replica
        self._lag, self._due_ps = lag, lag.period_ps
        self._reach: dict[Node, int] = {}  # up to where each node's blocks were cached
        self._is_hybrid = replica.scheduler.is_hybrid
        self._reach_before_end: dict[Node, int] = {}  # for a hybrid model, the hit of a prompt that ends there
        self._sent: list[tuple[Record, Path, int]] = []  # each with its hit at the last refresh
        self._changed: set[Node] = set()
        self._manager = replica.scheduler.kv_cache_manager
        self._manager.eviction_listeners.append(lambda node, start, end: self._changed.add(node))
        replica.before_change = self._before_change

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

    def refresh(self, tick_ps: int) -> None:
        if tick_ps < self._due_ps:
            return
        self._due_ps = tick_ps + self._lag.period_ps
        self._replica.catch_up_to(tick_ps)
        if (in_use := self._manager.memory().in_use) != self.kv_used_tokens:
            self.kv_used_tokens = in_use
            self._replica.changed.add(self.index)
        sent = [(r, path, hit if r.admitted_ps is None else self._follow(path, hit)) for r, path, hit in self._sent]
        self._sent = [each for each in sent if each[0].finish_ps is None]
        if self._is_hybrid:  # nobody hears when a checkpoint is evicted
            self._changed.update(self._reach)
        if self._changed:
            self._look_up_changed()

    def _before_change(self, now_ps: int) -> None:
        if now_ps >= self._due_ps:
            tick_ps = now_ps - now_ps % self._lag.period_ps
            if self._lag.may_be_seen(tick_ps):
                self.refresh(tick_ps)

    def _look_up_changed(self) -> None:
        """Evictions run up a path, and in a plain cache one lookup serves for all of it."""
        hits: dict[Node | None, int] = {}
        for node in sorted(self._changed, key=lambda node: -node.end):
            self.on_loss(node)
            if node in hits:
                reach = min(hits[node], node.end - node.end % self.block_tokens)
            else:
                reach = self._manager.num_cached_tokens(path_to(node), node.end)
            if self._replica.is_plain:
                hits[node.parent] = reach
            if reach > node.start // self.block_tokens * self.block_tokens:
                self._reach[node] = reach
                if self._is_hybrid:
                    self._reach_before_end[node] = self._manager.num_cached_tokens(path_to(node), node.end - 1)
            else:
                self._reach.pop(node, None)
                self._reach_before_end.pop(node, None)
        self._changed.clear()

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
            elif self._reach.pop(node, 0):
                self.on_loss(node)
        return hit
