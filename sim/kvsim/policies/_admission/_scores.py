"""The waiting requests by PEEK's score, kept up in the pending tree so that a cycle need not visit every cluster.

A request's score is the sum, over the edges of its path, of each one's tokens times the prompts that have it. A change
of count moves all scores below that edge alike, so each node orders only its own children, by the best request of each.
"""

from bisect import bisect_left, insort
from collections.abc import Iterator
from heapq import heappop, heappush

from kvsim.policies import TreeNode, Waiting

from ._clusters import Clusters
from ._sections import HEAD_TOKENS, QueueSection, Sections
from ._walks import cached_nodes, touched

_Entry = tuple[int, int, int, Waiting, TreeNode]
"""A child, best first: minus its best request's score from the parent down, minus its cluster's size, and its index."""
_Key = tuple[int, int, int, int]
_Candidate = tuple[_Key, Waiting, TreeNode | None, int, int]
"""A request, and the node, that node's score and the place in it from which the search goes on."""
_PARENTS_SIZE = 1 << 40  # a parent is larger than any cluster below it, whatever its count comes to be


class Scores:
    def __init__(self, *, only_pioneers: bool) -> None:
        """With `only_pioneers`, only the oldest counts of the prompts that share their first `HEAD_TOKENS`."""
        self._only_pioneers = only_pioneers
        self._ends: dict[Waiting, TreeNode] = {}
        self._lines: dict[TreeNode, list[_Entry]] = {}
        self._filed: dict[TreeNode, tuple[TreeNode, _Entry]] = {}
        self._stale: dict[TreeNode, None] = {}

    def add(self, request: Waiting) -> None:
        self._ends[request] = request.node
        self._stale.update(touched(request.node))

    def remove(self, request: Waiting) -> None:
        if request in self._ends:
            self._stale.update(touched(self._ends.pop(request)))
            if len(self._stale) > 2 * len(self._ends):  # an order that is seldom read must not hoard dead nodes
                self._update()

    def best_first(self, cached: list[TreeNode], sections: Sections, *, warm: bool) -> Iterator[Waiting]:
        """The warm or the cold requests, by hit, score, size of cluster and age. `cached` is `cached_nodes`.

        A node in the heap stands for its children from some place on, and then for the prompts that end at it.
        """
        self._update()
        heap: list[_Candidate] = []
        skipped = set(cached)
        for node in [node for node in cached if (node.cached_tokens > HEAD_TOKENS) == warm]:
            if not self._is_head(node):
                self._push(heap, skipped, node, node.cached_tokens, _score(node, None), 0)
            elif node.parent is not None and not self._is_head(node.parent) and (pioneer := sections.pioneer(node)):
                heappush(heap, (_key(pioneer, pioneer.cached_tokens, _score(pioneer.node, None)), pioneer, None, 0, 0))
        while heap:
            key, request, above, score, place = heappop(heap)
            while above is not None:  # on the way down to the request, what is next best at each node joins the heap
                self._push(heap, skipped, above, -key[0], score, place + 1)
                line = self._lines.get(above, [])
                above = line[place][4] if place < len(line) and not self._is_head(line[place][4]) else None
                score, place = score + (_edge_score(above) if above else 0), 0
            yield request

    def _push(
        self, heap: list[_Candidate], skipped: set[TreeNode], node: TreeNode, hit: int, score: int, place: int
    ) -> None:
        line = self._lines.get(node, [])
        while place < len(line) and line[place][4] in skipped:  # it has a hit of its own
            place += 1
        if place < len(line):
            minus_score, _, _, request, _ = line[place]
            heappush(heap, (_key(request, hit, score - minus_score), request, node, score, place))
        elif place - len(line) < len(node.ending):
            request = node.ending[place - len(line)]
            heappush(heap, (_key(request, hit, score), request, node, score, place))

    def _is_head(self, node: TreeNode) -> bool:
        return self._only_pioneers and node.depth >= HEAD_TOKENS

    def _update(self) -> None:
        for node in self._stale:
            if node in self._filed:
                above, entry = self._filed.pop(node)
                line = self._lines[above]
                del line[bisect_left(line, entry[:3])]
                if not line:
                    del self._lines[above]
        for node in sorted(self._stale, key=lambda node: -node.depth):
            parent = node.parent
            if parent is not None and (node.ending or len(node.children) > 1) and not self._is_head(parent):
                entry = self._entry(node, parent)
                self._filed[node] = parent, entry
                insort(self._lines.setdefault(parent, []), entry)
        self._stale.clear()

    def _entry(self, node: TreeNode, parent: TreeNode) -> _Entry:
        if node in self._lines:
            below, _, _, best, _ = self._lines[node][0]
            score = _edge_score(node) - below
        else:
            best = node.members[0]
            score = _score(best.node, parent)
        cluster = best.cluster
        size = 1 if cluster is None else _PARENTS_SIZE if cluster is parent else cluster.count
        return -score, -size, best.index, best, node


def _key(request: Waiting, hit: int, score: int) -> _Key:
    cluster = request.cluster
    return -hit, -score, -cluster.count if cluster else -1, request.index


def _edge_score(node: TreeNode) -> int:
    return node.count * (node.depth - node.parent.depth) if node.parent else 0


def _score(node: TreeNode, below: TreeNode | None) -> int:
    """Of the edges down to `node`, from the root or from that ancestor."""
    score = 0
    while node.parent is not None and node is not below:
        score, node = score + _edge_score(node), node.parent
    return score


class ScoredClusters(Clusters):
    """With what lane A needs without `group_major`."""

    def __init__(self) -> None:
        super().__init__()
        self._all, self._pioneers = Scores(only_pioneers=False), Scores(only_pioneers=True)

    def add(self, request: Waiting) -> None:
        super().add(request)
        self._all.add(request)
        self._pioneers.add(request)

    def remove(self, request: Waiting) -> None:
        super().remove(request)
        self._all.remove(request)
        self._pioneers.remove(request)

    def by_request(self, root: TreeNode) -> Iterator[Waiting]:
        """Section by section, the request with the highest score first."""
        cached, sections = cached_nodes(root), Sections()
        yield from self._all.best_first(cached, sections, warm=True)
        yield from self._pioneers.best_first(cached, sections, warm=False)
        yield from sections.only(QueueSection.SIBLING, self._all.best_first(cached, sections, warm=False))
