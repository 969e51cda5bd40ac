"""The second pool of SGLang's tree for a hybrid model: window KV, or recurrent states.

Every node holds full-attention KV, and some hold a part of this pool too. A hit may end only where that part suffices:

    full KV   ████████████████████████████████████████████
    window              ▒▒▒▒▒▒▒▒              ▒▒▒▒▒▒▒▒▒▒▒▒
    a hit may end              ^                     ^^^^^
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count

from kvsim.cache.radix import RadixCache, RadixNode


class SecondPool(ABC):
    """It evicts by an LRU order of its own. An unlocked leaf goes whole; any other node loses only this part."""

    def __init__(self, tree: RadixCache, size: int, *, classic: bool) -> None:
        """In the `classic` tree a use refreshes a whole path, and a leaf that has no part here is dropped at once."""
        self.size = size
        self.free_size = size
        self.evictable_size = 0
        self.stamps: dict[RadixNode, int] = {}
        """The nodes that hold a part, and when each was last used. Among equals, the deeper node is the more recent."""
        self._classic = classic
        self._tree = tree
        self._lock_refs: dict[RadixNode, int] = {}
        self._time = count()
        self._heap: list[tuple[int, int, int, RadixNode]] = []  # all unlocked holders, and some nodes that were one
        self._in_heap: set[RadixNode] = set()
        tree.second_pool = self

    @abstractmethod
    def last_hit(self, node: RadixNode, num_tokens: int) -> RadixNode:
        """Of a match of `num_tokens` that ends within `node`, the deepest node that can end a hit, or the root."""

    @abstractmethod
    def refresh(self, node: RadixNode) -> None:
        """A hit ends at `node`."""

    @abstractmethod
    def needed_by(self, node: RadixNode) -> int:
        """What a request that goes on from `node` must lock: `node` and its ancestors that end after this."""

    @abstractmethod
    def on_split(self, upper: RadixNode, lower: RadixNode) -> None: ...

    @abstractmethod
    def _size_of(self, node: RadixNode) -> int: ...

    def add(self, node: RadixNode) -> None:
        size = self._size_of(node)
        self.free_size -= size
        self.stamps[node] = next(self._time)
        if node not in self._lock_refs:
            self.evictable_size += size
            self._offer(node)

    def drop(self, node: RadixNode) -> None:
        """Free an unlocked node's part, if it has one."""
        if self.stamps.pop(node, None) is not None:
            size = self._size_of(node)
            self.free_size += size
            self.evictable_size -= size

    def on_remove(self, leaf: RadixNode, parent: RadixNode) -> None:
        self.drop(leaf)
        is_bare_leaf = parent.parent and not (parent.children or parent.lock_ref or parent in self.stamps)
        if self._classic and is_bare_leaf and not self._tree.has_policy:
            self._tree.remove_leaf(parent)

    def lock(self, node: RadixNode, after: int) -> None:
        refs = self._lock_refs
        for locked in nodes_after(node, after):
            if locked in refs:
                refs[locked] += 1
            else:
                refs[locked] = 1
                if locked in self.stamps:
                    self.evictable_size -= self._size_of(locked)

    def unlock(self, node: RadixNode, after: int) -> None:
        refs = self._lock_refs
        for locked in nodes_after(node, after):
            if refs[locked] > 1:
                refs[locked] -= 1
            else:
                del refs[locked]
                if locked in self.stamps:
                    self.evictable_size += self._size_of(locked)
                    self._offer(locked)

    def evict_until(self, free_size: int) -> None:
        while self.free_size < free_size and self.evictable_size:
            stamp, _, _, node = heappop(self._heap)
            self._in_heap.remove(node)
            if node not in self.stamps or node in self._lock_refs:
                continue
            if stamp != self.stamps[node]:
                self._offer(node)
            elif node.children:
                self.drop(node)
            else:
                self._tree.remove_leaf(node)

    def check_integrity(self, locks: Iterable[tuple[RadixNode, int]], private_size: int) -> None:
        refs = Counter([locked for node, after in locks for locked in nodes_after(node, after)])
        assert refs == self._lock_refs, "a lock count of the second pool is wrong"
        assert all(node.parent for node in self.stamps), "an evicted node holds a part of the second pool"
        evictable = {node for node in self.stamps if node not in refs}
        assert evictable <= self._in_heap == {entry[-1] for entry in self._heap}, "the second pool has lost a node"
        assert self.evictable_size == sum(map(self._size_of, evictable)), "the second pool's evictable part is wrong"
        used = private_size + sum(map(self._size_of, self.stamps))
        assert 0 <= self.free_size == self.size - used, "the second pool does not add up"

    def _refresh_after(self, node: RadixNode, after: int) -> None:
        stamps, now = self.stamps, next(self._time)
        while (node.end > after or self._classic) and node.parent is not None:
            if node in stamps:
                stamps[node] = now
            node = node.parent

    def _offer(self, node: RadixNode) -> None:
        if node in self._in_heap:
            return
        if len(self._heap) > 2 * len(self.stamps):  # or a pool that never evicts would keep every node that there was
            self._heap = [entry for entry in self._heap if entry[-1] in self.stamps]
            self._in_heap = {entry[-1] for entry in self._heap}
            heapify(self._heap)
        self._in_heap.add(node)
        heappush(self._heap, (self.stamps[node], node.end, next(self._time), node))


class WindowPool(SecondPool):
    """Sizes are in tokens. A node has window KV for all of its tokens, or for none."""

    def __init__(self, tree: RadixCache, size: int, window: int, *, classic: bool) -> None:
        super().__init__(tree, size, classic=classic)
        self._window = window

    def last_hit(self, node: RadixNode, num_tokens: int) -> RadixNode:
        """A hit needs a whole window behind it, or no gap since the start."""
        hit = node
        while node.parent is not None:
            if node not in self.stamps:
                hit, num_tokens = node.parent, node.start
            elif num_tokens - node.start >= self._window:
                break
            node = node.parent
        return hit

    def refresh(self, node: RadixNode) -> None:
        self._refresh_after(node, node.end - self._window - self._tree.page_size)

    def needed_by(self, node: RadixNode) -> int:
        after = node.end - self._window
        while node.start > after and node.parent is not None:
            node = node.parent
        return node.start

    def on_split(self, upper: RadixNode, lower: RadixNode) -> None:
        if lower in self._lock_refs:
            self._lock_refs[upper] = self._lock_refs[lower]
        if lower in self.stamps:
            self.stamps[upper] = self.stamps[lower]
            self._offer(upper)

    def _size_of(self, node: RadixNode) -> int:
        return node.end - node.start


class StatePool(SecondPool):
    """Sizes are in states. A node's state is that of its end."""

    def last_hit(self, node: RadixNode, num_tokens: int) -> RadixNode:
        while node.parent is not None and (node not in self.stamps or node.end > num_tokens):
            node = node.parent
        return node

    def refresh(self, node: RadixNode) -> None:
        self._refresh_after(node, node.start)

    def needed_by(self, node: RadixNode) -> int:
        return node.end - 1

    def on_split(self, upper: RadixNode, lower: RadixNode) -> None:
        """The state, and any lock on it, stay with the lower half."""

    def thin_path(self, tip: RadixNode, max_states: int) -> None:
        """Drop the shallowest states above `tip` until `max_states` are left, sparing forks and locked ones."""
        holders = [node for node in nodes_after(tip, 0) if node in self.stamps]
        spare = [node for node in reversed(holders[1:]) if len(node.children) == 1 and node not in self._lock_refs]
        for node in spare[: max(len(holders) - max_states, 0)]:
            self.drop(node)

    def _size_of(self, node: RadixNode) -> int:
        return 1


def nodes_after(node: RadixNode, num_tokens: int) -> Iterator[RadixNode]:
    """`node` and its ancestors, as far as they end after the first `num_tokens`. The root is never among them."""
    while node.end > num_tokens and node.parent is not None:
        yield node
        node = node.parent
