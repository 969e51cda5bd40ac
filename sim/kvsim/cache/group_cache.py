"""The hashed blocks of one of vLLM's further KV cache groups: windows, chunks or Mamba states.

They share the block pool's free queue with full attention. Unlike its blocks, they need not reach back to the start.
"""

from collections.abc import Iterator

from kvsim.cache.block_runs import BlockRun, NodeCopy, oldest_copy
from kvsim.cache.forest import Node, Path

Held = list[tuple[NodeCopy, int, int]]
"""The hashed blocks that a request uses, shallow to deep: each a copy, and `first..stop` of it."""
HitParts = list[tuple[BlockRun, int, int]]
_Spans = list[tuple[int, int]]


class GroupCopy(NodeCopy):
    def __init__(self, node: Node, cache: "GroupCache") -> None:
        self.node, self.line = node, None
        self.cache = cache
        self.runs = []


class GroupCache:
    def __init__(self, block_size: int, lookahead: int = 0) -> None:
        self.block_size, self._lookahead = block_size, lookahead
        self.copies: dict[Node, list[NodeCopy]] = {}
        """Oldest first."""
        self.frozen: dict[Node, _Spans] | None = None
        """For the nodes that have changed since the pool was frozen, their spans then."""

    def stretches(self, path: Path, stop: int, *, frozen: bool) -> Iterator[tuple[int, int]]:
        """Deepest first, the unbroken rows of cached blocks before block `stop`. A row may come again, longer."""
        earlier, limit = self.frozen if frozen else None, stop * self.block_size + self._lookahead
        row_first, row_stop = stop, stop
        for node in reversed(path):
            if node.start < limit and (node in self.copies or (earlier and node in earlier)):
                for first, end in earlier[node] if earlier and node in earlier else self._spans(node):
                    if first < stop:
                        if end < row_first:
                            row_stop = end if end < stop else stop
                        row_first = first
                        yield row_first, row_stop

    def find(self, path: Path, first: int, stop: int) -> HitParts:
        """The oldest copies of those blocks, up to the first that is missing."""
        size = self.block_size
        parts: HitParts = []
        for node in path:
            end = (node.end - self._lookahead) // size
            while first < end and first < stop:
                found = oldest_copy(self.copies.get(node, ()), first, end if end < stop else stop)
                if found is None:
                    return parts
                parts.append((found[0], first, found[1]))
                first = found[1]
        return parts

    def has(self, node: Node, block: int) -> bool:
        return oldest_copy(self.copies.get(node, ()), block, block + 1) is not None

    def insert(self, path: Path, first: int, stop: int, held: Held) -> None:
        """Hash those blocks of a request, which lie beyond those in `held`."""
        size = self.block_size
        for node in path:
            if (end := (node.end - self._lookahead) // size) <= first:
                continue
            end = end if end < stop else stop
            self.remember(node)
            copies = self.copies.setdefault(node, [])
            if held and copies and held[-1][0] is copies[-1] and _is_open_at(copies[-1].runs[-1], held[-1][2], first):
                copies[-1].runs[-1].stop = end
                held[-1] = (copies[-1], held[-1][1], end)
            else:
                copy = GroupCopy(node, self)
                copy.runs.append(BlockRun(copy, first, end, 1))
                copies.append(copy)
                held.append((copy, first, end))
            if (first := end) == stop:
                return

    def shorten(self, run: BlockRun, stop: int) -> None:
        """Forget a free run's blocks from `stop` on."""
        copy = run.copy
        if self.frozen is not None:
            self.remember(copy.node)
        run.stop = stop
        if stop == run.first:
            run.unlink()
            copy.runs.remove(run)
            if not copy.runs:
                copies = self.copies[copy.node]
                copies.remove(copy)
                if not copies:
                    del self.copies[copy.node]

    def remember(self, node: Node) -> None:
        if self.frozen is not None and node not in self.frozen:
            self.frozen[node] = self._spans(node)

    def _spans(self, node: Node) -> _Spans:
        """The node's cached blocks, deepest first. Spans may touch, and do not overlap."""
        copies = self.copies.get(node, ())
        if len(copies) == 1:
            return [(run.first, run.stop) for run in reversed(copies[0].runs)]
        spans: _Spans = []
        for first, stop in sorted((run.first, run.stop) for copy in copies for run in copy.runs):
            if spans and first <= spans[-1][1]:
                spans[-1] = (spans[-1][0], max(stop, spans[-1][1]))
            else:
                spans.append((first, stop))
        return spans[::-1]


def _is_open_at(run: BlockRun, held_stop: int, block: int) -> bool:
    """Whether the run is a request's own last one, ends at that block, and has not been hit."""
    return run.stop == held_stop == block and not run.hits
