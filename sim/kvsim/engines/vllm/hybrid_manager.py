"""vLLM's KVCacheManager for several groups. They share one pool, and a hit is the longest that all of them accept."""

from collections.abc import Callable, Iterable, Mapping
from itertools import cycle
from typing import ClassVar

from kvsim.cache.block_pool import BlockPool, BlockTable, CacheHit
from kvsim.cache.forest import Path
from kvsim.cache.group_cache import HitParts
from kvsim.cache.hybrid_pool import HybridBlockPool
from kvsim.cache.memory import Memory
from kvsim.cache.policy_pool import HybridPolicyBlockPool, PolicyBlockPool
from kvsim.engines.vllm.hybrid_config import VllmHybridConfig
from kvsim.engines.vllm.kv_cache_groups import KVCacheGroups
from kvsim.engines.vllm.kv_cache_manager import VllmKVCacheManager
from kvsim.engines.vllm.mamba_manager import MambaManager
from kvsim.engines.vllm.request import VllmRequest
from kvsim.engines.vllm.single_type_manager import (
    NEVER,
    ChunkedLocalAttentionManager,
    SingleTypeManager,
    SlidingWindowManager,
)
from kvsim.policies._evictor import Evictor
from kvsim.tiers.connector import KVConnector, KVLoad

_MANAGERS: dict[str, type[SingleTypeManager]] = {
    "full": SingleTypeManager,
    "sliding_window": SlidingWindowManager,
    "chunked_local": ChunkedLocalAttentionManager,
    "mamba": MambaManager,
}


class HybridHit(CacheHit):
    group_parts: list[list[HitParts]]


class HybridKVCacheManager(VllmKVCacheManager):
    """The first group of full attention is kept as a dense model's is. `managers` has the others."""

    pool_types: ClassVar[tuple[type[BlockPool], type[PolicyBlockPool]]] = HybridBlockPool, HybridPolicyBlockPool

    def __init__(
        self,
        config: VllmHybridConfig,
        now_ps: Callable[[], int],
        connector: KVConnector | None,
        evictor: Evictor | None,
    ) -> None:
        super().__init__(config, now_ps, connector, evictor)
        self.config, pool = config, self.block_pool
        assert isinstance(pool, HybridBlockPool)
        self.managers: list[SingleTypeManager] = []
        self._full_place: int | None = None  # how many of the others release their blocks before it
        drafts = config.drafting.num_speculative_tokens
        for groups in config.kv_cache_groups:
            if groups.kind == "mamba" and not config.enable_prefix_caching:  # a block for each state, at any length
                groups = KVCacheGroups("full", config.max_model_len + 1, count=groups.count * (1 + drafts))
            elif groups.kind == "full" and self._full_place is None:
                self._full_place = len(self.managers)
                groups = KVCacheGroups("full", groups.block_size, count=groups.count - 1)
            if groups.count:
                self.managers.append(_MANAGERS[groups.kind](groups, config, pool))
        if self._full_place is None:  # policies see only full-attention KV, so there is nothing to pin or decline
            self.pool_store = None
        self._caches = [(manager, cache) for manager in self.managers for cache in manager.caches]
        pool.add_groups([cache for _, cache in self._caches])
        self._alignment = config.block_tokens
        self._hashes_outputs = any(manager.hashes_outputs for manager in self.managers)
        self._states = next((manager for manager in self.managers if isinstance(manager, MambaManager)), None)
        self._offers_checkpoints = connector is not None and not config.hits_anywhere
        self._in_flight: Mapping[VllmRequest, int] = {}
        self._counts_in_flight = config.overlap and config.rules.releases_after_step
        self._refused: tuple[VllmRequest, HybridHit, int] | None = None  # in this pass, and by how many blocks

    def num_matched_tokens(self, path: Path, num_tokens: int, *, frozen: bool = False) -> int:
        num_tokens -= num_tokens % self._alignment
        if not self._enable_caching:
            return 0
        if self._full_place is None:
            return num_tokens
        matched = self.block_pool.num_cached_tokens(path, 0, num_tokens, frozen=frozen)
        return matched - matched % self._alignment

    def num_usable_tokens(self, path: Path, num_matched_tokens: int, *, frozen: bool = False) -> int:
        """The longest hit within that match of full attention."""
        hit, num_agreeing = num_matched_tokens - num_matched_tokens % self._alignment, 0
        for manager, cache in cycle(self._caches):
            if not hit or num_agreeing == len(self._caches):
                break
            longest = manager.find_longest_cache_hit(cache, path, hit, frozen=frozen)
            hit, num_agreeing = longest, num_agreeing + 1 if longest == hit else 1
        return hit

    def num_cached_tokens(self, path: Path, num_tokens: int) -> int:
        return self.num_usable_tokens(path, self.num_matched_tokens(path, num_tokens))

    def get_computed_blocks(self, request: VllmRequest) -> HybridHit:
        path, reads_cache = request.path, not request.record.request.skips_cache_read
        matched = self.num_matched_tokens(path, request.num_tokens - 1) if reads_cache else 0
        num_tokens = self.num_usable_tokens(path, matched)
        request.junction = matched if matched > num_tokens and self._full_place is not None else 0
        full = self.block_pool.find_longest_cache_hit(path, self._num_blocks(num_tokens))
        hit = HybridHit(full.parts, num_tokens, full.num_free_blocks)
        hit.group_parts = [manager.hit_parts(path, num_tokens, num_tokens) for manager in self.managers]
        return hit

    def can_admit(self, request: VllmRequest, hit: CacheHit, num_new_tokens: int) -> bool:
        start = hit.num_tokens
        needed = self._num_blocks_to_admit(request, start, start + num_new_tokens, capped=False)
        if self._reserves_full_sequence:
            needed = max(needed, self._num_blocks_to_admit(request, start, request.num_tokens, capped=True))
        return self._can_take(request, hit, needed)

    def admit(self, request: VllmRequest, hit: CacheHit, num_new_tokens: int) -> None:
        self._take_hit(request, hit, hit.num_tokens)
        self._allocate(request, hit.num_tokens, hit.num_tokens + num_new_tokens, 0)
        request.num_hashed_tokens = request.num_tokens - self._hash_lookahead
        self._cache(request, min(hit.num_tokens + num_new_tokens, request.num_hashed_tokens))

    def can_load(self, request: VllmRequest, hit: CacheHit, load: KVLoad, prefilling: Iterable[VllmRequest]) -> bool:
        assert isinstance(hit, HybridHit)
        start, end = hit.num_tokens, hit.num_tokens + load.num_tokens
        hit.group_parts = [manager.hit_parts(request.path, start, end) for manager in self.managers]
        needed = self.config.blocks_to_load(start, end) + sum(map(self._num_blocks_to_finish, prefilling))
        whole = self._num_blocks_to_admit(request, start, request.num_tokens, capped=True)
        return self._can_take(request, hit, max(needed, whole))

    def start_load(self, request: VllmRequest, hit: CacheHit, load: KVLoad) -> None:
        end = hit.num_tokens + load.num_tokens
        self._take_hit(request, hit, end)
        request.kv_loaded_ps = self._start_load(request, load)
        self._allocate(request, end - 1, end, 0, lookahead=False)

    def can_resume(self, request: VllmRequest, num_new_tokens: int) -> bool:
        start, end = request.num_computed_tokens, request.num_computed_tokens + num_new_tokens
        needed = self._num_new_blocks(request, start, end, self._num_slots(end))
        return self._has_room(needed) and super().can_resume(request, num_new_tokens)

    def allocate_slots(self, request: VllmRequest, num_new_tokens: int) -> bool:
        start = request.num_computed_tokens
        end = start + num_new_tokens
        if end > request.num_slots or start >= request.release_at:
            if self._hashes_outputs and start >= request.release_at and not request.is_prefilling:
                self._cache(request, request.num_tokens - 1)
            processed = start - self._in_flight.get(request, 0) if self._counts_in_flight else start
            if not self._allocate(request, start, end, processed):
                return False
        request.num_hashed_tokens = request.num_tokens - self._hash_lookahead
        if request.is_prefilling or request.has_reusable_output:
            self._cache(request, min(end, request.num_hashed_tokens))
        return True

    def num_tokens_before_event(self, request: VllmRequest, num_step_tokens: int) -> int:
        processed = request.num_computed_tokens - (1 + self._counts_in_flight) * num_step_tokens
        return min(request.num_slots - request.num_computed_tokens, request.release_at - 1 - processed)

    def new_step_starts(self) -> None:
        self._refused = None
        if self._states:
            self._states.new_step_starts()

    def note_scheduled(self, num_scheduled_tokens: Mapping[VllmRequest, int]) -> None:
        """The pass is over."""
        if self.config.overlap:
            self._in_flight = num_scheduled_tokens
        if self._states:
            self._states.release_lent_checkpoints()

    def _free_blocks(self, request: VllmRequest, table: BlockTable) -> None:
        processed = min(request.num_computed_tokens - self._in_flight.get(request, 0), request.num_tokens - 1)
        groups, place = list(zip(self.managers, request.group_blocks, strict=True)), self._full_place or 0
        for manager, blocks in groups[:place]:
            manager.free(request, blocks, processed)
        super()._free_blocks(request, table)
        for manager, blocks in groups[place:]:
            manager.free(request, blocks, processed)

    def memory(self) -> Memory:
        """In the tokens of `kv_tokens`, so a block counts the same in every group."""
        config, size = self.config, self.block_size
        in_use, cached = [t // size * config.kv_tokens // config.num_gpu_blocks for t in self.block_pool.memory()[:2]]
        return Memory(in_use, cached, config.usable_tokens - in_use - cached)

    def _block_tables(self, request: VllmRequest) -> list[BlockTable]:
        tables = super()._block_tables(request)
        for manager, blocks in zip(self.managers, request.group_blocks, strict=True):
            fewest, most = [-(-tokens // manager.block_size) for tokens in self._slot_range(request)]
            assert fewest <= blocks.stop <= most, "a group has the wrong slots"
            for held in blocks.held:
                tables.append(BlockTable(request.path, 0, held, sum(stop - first for _, first, stop in held)))
                tables[-1].num_blocks = manager.num_held(blocks)
        return tables

    def _num_blocks(self, num_tokens: int) -> int:
        """Of the first group of full attention."""
        return 0 if self._full_place is None else -(-num_tokens // self.block_size)

    def _num_blocks_to_admit(self, request: VllmRequest, start: int, end: int, *, capped: bool) -> int:
        """The check of a whole sequence, which is `capped`, leaves the lookahead out."""
        slots = end if capped else self._num_slots(end)
        return self._num_blocks(slots - start) + sum(
            [
                m.num_blocks_to_admit(request, start, slots if m.looks_ahead else end, capped=capped)
                for m in self.managers
            ]
        )

    def _num_blocks_to_finish(self, request: VllmRequest) -> int:
        start = request.num_computed_tokens
        others = sum([m.num_blocks_to_admit(request, start, request.num_tokens, capped=True) for m in self.managers])
        return super()._num_blocks_to_finish(request) + others

    def _can_take(self, request: VllmRequest, hit: CacheHit, num_new_blocks: int) -> bool:
        assert isinstance(hit, HybridHit)
        needed = num_new_blocks + hit.num_free_blocks + self.watermark_blocks * self.is_running()
        for manager, group_parts in zip(self.managers, hit.group_parts, strict=True):
            if not manager.is_hit_ready(group_parts):
                self._refused = request, hit, 0
                return False
            needed += sum([stop - first for parts in group_parts for run, first, stop in parts if not run.ref_cnt])
        if needed > self.block_pool.num_free_blocks:
            self._refused = request, hit, needed - self.block_pool.num_free_blocks
            return False
        return True

    def _take_hit(self, request: VllmRequest, hit: CacheHit, num_computed_tokens: int) -> None:
        assert isinstance(hit, HybridHit)
        super()._take_hit(request, hit, num_computed_tokens)
        assert request.block_table is not None
        request.block_table.num_blocks = request.block_table.num_cached_blocks = self._num_blocks(hit.num_tokens)
        request.group_blocks = [
            manager.admit(parts, hit.num_tokens, num_computed_tokens)
            for manager, parts in zip(self.managers, hit.group_parts, strict=True)
        ]
        request.num_slots, request.release_at = 0, NEVER
        request.num_cacheable_tokens = hit.num_tokens
        request.checkpoints = self._checkpoints(request)

    def _num_new_blocks(self, request: VllmRequest, start: int, end: int, slots: int) -> int:
        assert request.block_table is not None
        num_blocks = max(self._num_blocks(slots) - request.block_table.num_blocks, 0)
        for manager, blocks in zip(self.managers, request.group_blocks):  # noqa: B905
            if (own_end := slots if manager.looks_ahead else end) > blocks.stop * manager.block_size:
                num_blocks += manager.num_new_blocks(request, blocks, start, own_end)
        return num_blocks

    def _checkpoints(self, request: VllmRequest) -> list[int]:
        lengths = {request.junction, request.num_prompt_tokens - 1}
        if self.config.rules.checkpoints_whole_prompt:
            lengths.add(request.num_prompt_tokens)
        return sorted({length - length % self._alignment for length in lengths} - {0})

    def _allocate(
        self, request: VllmRequest, start: int, end: int, num_processed_tokens: int, *, lookahead: bool = True
    ) -> bool:
        """Release what is no longer needed, and then take slots for `start..end`. The release stands if that fails."""
        table, pool = request.block_table, self.block_pool
        assert table is not None
        slots = self._num_slots(end) if self._lookahead and lookahead else end
        groups = list(zip(self.managers, request.group_blocks))  # noqa: B905
        for manager, blocks in groups:
            if num_processed_tokens >= blocks.release_at:
                manager.remove_skipped_blocks(request, blocks, num_processed_tokens)
        num_blocks = self._num_new_blocks(request, start, end, slots)
        if num_blocks > pool.num_free_blocks:
            return False
        if num_blocks:
            self.allocating_for, num_full_blocks = (request,), max(self._num_blocks(slots), table.num_blocks)
            pool.get_new_blocks(table, num_blocks)
            table.num_blocks = num_full_blocks
        num_slots, release_at = (table.num_blocks * self.block_size or NEVER) - self._lookahead, NEVER
        for manager, blocks in groups:
            if (own_end := slots if manager.looks_ahead else end) > blocks.stop * manager.block_size:
                manager.allocate_new_blocks(request, blocks, start, own_end)
            if (own_slots := blocks.stop * manager.block_size - self._lookahead * manager.looks_ahead) < num_slots:
                num_slots = own_slots
            if blocks.release_at < release_at:
                release_at = blocks.release_at
        request.num_slots, request.release_at = num_slots, release_at
        return True

    def _cache(self, request: VllmRequest, num_tokens: int) -> None:
        num_tokens -= num_tokens % self._alignment
        if num_tokens > request.num_cacheable_tokens and self._enable_caching:
            if self._offers_checkpoints and request.is_prefilling:
                self._offer_checkpoints(request, request.num_cacheable_tokens, num_tokens)
            request.num_cacheable_tokens = num_tokens
            if self._full_place is not None:
                super()._cache(request, num_tokens)
            for manager, blocks in zip(self.managers, request.group_blocks, strict=True):
                manager.cache_blocks(request, blocks, num_tokens)

    def _offer_checkpoints(self, request: VllmRequest, start: int, stop: int) -> None:
        """The tiers get those that the chunk `start..stop` reaches."""
        assert self.connector is not None
        ends = [end for end in request.checkpoints if start < end <= stop]
        if period := self.config.checkpoint_period:
            periodic = range(start - start % period + period, stop + 1, period)
            ends += [end for end in periodic if end == stop or not self.config.saves_states]
        for end in sorted(ends):
            self.connector.save_checkpoint(request.path, end, self._now_ps())
