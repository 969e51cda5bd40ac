"""Orders of the waiting requests that are kept up as they come and go, so that a cycle need not sort the queue."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from heapq import merge
from operator import itemgetter
from typing import Any, Protocol

from kvsim.policies import TreeNode, Waiting

from ._walks import cached_nodes, once_each, upwards


class Index(Protocol):
    def add(self, request: Waiting) -> None: ...

    def remove(self, request: Waiting) -> None:
        """The request may not be in the index: one that finishes was usually running, not waiting."""


class Indexed:
    """A base for policies, whose hooks keep `_index` equal to the queue."""

    _index: Index

    def on_arrive(self, request: Waiting, now_s: float) -> None:
        self._index.add(request)

    def on_preempt(self, request: Waiting, now_s: float) -> None:
        self._index.add(request)

    def on_admit(self, request: Waiting, cached_tokens: int, now_s: float) -> None:
        self._index.remove(request)

    def on_finish(self, request: Waiting, now_s: float) -> None:
        self._index.remove(request)


class SortedMembers:
    """Tree nodes' members by a unique key, taken as each joins the queue. A node is sorted when first asked for."""

    def __init__(self, key: Callable[[Waiting], Any]) -> None:
        self._key_of = key
        # Keys are kept, because a step in flight can give a preempted request another token while it waits.
        self._keys: dict[Waiting, Any] = {}
        self._sorted: dict[TreeNode, list[Waiting]] = {}
        self._ends: dict[Waiting, TreeNode] = {}

    def of(self, node: TreeNode) -> list[Waiting]:
        if node not in self._sorted:
            self._sorted[node] = sorted(node.members, key=self._keys.__getitem__)
        return self._sorted[node]

    def add(self, request: Waiting) -> None:
        self._ends[request], self._keys[request] = request.node, self._key_of(request)
        for node in upwards(request.node):
            if node in self._sorted:
                insort(self._sorted[node], request, key=self._keys.__getitem__)

    def remove(self, request: Waiting) -> None:
        for node in upwards(self._ends.pop(request, None)):
            if members := self._sorted.get(node):
                del members[bisect_left(members, self._keys[request], key=self._keys.__getitem__)]
                if node.parent is not None and not node.ending and len(node.children) < 2:  # it has left the tree
                    del self._sorted[node]
        self._keys.pop(request, None)


class ByLength(SortedMembers):
    def __init__(self, tokens_per_s: float = 0.0) -> None:
        """A request counts as that much shorter for each second that it has waited."""
        super().__init__(lambda request: (num_tokens(request) + tokens_per_s * request.arrival_s, request.index))
        self._tokens_per_s = tokens_per_s

    def least_uncached_first(self, root: TreeNode) -> Iterator[Waiting]:
        """A request is listed under each cached node on its path. It comes first under the one that gives its hit."""
        return once_each(map(itemgetter(2), merge(*map(self._uncached, cached_nodes(root)), key=itemgetter(0, 1))))

    def _uncached(self, node: TreeNode) -> Iterator[tuple[float, int, Waiting]]:
        cached = node.cached_tokens
        for request in self.of(node):
            yield num_tokens(request) - cached + self._tokens_per_s * request.arrival_s, request.index, request


def num_tokens(request: Waiting) -> int:
    """What a prefill must cover: after a preemption, that includes the output so far."""
    return request.prompt_tokens + request.generated_tokens
