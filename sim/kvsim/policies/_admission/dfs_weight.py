from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter

from kvsim.policies import Queue, TreeNode, Waiting, admission

from ._walks import once_each


@admission("dfs-weight")
class DfsWeight:
    """Go depth first through the cache, into the subtree with the most waiting requests first."""

    def order(self, queue: Queue) -> Iterable[Waiting]:
        return once_each(chain.from_iterable(map(attrgetter("members"), _children_first(queue.tree))))


def _children_first(root: TreeNode) -> Iterator[TreeNode]:
    stack = [(root, False)]
    while stack:
        node, visited = stack.pop()
        if visited:
            yield node
        else:
            stack.append((node, True))
            lightest_first = sorted(node.cached_children, key=lambda child: (child.count, -child.members[0].index))
            stack += ((child, False) for child in lightest_first)
