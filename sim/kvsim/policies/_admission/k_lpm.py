from collections.abc import Iterable, Iterator
from itertools import count

from kvsim.policies import Queue, Waiting, admission, require

from ._walks import longest_hit_first, take_turns


@admission("k-lpm")
class KLpm:
    """Serve the oldest request, then k - 1 by longest cached prefix, and repeat."""

    def __init__(self, k: int = 2) -> None:
        require(k >= 1, "k must be 1 or more")
        self._k = k
        self._admitted = 0  # the pattern runs on across cycles, or one admission a cycle would make it FCFS

    def on_admit(self, request: Waiting, cached_tokens: int, now_s: float) -> None:
        self._admitted += 1

    def order(self, queue: Queue) -> Iterable[Waiting]:
        oldest, longest = iter(queue), longest_hit_first(queue.tree)
        return take_turns(self._turns(oldest, longest))

    def _turns(self, oldest: Iterator[Waiting], longest: Iterator[Waiting]) -> Iterator[Iterator[Waiting]]:
        for turn in count(self._admitted):
            yield longest if turn % self._k else oldest
