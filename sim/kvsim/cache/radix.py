"""SGLang's radix cache. Sizes are in tokens, and always whole pages."""

from collections import Counter
from collections.abc import Sequence
from heapq import heappop, heappush, heapreplace
from typing import Final, Protocol

from kvsim.cache.forest import Node, Path
from kvsim.cache.memory import EvictionListener, Memory
from kvsim.policies._live_prefix import Release


class RadixNode:
    """Tokens `start..end` of the path to `tip`. Its parent knows it by the forest node that owns its first page."""

    __slots__ = (
        *("children", "created_s", "end", "hit_count", "in_heap", "key", "last"),
        *("last_access_time", "lock_ref", "parent", "priority", "release", "start", "tip"),
    )

    def __init__(self, parent: "RadixNode | None", key: Node, tip: Node, last: int, end: int) -> None:
        self.parent = parent
        self.key = key
        self.tip = tip  # the forest node that holds its last token
        self.last = last  # that node's index in a path
        self.start: int = parent.end if parent else 0
        self.end: int = end
        self.children: dict[Node, RadixNode] = {}
        self.lock_ref = 0
        self.last_access_time = 0
        self.hit_count = 1
        self.priority = 0
        self.created_s = 0.0
        self.release: Release | None = None
        self.in_heap = False


EVICTION_ORDERS = ("lru", "lfu", "slru", "priority")
_TIME_BITS: Final = 44


class NodeParts(Protocol):
    """What a hybrid model keeps on the nodes beside their full-attention KV."""

    def on_split(self, upper: RadixNode, lower: RadixNode) -> None: ...
    def on_remove(self, leaf: RadixNode, parent: RadixNode) -> None: ...


class RadixCache:
    has_policy = False
    shift = 0
    """1 under EAGLE, where a token's key is the pair of it and the next. Every match is that much shorter."""

    def __init__(self, size: int, page_size: int, listeners: list[EvictionListener], eviction: str = "lru") -> None:
        self.size = size
        self.page_size = page_size
        self.free_size = size
        self.evictable_size = 0
        self.root = RadixNode(None, Node(None, 0, 0), Node(None, 0, 0), 0, 0)
        self.second_pool: NodeParts | None = None
        self._listeners = listeners
        self._time = 0
        self._order = eviction
        self._heap: list[tuple[int, int, RadixNode]] = []  # holds every unlocked leaf, and some nodes that were one

    def memory(self) -> Memory:
        return Memory(self.size - self.free_size - self.evictable_size, self.evictable_size, self.free_size)

    def key_length(self, num_tokens: int) -> int:
        """The whole pages that the tree can know of that many tokens."""
        return max(num_tokens - self.shift, 0) // self.page_size * self.page_size

    def num_cached_tokens(self, path: Path, num_tokens: int) -> int:
        """How many of the first `num_tokens` are cached. Unlike `match_prefix`, it changes nothing."""
        return self.walk(path, self.key_length(num_tokens), self.root)[1]

    def match_prefix(self, path: Path, num_tokens: int) -> RadixNode:
        """The node at which the cached part of the first `num_tokens` ends. It splits a node and refreshes the path."""
        node, matched = self.walk(path, self.key_length(num_tokens), self.root)
        if matched < node.end:
            node = self.split_node(node, matched)
        self.refresh(node)
        return node

    def refresh(self, node: RadixNode) -> None:
        now = self._tick()
        while node.parent is not None:
            node.last_access_time = now
            node = node.parent

    def insert(
        self,
        path: Path,
        num_tokens: int,
        *,
        locked: RadixNode,
        num_counted_tokens: int,
        priority: int,
        created_s: float,
    ) -> RadixNode:
        """Hand a request's first `num_tokens` to the tree, free its duplicates, and move its lock down from `locked`.

        `num_counted_tokens` is 0, or the end of `locked` if the nodes up to there count this request as a hit already.
        """
        num_tokens = self.key_length(num_tokens)
        node, matched = self.walk(path, num_tokens, locked)
        if matched < node.end:
            node = self.split_node(node, matched)
        self.free_size += node.end - locked.end
        now = self._tick()
        self._count_use(node, locked if num_counted_tokens else self.root, priority, now)
        if node is not locked:
            self.inc_lock_ref(node, locked)
        if node.end < num_tokens:
            node = self._add_leaf(node, path, num_tokens)
            node.last_access_time, node.priority, node.created_s = now, priority, created_s
        return node

    def _count_use(self, node: RadixNode, counted: RadixNode, priority: int, now: int) -> None:
        """For the path to `node`. It is a hit only for the part below `counted`."""
        while node.parent is not None:
            node.last_access_time = now
            if node.end > counted.end:
                node.hit_count += 1
            if node.priority < priority:
                node.priority = priority
            node = node.parent

    def _add_leaf(self, parent: RadixNode, path: Path, num_tokens: int) -> RadixNode:
        """A lock on `parent` reaches down to it."""
        first = _index_of(path, parent.end + self.page_size + self.shift, parent.last)
        last = _index_of(path, num_tokens + self.shift, first)
        leaf = parent.children[path[first]] = RadixNode(parent, path[first], path[last], last, num_tokens)
        leaf.lock_ref = 1
        return leaf

    def split_at_prompt_end(self, node: RadixNode, num_tokens: int, priority: int) -> None:
        """Part the prompt from the output on a path that was just inserted, and raise the prompt's priority."""
        num_tokens = self.key_length(num_tokens)
        while node.parent is not None and node.start >= num_tokens:
            node = node.parent
        if node.end > num_tokens:
            node = self.split_node(node, num_tokens)
        self._count_use(node, node, priority, self._tick())

    def inc_lock_ref(self, node: RadixNode, below: RadixNode | None = None) -> None:
        """Lock the path from `node` up to the root, or up to an ancestor that the caller has locked already."""
        while node is not below and node.parent is not None:
            if not node.lock_ref:
                self.evictable_size -= node.end - node.start
            node.lock_ref += 1
            node = node.parent

    def dec_lock_ref(self, node: RadixNode, release: Release | None = None) -> None:
        tip = node
        while node.parent is not None:
            node.lock_ref -= 1
            if not node.lock_ref:
                self.evictable_size += node.end - node.start
            if release is not None:
                node.release = release
            node = node.parent
        self._offer(tip)

    def evict(self, num_tokens: int) -> None:
        """Drop whole unlocked leaves until that many tokens are freed, or none is left."""
        wanted = self.free_size + num_tokens
        while self.free_size < wanted and self.evictable_size:
            self.remove_leaf(self._next_victim())

    def next_victims(self, num_tokens: int) -> list[Node] | None:
        """The nodes that would lose tokens if that many were allocated, or None if that cannot be told."""
        nodes: list[Node] = []
        gone: set[RadixNode] = set()
        left = num_tokens - self.free_size
        heap = self._heap.copy() if left > 0 else []
        while left > 0 and heap:
            key, serial, node = heappop(heap)
            if key != self._key(node):
                heappush(heap, (self._key(node), serial, node))
            elif node.parent and not node.lock_ref and node not in gone and gone.issuperset(node.children.values()):
                gone.add(node)
                left -= node.end - node.start
                self._report(node, lambda owner, start, end: nodes.append(owner))
                heappush(heap, (self._key(node.parent), -len(gone), node.parent))
        return nodes

    def remove_leaf(self, node: RadixNode) -> None:
        parent, node.parent = node.parent, None
        assert parent is not None
        del parent.children[node.key]
        self.free_size += node.end - node.start
        self.evictable_size -= node.end - node.start
        self._offer(parent)
        for listener in self._listeners:
            self._report(node, listener)
        if self.second_pool:
            self.second_pool.on_remove(node, parent)

    def check_integrity(self, locked: Sequence[RadixNode], private_size: int) -> None:
        """Count every token afresh. The requests have locked those nodes, and hold `private_size` outside the tree."""
        nodes, lock_refs = set(self._nodes()), Counter[RadixNode]()
        for node in locked:
            assert node is self.root or node in nodes, "a locked node was evicted"
            while node.parent is not None:
                lock_refs[node] += 1
                node = node.parent
        expected = self._expected_lock_refs(locked, lock_refs)
        assert all(node.lock_ref == expected[node] for node in nodes), "a lock count is wrong"
        assert all(node.parent and node.parent.end == node.start < node.end for node in nodes), "a path has a gap"
        in_use = private_size + sum(node.end - node.start for node in lock_refs)
        cached = sum(node.end - node.start for node in nodes if node not in lock_refs)
        assert in_use + cached <= self.size, "the pool is overdrawn"
        assert self.memory() == (in_use, cached, self.size - in_use - cached), "the tokens do not add up"

    def _expected_lock_refs(self, locked: Sequence[RadixNode], on_paths: Counter[RadixNode]) -> Counter[RadixNode]:
        return on_paths

    def _nodes(self) -> list[RadixNode]:
        """All but the root."""
        nodes = list(self.root.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def _report(self, node: RadixNode, listener: EvictionListener) -> None:
        owner, end = node.tip, node.end
        while end > node.start and owner.parent is not None:
            start = max(self.key_length(owner.start), node.start)
            if start < end:
                listener(owner, start, end)
            owner, end = owner.parent, start

    def _tick(self) -> int:
        self._time += 1
        return self._time

    def _key(self, node: RadixNode) -> int:
        """SGLang's own eviction orders, lowest first, and by recency among equals.

        A key only ever rises, so an outdated heap entry surfaces too early, never too late, and is corrected then.
        """
        order = self._order
        if order == "lru":
            return node.last_access_time
        rank = node.priority if order == "priority" else node.hit_count if order == "lfu" else int(node.hit_count > 1)
        return (rank << _TIME_BITS) + node.last_access_time

    def _next_victim(self) -> RadixNode:
        heap = self._heap
        while True:
            key, serial, node = heap[0]
            if key != self._key(node):
                heapreplace(heap, (self._key(node), serial, node))
                continue
            heappop(heap)
            node.in_heap = False
            if not node.lock_ref and not node.children and node.parent is not None:
                return node

    def _offer(self, node: RadixNode) -> None:
        if not (node.lock_ref or node.children or node.in_heap or node.parent is None):
            node.in_heap = True
            heappush(self._heap, (self._key(node), self._tick(), node))

    def child_key(self, node: RadixNode, path: Path) -> Node | None:
        """The key of the child that would go on with `path`, or None if too little of that is left for a page."""
        num_tokens = node.end + self.page_size + self.shift
        return path[_index_of(path, num_tokens, node.last)] if num_tokens <= path[-1].end else None

    def walk(self, path: Path, num_tokens: int, node: RadixNode) -> tuple[RadixNode, int]:
        """Walk down from `node`. Returns the deepest node that the first `num_tokens` enter, and how many match."""
        span, index = self.page_size + self.shift, node.last
        while node.end < num_tokens:
            while path[index].end < node.end + span:
                index += 1
            child = node.children.get(path[index])
            if child is None:
                break
            shared, index = child.tip, child.last
            while (index >= len(path) or path[index] is not shared) and shared.parent is not None:
                shared, index = shared.parent, index - 1
            if shared is not child.tip:
                return child, min(num_tokens, self.key_length(shared.end))
            node = child
        return node, min(num_tokens, node.end)

    def split_node(self, lower: RadixNode, at: int) -> RadixNode:
        parent, key, last = lower.parent, lower.tip, lower.last
        assert parent is not None
        while key.start >= at + self.page_size + self.shift and key.parent is not None:
            key, last = key.parent, last - 1
        tip = key
        while tip.start >= at + self.shift and tip.parent is not None:
            tip, last = tip.parent, last - 1
        upper = RadixNode(parent, lower.key, tip, last, at)
        upper.lock_ref, upper.hit_count, upper.priority = lower.lock_ref, lower.hit_count, lower.priority
        upper.created_s, upper.release = lower.created_s, lower.release
        parent.children[upper.key] = upper
        lower.parent, lower.start, lower.key = upper, at, key
        # SGLang refreshes the half that did not match, too.
        upper.last_access_time = lower.last_access_time = self._tick()
        upper.children[lower.key] = lower
        if self.second_pool:
            self.second_pool.on_split(upper, lower)
        return upper


def _index_of(path: Path, num_tokens: int, index: int) -> int:
    """The node, at or after `index`, that holds the last of the first `num_tokens`."""
    while path[index].end < num_tokens:
        index += 1
    return index
