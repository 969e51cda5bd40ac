"""How SGLang's requests take KV slots, hand them to the radix tree and give them back.

SGLang spreads this over its allocator, `RadixCache` and `ScheduleBatch`. Unlike vLLM, it admits against a budget and
then allocates for the whole batch at once.
"""

from collections.abc import Callable

from kvsim.cache.forest import Node, Path
from kvsim.cache.lazy_radix import LazyRadixCache
from kvsim.cache.memory import Memory
from kvsim.cache.policy_radix import PolicyRadixCache
from kvsim.cache.radix import RadixCache, RadixNode
from kvsim.clock import to_s
from kvsim.engines.kv_cache_manager import KVCacheManager
from kvsim.engines.sglang.config import SglangConfig
from kvsim.engines.sglang.request import SglangRequest
from kvsim.policies._evictor import Evictor
from kvsim.tiers.connector import KVConnector


class SglangKVCacheManager(KVCacheManager[SglangRequest]):
    def __init__(
        self,
        config: SglangConfig,
        now_ps: Callable[[], int],
        connector: KVConnector | None,
        evictor: Evictor | None,
        *,
        is_lazy: bool = False,
    ) -> None:
        super().__init__(config.page_size, now_ps, connector, evictor)
        size, page, listeners = config.max_total_tokens, config.page_size, self.eviction_listeners
        order = config.radix_eviction_policy if config.rules.counts_hits else "lru"
        self.config, shift = config, int(config.has_bigram_keys)
        if evictor:
            self.tree_cache: RadixCache = PolicyRadixCache(size, page, listeners, evictor)
        elif is_lazy:
            self.tree_cache = LazyRadixCache(size, page, listeners, order, shift)
        else:
            self.tree_cache = RadixCache(size, page, listeners, order)
        self.tree_cache.shift = shift
        tree = self.tree_cache
        self.pool_store = tree if isinstance(tree, PolicyRadixCache) and config.prefix_caching else None
        self._ahead, self._caches = config.decode_ahead, config.prefix_caching

    @property
    def available_tokens(self) -> int:
        """Those that are free, and those that eviction would free."""
        return self.tree_cache.free_size + self.tree_cache.evictable_size

    def ceil_paged_tokens(self, num_tokens: int) -> int:
        return num_tokens + -num_tokens % self.block_size

    def num_tokens_that_fit(self, request: SglangRequest) -> int:
        """The longest next chunk that the pool could hold, counting the rest of the request's last page."""
        return self.available_tokens + -request.num_computed_tokens % self.block_size

    def match_prefix(self, path: Path, num_tokens: int) -> RadixNode:
        """The node at which a hit within the first `num_tokens` ends. Matching splits and refreshes nodes."""
        return self.tree_cache.match_prefix(path, num_tokens)

    def get_computed_blocks(self, request: SglangRequest) -> RadixNode:
        """The node at which its hit ends. The last token is always computed."""
        max_tokens = 0 if request.record.request.skips_cache_read else request.num_tokens - 1
        return self.match_prefix(request.path, max_tokens)

    def lock(self, request: SglangRequest, node: RadixNode) -> None:
        self.tree_cache.inc_lock_ref(node)

    def unlock(self, request: SglangRequest, node: RadixNode) -> None:
        self.tree_cache.dec_lock_ref(node)

    def branch_cut(self, request: SglangRequest, start: int, chunk_limit: int) -> int | None:
        """The length to which its chunk from `start` is cut, so that a state can be saved at its branch point."""
        return None

    def note_mixed_decodes(self, requests: list[SglangRequest]) -> None:
        """They decode beside prefills in the step that was just allocated."""

    def admit(self, request: SglangRequest, locked: RadixNode) -> None:
        """The request takes over the caller's lock on its hit."""
        self._holders[request] = None
        request.last_node, request.num_computed_tokens, request.num_inserted_tokens = locked, locked.end, 0
        request.admitted_s = to_s(self._now_ps())

    def allocate_slots(self, requests: list[SglangRequest]) -> int:
        """SGLang's `alloc_for_extend`: slots up to each `extend_end`. Returns when the connector's loads are done."""
        loaded_ps = 0
        for request in requests:
            if request.kv_load:
                loaded_ps = max(loaded_ps, self._start_load(request, request.kv_load))
                request.kv_load = None
        self._evict_full(requests, self._num_tokens_to_extend(requests))
        for request in requests:
            self.tree_cache.free_size -= self._num_new_slots(request, request.extend_end)
            request.num_computed_tokens = request.extend_end
        return loaded_ps

    def check_decode_mem(self, requests: list[SglangRequest]) -> bool:
        """Whether the next decode step fits. It evicts as far as that step needs."""
        needed = self._growth(requests, 1)
        self.evict_for(requests, needed)
        return self._free_tokens >= needed

    def allocate_decode(self, requests: list[SglangRequest]) -> bool:
        """Slots for one decode step. False if they do not fit."""
        page_each = self._num_tokens_to_decode(requests)
        if self.tree_cache.free_size < page_each:
            if not self.check_decode_mem(requests):
                return False
            self.evict_for(requests, page_each)
        self._grow(requests, 1)
        return True

    def evict_for(self, requests: list[SglangRequest], num_tokens: int) -> None:
        """Evict until that many tokens are free, or nothing is left to evict."""
        self._evict_full(requests, num_tokens)

    def cache_request(self, request: SglangRequest, num_tokens: int, *, finished: bool = False) -> None:
        """Put its first `num_tokens` into the tree, where they stay locked."""
        if not self._caches:
            return
        node = self._insert(request, num_tokens)
        prompt_end = request.num_prompt_tokens - self.tree_cache.shift
        if self.block_size <= prompt_end < node.end and self.config.rules.splits_at_prompt_end:
            self.tree_cache.split_at_prompt_end(node, request.num_prompt_tokens, request.record.request.priority + 1)

    def free(self, request: SglangRequest) -> None:
        assert request.last_node is not None
        self.tree_cache.free_size += self._num_private_slots(request, request.last_node)
        self.tree_cache.dec_lock_ref(request.last_node, self._release(request))
        request.last_node, request.num_computed_tokens = None, 0

    def num_decode_steps_that_fit(self, requests: list[SglangRequest], wanted: int) -> int:
        if self._evictions_end_leaps:
            return self.num_steps_without_eviction(requests, wanted)
        return self._num_steps_within(self.available_tokens // self.block_size, requests, wanted)

    def allocate_decode_steps(self, requests: list[SglangRequest], steps: int) -> None:
        while steps:
            quiet = self.num_steps_without_eviction(requests, steps) if self.tree_cache.evictable_size else steps
            if quiet:
                self._grow(requests, quiet)
            else:
                self.allocate_decode(requests)
            steps -= quiet or 1

    def num_tokens_within_free(self, requests: list[SglangRequest], wanted: int) -> int:
        """By how many of `wanted` tokens each can grow with no eviction."""
        spare_pages = self._free_tokens // self.block_size - len(requests) * (self.block_size > 1)
        return 0 if spare_pages < 0 else self._num_steps_within(spare_pages, requests, wanted)

    def num_tokens_before_retiring(self, request: SglangRequest) -> int | None:
        """How many it can gain before a decode step frees slots of its own. None if none ever does."""
        return None

    def retire(self, request: SglangRequest) -> None:
        """As its next decode step would."""

    def grow_ahead(self, requests: list[SglangRequest]) -> None:
        """Under speculation, give each the slots that its tokens now call for. They must be free."""
        self._grow(requests, 1)

    def num_cached_tokens(self, path: Path, num_tokens: int) -> int:
        return self.tree_cache.num_cached_tokens(path, num_tokens)

    def num_matched_tokens(self, path: Path, num_tokens: int) -> int:
        return self.tree_cache.num_cached_tokens(path, num_tokens)

    def next_victims(self, num_tokens: int) -> list[Node] | None:
        return self.tree_cache.next_victims(num_tokens)

    def memory(self) -> Memory:
        return self.tree_cache.memory()

    def check_integrity(self) -> None:
        locked = {request: request.last_node for request in self._holders if request.last_node}
        assert len(locked) == len(self._holders), "a request holds KV and has locked no node"
        private = sum(self._num_private_slots(request, node) for request, node in locked.items())
        self.tree_cache.check_integrity(list(locked.values()), private)

    @property
    def _free_tokens(self) -> int:
        return self.tree_cache.free_size

    def _evict_full(self, requests: list[SglangRequest], num_tokens: int) -> None:
        cache = self.tree_cache
        if cache.free_size < num_tokens:
            self.allocating_for = requests
            cache.evict(num_tokens - cache.free_size if self.config.rules.evicts_only_shortfall else num_tokens)

    def _insert(self, request: SglangRequest, num_tokens: int) -> RadixNode:
        assert request.last_node is not None
        node = request.last_node = self.tree_cache.insert(
            request.path,
            num_tokens,
            locked=request.last_node,
            num_counted_tokens=request.num_inserted_tokens,
            priority=request.record.request.priority,
            created_s=request.admitted_s,
        )
        request.num_inserted_tokens = node.end
        return node

    def _num_tokens_to_extend(self, requests: list[SglangRequest]) -> int:
        spare = self.block_size * len(requests) if self.block_size > 1 else 0
        return sum(r.extend_end - r.num_computed_tokens for r in requests) + spare

    def _num_private_slots(self, request: SglangRequest, last_node: RadixNode) -> int:
        return self.ceil_paged_tokens(request.num_computed_tokens) - last_node.end

    def num_steps_without_eviction(self, requests: list[SglangRequest], wanted: int) -> int:
        spare_pages = self._free_tokens // self.block_size - len(requests)
        return 0 if spare_pages < 0 else 1 + self._num_steps_within(spare_pages, requests, wanted - 1)

    def _num_tokens_to_decode(self, requests: list[SglangRequest]) -> int:
        """SGLang evicts as if every request began a new page. Under speculation, that is on top of what they take."""
        spare = self.block_size * len(requests)
        if not self._ahead:
            return spare
        # The first step after a prefill also takes the rest of the prompt's last page.
        rests = sum([-r.extend_end % self.block_size for r in requests if r.num_computed_tokens == r.extend_end])
        taken = self._growth(requests, 1) + rests
        return taken + spare * (taken > 0 and self.block_size > 1)

    def _growth(self, requests: list[SglangRequest], steps: int) -> int:
        if ahead := self._ahead:
            return sum(self._num_new_slots(r, r.num_committed_tokens + ahead) for r in requests)
        if self.block_size == 1:
            return steps * len(requests)
        return sum(self._num_new_slots(r, r.num_computed_tokens + steps) for r in requests)

    def _num_new_slots(self, request: SglangRequest, num_tokens: int) -> int:
        return self.ceil_paged_tokens(num_tokens) - self.ceil_paged_tokens(request.num_computed_tokens)

    def _grow(self, requests: list[SglangRequest], steps: int) -> None:
        self.tree_cache.free_size -= self._growth(requests, steps)
        ahead = self._ahead
        for request in requests:
            if ahead:
                request.num_computed_tokens = request.num_committed_tokens + ahead
            else:
                request.num_computed_tokens += steps
