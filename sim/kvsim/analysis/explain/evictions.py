"""What one replica has evicted, for whom, and when it was last used."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from kvsim.analysis.explain.causes import Evicted
from kvsim.cache.forest import Node, Path, head_of, stretches_to
from kvsim.record import Record

_END = attrgetter("end")


class EvictionEvent(NamedTuple):
    end: int
    room_for: Sequence[Record]
    used_ps: int
    """When a request last released the node."""
    evicted_ps: int


class Evictions:
    def __init__(self) -> None:
        # By node, a stack with the last eviction of each token. Tails are evicted first, so the deepest is lowest.
        self._stacks: dict[Node, list[EvictionEvent]] = {}
        self._gone_from: dict[Node, int] = {}  # the first token that was evicted and has not been computed again
        # The keys of those two, shallow to deep, by the head of their stretch.
        self._with_stacks: defaultdict[Node, list[Node]] = defaultdict(list)
        self._gone: defaultdict[Node, list[Node]] = defaultdict(list)
        # By head too: how far each release went and its time, deep to shallow, unless a later one went as far.
        self._releases: defaultdict[Node, list[tuple[int, int]]] = defaultdict(list)

    def note_release(self, tip: Node, now_ps: int) -> None:
        for node in stretches_to(tip):
            releases = self._releases[head_of(node)]
            while releases and releases[-1][0] <= node.end:
                releases.pop()
            releases.append((node.end, now_ps))

    def add(self, node: Node, start: int, end: int, room_for: Sequence[Record], now_ps: int) -> None:
        head = head_of(node)
        if node not in self._gone_from:
            insort(self._gone[head], node, key=_END)
        self._gone_from[node] = min(start, self._gone_from.get(node, start))
        if node not in self._stacks:
            insort(self._with_stacks[head], node, key=_END)
        stack = self._stacks.setdefault(node, [])
        while stack and stack[-1].end <= end:
            stack.pop()  # those tokens have been computed again since that eviction
        releases = self._releases.get(head, ())
        reaching = bisect_right(releases, -node.end, key=lambda release: -release[0])
        stack.append(EvictionEvent(end, room_for, releases[reaching - 1][1] if reaching else now_ps, now_ps))

    def take_back(self, path: Path) -> Evicted:
        """What a request finds evicted as it is admitted. It then computes that again."""
        first, reach = math.inf, 0
        for node in stretches_to(path[-1]) if self._stacks else ():
            gone, evicted = self._gone.get(head_of(node), []), self._with_stacks.get(head_of(node), [])
            count = bisect_right(gone, node.end, key=_END)
            first = min([first, *map(self._gone_from.pop, gone[:count])])
            del gone[:count]
            if count := bisect_right(evicted, min(node.end, path[-1].start), key=_END):
                reach = max(reach, self._stacks[evicted[count - 1]][0].end)
        return Evicted(first, reach)

    def losses(self, path: Path, start: int, end: int) -> Iterator[tuple[int, EvictionEvent]]:
        """Tokens `start..end` of a path, each with the eviction that took it or else the next deeper one."""
        for index in range(bisect_left(path, start + 1, key=_END), len(path)):
            for eviction in reversed(self._stacks.get(path[index], ())):
                if (reach := min(eviction.end, end)) > start:
                    yield reach - start, eviction
                    start = reach
            if start == end:
                break
