"""vLLM's KVCacheManager, for one group of full-attention layers.

vLLM hashes each block as soon as it is full. That matters only for blocks that another request could hit, so the
blocks of an output that no other prompt contains are hashed here all at once, when they are freed.
"""

from collections.abc import Callable, Iterable
from typing import ClassVar

from kvsim.cache.block_pool import BlockPool, BlockTable, CacheHit
from kvsim.cache.coverage import Coverage
from kvsim.cache.forest import Node, Path
from kvsim.cache.memory import Memory
from kvsim.cache.policy_pool import PolicyBlockPool
from kvsim.clock import to_s
from kvsim.engines.kv_cache_manager import KVCacheManager
from kvsim.engines.vllm.config import VllmConfig
from kvsim.engines.vllm.request import VllmRequest
from kvsim.policies._evictor import Evictor
from kvsim.tiers.connector import KVConnector, KVLoad


class VllmKVCacheManager(KVCacheManager[VllmRequest]):
    pool_types: ClassVar[tuple[type[BlockPool], type[PolicyBlockPool]]] = BlockPool, PolicyBlockPool

    def __init__(
        self, config: VllmConfig, now_ps: Callable[[], int], connector: KVConnector | None, evictor: Evictor | None
    ) -> None:
        super().__init__(config.block_size, now_ps, connector, evictor)
        num_blocks, size, listeners = config.usable_blocks, config.block_size, self.eviction_listeners
        plain_pool, policy_pool = self.pool_types
        self.block_pool = (
            policy_pool(num_blocks, size, listeners, evictor)
            if evictor
            else plain_pool(num_blocks, size, listeners, frees_unhashed_to_back=config.rules.frees_unhashed_to_back)
        )
        self.pool_store = self.block_pool if isinstance(self.block_pool, PolicyBlockPool) else None
        # A write-back is sent for each run that is evicted, so there the runs must stay apart.
        self.block_pool.joins_lines = not (evictor or self._evictions_end_leaps)
        drafting = config.drafting
        self.block_pool.lookahead = self._hash_lookahead = drafting.num_hash_lookahead_tokens
        self._lookahead, self._drops_last_block = drafting.num_lookahead_tokens, drafting.drops_last_block
        self._max_model_len = config.max_model_len
        self._num_draft_slots = (
            drafting.num_speculative_tokens and 1 + drafting.num_speculative_tokens + self._lookahead
        )
        self._enable_caching = config.enable_prefix_caching
        self._reserves_full_sequence = config.scheduler_reserve_full_isl
        self.watermark_blocks = int(config.watermark * config.num_gpu_blocks)
        self.is_running: Callable[[], bool] = lambda: bool(self._holders)
        """Whether any request is, so that the watermark applies."""
        self._output_users = Coverage()  # of the unfinished requests, each up to the last output that it makes or has

    @property
    def usage(self) -> float:
        return 1.0 - self.block_pool.num_free_blocks / self.block_pool.num_blocks

    def get_computed_blocks(self, request: VllmRequest) -> CacheHit:
        """Its hit on the GPU. The last token is always computed, since its logits are needed."""
        max_tokens = 0 if request.record.request.skips_cache_read else request.num_tokens - 1
        hit = self.block_pool.find_longest_cache_hit(request.path, max_tokens // self.block_size)
        if self._drops_last_block and hit.num_tokens:
            return self.block_pool.find_longest_cache_hit(request.path, hit.num_tokens // self.block_size - 1)
        return hit

    def can_admit(self, request: VllmRequest, hit: CacheHit, num_new_tokens: int) -> bool:
        num_tokens = self._num_slots(hit.num_tokens + num_new_tokens)
        if self._reserves_full_sequence and request.num_tokens > num_tokens:
            num_tokens = request.num_tokens
        return self._has_room(self._num_blocks(num_tokens - hit.num_tokens) + hit.num_free_blocks)

    def admit(self, request: VllmRequest, hit: CacheHit, num_new_tokens: int) -> None:
        """Give a waiting request its hit, and slots for `num_new_tokens`."""
        self._take_hit(request, hit, hit.num_tokens)
        self.allocate_slots(request, num_new_tokens)

    def can_load(self, request: VllmRequest, hit: CacheHit, load: KVLoad, prefilling: Iterable[VllmRequest]) -> bool:
        """What it loads must leave room for the prefills that are under way."""
        reserved = sum(map(self._num_blocks_to_finish, prefilling)) + self._num_blocks(self._num_draft_slots)
        whole = self._num_blocks(request.num_tokens - hit.num_tokens) * self._reserves_full_sequence
        return self._has_room(max(whole, self._num_blocks(load.num_tokens) + reserved) + hit.num_free_blocks)

    def start_load(self, request: VllmRequest, hit: CacheHit, load: KVLoad) -> None:
        """Give a waiting request its hit, and slots for what the connector adds to it."""
        self._take_hit(request, hit, hit.num_tokens + load.num_tokens)
        assert request.block_table is not None
        request.kv_loaded_ps = self._start_load(request, load)
        self._grow(request, request.block_table, request.num_computed_tokens)

    def finish_load(self, request: VllmRequest) -> None:
        request.kv_loaded_ps = 0
        self._cache(request, min(request.num_computed_tokens, request.num_tokens - self._hash_lookahead))
        request.num_computed_tokens = min(request.num_computed_tokens, request.num_tokens - 1)

    def can_resume(self, request: VllmRequest, num_new_tokens: int) -> bool:
        """After its load, it is judged as any waiting request is."""
        assert request.block_table is not None
        whole = request.num_tokens * self._reserves_full_sequence
        num_tokens = max(self._num_slots(request.num_computed_tokens + num_new_tokens), whole)
        return self._has_room(self._num_blocks(num_tokens) - request.block_table.num_blocks)

    def allocate_slots(self, request: VllmRequest, num_new_tokens: int) -> bool:
        """Give a running request slots for that many more tokens, evicting as needed. False if they do not fit.

        Blocks are hashed when they are scheduled, so a request that is admitted later in the same step hits them.
        """
        table, num_tokens = request.block_table, request.num_computed_tokens + num_new_tokens
        assert table is not None
        num_slots = self._num_slots(num_tokens) if self._lookahead else num_tokens
        if num_slots > table.num_blocks * self.block_size and not self._grow(request, table, num_slots):
            return False
        request.num_hashed_tokens = request.num_tokens - self._hash_lookahead
        if request.is_prefilling or request.has_reusable_output:
            self._cache(request, min(num_tokens, request.num_hashed_tokens))
        return True

    def allocate_decodes(self, requests: list[VllmRequest]) -> bool:
        """`allocate_slots` for one token of each. False, with nothing changed, unless all are sure to fit."""
        if self.block_pool.num_free_blocks < len(requests):
            return False
        for request in requests:
            if request.has_reusable_output or not request.num_computed_tokens % self.block_size:
                self.allocate_slots(request, 1)
            else:
                request.num_hashed_tokens = request.num_tokens
        return True

    def cache_blocks(self, request: VllmRequest) -> None:
        """A step has ended, so all of the request's tokens but the newest have KV."""
        request.num_hashed_tokens = request.num_tokens - 1
        if request.has_reusable_output or (self._hash_lookahead and request.awaits_first_token):
            self._cache(request, request.num_hashed_tokens)

    def num_tokens_before_event(self, request: VllmRequest, num_step_tokens: int) -> int | None:
        """How many it can gain in a leap before the order of its allocations matters. None if it never does."""
        return None

    def free(self, request: VllmRequest) -> None:
        assert request.block_table is not None
        if not request.is_prefilling or request.finished:
            self._cache(request, request.num_tokens - 1 if request.finished else request.num_hashed_tokens)
        self._free_blocks(request, request.block_table)
        request.block_table = None

    def note_arrival(self, request: VllmRequest) -> None:
        if node := _last_output(request.path):
            self._output_users.add(node, node.end)

    def note_finish(self, request: VllmRequest) -> None:
        if node := _last_output(request.path):
            self._output_users.remove(node, node.end)

    def num_decode_steps_that_fit(self, requests: list[VllmRequest], wanted: int) -> int:
        # Decoding only uses up free blocks, so a waiting request that does not fit now will not fit later. The
        # exception is one whose prompt contains an output that is being decoded: its hit grows with each block.
        for request in requests if self._output_users else ():
            if request.has_reusable_output and self._output_users.is_shared(request.path[-1]):
                return 0
        pool = self.block_pool
        free_blocks = pool.num_empty_in_front if self._evictions_end_leaps else pool.num_free_blocks
        return self._num_steps_within(free_blocks, requests, wanted)

    def num_decode_steps_that_keep_hits(self, requests: list[VllmRequest], wanted: int, usage_threshold: float) -> int:
        """How many of `wanted` steps stay below that usage, or, if it is reached already, evict nothing."""
        pool = self.block_pool
        below_threshold = pool.num_free_blocks - int((1 - usage_threshold) * pool.num_blocks) - 2  # 2 for rounding
        free_blocks = max(below_threshold, 0) if self.usage < usage_threshold else pool.num_empty_in_front
        return self._num_steps_within(free_blocks, requests, wanted)

    def allocate_decode_steps(self, requests: list[VllmRequest], steps: int) -> None:
        for request in requests:
            if request.has_reusable_output or steps > -request.num_computed_tokens % self.block_size:
                self.allocate_slots(request, steps)
            request.num_hashed_tokens = request.num_tokens
            request.num_computed_tokens += steps

    def num_cached_tokens(self, path: Path, num_tokens: int) -> int:
        return self.num_prefix_tokens(path, 0, num_tokens)

    def num_prefix_tokens(self, path: Path, start: int, end: int, *, frozen: bool = False) -> int:
        """As policies see it. They ask about a prefix, whose last block has a key for each token that may follow."""
        cached = self.block_pool.num_cached_tokens(path, start, end, frozen=frozen)
        return end if self._hash_lookahead and cached + self.block_size == end else cached

    def next_victims(self, num_tokens: int) -> list[Node] | None:
        return self.block_pool.next_victims(self._num_blocks(num_tokens))

    def memory(self) -> Memory:
        return self.block_pool.memory()

    def check_integrity(self) -> None:
        self.block_pool.check_integrity([table for request in self._holders for table in self._block_tables(request)])

    def _block_tables(self, request: VllmRequest) -> list[BlockTable]:
        table = request.block_table
        assert table is not None, "a request holds KV and has no block table"
        fewest, most = self._slot_range(request)
        assert self._num_blocks(fewest) <= table.num_blocks <= self._num_blocks(most), "a request has the wrong slots"
        return [table]

    def _slot_range(self, request: VllmRequest) -> tuple[int, int]:
        """Rejected drafts leave slots behind, and so does a loaded last token."""
        spare = 2 * self._num_draft_slots + (self.connector is not None)
        return request.num_computed_tokens, request.num_computed_tokens + spare

    def _take_hit(self, request: VllmRequest, hit: CacheHit, num_computed_tokens: int) -> None:
        self._holders[request] = None
        request.block_table = self.block_pool.touch(request.path, hit, to_s(self._now_ps()))
        request.num_computed_tokens, request.is_prefilling, request.kv_loaded_ps = num_computed_tokens, True, 0

    def _has_room(self, num_blocks: int) -> bool:
        return num_blocks + self.watermark_blocks * self.is_running() <= self.block_pool.num_free_blocks

    def _num_slots(self, num_tokens: int) -> int:
        return min(num_tokens + self._lookahead, self._max_model_len)

    def _num_blocks_to_finish(self, request: VllmRequest) -> int:
        assert request.block_table is not None
        return max(self._num_blocks(request.num_tokens + self._num_draft_slots) - request.block_table.num_blocks, 0)

    def _free_blocks(self, request: VllmRequest, table: BlockTable) -> None:
        self.block_pool.free_blocks(table, self._release(request))

    def _num_blocks(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _grow(self, request: VllmRequest, table: BlockTable, num_tokens: int) -> bool:
        num_new_blocks = -(-num_tokens // self.block_size) - table.num_blocks
        if num_new_blocks > self.block_pool.num_free_blocks:
            return False
        self.allocating_for = (request,)
        self.block_pool.get_new_blocks(table, num_new_blocks)
        return True

    def _cache(self, request: VllmRequest, num_tokens: int) -> None:
        if self._enable_caching and request.block_table:
            self.block_pool.cache_full_blocks(request.block_table, num_tokens)


def _last_output(path: Path) -> Node | None:
    """Its deepest node that is a reusable output, or that may follow one on its line."""
    for node in reversed(path):
        if node.is_reusable_output or node.line is not None:
            return node
    return None
