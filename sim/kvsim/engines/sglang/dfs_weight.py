"""The waiting queue under SGLang's `--schedule-policy dfs-weight`.

SGLang looks up every request in each pass, which splits nodes and refreshes their recency. Here only those are looked
up whose match may have changed, and the last of the rest at each node, whose refresh outlasts the others'.
"""

from collections import OrderedDict, deque
from collections.abc import Iterator

from kvsim.cache.forest import Node
from kvsim.cache.radix import RadixNode
from kvsim.engines.request_queue import RequestQueue
from kvsim.engines.sglang.kv_cache_manager import SglangKVCacheManager
from kvsim.engines.sglang.request import SglangRequest


class _Row:
    """The requests whose match ended at one node, in the queue's order. With no node, they are yet to be looked up."""

    def __init__(self, node: RadixNode | None) -> None:
        self.node = node
        self.places: OrderedDict[SglangRequest, tuple[int, Node | None]] = OrderedDict()
        """Each one's place in the row, and the key of the child that would lengthen its match."""
        self._by_key: dict[Node | None, set[SglangRequest]] = {}
        self._added = 0

    def add(self, request: SglangRequest, key: Node | None, *, in_front: bool) -> None:
        self._added += 1
        self.places[request] = -self._added if in_front else self._added, key
        if in_front:
            self.places.move_to_end(request, last=False)
        self._by_key.setdefault(key, set()).add(request)

    def remove(self, request: SglangRequest) -> None:
        key = self.places.pop(request)[1]
        self._by_key[key].remove(request)
        if not self._by_key[key]:
            del self._by_key[key]

    def worth_looking_up(self, node: RadixNode) -> list[SglangRequest]:
        found: set[SglangRequest] = set()
        for key in node.children.keys() & self._by_key.keys():
            found |= self._by_key[key]
        for request in reversed(self.places):
            if request not in found:
                found.add(request)
                break
        return sorted(found, key=self.places.__getitem__)


class DfsWeightQueue(RequestQueue[SglangRequest]):
    def __init__(self, manager: SglangKVCacheManager, *, is_hybrid: bool) -> None:
        self._manager, self._is_hybrid = manager, is_hybrid
        self._rows: deque[_Row] = deque()
        self._row_of: dict[SglangRequest, _Row] = {}

    def __len__(self) -> int:
        return len(self._row_of)

    def add_request(self, request: SglangRequest) -> None:
        if not self._rows or self._rows[-1].node is not None:
            self._rows.append(_Row(None))
        self._put(request, self._rows[-1], in_front=False)

    def prepend_request(self, request: SglangRequest) -> None:
        self._rows.appendleft(_Row(None))
        self._put(request, self._rows[0], in_front=True)

    def remove_request(self, request: SglangRequest) -> None:
        self._row_of.pop(request).remove(request)

    def candidates(self) -> Iterator[SglangRequest]:
        while self._row_of:
            while not self._rows[0].places:
                self._rows.popleft()
            yield next(iter(self._rows[0].places))

    def sort(self) -> None:
        """SGLang's `calc_priority`. It is stable, and the order lasts from one pass to the next."""
        old_rows = [row for row in self._rows if row.places]
        row_at = {row.node: row for row in old_rows if row.node is not None}
        ahead: dict[_Row, list[SglangRequest]] = {row: [] for row in old_rows}  # who joins a row from before it
        for row in old_rows:
            joining = ahead.pop(row)
            for request in self._to_look_up(row):
                node = self._manager.match_prefix(request.path, request.num_tokens)
                if node is not row.node:
                    row.remove(request)
                    new_row = row_at.get(node) or row_at.setdefault(node, _Row(node))
                    if new_row in ahead:
                        ahead[new_row].append(request)
                    else:
                        self._put(request, new_row, in_front=False)
            for request in reversed(joining):
                self._put(request, row, in_front=True)
        self._rows = self._depth_first({node: row for node, row in row_at.items() if row.places})

    def repeat_sort(self, times: int) -> None:
        """A lookup splits a node only the first time, and only the last time counts for recency."""
        for _ in range(min(times, 2)):
            self.sort()

    def _to_look_up(self, row: _Row) -> list[SglangRequest]:
        """A hybrid model's match also moves as states and windows come and go."""
        node = row.node
        if node is None or self._is_hybrid or (node.parent is None and node is not self._manager.tree_cache.root):
            return list(row.places)
        return row.worth_looking_up(node)

    def _put(self, request: SglangRequest, row: _Row, *, in_front: bool) -> None:
        key = None if row.node is None else self._manager.tree_cache.child_key(row.node, request.path)
        row.add(request, key, in_front=in_front)
        self._row_of[request] = row

    def _depth_first(self, row_at: dict[RadixNode, _Row]) -> deque[_Row]:
        weights: dict[RadixNode, int] = {}
        for end, row in row_at.items():
            above: RadixNode | None = end
            while above is not None:
                weights[above] = weights.get(above, 0) + len(row.places)
                above = above.parent
        # Heavier children go first, and a node's own requests last. Building the order backwards needs no recursion.
        rows: deque[_Row] = deque()
        stack = [self._manager.tree_cache.root]
        while stack:
            node = stack.pop()
            if node in row_at:
                rows.appendleft(row_at[node])
            stack += sorted([child for child in node.children.values() if child in weights], key=lambda c: -weights[c])
        return rows
