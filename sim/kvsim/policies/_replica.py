"""What a router sees."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol

from kvsim.policies._request import Request


class Replica(Protocol):
    """One engine of the fleet, at the moment when a request is sent."""

    @property
    def index(self) -> int: ...

    @property
    def in_flight(self) -> int:
        """Requests that were routed here and have not ended."""

    @property
    def waiting(self) -> int:
        """Those of them that are not running."""

    @property
    def block_tokens(self) -> int: ...

    @property
    def kv_tokens(self) -> int:
        """The size of its KV pool."""

    @property
    def kv_used_tokens(self) -> int:
        """The part of the pool that running requests hold. What is only cached does not count."""

    def cached_tokens(self, request: Request) -> int:
        """How many leading tokens of the prompt are in its GPU cache."""

    def offloaded_tokens(self, request: Request) -> int:
        """How many more it could load from its tiers. This is current, whatever `--router-lag-s` is."""


class Fleet(Sequence[Replica]):
    """The replicas, by index. Its methods spare a router the reading of every one for every request.

    A *set* of replicas is an int, whose bit `1 << index` stands for that replica.
    """

    @abstractmethod
    def changed(self, *, kv: bool = False) -> list[Replica]:
        """Those whose counts may differ since the last call, which at first is all. The others have only decoded.

        With `kv`, also those whose `kv_used_tokens` may have fallen. That of the others can rise only while they have
        requests in flight.
        """

    @abstractmethod
    def by_hit(self, request: Request) -> dict[int, int]:
        """For each value of `cached_tokens(request)`, the set that has it. Call it from the first request on."""

    def members(self, bits: int) -> list[Replica]:
        """The replicas of a set, by index."""
        return [self[index] for index in indices(bits)]


def indices(bits: int) -> list[int]:
    found = []
    while bits:
        lowest = bits & -bits
        found.append(lowest.bit_length() - 1)
        bits ^= lowest
    return found
