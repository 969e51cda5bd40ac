"""SGLang's pool of states for a model with Mamba or linear-attention layers. KV enters the tree only up to a state.

Under `no_buffer` a request has only its working state, which can be saved where a chunk or the request ends. Under
`extra_buffer` the kernels also copy it aside at certain positions, and the latest of these copies is what is saved.
"""

from collections.abc import Callable
from math import lcm

from kvsim.cache.radix import RadixNode
from kvsim.cache.second_pool import StatePool
from kvsim.engines.sglang.config import SglangMambaConfig
from kvsim.engines.sglang.hybrid_manager import HybridKVCacheManager
from kvsim.engines.sglang.request import SglangRequest
from kvsim.policies._evictor import Evictor
from kvsim.tiers.connector import KVConnector


class MambaKVCacheManager(HybridKVCacheManager):
    config: SglangMambaConfig

    def __init__(
        self,
        config: SglangMambaConfig,
        now_ps: Callable[[], int],
        connector: KVConnector | None,
        evictor: Evictor | None,
    ) -> None:
        super().__init__(config, now_ps, connector, evictor)
        classic = not config.rules.has_unified_tree
        self.second_pool = self._states = StatePool(self.tree_cache, config.max_mamba_cache_size, classic=classic)
        self._grid = lcm(config.mamba_chunk_size, config.page_size)
        self._decode_grid = lcm(self._grid, config.mamba_track_interval)

    def get_computed_blocks(self, request: SglangRequest) -> RadixNode:
        """A hit's state is copied at once, so the lookup may evict one, even if the request is then refused."""
        hit = super().get_computed_blocks(request)
        request.num_branch_tokens -= request.num_branch_tokens % self._grid
        if hit.end and not self._states.free_size:
            self.lock(request, hit)
            self._evict_states([request], 1)
            self.unlock(request, hit)
        return hit

    def admit(self, request: SglangRequest, locked: RadixNode) -> None:
        super().admit(request, locked)
        request.num_tracked_tokens, request.untracked = 0, ()
        request.num_states = 1 if locked.end else 0
        self._states.free_size -= request.num_states

    def branch_cut(self, request: SglangRequest, start: int, chunk_limit: int) -> int | None:
        if not (self.config.extra_buffer and self.config.rules.cuts_chunk_at_state_branch):
            return None
        end, branch, grid = request.num_tokens, request.num_branch_tokens, self._grid
        is_last_to_track = end - start - chunk_limit < grid
        return (
            branch - start
            if is_last_to_track and start < branch <= end - grid and not (branch - start) % grid
            else None
        )

    def allocate_slots(self, requests: list[SglangRequest]) -> int:
        config = self.config
        needed = sum([config.states_per_request - request.num_states for request in requests])
        self._evict_states(requests, needed)
        self._states.free_size -= needed
        for request in requests:
            request.num_states = config.states_per_request
            if config.extra_buffer:
                self._track_chunk(request)
        return super().allocate_slots(requests)

    def note_mixed_decodes(self, requests: list[SglangRequest]) -> None:
        for request in requests:
            if not request.num_computed_tokens % self._decode_grid:
                request.untracked += (request.num_computed_tokens,)

    def cache_request(self, request: SglangRequest, num_tokens: int, *, finished: bool = False) -> None:
        config, pool, locked = self.config, self._states, request.last_node
        assert locked is not None
        if config.extra_buffer:
            num_tokens = self._last_tracked(request) if finished else request.num_tracked_tokens
        if not num_tokens or not (finished or config.saves_every_chunk or num_tokens == request.num_branch_tokens):
            return
        if finished:  # it hands over a state of its own
            request.num_states -= 1
            pool.free_size += 1
        else:
            self._evict_states([request], 1)
        request.num_tracked_tokens = 0
        tip = self._insert(request, num_tokens)
        if tip in pool.stamps:
            pool.refresh(tip)
        else:
            pool.add(tip)
            if config.mamba_max_states_per_path:
                pool.thin_path(tip, config.mamba_max_states_per_path)
        self._move_second_lock(request, locked, tip)
        self._save_checkpoint(request, tip.end)

    def _track_chunk(self, request: SglangRequest) -> None:
        """A chunk copies one state aside: at the branch point, or else at its last multiple of the kernel's chunk."""
        start, end, branch, grid = request.extend_start, request.extend_end, request.num_branch_tokens, self._grid
        if end - start < grid:
            return
        may_branch = request.num_tokens - end >= grid or not self.config.rules.cuts_chunk_at_state_branch
        at_branch = may_branch and start < branch <= end and not (branch - start) % grid
        request.num_tracked_tokens = branch if at_branch else end - (end - start) % grid

    def _last_tracked(self, request: SglangRequest) -> int:
        """Where a finished request's latest copy stands."""
        position = (request.num_tokens - 1) // self._decode_grid * self._decode_grid
        while position in request.untracked:
            position -= self._decode_grid
        if position > request.extend_end:
            return position
        assert request.last_node is not None
        return request.num_tracked_tokens or request.last_node.end * self.config.rules.refreshes_state_at_finish

    def _evict_states(self, requests: list[SglangRequest], num_states: int) -> None:
        self.allocating_for = requests
        self._states.evict_until(num_states)

    def _second_private_size(self, request: SglangRequest) -> int:
        return request.num_states
