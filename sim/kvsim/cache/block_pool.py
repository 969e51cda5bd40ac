"""vLLM's block pool, for one group of full-attention layers."""

from collections import Counter
from collections.abc import Iterator, Sequence

from kvsim.cache.block_runs import BlockRun, NodeCopy, oldest_copy
from kvsim.cache.forest import Node, Path
from kvsim.cache.memory import EvictionListener, Memory
from kvsim.policies._live_prefix import Release


class CacheHit:
    """The longest unbroken row of cached blocks at the start of a sequence. It holds until the pool next changes."""

    def __init__(self, parts: list[tuple[BlockRun, int, int]], num_tokens: int, num_free_blocks: int) -> None:
        self.parts = parts
        self.num_tokens = num_tokens
        self.num_free_blocks = num_free_blocks
        """Those that nobody uses. They count as free now, and will not once they are hit."""


class BlockTable:
    """One request's blocks: `num_cached_blocks` hashed ones, which are in `cached`, and then an unhashed tail."""

    def __init__(self, path: Path, admitted_s: float, cached: list[tuple[NodeCopy, int, int]], num_blocks: int) -> None:
        self.path = path
        self.admitted_s = admitted_s
        self.cached = cached
        self.num_blocks = self.num_cached_blocks = num_blocks
        self.next_node = 0  # an index in `path`: all blocks of the nodes before it are hashed


class BlockPool:
    """Allocation takes from the front of one free queue, and that is the only eviction."""

    lookahead = 0
    """A block's key covers that many tokens behind it, so the block belongs to the node of the last of those."""

    def __init__(
        self, num_blocks: int, block_size: int, listeners: list[EvictionListener], *, frees_unhashed_to_back: bool
    ) -> None:
        self.num_blocks = self.num_free_blocks = num_blocks
        self.block_size = block_size
        self.num_empty_in_front = num_blocks
        """Free blocks that hold nothing, and are taken before any in the queue."""
        self._listeners = listeners
        self._frees_unhashed_to_back = frees_unhashed_to_back
        self._num_empty_in_queue = 0
        self._copies: dict[Node, list[NodeCopy]] = {}  # oldest first
        self._unhashed = NodeCopy(Node(None, 0, 0), 0.0)  # owns the queue's runs of empty blocks
        self._queue = BlockRun(self._unhashed, 0, 0, 0)  # a ring: `next_free` is the front, `prev_free` the back
        self._queue.prev_free = self._queue.next_free = self._queue
        self._frozen: dict[Node, int] | None = None  # for nodes that changed since `freeze`, `_first_missing` then

    def memory(self) -> Memory:
        empty, free, size = self.num_empty_in_front + self._num_empty_in_queue, self.num_free_blocks, self.block_size
        return Memory((self.num_blocks - free) * size, (free - empty) * size, empty * size)

    def find_longest_cache_hit(self, path: Path, max_blocks: int) -> CacheHit:
        """It changes nothing, not even recency."""
        size, parts, block, num_free_blocks = self.block_size, [], 0, 0
        for node in path:
            stop = min((node.end - self.lookahead) // size, max_blocks)
            while block < stop and (found := oldest_copy(self._copies.get(node, ()), block, stop)):
                run, end = found
                parts.append((run, block, end))
                if not run.ref_cnt:
                    num_free_blocks += end - block
                block = end
            if block < stop:
                break
        return CacheHit(parts, block * size, num_free_blocks)

    def freeze(self) -> None:
        """Until `thaw`, `num_cached_tokens(frozen=True)` answers for this moment."""
        self._frozen = {}

    def thaw(self) -> None:
        self._frozen = None

    def num_cached_tokens(self, path: Path, start: int, end: int, *, frozen: bool = False) -> int:
        """How many of the first `end` tokens are cached, given that `start` of them are."""
        size = self.block_size
        cached, wanted, lookahead = start // size, end // size, self.lookahead
        earlier = self._frozen if frozen else None
        for node in path:
            if cached >= wanted:
                break
            if (node.end - lookahead) // size > cached:
                cached = earlier[node] if earlier and node in earlier else self._first_missing(node)
                if cached < (node.end - lookahead) // size:
                    break
        return min(cached, wanted) * size

    def touch(self, path: Path, hit: CacheHit, now_s: float) -> BlockTable:
        """Start a table with the blocks of a hit, which takes them out of the free queue."""
        for run, first, stop in reversed(hit.parts):  # a split leaves the shallow part in the old run
            if stop < run.stop:
                self._split(run, stop)
            if first > run.first:
                run = self._split(run, first)
            if not run.ref_cnt:
                run.unlink()
            run.ref_cnt += 1
            run.hits += 1
        self.num_free_blocks -= hit.num_free_blocks
        cached = [(run.copy, first, stop) for run, first, stop in hit.parts]
        return BlockTable(path, now_s, cached, hit.num_tokens // self.block_size)

    def get_new_blocks(self, table: BlockTable, num_blocks: int) -> None:
        """Add that many to the table. They must be free."""
        table.num_blocks += num_blocks
        self.num_free_blocks -= num_blocks
        self.num_empty_in_front -= num_blocks
        if self.num_empty_in_front < 0:
            shortfall, self.num_empty_in_front = -self.num_empty_in_front, 0
            self._evict(shortfall)

    def cache_full_blocks(self, table: BlockTable, num_tokens: int) -> None:
        """Hash the table's blocks that are full within its first `num_tokens`."""
        size = self.block_size
        wanted = num_tokens // size
        while table.num_cached_blocks < wanted:
            node = table.path[table.next_node]
            stop = (node.end - self.lookahead) // size
            if stop > table.num_cached_blocks:
                self._cache_run(table, node, stop if stop < wanted else wanted)
            if stop <= wanted:
                table.next_node += 1

    def free_blocks(self, table: BlockTable, release: Release | None) -> None:
        """Let go of them, tail first. Hashed blocks stay cached, at the back of the free queue."""
        queue = self._queue
        self.free_unhashed(table.num_blocks - table.num_cached_blocks)
        freed = 0
        for copy, first, stop in reversed(table.cached):
            for run in reversed(copy.runs):
                if first <= run.first < stop:
                    run.ref_cnt -= 1
                    if not run.ref_cnt:
                        run.link_after(queue.prev_free)
                        freed += run.stop - run.first
        self.num_free_blocks += freed

    def free_unhashed(self, num_blocks: int) -> None:
        self.num_free_blocks += num_blocks
        if self._frees_unhashed_to_back and num_blocks:
            BlockRun(self._unhashed, 0, num_blocks, 0).link_after(self._queue.prev_free)
            self._num_empty_in_queue += num_blocks
        else:
            self.num_empty_in_front += num_blocks

    def check_integrity(self, tables: Sequence[BlockTable]) -> None:
        """Count every block afresh. `tables` are those of all requests that hold any."""
        users = Counter([(copy, b) for t in tables for copy, first, stop in t.cached for b in range(first, stop)])
        runs = list(self._all_runs())
        ref_cnts = {(run.copy, block): run.ref_cnt for run in runs for block in range(run.first, run.stop)}
        assert users.keys() <= ref_cnts.keys(), "a block in use was evicted"
        assert all(users[block] == ref_cnt for block, ref_cnt in ref_cnts.items()), "a reference count is wrong"
        queued = {run for run in self._free_runs() if run.copy is not self._unhashed}
        assert queued == {run for run in runs if not run.ref_cnt}, "the free queue does not hold the unused blocks"
        in_use = len(users) + sum(table.num_blocks - table.num_cached_blocks for table in tables)
        counted = in_use, len(ref_cnts) - len(users), self.num_blocks - in_use - len(ref_cnts) + len(users)
        assert min(counted) >= 0, "the pool is overdrawn"
        assert self.memory() == tuple(blocks * self.block_size for blocks in counted), "the blocks do not add up"

    def _all_runs(self) -> Iterator[BlockRun]:
        return iter([run for copies in self._copies.values() for copy in copies for run in copy.runs])

    def _free_runs(self) -> Iterator[BlockRun]:
        return self._queue.others()

    def _evict(self, num_blocks: int) -> None:
        while num_blocks:
            num_blocks -= self._evict_tail(self._queue.next_free, num_blocks)

    def _evict_tail(self, run: BlockRun, at_most: int) -> int:
        copy = run.copy
        evicted = run.stop - run.first
        if evicted > at_most:
            evicted = at_most
        if copy is self._unhashed:
            self._num_empty_in_queue -= evicted
        elif self._frozen is not None:
            self._remember(self._frozen, copy.node)
        run.stop -= evicted
        if run.stop == run.first:
            run.unlink()
            if copy is not self._unhashed:
                self._discard(run)
        for listener in self._listeners if copy is not self._unhashed else ():
            listener(copy.node, run.stop * self.block_size, (run.stop + evicted) * self.block_size)
        return evicted

    def _discard(self, run: BlockRun) -> None:
        copy = run.copy
        copy.runs.remove(run)
        if not copy.runs:
            copies = self._copies[copy.node]
            copies.remove(copy)
            if not copies:
                del self._copies[copy.node]

    def _cache_run(self, table: BlockTable, node: Node, stop: int) -> None:
        if self._frozen is not None:
            self._remember(self._frozen, node)
        first, table.num_cached_blocks = table.num_cached_blocks, stop
        copies = self._copies.setdefault(node, [])
        if copies and table.cached and table.cached[-1][0] is copies[-1]:
            newest = copies[-1]
            if not newest.runs[-1].hits and newest.runs[-1].stop == first and table.cached[-1][2] == first:
                newest.runs[-1].stop = stop  # it continues this request's last chunk, which nobody has hit yet
                table.cached[-1] = (newest, table.cached[-1][1], stop)
                return
        copy = NodeCopy(node, table.admitted_s)
        copy.runs.append(BlockRun(copy, first, stop, 1))
        copies.append(copy)
        table.cached.append((copy, first, stop))

    def _first_missing(self, node: Node) -> int:
        """The first of the node's blocks that is not cached."""
        size, lookahead = self.block_size, self.lookahead
        block, stop = max(node.start - lookahead, 0) // size, (node.end - lookahead) // size
        while block < stop and (found := oldest_copy(self._copies.get(node, ()), block, stop)):
            block = found[1]
        return block

    def _remember(self, frozen: dict[Node, int], node: Node) -> None:
        if node not in frozen:
            frozen[node] = self._first_missing(node)

    def _split(self, run: BlockRun, block: int) -> BlockRun:
        return run.split(block)
