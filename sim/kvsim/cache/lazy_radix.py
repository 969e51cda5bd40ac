"""SGLang's radix cache for a dense model under the engine's own eviction, without its walks from the root.

Only a leaf can be evicted, so only a leaf's facts are ever read. A use is therefore noted on its deepest node alone,
and a leaf hands its facts to its parent as it goes. A lock likewise counts only in its deepest node's `lock_ref`.
"""

from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter

from kvsim.cache.coverage import Coverage
from kvsim.cache.forest import Line, Node, Path
from kvsim.cache.memory import EvictionListener
from kvsim.cache.radix import RadixCache, RadixNode
from kvsim.policies._live_prefix import Release

_END = attrgetter("end")


class LazyRadixCache(RadixCache):
    def __init__(self, size: int, page_size: int, listeners: list[EvictionListener], eviction: str, shift: int) -> None:
        super().__init__(size, page_size, listeners, eviction)
        self.shift = shift
        self._locks = Coverage(page_size, shift)
        self._on_line: dict[Line, list[RadixNode]] = {}  # the nodes whose last token lies on it, shallow to deep

    def refresh(self, node: RadixNode) -> None:
        node.last_access_time = self._tick()

    def inc_lock_ref(self, node: RadixNode, below: RadixNode | None = None) -> None:
        if node.parent is not None:
            node.lock_ref += 1
            self.evictable_size -= self._locks.add(node.tip, node.end)
        if below is not None and below.parent is not None:
            below.lock_ref -= 1
            self._locks.remove(below.tip, below.end)

    def dec_lock_ref(self, node: RadixNode, release: Release | None = None) -> None:
        if node.parent is not None:
            node.lock_ref -= 1
            self.evictable_size += self._locks.remove(node.tip, node.end)
            self._offer(node)

    def next_victims(self, num_tokens: int) -> list[Node] | None:
        """A parent's place is known before it has its children's facts only under LRU."""
        is_known = self._order == "lru" or num_tokens <= self.free_size
        return super().next_victims(num_tokens) if is_known else None

    def remove_leaf(self, node: RadixNode) -> None:
        parent, line = node.parent, node.tip.line
        assert parent is not None
        parent.last_access_time = max(parent.last_access_time, node.last_access_time)
        parent.priority = max(parent.priority, node.priority)
        parent.hit_count += node.hit_count - 1  # its own first use is not the parent's
        if line is not None:
            self._on_line[line].pop()
            if not self._on_line[line]:
                del self._on_line[line]
        super().remove_leaf(node)

    def walk(self, path: Path, num_tokens: int, node: RadixNode) -> tuple[RadixNode, int]:
        owner: Node | None = path[-1] if self._on_line else None
        while owner is not None and owner.end > node.end:
            line = owner.line
            if line is None:
                owner = owner.parent
                continue
            nodes = self._on_line.get(line)
            if nodes and (place := bisect_right(nodes, min(num_tokens, owner.end - self.shift), key=_END)):
                node = nodes[place - 1] if nodes[place - 1].end > node.end else node
                break
            owner = line.head.parent
        return super().walk(path, num_tokens, node)

    def split_node(self, lower: RadixNode, at: int) -> RadixNode:
        upper = super().split_node(lower, at)
        upper.lock_ref, upper.hit_count = 0, 1
        self._index(upper)
        return upper

    def _count_use(self, node: RadixNode, counted: RadixNode, priority: int, now: int) -> None:
        node.last_access_time = now
        if node.priority < priority:
            node.priority = priority
        node.hit_count += 1
        counted.hit_count -= 1

    def _add_leaf(self, parent: RadixNode, path: Path, num_tokens: int) -> RadixNode:
        leaf = super()._add_leaf(parent, path, num_tokens)
        self._locks.add(leaf.tip, leaf.end)
        if parent.parent is not None:
            parent.lock_ref -= 1
            self._locks.remove(parent.tip, parent.end)
        self._index(leaf)
        return leaf

    def _expected_lock_refs(self, locked: Sequence[RadixNode], on_paths: Counter[RadixNode]) -> Counter[RadixNode]:
        return Counter(locked)

    def _index(self, node: RadixNode) -> None:
        if node.tip.line is not None:
            insort(self._on_line.setdefault(node.tip.line, []), node, key=_END)
