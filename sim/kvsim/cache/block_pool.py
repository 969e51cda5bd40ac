"""vLLM's block pool, for one group of full-attention layers."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Final

from kvsim.cache.block_runs import BlockRun, NodeCopy, oldest_copy
from kvsim.cache.forest import Line, Node, Path, stretches_to
from kvsim.cache.memory import EvictionListener, Memory
from kvsim.policies._live_prefix import Release

_SHORT_PATH: Final = 8  # it is quicker to take such a one node by node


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
        self.path = path  # or only the last node of each stretch, if the pool joins lines
        self.admitted_s = admitted_s
        self.cached = cached
        self.num_blocks = self.num_cached_blocks = num_blocks
        self.next_node = 0  # an index in `path`: all blocks of the nodes before it are hashed


class BlockPool:
    """Allocation takes from the front of one free queue, and that is the only eviction."""

    lookahead = 0
    """A block's key covers that many tokens behind it, so the block belongs to the node of the last of those."""
    joins_lines = False
    """Whether runs span the nodes of a line. They then lose their `hits` and `created_s`, which only policies read."""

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
        self._copies: dict[Node, list[NodeCopy]] = {}  # oldest first; those of a line are under its head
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
        for node in self._stretches(path):
            stop = min((node.end - self.lookahead) // size, max_blocks)
            copies = self._copies.get(node.line.head if node.line and self.joins_lines else node, ())
            while block < stop and (found := oldest_copy(copies, block, stop)):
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
        for node in path if start or earlier else self._stretches(path):
            if cached >= wanted:
                break
            if (node.end - lookahead) // size > cached:
                cached = earlier[node] if earlier and node in earlier else self._first_missing(node, cached)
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
        return BlockTable(self._stretches(path), now_s, cached, hit.num_tokens // self.block_size)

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
            runs = copy.runs
            place = copy.num_runs_within(stop) if runs[-1].stop > stop else len(runs)
            while place and (run := runs[place - 1]).first >= first:
                place -= 1
                run.ref_cnt -= 1
                if run.ref_cnt:
                    continue
                freed += run.stop - run.first
                back = queue.prev_free
                if back.copy is copy and back.first == run.stop and copy.line is not None:
                    back.first = run.first
                    del runs[place]
                else:
                    run.link_after(back)
        self.num_free_blocks += freed

    def free_unhashed(self, num_blocks: int) -> None:
        self.num_free_blocks += num_blocks
        if self._frees_unhashed_to_back and num_blocks:
            BlockRun(self._unhashed, 0, num_blocks, 0).link_after(self._queue.prev_free)
            self._num_empty_in_queue += num_blocks
        else:
            self.num_empty_in_front += num_blocks

    def next_victims(self, num_blocks: int) -> list[Node] | None:
        """The nodes that would lose blocks if that many were allocated, or None if that cannot be told."""
        nodes: list[Node] = []
        run, left = self._queue.next_free, num_blocks - self.num_empty_in_front
        while left > 0 and run is not self._queue:
            owners = self._owners(run.copy.node, run.copy.line, max(run.stop - left, run.first), run.stop)
            nodes += [node for node, _, _ in owners]
            left -= run.stop - run.first
            run = run.next_free
        return nodes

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
            self._remember(self._frozen, copy.node, copy.line, run.stop - evicted, run.stop)
        run.stop -= evicted
        if run.stop == run.first:
            run.unlink()
            if copy is not self._unhashed:
                self._discard(run)
        if self._listeners and copy is not self._unhashed:
            for listener in self._listeners:
                for node, first, stop in self._owners(copy.node, copy.line, run.stop, run.stop + evicted):
                    listener(node, first * self.block_size, stop * self.block_size)
        return evicted

    def _discard(self, run: BlockRun) -> None:
        copy = run.copy
        if copy.runs[-1] is run:
            copy.runs.pop()
        else:
            copy.runs.remove(run)
        if not copy.runs:
            copies = self._copies[copy.node]
            if len(copies) > 1:
                copies.remove(copy)
            else:
                del self._copies[copy.node]

    def _cache_run(self, table: BlockTable, node: Node, stop: int) -> None:
        first, table.num_cached_blocks = table.num_cached_blocks, stop
        line = node.line if self.joins_lines else None
        if self._frozen is not None:
            self._remember(self._frozen, node, line, first, stop)
        if line is not None:
            self._cache_on_line(table, line, first, stop)
            return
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

    def _cache_on_line(self, table: BlockTable, line: Line, first: int, stop: int) -> None:
        """Age matters only among the copies of one block. What no copy has joins the oldest; the rest, the newest."""
        copies = self._copies.get(line.head)
        if copies is None:
            copies, known = self._copies.setdefault(line.head, [NodeCopy(line.head, 0.0, line)]), first
        else:
            known = min(max(copies[0].runs[-1].stop, copies[-1].duplicates_stop, first), stop)
        if known > first:
            duplicates_stop = max(copies[-1].duplicates_stop, known)
            if copies[-1].runs[-1].stop > first:
                copies.append(NodeCopy(line.head, 0.0, line))
            copies[-1].duplicates_stop = duplicates_stop
            _append(table, copies[-1], first, known)
        if stop > known:
            _append(table, copies[0], known, stop)

    def _stretches(self, path: Path) -> Path:
        return tuple(stretches_to(path[-1])) if self.joins_lines and len(path) > _SHORT_PATH else path

    def _owners(self, node: Node, line: Line | None, first: int, stop: int) -> list[tuple[Node, int, int]]:
        """Those blocks of a node or of a line, by the node that they belong to, deepest first."""
        if line is None:
            return [(node, first, stop)]
        owners, size, lookahead = [], self.block_size, self.lookahead
        while stop > first:
            node = line.path[bisect_left(line.ends, stop * size + lookahead)]
            start = max((node.start - lookahead) // size, first)
            owners.append((node, start, stop))
            stop = start
        return owners

    def _first_missing(self, node: Node, at_most: int) -> int:
        """The first block up to the node's end that is not cached, from its start or, if that is sooner, `at_most`."""
        size, lookahead = self.block_size, self.lookahead
        block, stop = min(max(node.start - lookahead, 0) // size, at_most), (node.end - lookahead) // size
        copies = self._copies.get(node.line.head if node.line and self.joins_lines else node, ())
        while block < stop and (found := oldest_copy(copies, block, stop)):
            block = found[1]
        return block

    def _remember(self, frozen: dict[Node, int], node: Node, line: Line | None, first: int, stop: int) -> None:
        for owner, start, _ in self._owners(node, line, first, stop):
            if owner not in frozen:
                frozen[owner] = self._first_missing(owner, start)

    def _split(self, run: BlockRun, block: int) -> BlockRun:
        return run.split(block)


def _append(table: BlockTable, copy: NodeCopy, first: int, stop: int) -> None:
    """Give a table new blocks at the end of a line's copy."""
    continues = bool(table.cached) and table.cached[-1][0] is copy and table.cached[-1][2] == first
    if continues and copy.runs[-1].ref_cnt == 1:
        copy.runs[-1].stop = stop
    else:
        copy.runs.append(BlockRun(copy, first, stop, 1))
    table.cached.append((copy, table.cached.pop()[1] if continues else first, stop))
