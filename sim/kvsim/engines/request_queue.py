"""The waiting queue: in arrival order, by priority, or in the order of an admission policy."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from heapq import heapify, heappop, heappush
from typing import Any, Generic

from kvsim.engines.output import R
from kvsim.policies._host import PolicyHost


class RequestQueue(ABC, Generic[R]):
    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def add_request(self, request: R) -> None: ...

    @abstractmethod
    def remove_request(self, request: R) -> None: ...

    @abstractmethod
    def candidates(self) -> Iterator[R]:
        """The requests to try, in order. The caller removes each one before it asks for the next."""

    def prepend_request(self, request: R) -> None:
        """A queue that has an order of its own ignores the place."""
        self.add_request(request)

    def sort(self) -> None:
        """SGLang calls this before it builds a prefill batch."""

    def repeat_sort(self, times: int) -> None:
        """As that many calls of `sort` would, while nothing enters or leaves the queue or the cache."""

    def hold_order(self) -> None:
        """Settle the whole order now, because the cache may change before all of it has been tried."""

    @property
    def wake_s(self) -> float:
        """When the order may change although nothing has happened."""
        return math.inf


class FcfsRequestQueue(RequestQueue[R]):
    def __init__(self) -> None:
        self._requests: deque[R] = deque()

    def __len__(self) -> int:
        return len(self._requests)

    def add_request(self, request: R) -> None:
        self._requests.append(request)

    def prepend_request(self, request: R) -> None:
        self._requests.appendleft(request)

    def remove_request(self, request: R) -> None:
        self._requests.remove(request)

    def candidates(self) -> Iterator[R]:
        while self._requests:
            yield self._requests[0]


class PriorityRequestQueue(RequestQueue[R]):
    def __init__(self, key: Callable[[R], Any]) -> None:
        """The lowest key goes first. No two requests have the same."""
        self._key = key
        self._heap: list[tuple[Any, R]] = []

    def __len__(self) -> int:
        return len(self._heap)

    def add_request(self, request: R) -> None:
        heappush(self._heap, (self._key(request), request))

    def remove_request(self, request: R) -> None:
        if self._heap[0][1] is request:
            heappop(self._heap)
        else:
            self._heap.remove((self._key(request), request))
            heapify(self._heap)

    def candidates(self) -> Iterator[R]:
        while self._heap:
            yield self._heap[0][1]


class PolicyRequestQueue(RequestQueue[R]):
    """The policy host holds the requests. This only counts them, since the host hears of a pass when it is over."""

    def __init__(self, host: PolicyHost) -> None:
        self._host = host
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add_request(self, request: R) -> None:
        self._count += 1

    def remove_request(self, request: R) -> None:
        self._count -= 1

    def candidates(self) -> Iterator[R]:
        for request in self._host.order():
            yield request._handle

    def hold_order(self) -> None:
        deque(self._host.order(), maxlen=0)

    @property
    def wake_s(self) -> float:
        return self._host.wake_s
