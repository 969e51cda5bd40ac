"""What a request holds in the groups of one kind: when its blocks can go, which are hashed, and what a hit needs.

    window of 3 blocks:   . . . . [5][6][7][8]      a hit at 8 needs blocks 5 to 7, and they are a checkpoint
    chunk of 4 blocks:    . . . . [4][5][6]         a hit at 6 needs blocks 4 and 5

Block numbers count from the start of the sequence. Counts of blocks are summed over the groups.
"""

import math
from typing import Final

from kvsim.cache.forest import Path
from kvsim.cache.group_cache import GroupCache, HitParts
from kvsim.cache.hybrid_pool import HybridBlockPool
from kvsim.engines.vllm.hybrid_config import VllmHybridConfig
from kvsim.engines.vllm.kv_cache_groups import KVCacheGroups
from kvsim.engines.vllm.request import GroupBlocks, VllmRequest

NEVER: Final = 2**60


class SingleTypeManager:
    """Layers that keep the whole context. Subclasses keep less."""

    release_period = NEVER
    most_released = 0
    """While a request decodes, each group releases at most that many blocks every so many tokens."""
    looks_ahead = True
    """It has slots for the draft's KV."""

    def __init__(self, groups: KVCacheGroups, config: VllmHybridConfig, pool: HybridBlockPool) -> None:
        self.block_size, self.count, self.window = groups.block_size, groups.count, groups.window
        self.caches = [
            GroupCache(groups.block_size, config.drafting.num_hash_lookahead_tokens) for _ in range(groups.count)
        ]
        self.hashes_every_block = True
        self.hashes_outputs = config.enable_prefix_caching
        self.most_growth = NEVER
        """The most blocks that decoding can add to a request in one group."""
        self._config, self._pool = config, pool
        self._step = max(config.block_tokens // groups.block_size, 1)
        self._admission_cap = NEVER

    def num_skipped_blocks(self, num_tokens: int) -> int:
        """The blocks that the token after `num_tokens` does not need."""
        return 0

    def tokens_that_skip(self, block: int) -> int:
        """The fewest tokens after which that block is not needed."""
        return NEVER

    def find_longest_cache_hit(self, cache: GroupCache, path: Path, max_tokens: int, *, frozen: bool) -> int:
        """In tokens, in one of the groups."""
        size, shortest = self.block_size, self._hit_without_blocks(max_tokens)
        for first, stop in cache.stretches(path, max_tokens // size, frozen=frozen):
            stop -= stop % self._step
            if stop <= shortest:
                break
            if self.num_skipped_blocks(stop * size) >= first:
                return stop * size
        return shortest * size

    def hit_parts(self, path: Path, num_hit_tokens: int, num_computed_tokens: int) -> list[HitParts]:
        """`num_computed_tokens` also counts those that a connector loads."""
        first, stop = self.num_skipped_blocks(num_computed_tokens), num_hit_tokens // self.block_size
        return [cache.find(path, first, stop) if first < stop else [] for cache in self.caches]

    def is_hit_ready(self, parts: list[HitParts]) -> bool:
        return True

    def num_blocks_to_admit(self, request: VllmRequest, start: int, end: int, *, capped: bool) -> int:
        """The new blocks for tokens `start..end`, after a hit of `start`."""
        required = -(-end // self.block_size)
        if capped and required > self._admission_cap:
            required = self._admission_cap
        return self.count * max(required - start // self.block_size, 0)

    def fewest_blocks_to_admit(self, request: VllmRequest, num_hit_tokens: int) -> int:
        """For its whole sequence, with that hit or a shorter one."""
        return self.num_blocks_to_admit(request, num_hit_tokens, request.num_tokens, capped=True)

    def admit(self, parts: list[HitParts], num_hit_tokens: int, num_computed_tokens: int) -> GroupBlocks:
        first = self.num_skipped_blocks(num_computed_tokens)
        blocks = GroupBlocks(first, max(first, num_hit_tokens // self.block_size), list(map(self._pool.hold, parts)))
        blocks.release_at = self.tokens_that_skip(first)
        return blocks

    def num_new_blocks(self, request: VllmRequest, blocks: GroupBlocks, start: int, end: int) -> int:
        """For tokens `start..end`, which go beyond its blocks."""
        return self.count * (-(-end // self.block_size) - blocks.stop)

    def allocate_new_blocks(self, request: VllmRequest, blocks: GroupBlocks, start: int, end: int) -> None:
        """The pool has given `num_new_blocks`."""
        blocks.stop = -(-end // self.block_size)

    def remove_skipped_blocks(self, request: VllmRequest, blocks: GroupBlocks, num_processed_tokens: int) -> None:
        first, skipped = blocks.first, self.num_skipped_blocks(num_processed_tokens)
        stop = skipped
        if blocks.stop < skipped:  # a leap has gone past all that it held
            stop, blocks.stop = blocks.stop, skipped
        if blocks.held[0]:
            self._release(blocks, first, stop)
        else:
            self._pool.free_unhashed((stop - first) * self.count)
        blocks.first, blocks.release_at = skipped, self.tokens_that_skip(skipped)

    def release_checkpoint_block(self, blocks: GroupBlocks) -> None:
        """The window moves past its first hashed block."""
        block = blocks.held[0][0][1]
        if block > blocks.first:
            self._pool.free_unhashed((block - blocks.first) * self.count)
        self._pool.release_first_blocks(blocks.held)
        blocks.first = block + 1

    def cache_blocks(self, request: VllmRequest, blocks: GroupBlocks, num_tokens: int) -> None:
        start = blocks.num_cached if blocks.num_cached > blocks.first else blocks.first
        blocks.num_cached = num_tokens // self.block_size
        for first, stop in self._retained(request, start, blocks.num_cached):
            for cache, held in zip(self.caches, blocks.held, strict=True):
                cache.insert(request.path, first, stop, held)

    def free(self, request: VllmRequest, blocks: GroupBlocks, num_processed_tokens: int) -> None:
        self._release(blocks, blocks.first, blocks.stop)

    def num_held(self, blocks: GroupBlocks) -> int:
        """In one group."""
        return blocks.stop - blocks.first

    def _hit_without_blocks(self, max_tokens: int) -> int:
        return 0

    def _retained(self, request: VllmRequest, start: int, stop: int) -> list[tuple[int, int]]:
        """The stretches within `start..stop` that are hashed."""
        return [(start, stop)] if start < stop else []

    def _release(self, blocks: GroupBlocks, first: int, stop: int) -> None:
        pool, count = self._pool, stop - first
        if not blocks.held[0] or blocks.held[0][0][1] >= stop:
            pool.free_unhashed(count * self.count)
            return
        for held in blocks.held:
            tail = stop - held[-1][2] if stop > held[-1][2] else 0
            if tail:  # where empty blocks join the back of the queue, the order matters
                pool.free_unhashed(tail)
            if others := count - tail - pool.release(held, first, stop):
                pool.free_unhashed(others)


class CheckpointManager(SingleTypeManager):
    """It hashes only the blocks that a hit at a checkpoint needs."""

    def __init__(self, groups: KVCacheGroups, config: VllmHybridConfig, pool: HybridBlockPool) -> None:
        super().__init__(groups, config, pool)
        interval = config.prefix_cache_retention_interval
        self._period = self._step if interval is None else interval // self.block_size
        self.hashes_every_block = self._period > 0 and not self.num_skipped_blocks(self._period * self.block_size)
        self.hashes_outputs = config.enable_prefix_caching and self._period > 0

    def _retained(self, request: VllmRequest, start: int, stop: int) -> list[tuple[int, int]]:
        if self.hashes_every_block:
            return super()._retained(request, start, stop)
        size, ends, stretches = self.block_size, request.checkpoints, []
        if period := self._period * size:
            ends = sorted([*ends, *range(start * size // period * period + period, stop * size + period, period)])
        for end in ends:
            if end > start * size:
                first = self.num_skipped_blocks(end)
                if first >= stop:
                    break
                first, start = first if first > start else start, end // size
                if first < stop:
                    stretches.append((first, start if start < stop else stop))
        return stretches


class SlidingWindowManager(CheckpointManager):
    most_released = 1

    def __init__(self, groups: KVCacheGroups, config: VllmHybridConfig, pool: HybridBlockPool) -> None:
        super().__init__(groups, config, pool)
        self.release_period = self.block_size
        if not self.hashes_outputs:
            self.most_growth = (
                math.ceil((self.window + 1 + 4 * config.drafting.num_speculative_tokens) / self.block_size) + 1
            )
        if config.rules.releases_after_step:
            self._admission_cap = config.max_blocks(groups, config.max_model_len)

    def num_skipped_blocks(self, num_tokens: int) -> int:
        return (num_tokens - self.window + 1) // self.block_size if num_tokens >= self.window else 0

    def tokens_that_skip(self, block: int) -> int:
        return (block + 1) * self.block_size + self.window - 1


class ChunkedLocalAttentionManager(SingleTypeManager):
    def __init__(self, groups: KVCacheGroups, config: VllmHybridConfig, pool: HybridBlockPool) -> None:
        super().__init__(groups, config, pool)
        self.release_period, self.most_released = self.window, math.ceil(self.window / self.block_size)
        if config.rules.releases_after_step:
            self._admission_cap = config.max_blocks(groups, config.max_model_len)

    def num_skipped_blocks(self, num_tokens: int) -> int:
        return num_tokens // self.window * self.window // self.block_size

    def tokens_that_skip(self, block: int) -> int:
        return -(-(block + 1) * self.block_size // self.window) * self.window

    def _hit_without_blocks(self, max_tokens: int) -> int:
        """At the start of a chunk, nothing is needed."""
        return self.num_skipped_blocks(max_tokens)
