"""The waiting requests filed by cluster, kept up as they come and go, so that a cycle need not visit them all."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Hashable

from kvsim.policies import TreeNode, Waiting

from ._sections import HEAD_TOKENS
from ._walks import by_arrival, upwards


def head(request: Waiting) -> Hashable:
    """A key that is equal for prompts that share more than their first `HEAD_TOKENS` tokens."""
    return request.prefix_key(HEAD_TOKENS + 1)


Rank = tuple[int, int, TreeNode]
"""Sorts the best cluster first: `-depth * count`, the arrival index of its oldest own request, and the cluster."""


class Clusters:
    def __init__(self) -> None:
        self.own: defaultdict[TreeNode | None, list[Waiting]] = defaultdict(list)
        """By cluster, oldest first, and without those of the clusters below. What shares nothing is under None."""
        self.ranked: list[Rank] = []
        """The clusters that have requests of their own, in ascending order."""
        self.ranked_by_head: dict[Hashable, list[Rank]] = {}
        """The same for each `head`, without the clusters that are no deeper than `HEAD_TOKENS`."""
        self.ranks: dict[TreeNode, Rank] = {}
        self._heads: dict[Waiting, Hashable] = {}
        self._filed: dict[Waiting, tuple[TreeNode | None, TreeNode]] = {}

    def add(self, request: Waiting) -> None:
        self._file(request)
        self._heads[request] = its_head = head(request)
        self._update_path(request.node, its_head)

    def remove(self, request: Waiting) -> None:
        if request in self._filed:
            self._update_path(self._unfile(request), self._heads.pop(request))

    def _update_path(self, end: TreeNode, its_head: Hashable) -> None:
        """A request has joined or left the path to `end`, which changes the counts, and so the ranks, on that path.

        Another request changes its cluster only if it has gained its first fellow in a node, or lost its last.
        """
        path = list(upwards(end))[:-1]
        for node in path:
            if len(node.members) <= 2:
                for request in node.members:
                    if request.cluster is not self._filed[request][0]:
                        self._unfile(request)
                        self._file(request)
        self._rerank(path, its_head)

    def _rerank(self, path: list[TreeNode], its_head: Hashable) -> None:
        alike = self.ranked_by_head.pop(its_head, [])
        for node in path:
            if rank := self.ranks.pop(node, None):
                del self.ranked[bisect_left(self.ranked, rank[:2])]
                if node.depth > HEAD_TOKENS:
                    del alike[bisect_left(alike, rank[:2])]
        for node in path:
            if node in self.own:
                rank = self.ranks[node] = (-node.depth * node.count, self.own[node][0].index, node)
                insort(self.ranked, rank)
                if node.depth > HEAD_TOKENS:
                    insort(alike, rank)
        if alike:
            self.ranked_by_head[its_head] = alike

    def _file(self, request: Waiting) -> None:
        cluster = request.cluster
        self._filed[request] = cluster, request.node
        insort(self.own[cluster], request, key=by_arrival)

    def _unfile(self, request: Waiting) -> TreeNode:
        cluster, end = self._filed.pop(request)
        own = self.own[cluster]
        del own[bisect_left(own, request.index, key=by_arrival)]
        if not own:
            del self.own[cluster]
        return end
