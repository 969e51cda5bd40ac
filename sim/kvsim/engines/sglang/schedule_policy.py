"""The waiting queue under SGLang's own `fcfs` and `lpm`. Its lookups split nodes and refresh their recency."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final

from kvsim.cache.forest import Node
from kvsim.engines.request_queue import FcfsRequestQueue
from kvsim.engines.sglang.bounded_lpm import BOUNDED_LPM_REQUESTS, reuse_is_at_risk
from kvsim.engines.sglang.config import SglangConfig
from kvsim.engines.sglang.kv_cache_manager import SglangKVCacheManager
from kvsim.engines.sglang.request import SglangRequest

_MATCH_AT_MOST: Final = 128  # with more waiting, LPM is bounded, or behaves as FCFS
_REFRESH_INTERVAL: Final = 32
_IN_BATCH_TOKENS: Final = 32


class SchedulePolicy(FcfsRequestQueue[SglangRequest]):
    def __init__(self, config: SglangConfig, manager: SglangKVCacheManager, *, own_eviction: bool) -> None:
        super().__init__()
        self._rules = config.rules
        self._manager = manager
        self._name = config.schedule_policy if config.prefix_caching else "fcfs"
        evicts_by_lru = own_eviction and config.radix_eviction_policy == "lru"
        self._refreshes = evicts_by_lru and config.rules.refreshes_waiting_prefixes
        self._refresh_calls = 0
        is_plain_tree = manager.connector is None and not config.is_hybrid
        self._may_bound = self._name == "lpm" and config.rules.bounds_lpm and is_plain_tree
        self._gate_calls = 0
        self._num_bounded = 0  # the requests at the head that bounded LPM admits before it looks at any other

    def sort(self) -> None:
        """SGLang's `calc_priority`. It is stable, and the order lasts from one pass to the next."""
        if self._may_bound and not self._num_bounded and len(self._requests) > _MATCH_AT_MOST:
            self._maybe_bound()
        if self._num_bounded:
            head = [self._requests.popleft() for _ in range(self._num_bounded)]
            self._touch_waiting_prefixes()
            self._requests.extendleft(reversed(self._by_longest_prefix(head)))
        elif self._name == "lpm" and len(self._requests) <= _MATCH_AT_MOST:
            self._requests = deque(self._by_longest_prefix(self._requests))
        else:
            self._touch_waiting_prefixes()

    def repeat_sort(self, times: int) -> None:
        """A lookup splits a node only the first time, and only the last time counts for recency."""
        if self._name != "fcfs" and len(self._requests) <= _MATCH_AT_MOST and not self._num_bounded:
            times = min(times, 2)
        elif times > 2 * _REFRESH_INTERVAL:
            times = 2 * _REFRESH_INTERVAL + times % _REFRESH_INTERVAL
        for _ in range(times):
            self.sort()

    def candidates(self) -> Iterator[SglangRequest]:
        return islice(super().candidates(), self._num_bounded or None)

    def remove_request(self, request: SglangRequest) -> None:
        if self._num_bounded and self._requests.index(request) < self._num_bounded:
            self._num_bounded -= 1
        self._requests.remove(request)

    def _maybe_bound(self) -> None:
        if self._gate_calls % _REFRESH_INTERVAL == 0:
            head = list(islice(self._requests, BOUNDED_LPM_REQUESTS))
            self._num_bounded = len(head) if reuse_is_at_risk(head, self._manager.tree_cache.size) else 0
        self._gate_calls += 1

    def _touch_waiting_prefixes(self) -> None:
        if not (self._refreshes and self._requests):
            return
        if self._refresh_calls % _REFRESH_INTERVAL == 0:
            for request in reversed(list(islice(self._requests, _MATCH_AT_MOST))):
                self._manager.match_prefix(request.path, request.num_tokens)
        self._refresh_calls += 1

    def _by_longest_prefix(self, requests: Iterable[SglangRequest]) -> list[SglangRequest]:
        uncached_starts: set[Node] = set()
        ranks = {}
        for request in requests:
            hit = self._manager.match_prefix(request.path, request.num_tokens).end
            ranks[request] = -min(hit, request.num_tokens - 1) if self._rules.lpm_ignores_last_token else -hit
            if load := self._manager.find_external(request, hit):
                ranks[request] -= load.num_tokens
            if hit <= _IN_BATCH_TOKENS <= request.num_tokens:
                start = next(node for node in request.path if node.end >= _IN_BATCH_TOKENS)
                if start in uncached_starts:
                    ranks[request] = 1  # to the back: an earlier request is about to compute its prefix
                uncached_starts.add(start)
        return sorted(ranks, key=ranks.__getitem__)
