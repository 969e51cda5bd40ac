"""Mamba and linear attention in vLLM's `align` mode. Block i holds the state after the last token of that block.

A request holds the state that it is working on, and the one before until the step that read it is over.
"""

from kvsim.cache.block_runs import NodeCopy
from kvsim.cache.forest import Node, Path
from kvsim.cache.group_cache import GroupCache, Held, HitParts
from kvsim.cache.hybrid_pool import HybridBlockPool
from kvsim.engines.vllm.hybrid_config import VllmHybridConfig
from kvsim.engines.vllm.kv_cache_groups import KVCacheGroups
from kvsim.engines.vllm.mamba_chunks import internal_checkpoint
from kvsim.engines.vllm.request import GroupBlocks, MambaBlocks, State, VllmRequest
from kvsim.engines.vllm.single_type_manager import NEVER, CheckpointManager
from kvsim.engines.vllm.state_tips import StateTips


class MambaManager(CheckpointManager):
    most_released = 2
    looks_ahead = False

    def __init__(self, groups: KVCacheGroups, config: VllmHybridConfig, pool: HybridBlockPool) -> None:
        super().__init__(groups, config, pool)
        rules = config.rules
        self.release_period = self.block_size
        self._num_speculative_blocks = config.drafting.num_speculative_tokens  # a state after each draft
        self._lends_checkpoint_blocks = rules.lends_checkpoint_blocks
        self._keeps_resume_state = rules.keeps_resume_state and config.prefix_cache_retention_interval == 0
        self._tips = [StateTips(cache, pool) for cache in self.caches] if rules.keeps_resume_state else []
        self._hashed_in_step: set[State] = set()
        self._new_copies: set[tuple[NodeCopy, int]] = set()
        self._lent: dict[VllmRequest, list[Held]] = {}

    def num_skipped_blocks(self, num_tokens: int) -> int:
        return (num_tokens - 1) // self.block_size if num_tokens else 0

    def tokens_that_skip(self, block: int) -> int:
        """The state to resume from changes one token before the release."""
        return (block + 1) * self.block_size + (not self._keeps_resume_state)

    def is_hit_ready(self, parts: list[HitParts]) -> bool:
        """A state is written at the end of the step that makes it, so it cannot be hit within that step."""
        if not self._hashed_in_step or not parts[0]:
            return True
        run, block, _ = parts[0][0]
        if (run.copy.node, block) not in self._hashed_in_step:
            return True
        return self._lends_checkpoint_blocks and not any((part[0][0].copy, block) in self._new_copies for part in parts)

    def num_blocks_to_admit(self, request: VllmRequest, start: int, end: int, *, capped: bool) -> int:
        return self.count * (
            1 + bool(internal_checkpoint(self._config, request, start, end)) + self._num_speculative_blocks
        )

    def fewest_blocks_to_admit(self, request: VllmRequest, num_hit_tokens: int) -> int:
        return self.count

    def admit(self, parts: list[HitParts], num_hit_tokens: int, num_computed_tokens: int) -> GroupBlocks:
        first = self.num_skipped_blocks(num_computed_tokens)
        blocks = MambaBlocks(first, first + bool(parts[0]), list(map(self._pool.hold, parts)))
        blocks.release_at = self.tokens_that_skip(first)
        if parts[0]:
            blocks.states, blocks.hit = [first], (parts[0][0][0].copy.node, first)
        return blocks

    def num_new_blocks(self, request: VllmRequest, blocks: GroupBlocks, start: int, end: int) -> int:
        assert isinstance(blocks, MambaBlocks)
        return self.num_blocks_to_admit(request, start, end, capped=False) - self.count * blocks.num_speculative

    def allocate_new_blocks(self, request: VllmRequest, blocks: GroupBlocks, start: int, end: int) -> None:
        assert isinstance(blocks, MambaBlocks)
        blocks.stop, blocks.num_speculative = -(-end // self.block_size), self._num_speculative_blocks
        if checkpoint := internal_checkpoint(self._config, request, start, end):
            block = checkpoint // self.block_size - 1
            if self._lends_checkpoint_blocks:
                self._lent[request] = [[] for _ in self.caches]
                self._hash(request.path, blocks, block, self._lent[request])
            else:
                blocks.states.append(block)
        blocks.states.append(blocks.stop - 1)

    def remove_skipped_blocks(self, request: VllmRequest, blocks: GroupBlocks, num_processed_tokens: int) -> None:
        assert isinstance(blocks, MambaBlocks)
        if (resume := self._resume_state(request, blocks, num_processed_tokens)) is not None:
            blocks.resume = resume
        blocks.first = self.num_skipped_blocks(num_processed_tokens)
        blocks.release_at = self.tokens_that_skip(blocks.first)
        if gone := [block for block in blocks.states if block < blocks.first and block != blocks.resume]:
            blocks.states = [block for block in blocks.states if block not in gone]
            for held in blocks.held:
                self._release_states(held, gone)

    def cache_blocks(self, request: VllmRequest, blocks: GroupBlocks, num_tokens: int) -> None:
        assert isinstance(blocks, MambaBlocks)
        start, blocks.num_cached = blocks.num_cached, num_tokens // self.block_size
        for block in blocks.states:
            if start <= block < blocks.num_cached and self._retained(request, block, block + 1):
                self._hash(request.path, blocks, block, blocks.held)

    def free(self, request: VllmRequest, blocks: GroupBlocks, num_processed_tokens: int) -> None:
        assert isinstance(blocks, MambaBlocks)
        resume = self._resume_state(request, blocks, num_processed_tokens)
        if resume is not None and not any(first <= resume < stop for _, first, stop in blocks.held[0]):
            self._hash(request.path, blocks, resume, blocks.held)
        junction = _state_at(request.path, request.junction, self.block_size, self._pool.lookahead)
        lent = self._lent.pop(request, None)
        for group, (cache, held) in enumerate(zip(self.caches, blocks.held, strict=True)):
            if self._tips and request.finished:
                self._tips[group].note_finish(blocks.hit, blocks.tip, junction)
            if lent:
                self._forget(cache, lent[group])
            if blocks.num_speculative:
                self._pool.free_unhashed(blocks.num_speculative)
            self._release_states(held, blocks.states)

    def new_step_starts(self) -> None:
        if self._hashed_in_step:
            self._hashed_in_step.clear()
            self._new_copies.clear()

    def release_lent_checkpoints(self) -> None:
        """vLLM lets go of them at the end of the pass, since the step runs before anything can overwrite them."""
        if self._lent:
            for group in range(self.count):
                for lent in self._lent.values():
                    self._pool.release(lent[group], 0, NEVER)
            self._lent.clear()

    def num_held(self, blocks: GroupBlocks) -> int:
        assert isinstance(blocks, MambaBlocks)
        return len(blocks.states) + blocks.num_speculative

    def _resume_state(self, request: VllmRequest, blocks: MambaBlocks, num_processed_tokens: int) -> int | None:
        """The last state within the output. It is hashed when the request ends, for the next turn to hit."""
        block = num_processed_tokens // self.block_size - 1
        is_kept = self._keeps_resume_state and block >= request.num_prompt_tokens // self.block_size
        return block if is_kept and block in blocks.states else None

    def _hash(self, path: Path, blocks: MambaBlocks, block: int, helds: list[Held]) -> None:
        for cache, held in zip(self.caches, helds, strict=True):
            cache.insert(path, block, block + 1, held)
            self._new_copies.add((held[-1][0], block))
        state = (helds[0][-1][0].node, block)
        self._hashed_in_step.add(state)
        if blocks.tip is None or block > blocks.tip[1]:
            blocks.tip = state

    def _release_states(self, held: Held, states: list[int]) -> None:
        for block in reversed(states):
            if not (held and self._pool.release(held, block, block + 1)):
                self._pool.free_unhashed(1)

    def _forget(self, cache: GroupCache, held: Held) -> None:
        """The request was preempted before the step that would have written its checkpoint."""
        (run,) = held[0][0].runs
        self._pool.release(held, 0, NEVER)
        cache.shorten(run, run.first)
        self._pool.num_empty_in_front += 1


def _state_at(path: Path, num_tokens: int, block_size: int, lookahead: int) -> State | None:
    node: Node | None = next((n for n in path if n.end >= num_tokens + lookahead), None) if num_tokens else None
    return None if node is None else (node, num_tokens // block_size - 1)
