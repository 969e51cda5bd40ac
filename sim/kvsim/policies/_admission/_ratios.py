"""Horn's rule over the pending tree: the order with the least weighted wait, where a prefix is computed only once."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from heapq import merge
from itertools import chain, takewhile
from operator import itemgetter
from typing import NamedTuple

from kvsim.policies import TreeNode, Waiting

from ._walks import cached_nodes, touched

_LARGEST_EXPONENT = 600.0  # sums of such weights stay finite


class Scale(NamedTuple):
    """A request weighs e times more than one that arrived `tau_s` later, so the passing of time changes no order."""

    origin_s: float
    tau_s: float
    fixed_tokens: int
    """What a request costs beside its prefill."""


Bundle = tuple[float, int, float, int, tuple[Waiting, ...]]
"""Requests worth serving together, for the prefix that they share: minus their ratio and the first one's index, by
which bundles sort best first, then their weight, their cost and themselves. Plain tuples sort twice as fast as named.
"""
_Part = TreeNode | Waiting
"""Of a cached node: a child that has nothing cached, or a request that ends there."""


class _Frontier:
    """The bundles of one cached node's parts, best first. They all have that node's hit."""

    __slots__ = ("bundles", "cost", "is_sorted", "parts")

    def __init__(self) -> None:
        self.bundles: list[Bundle] = []
        self.parts: dict[_Part, list[Bundle]] = {}
        self.cost = 0
        self.is_sorted = False  # a new one is filled first, and sorted once


class Ratios:
    """A cycle works out again only the parts that a request has joined or left, or that the cache has."""

    def __init__(self) -> None:
        self.scale = Scale(0.0, 1.0, 1)
        self.arrival_sum_s = 0.0
        self._ends: dict[Waiting, TreeNode] = {}
        self._frontiers: dict[TreeNode, _Frontier] = {}
        self._homes: dict[_Part, _Frontier] = {}
        self._stale: dict[_Part, None] = {}

    def add(self, request: Waiting) -> None:
        self._ends[request] = request.node
        self.arrival_sum_s += request.arrival_s
        self._touch(request, request.node)

    def remove(self, request: Waiting) -> None:
        if request in self._ends:
            self._touch(request, self._ends.pop(request))
            self.arrival_sum_s = self.arrival_sum_s - request.arrival_s if self._ends else 0.0
            if not self._ends:
                self.rescale(self.scale)

    def rescale(self, scale: Scale) -> None:
        self.scale = scale
        self._frontiers, self._homes, self._stale = {}, {}, {}

    def update(self, root: TreeNode) -> int:
        """Call it once in a cycle, before the two orders. Returns the tokens that the whole queue has to compute."""
        cached, frontiers, stale = dict.fromkeys(cached_nodes(root)), self._frontiers, self._stale
        for node in [node for node in frontiers if node not in cached]:
            for part in frontiers.pop(node).parts:
                del self._homes[part]
            stale[node] = None
        new = [node for node in cached if node not in frontiers]
        for node in new:
            frontiers[node] = _Frontier()
            stale.update(dict.fromkeys((node, *node.children, *node.ending)))
        for part in stale:
            self._lift(part)
            if isinstance(part, Waiting):
                if part in self._ends and part.node in frontiers:
                    self._place(part, frontiers[part.node], [self._alone(part, 0)])
            elif (
                part.parent
                and part.parent in frontiers
                and part not in frontiers
                and (part.ending or len(part.children) > 1)
            ):
                self._place(part, frontiers[part.parent], self._solve(part, part.parent))
        stale.clear()
        for node in new:
            frontiers[node].bundles.sort()
            frontiers[node].is_sorted = True
        unpaid = sum([_unpaid_tokens(node) for node, frontier in frontiers.items() if frontier.bundles])
        return unpaid + sum([f.cost for f in frontiers.values()]) - len(self._ends) * self.scale.fixed_tokens

    def best_first(self, *, only_warm: bool = False) -> Iterator[Waiting]:
        """`only_warm` ends each node's line at the first bundle whose prompt is not half cached."""
        lines: list[Iterable[Bundle]] = []
        for node, frontier in self._frontiers.items():
            if frontier.bundles and (node.cached_tokens or not only_warm):
                line = _paid(_unpaid_tokens(node), frontier.bundles)
                lines.append(_warm_head(line, node.cached_tokens) if only_warm else line)
        return chain.from_iterable(map(itemgetter(-1), merge(*lines)))

    def _touch(self, request: Waiting, end: TreeNode) -> None:
        self._stale[request] = None
        for node in touched(end):
            self._stale[node] = None

    def _lift(self, part: _Part) -> None:
        if home := self._homes.pop(part, None):
            for bundle in home.parts.pop(part):
                del home.bundles[bisect_left(home.bundles, bundle[:2])]
                home.cost -= bundle[3]

    def _place(self, part: _Part, home: _Frontier, bundles: list[Bundle]) -> None:
        self._homes[part], home.parts[part] = home, bundles
        for bundle in bundles:
            if home.is_sorted:
                insort(home.bundles, bundle)
            else:
                home.bundles.append(bundle)
            home.cost += bundle[3]

    def _solve(self, top: TreeNode, parent: TreeNode) -> list[Bundle]:
        """For a subtree that has nothing cached."""
        if len(top.members) == 1:
            return [self._alone(top.members[0], top.depth - parent.depth)]
        answer: list[Bundle] = []
        unsolved: list[tuple[TreeNode, int, list[Bundle], list[Bundle]]] = [(top, parent.depth, [], answer)]
        for node, _, below, _ in unsolved:
            for child in node.children:
                if len(child.members) == 1:
                    below.append(self._alone(child.members[0], child.depth - node.depth))
                else:
                    unsolved.append((child, node.depth, [], below))
        for node, start, below, above in reversed(unsolved):
            for request in node.ending:
                below.append(self._alone(request, 0))
            below.sort()
            above += _paid(node.depth - start, below)
        return answer

    def _alone(self, request: Waiting, own_tokens: int) -> Bundle:
        origin_s, tau_s, fixed_tokens = self.scale
        weight = math.exp(min((origin_s - request.arrival_s) / tau_s, _LARGEST_EXPONENT))
        cost = fixed_tokens + request.generated_tokens + own_tokens
        return -weight / cost, request.index, weight, cost, (request,)


def _unpaid_tokens(node: TreeNode) -> int:
    return node.depth - node.cached_tokens


def _warm_head(line: Iterable[Bundle], hit: int) -> Iterator[Bundle]:
    return takewhile(lambda bundle: 2 * hit >= bundle[-1][0].prompt_tokens, line)


def _paid(tokens: int, bundles: list[Bundle]) -> Iterable[Bundle]:
    """With the cost of a shared prefix added to the best of the bundles that share it.

    That bundle then takes in the next best, for as long as doing so raises its ratio of weight to cost.
    """
    if not tokens:
        return bundles
    _, first, weight, cost, members = bundles[0]
    cost += tokens
    requests, taken = list(members), 1
    while taken < len(bundles) and bundles[taken][0] <= -weight / cost:
        _, _, more_weight, more_cost, members = bundles[taken]
        weight, cost, taken = weight + more_weight, cost + more_cost, taken + 1
        requests += members
    rest = map(bundles.__getitem__, range(taken, len(bundles)))
    return chain([(-weight / cost, first, weight, cost, tuple(requests))], rest)
