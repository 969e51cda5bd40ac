"""PEEK's two lanes for one cycle: two orders of the whole queue, from which it picks in turn.

Lane A favours large clusters with cached prefixes, and lane B favours the oldest requests. Both go section by section.
Each is produced only as far as it is read, since engines admit few requests at a time. Without `group_major`, lane A
is in `_scores.py`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush, merge
from itertools import chain, filterfalse

from kvsim.policies import Queue, TreeNode, Waiting

from ._clusters import Clusters, Rank, head
from ._sections import HEAD_TOKENS, QueueSection, Sections
from ._walks import by_arrival, cached_nodes, oldest_first


class Lanes:
    def __init__(self, queue: Queue, clusters: Clusters) -> None:
        self._queue = queue
        self._clusters = clusters
        self._warm: list[TreeNode] = []  # the topmost nodes whose members are all warm
        # By cluster, the requests whose hit is longer than that of the rest of their cluster.
        self._ahead: defaultdict[TreeNode | None, list[Waiting]] = defaultdict(list)
        self._sections = Sections()
        for node in cached_nodes(queue.tree):
            if node.parent is not None:
                if node.parent.cached_tokens <= HEAD_TOKENS < node.cached_tokens:
                    self._warm.append(node)
                if node.count == 1:
                    self._ahead[node.members[0].cluster].append(node.members[0])

    def by_age(self) -> Iterator[Waiting]:
        """Lane B: the oldest request first."""
        yield from oldest_first(self._warm)
        for section in (QueueSection.PIONEER, QueueSection.SIBLING):
            yield from self._sections.only(section, self._queue)

    def by_group(self) -> Iterator[Waiting]:
        """Lane A with `group_major`: the best cluster first, and all of its requests together."""
        for section in QueueSection:
            for cluster in self._groups(section):
                ahead = sorted(self._ahead[cluster], key=lambda r: (-r.cached_tokens, r.index))
                yield from self._members(cluster, section, ahead)
            yield from self._oldest_members(None, section)

    def _groups(self, section: QueueSection) -> Iterator[TreeNode]:
        """The section's clusters, best first. Ties go to the cluster with the oldest request in this section.

        `Clusters` ranks by the oldest request of any section. That can only be too early, so a heap corrects it.
        """
        found: list[Rank] = []
        for rank in self._ranked(section):
            while found and found[0][:2] < rank[:2]:
                yield heappop(found)[2]
            worth, _, cluster = rank
            if oldest := next(self._oldest_members(cluster, section), None):
                heappush(found, (worth, oldest.index, cluster))
        yield from (cluster for _, _, cluster in sorted(found))

    def _ranked(self, section: QueueSection) -> Iterable[Rank]:
        """The ranks of all clusters that have a request in the section, and perhaps of others."""
        clusters = self._clusters
        if section is not QueueSection.WARM:
            return clusters.ranked
        heads = {head(node.members[0]) for node in self._warm}
        above = {node.members[0].cluster for node in self._warm if node.count == 1}
        shallow = sorted(clusters.ranks[cluster] for cluster in above if cluster and cluster.depth <= HEAD_TOKENS)
        return merge(shallow, *(clusters.ranked_by_head.get(one, ()) for one in heads))

    def _oldest_members(self, cluster: TreeNode | None, section: QueueSection) -> Iterator[Waiting]:
        if section is QueueSection.WARM and not _is_warm(cluster):
            return iter(sorted((r for r in self._ahead[cluster] if r.cached_tokens > HEAD_TOKENS), key=by_arrival))
        return self._members(cluster, section, [])

    def _members(self, cluster: TreeNode | None, section: QueueSection, ahead: list[Waiting]) -> Iterator[Waiting]:
        """The cluster's requests that are in the section, those of `ahead` first.

        A cluster's own requests can be many. They are not searched if the section can hold none of them, or only one.
        """
        own = self._clusters.own[cluster]
        candidates: Iterable[Waiting] = chain(ahead, filterfalse(ahead.__contains__, own)) if ahead else own
        if _is_warm(cluster):
            return iter(candidates if section is QueueSection.WARM else ())
        if section is QueueSection.WARM:
            candidates = ahead
        elif section is QueueSection.PIONEER and cluster is not None and cluster.depth >= HEAD_TOKENS:
            pioneer = self._sections.pioneer(cluster)
            return iter([pioneer] if pioneer and pioneer.cluster is cluster else ())
        return self._sections.only(section, candidates)


def _is_warm(cluster: TreeNode | None) -> bool:
    return cluster is not None and cluster.cached_tokens > HEAD_TOKENS
