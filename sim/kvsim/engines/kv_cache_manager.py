"""What both engines' KV cache managers offer. A manager is the only code that counts blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Generic

from kvsim.cache.forest import Node, Path
from kvsim.cache.memory import EvictionListener, Memory
from kvsim.clock import to_s
from kvsim.engines.output import R
from kvsim.policies._evictor import Evictor
from kvsim.policies._live_prefix import PoolStore, Release
from kvsim.policies._tokens import Tokens
from kvsim.tiers.connector import KVConnector, KVLoad


class KVCacheManager(ABC, Generic[R]):
    """Each engine's subclass adds `get_computed_blocks` and `allocate_slots`, in the form that its scheduler needs."""

    pool_store: PoolStore | None
    """Its cache, where that is under an eviction policy."""

    def __init__(
        self, block_size: int, now_ps: Callable[[], int], connector: KVConnector | None, evictor: Evictor | None
    ) -> None:
        self.block_size = block_size
        self.connector = connector
        self.eviction_listeners: list[EvictionListener] = []
        self.allocating_for: Sequence[R] = ()
        """During an eviction, the requests that it makes room for."""
        self._holders: dict[R, None] = {}
        self._now_ps = now_ps
        self._remembers_releases = evictor is not None
        # A write-back is timed from the moment of its eviction, so no leap may contain one.
        self._evictions_end_leaps = connector is not None and connector.saves_on_eviction
        if connector is not None and connector.saves_on_eviction:
            self.eviction_listeners.append(lambda node, start, end: connector.save_evicted(node, start, end, now_ps()))

    @property
    def num_holders(self) -> int:
        """How many requests hold KV."""
        return len(self._holders)

    def holds(self, request: R) -> bool:
        return request in self._holders

    @abstractmethod
    def num_cached_tokens(self, path: Path, num_tokens: int) -> int:
        """The longest hit on the GPU within a sequence's first `num_tokens`. It changes nothing, not even recency."""

    def num_matched_tokens(self, path: Path, num_tokens: int) -> int:
        """As `num_cached_tokens`, by full-attention KV alone. For a hybrid model that can be more than the hit."""
        return self.num_cached_tokens(path, num_tokens)

    @abstractmethod
    def free(self, request: R) -> None:
        """Let go of the request's blocks. What was cached stays cached until it is evicted."""

    @abstractmethod
    def num_decode_steps_that_fit(self, requests: list[R], wanted: int) -> int:
        """How many of `wanted` more decode steps of this batch leave the scheduler nothing to decide."""

    @abstractmethod
    def allocate_decode_steps(self, requests: list[R], steps: int) -> None:
        """Allocate, and evict, as that many decode steps would one by one. They must fit."""

    @abstractmethod
    def next_victims(self, num_tokens: int) -> list[Node] | None:
        """The nodes that may be evicted from while that many are allocated, or None if an eviction policy will say."""

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def check_integrity(self) -> None:
        """Count everything afresh, and raise AssertionError if the books are wrong. It is slow, and is for tests."""

    def find_external(self, request: R, num_computed_tokens: int) -> KVLoad | None:
        """What the connector could add to that hit on the GPU. It changes nothing."""
        if self.connector is None or request.record.request.skips_cache_read:
            return None
        return self.connector.match(
            request.record, request.path, num_computed_tokens, request.num_tokens, self._now_ps()
        )

    def _start_load(self, request: R, load: KVLoad) -> int:
        assert self.connector is not None
        return self.connector.start_load(load, request.record, self._now_ps())

    def _release(self, request: R) -> Release | None:
        del self._holders[request]
        if not self._remembers_releases:
            return None
        view, path = request.policy_view, request.path
        return Release(view, Tokens(path, [*view._tokens.ends, path[-1].end]), to_s(self._now_ps()))

    def _num_steps_within(self, free_blocks: int, requests: list[R], wanted: int) -> int:
        """How many of `wanted` steps those blocks last for, when each step adds a token to every request."""
        blocks_each, spare_blocks = free_blocks // len(requests), free_blocks % len(requests)
        if blocks_each * self.block_size >= wanted:
            return wanted
        unused_slots = sorted(-request.num_computed_tokens % self.block_size for request in requests)
        return min(wanted, blocks_each * self.block_size + unused_slots[spare_blocks])
