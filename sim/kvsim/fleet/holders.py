"""Which replicas have each node of the forest cached, so that a prompt's hits take few lookups in a large fleet."""

from collections.abc import Sequence
from typing import cast

from kvsim.cache.forest import Node, Path
from kvsim.policies import Replica, Request
from kvsim.policies._replica import indices
from kvsim.record import Record

_DEEPEST = 32  # few replicas have more nodes of a prompt than this, so those are just asked


class Holders:
    """Its sets of replicas are ints, as in `Fleet`. A replica that may have a node, and is not known to have the whole
    of it, is asked. The answer settles that, until it is sent the node again or evicts from it.
    """

    def __init__(self, views: Sequence[Replica], *, are_plain: bool, unknown: int) -> None:
        """The set `unknown` is always asked. So is a replica that is not plain, if it was ever sent the first node."""
        self._views, self._unknown = views, unknown
        self._depth = _DEEPEST if are_plain else 0
        self._bits = [1 << index for index in range(len(views))]
        self._maybe: dict[Node, int] = {}
        self._whole: dict[Node, int] = {}
        self._sent: list[list[tuple[Record, Path]]] = [[] for _ in views]  # at least those that have not ended
        self._victims: list[Sequence[Node]] = [() for _ in views]
        self._blind = 0  # they may evict anything

    def note_sent(self, index: int, record: Record, path: Path, as_of_ps: int) -> None:
        bit, maybe = self._bits[index], self._maybe
        if self._depth:
            sent = self._sent[index]
            sent.append((record, path))
            if not len(sent) & (len(sent) - 1):
                self._drop_ended(index, as_of_ps)
        for node in path[: min(len(path) - (not path[-1].is_reusable_output), self._depth + 1)]:
            bits = maybe.get(node, 0)
            if not bits & bit:
                maybe[node] = bits | bit if bits else bit

    def note_loss(self, index: int, node: Node, start: int = 0, end: int = 0) -> None:
        if node in self._whole and (bits := self._whole.pop(node) & ~self._bits[index]):
            self._whole[node] = bits

    def note_victims(self, index: int, nodes: Sequence[Node] | None) -> None:
        """A leap's evictions are heard late. Until this is next called, it may evict from those nodes, or from any."""
        self._victims[index] = nodes or ()
        self._blind = self._blind | self._bits[index] if nodes is None else self._blind & ~self._bits[index]
        for node in nodes or ():
            self.note_loss(index, node)

    def by_hit(self, request: Request, everyone: int, as_of_ps: int) -> dict[int, int]:
        path, size = cast(Path, request._tokens.keys), self._views[0].block_tokens
        groups: dict[int, int] = {}
        hits: dict[int, int] = {}  # of those that were asked
        hit, reaching, apart, sighted = 0, everyone & ~self._unknown, everyone & self._unknown, ~self._blind
        for depth, node in enumerate(path[: self._depth]):
            if (end := node.end - node.end % size) == hit:
                continue
            whole = reaching & self._whole.get(node, 0) & sighted
            for index in indices((reaching ^ whole) & self._maybe.get(node, 0)) if whole != reaching else ():
                own = self._ask(index, request, hits)
                if own >= end:
                    whole |= self._note_whole(index, node)
                elif own > hit:
                    apart |= self._bits[index]
                else:
                    self._note_miss(index, node, depth, as_of_ps)
            if whole != reaching and (missing := (reaching ^ whole) & ~apart):
                groups[hit] = missing
            hit, reaching = end, whole
            if not reaching:
                break
        if len(path) > self._depth:
            apart |= reaching & self._maybe.get(path[self._depth], 0)
        if reaching := reaching & ~apart:
            groups[hit] = reaching
        for index in indices(apart):  # their hits need not end with a node
            own = self._ask(index, request, hits)
            groups[own] = groups.get(own, 0) | self._bits[index]
        return groups

    def _ask(self, index: int, request: Request, hits: dict[int, int]) -> int:
        if index not in hits:
            hits[index] = self._views[index].cached_tokens(request)
        return hits[index]

    def _note_whole(self, index: int, node: Node) -> int:
        bit = self._bits[index]
        if node not in self._victims[index]:
            self._whole[node] = self._whole[node] | bit if node in self._whole else bit
        return bit

    def _note_miss(self, index: int, node: Node, depth: int, as_of_ps: int) -> None:
        """Only a request that has the node in its path can bring it back."""
        for record, path in reversed(self._sent[index]):
            if depth < len(path) and path[depth] is node and not _has_ended(record, as_of_ps):
                return
        if bits := self._maybe.pop(node) & ~self._bits[index]:
            self._maybe[node] = bits

    def _drop_ended(self, index: int, as_of_ps: int) -> None:
        self._sent[index] = [each for each in self._sent[index] if not _has_ended(each[0], as_of_ps)]


def _has_ended(record: Record, as_of_ps: int) -> bool:
    return record.finish_ps is not None and record.finish_ps < as_of_ps
