"""vLLM's block pool with its victims chosen by an eviction policy. Empty blocks still go first."""

from collections.abc import Hashable, Sequence
from itertools import count, groupby

from kvsim.cache.block_pool import BlockPool, BlockTable, CacheHit
from kvsim.cache.block_runs import BlockRun, oldest_copy
from kvsim.cache.forest import Node, Path
from kvsim.cache.hybrid_pool import HybridBlockPool
from kvsim.cache.memory import EvictionListener
from kvsim.policies import Prefix
from kvsim.policies._evictor import Evictor
from kvsim.policies._live_prefix import Description, Release


class _RunChain:
    """What a policy sees as one prefix: free runs, deepest first, that were released together and have one history.

    The runs are joined because the forest cuts them at places that no real engine knows of.
    """

    __slots__ = ("head", "release", "runs", "stamp")

    def __init__(self, runs: list[BlockRun], release: Release, stamp: int) -> None:
        self.runs = runs
        self.release = release
        self.stamp = stamp
        self.head: tuple[int, int, float, Hashable, Hashable] | None = None  # the facts that no eviction changes


class PolicyBlockPool(HybridBlockPool):
    """For a dense model, which has no further groups."""

    def __init__(self, num_blocks: int, block_size: int, listeners: list[EvictionListener], evictor: Evictor) -> None:
        super().__init__(num_blocks, block_size, listeners, frees_unhashed_to_back=False)
        self._evictor = evictor
        self._chain_of: dict[BlockRun, _RunChain] = {}
        self._stamps = count()
        self._victim_runs: list[BlockRun] = []

    def describe(self, chain: _RunChain) -> Description | None:
        if not chain.runs:
            return None
        if chain.head is None:
            top = chain.runs[-1]
            node = above = top.copy.node
            while top.first and above.start >= top.first * self.block_size + self.lookahead:
                above = above.parent  # type: ignore[assignment]
            starts_at: Hashable = (above, top.first) if top.first else None
            chain.head = top.first * self.block_size, top.hits, top.copy.created_s, (node, top.first), starts_at
        start, hits, created_s, key, starts_at = chain.head
        deep = chain.runs[0]
        depth, ends_at = deep.stop * self.block_size, (deep.copy.node, deep.stop)
        return start, depth, hits, created_s, chain.release, chain.stamp, key, starts_at, ends_at

    def levels_in_use(self, prefix: Prefix) -> int:
        return int(prefix.start > 0)

    def next_victims(self, num_blocks: int) -> list[Node] | None:
        return [] if num_blocks <= self.num_empty_in_front else None

    def settle(self) -> None:
        """Every change is noted as it happens."""

    def decline(self, chain: _RunChain) -> None:
        self._victim_runs = chain.runs
        while chain.runs:
            self._empty_tail(chain.runs[0])

    def _empty_tail(self, run: BlockRun) -> None:
        self.num_empty_in_front += self._evict_victim(run, run.stop - run.first)

    def touch(self, path: Path, hit: CacheHit, now_s: float) -> BlockTable:
        if not hit.num_free_blocks:
            return super().touch(path, hit, now_s)
        chains = {self._chain_of[run]: None for run, _, _ in hit.parts if not run.ref_cnt}
        table = super().touch(path, hit, now_s)
        for chain in chains:
            self._take_out_hits(chain)
        self._evictor.end_answer()
        return table

    def free_blocks(self, table: BlockTable, release: Release | None) -> None:
        assert release is not None
        back = self._queue.prev_free
        super().free_blocks(table, release)
        stamp, chain, deep = next(self._stamps), None, back
        for run in back.others(self._queue):
            if (
                chain is None
                or run.stop != deep.first
                or run.hits != deep.hits
                or run.copy.created_s != deep.copy.created_s
            ):
                chain = _RunChain([], release, stamp)
                self._evictor.changed[chain] = None
            chain.runs.append(run)
            self._chain_of[run], deep = chain, run
        if chain is not None:
            self._evictor.end_answer()

    def check_integrity(self, tables: Sequence[BlockTable]) -> None:
        super().check_integrity(tables)
        chains = set(self._chain_of.values())
        chained = [run for chain in chains for run in chain.runs]
        free = {run for run in BlockPool._all_runs(self) if not run.ref_cnt}
        assert set(chained) == free == self._chain_of.keys(), "a free run has no chain"
        self._evictor.check_integrity(self, chains)

    def _evict(self, num_blocks: int) -> None:
        while num_blocks:
            num_blocks -= self._evict_victim(self._next_victim_run(), num_blocks)

    def _next_victim_run(self) -> BlockRun:
        if not (self._victim_runs and self._evictor.is_answering):
            self._victim_runs = self._evictor.next_victim(self).runs
        return self._victim_runs[0]

    def _evict_victim(self, run: BlockRun, at_most: int) -> int:
        evicted = self._evict_tail(run, at_most)
        if run.stop == run.first:
            del self._victim_runs[0], self._chain_of[run]
        return evicted

    def _split(self, run: BlockRun, block: int) -> BlockRun:
        deep = super()._split(run, block)
        if not run.ref_cnt:
            chain = self._chain_of[deep] = self._chain_of[run]
            chain.runs.insert(chain.runs.index(run), deep)
        return deep

    def _take_out_hits(self, chain: _RunChain) -> None:
        """Where a hit leaves two parts, the shallow one stays this chain."""
        parts = []
        for in_use, runs in groupby(chain.runs, key=lambda run: run.ref_cnt > 0):
            if in_use:
                for run in runs:
                    del self._chain_of[run]
            else:
                parts.append(list(runs))
        chain.runs, chain.head = parts.pop() if parts else [], None
        self._evictor.note_change(chain, evictable=bool(chain.runs))
        for part in parts:
            deeper = _RunChain(part, chain.release, chain.stamp)
            self._chain_of.update(dict.fromkeys(part, deeper))
            self._evictor.changed[deeper] = None


class HybridPolicyBlockPool(PolicyBlockPool):
    """The policy ranks full-attention KV. The other groups' blocks go with it, or by LRU when none of it is free."""

    def _evict(self, num_blocks: int) -> None:
        while num_blocks and self._chain_of:
            run = self._next_victim_run()
            node, stop, size = run.copy.node, run.stop, self.block_size
            is_plain = stop - 1 > run.first and not any(node in cache.copies for cache in self._caches)
            num_blocks -= self._evict_victim(run, min(num_blocks, stop - 1 - run.first) if is_plain else 1)
            if not is_plain and not oldest_copy(self._copies.get(node, ()), stop - 1, stop):
                self._drop_within(node, (stop - 1) * size, stop * size)
                emptied = min(num_blocks, self.num_empty_in_front)
                self.num_empty_in_front -= emptied
                num_blocks -= emptied
        HybridBlockPool._evict(self, num_blocks)

    def _empty_tail(self, run: BlockRun) -> None:
        node, stop = run.copy.node, run.stop
        self.num_empty_in_front += self._evict_victim(run, 1)
        if not oldest_copy(self._copies.get(node, ()), stop - 1, stop):
            self._drop_within(node, (stop - 1) * self.block_size, stop * self.block_size)

    def _drop_within(self, node: Node | None, start: int, end: int) -> None:
        """The other groups' blocks that end after token `start` and by token `end`, on the way to that node."""
        while node is not None and node.end > start + self.lookahead:
            for cache in self._caches:
                if node in cache.copies and start // cache.block_size < end // cache.block_size:
                    self.drop(cache, node, start // cache.block_size, end // cache.block_size)
            node = node.parent
