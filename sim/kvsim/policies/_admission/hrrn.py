import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import count

from kvsim.policies import Queue, Waiting, admission, require

from ._indexes import ByLength, num_tokens
from ._sections import siblings_last


@admission("hrrn")
class Hrrn:
    """Serve the highest ratio of prefill tokens served while it waited to its own uncached tokens."""

    def __init__(self, fallback_above: int | None = 128, defer_siblings: bool = True) -> None:
        require(fallback_above is None or fallback_above >= 0, "fallback_above must be 0 or more, or none")
        self._fallback_above = fallback_above
        self._defer_siblings = defer_siblings
        self._served_tokens = 0
        self._entered: OrderedDict[Waiting, tuple[int, int]] = OrderedDict()  # the tokens served by then, and its turn
        self._turns = count()
        self._lengths = ByLength()

    def on_arrive(self, request: Waiting, now_s: float) -> None:
        self._entered[request] = self._served_tokens, next(self._turns)
        self._lengths.add(request)

    on_preempt = on_arrive

    def on_admit(self, request: Waiting, cached_tokens: int, now_s: float) -> None:
        self._served_tokens += num_tokens(request) - cached_tokens
        self.on_finish(request, now_s)

    def on_finish(self, request: Waiting, now_s: float) -> None:
        self._entered.pop(request, None)
        self._lengths.remove(request)

    def order(self, queue: Queue) -> Iterable[Waiting]:
        if self._fallback_above is not None and len(queue) > self._fallback_above:
            return iter(queue)
        requests = self._highest_first(queue)
        return siblings_last(requests) if self._defer_siblings else requests

    def _highest_first(self, queue: Queue) -> Iterator[Waiting]:
        """Highest ratio first, by Fagin's threshold algorithm, which reads the queue by age and by length in turn.

        No unread request is older or shorter than the last ones read, and that bounds its ratio.
        """
        seen = set()
        found: list[tuple[tuple[float, int], Waiting]] = []
        for oldest, shortest in zip(self._entered, self._lengths.least_uncached_first(queue.tree), strict=True):
            for request in (oldest, shortest):
                if request not in seen:
                    seen.add(request)
                    heappush(found, (self._rank(request, request), request))
            best_unseen = self._rank(oldest, shortest)
            while found and found[0][0] <= best_unseen:
                yield heappop(found)[1]
        yield from (request for _, request in sorted(found))

    def _rank(self, waited_like: Waiting, sized_like: Waiting) -> tuple[float, int]:
        served_before, turn = self._entered[waited_like]
        uncached = num_tokens(sized_like) - sized_like.cached_tokens
        return (served_before - self._served_tokens) / uncached if uncached else -math.inf, turn
