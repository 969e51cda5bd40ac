"""vLLM's hashed blocks, kept as runs. A block's number is its position in its sequence.

    forest node:  |<------------- blocks 4..12 ------------->|
    first copy:   [ run 4..7, ref_cnt 2 ][ run 7..12, free   ]
    second copy:                               [ run 9..12   ]     computed again by another request

Runs whose `ref_cnt` is 0 are linked into the free queue, least recently used first.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter

from kvsim.cache.forest import Line, Node

_STOP = attrgetter("stop")
_FEW_RUNS = 8


class NodeCopy:
    """Blocks of one forest node that one request computed. vLLM never merges duplicates, so a node may have several.

    A copy can also be of a whole `line`, whose head is then its `node`. It holds blocks of any number of requests.
    """

    def __init__(self, node: Node, created_s: float, line: Line | None = None) -> None:
        self.node = node
        self.line = line
        self.created_s = created_s
        self.runs: list[BlockRun] = []
        self.duplicates_stop = 0
        """On a line: no copy from the second up to this one has a block from here on."""

    def num_runs_within(self, stop: int) -> int:
        """How many of its runs end by that block."""
        return bisect_right(self.runs, stop, key=_STOP)


class BlockRun:
    """Blocks `first..stop` of a copy, which share one reference count."""

    prev_free: "BlockRun"
    next_free: "BlockRun"

    def __init__(self, copy: NodeCopy, first: int, stop: int, ref_cnt: int) -> None:
        self.copy = copy
        self.first = first
        self.stop = stop
        self.ref_cnt = ref_cnt
        self.hits = 0

    def link_after(self, other: "BlockRun") -> None:
        self.prev_free, self.next_free = other, other.next_free
        other.next_free.prev_free = self
        other.next_free = self

    def unlink(self) -> None:
        self.prev_free.next_free = self.next_free
        self.next_free.prev_free = self.prev_free

    def others(self, end: "BlockRun | None" = None) -> Iterator["BlockRun"]:
        """The runs after it in its ring, up to `end` or all the way round."""
        run = self
        while (run := run.next_free) is not (end or self):
            yield run

    def split(self, block: int) -> "BlockRun":
        """Returns the deep part, which is evicted first."""
        deep = BlockRun(self.copy, block, self.stop, self.ref_cnt)
        deep.hits = self.hits
        self.stop = block
        runs = self.copy.runs
        runs.insert(runs.index(self) + 1, deep)
        if not self.ref_cnt:
            deep.link_after(self.prev_free)
        return deep


def oldest_copy(copies: Sequence[NodeCopy], block: int, stop: int) -> tuple[BlockRun, int] | None:
    """The run with the oldest copy of that block, and up to which block, at most `stop`, it stays the oldest."""
    for copy in copies:
        runs = copy.runs
        if len(runs) > _FEW_RUNS:
            place = copy.num_runs_within(block)
            runs = runs[place : place + 1]
        for run in runs:
            if run.stop > block:
                if run.first <= block:
                    return run, min(stop, run.stop)
                stop = min(stop, run.first)
                break
    return None
