"""SGLang's radix cache with its victims chosen by an eviction policy."""

from collections.abc import Sequence

from kvsim.cache.forest import Node
from kvsim.cache.memory import EvictionListener
from kvsim.cache.radix import RadixCache, RadixNode
from kvsim.policies import Prefix
from kvsim.policies._evictor import Evictor
from kvsim.policies._live_prefix import Description, Release


class PolicyRadixCache(RadixCache):
    has_policy = True

    def __init__(self, size: int, page_size: int, listeners: list[EvictionListener], evictor: Evictor) -> None:
        super().__init__(size, page_size, listeners)
        self._evictor = evictor
        self._changed = evictor.changed

    def describe(self, node: RadixNode) -> Description | None:
        parent, start = node.parent, node.start
        if node.lock_ref or parent is None:
            return None
        assert node.release is not None
        hits, stamp = node.hit_count - 1, node.last_access_time
        return start, node.end, hits, node.created_s, node.release, stamp, (node.key, start), parent, node

    def next_victims(self, num_tokens: int) -> list[Node] | None:
        return [] if num_tokens <= self.free_size else None

    def levels_in_use(self, prefix: Prefix) -> int:
        levels, node = 0, prefix._handle.parent
        while node is not None and node.parent is not None:
            levels, node = levels + 1, node.parent
        return levels

    def settle(self) -> None:
        """Every change is noted as it happens."""

    def decline(self, node: RadixNode) -> None:
        self.remove_leaf(node)

    def refresh(self, node: RadixNode) -> None:
        super().refresh(node)
        self._note_unlocked_path(node)

    def inc_lock_ref(self, node: RadixNode, below: RadixNode | None = None) -> None:
        self._note_unlocked_path(node)
        super().inc_lock_ref(node, below)

    def dec_lock_ref(self, node: RadixNode, release: Release | None = None) -> None:
        super().dec_lock_ref(node, release)
        self._note_unlocked_path(node)

    def evict(self, num_tokens: int) -> None:
        self._evictor.end_answer()
        super().evict(num_tokens)

    def remove_leaf(self, node: RadixNode) -> None:
        if self.second_pool:  # which takes leaves without asking the policy
            self._evictor.note_change(node, evictable=False)
        super().remove_leaf(node)

    def check_integrity(self, locked: Sequence[RadixNode], private_size: int) -> None:
        super().check_integrity(locked, private_size)
        self._evictor.check_integrity(self, {node for node in self._nodes() if not node.lock_ref})

    def _note_unlocked_path(self, node: RadixNode) -> None:
        while not node.lock_ref and node.parent is not None:
            self._changed[node], node = None, node.parent

    def split_node(self, lower: RadixNode, at: int) -> RadixNode:
        self._changed[lower] = None
        return super().split_node(lower, at)

    def _next_victim(self) -> RadixNode:
        victim: RadixNode = self._evictor.next_victim(self)
        return victim

    def _offer(self, node: RadixNode) -> None:
        """There is no heap to keep up."""
