"""Walks of the pending tree that several policies share. Their cost follows the cache, not the queue."""

from collections.abc import Callable, Iterable, Iterator
from heapq import merge
from itertools import chain, filterfalse, groupby
from operator import attrgetter

from kvsim.policies import TreeNode, Waiting

by_arrival: Callable[[Waiting], int] = attrgetter("index")


def cached_nodes(root: TreeNode) -> list[TreeNode]:
    """The root and every node that the cache reaches into. A request has the hit of the deepest one on its path."""
    nodes = [root]
    for node in nodes:
        nodes += node.cached_children
    return nodes


def hit_levels(root: TreeNode) -> list[list[TreeNode]]:
    """The cached nodes, grouped by hit, longest first."""
    nodes = sorted(cached_nodes(root), key=lambda node: -node.cached_tokens)
    return [list(level) for _, level in groupby(nodes, key=lambda node: node.cached_tokens)]


def upwards(node: TreeNode | None) -> Iterator[TreeNode]:
    while node is not None:
        yield node
        node = node.parent


def touched(end: TreeNode) -> dict[TreeNode, None]:
    """The nodes whose members or parent may have changed, when a request has joined or left the path to `end`.

    A node with two children may have just been split off above one, and one with a single child merged.
    """
    nodes: dict[TreeNode, None] = {}
    for node in upwards(end):
        nodes[node] = None
        if len(node.children) <= 2:
            nodes.update(dict.fromkeys(node.children))
    return nodes


def oldest_first(nodes: Iterable[TreeNode]) -> Iterator[Waiting]:
    return merge(*(node.members for node in nodes), key=by_arrival)


def longest_hit_first(root: TreeNode) -> Iterator[Waiting]:
    """Ties go by arrival."""
    return once_each(chain.from_iterable(map(oldest_first, hit_levels(root))))


def once_each(requests: Iterable[Waiting]) -> Iterator[Waiting]:
    seen = set()
    for request in requests:
        if request not in seen:
            seen.add(request)
            yield request


def take_turns(turns: Iterable[Iterator[Waiting]]) -> Iterator[Waiting]:
    """At each turn, that lane gives its first request that no lane has given. Every lane holds all the requests."""
    picked: set[Waiting] = set()
    for lane in turns:
        request = next(filterfalse(picked.__contains__, lane), None)
        if request is None:
            return
        picked.add(request)
        yield request
