"""The replicas in order of load, kept up as they change, so that a router need not score them all."""

import math
from bisect import bisect_left, insort
from collections.abc import Callable
from random import Random
from typing import TypeVar

from kvsim.policies import Fleet, Replica

Load = tuple[float, ...]
"""All that a router reads of a replica, but for its hit. Of two that start alike, the later never costs less."""
Trait = TypeVar("Trait")

_ROUNDING = 1e-12  # a later load may seem to cost that share less


class Loads:
    def __init__(self, load: Callable[[Replica], Load], *, reads_kv: bool = False) -> None:
        """With `reads_kv`, a load rises unannounced while its replica decodes. It is read again if it might win."""
        self.order: list[Load] = []
        self._load, self._reads_kv = load, reads_kv
        self._groups: dict[Load, int] = {}
        self._filed: dict[int, Load] = {}
        self._busy = self._unread = 0

    @property
    def least(self) -> int:
        """The set of the replicas that have the first load."""
        return self._groups[self.order[0]]

    def follow(self, replicas: Fleet) -> None:
        """Call it first, for each request."""
        for index in range(len(replicas), len(self._filed)):  # they have failed
            self._unfile(self._filed.pop(index), 1 << index)
        fresh = 0
        for replica in replicas.changed(kv=self._reads_kv):
            self._file(replica)
            if self._reads_kv:
                bit = 1 << replica.index
                self._busy, fresh = self._busy | bit if replica.in_flight else self._busy & ~bit, fresh | bit
        self._unread = self._busy & ~fresh

    def cheapest(self, replicas: Fleet, groups: list[tuple[Trait, int]], cost: Callable[[Load, Trait], float]) -> int:
        """The set of the replicas that cost least. Each is in one of the groups, and the likeliest group is first."""
        least, limit, winners = math.inf, math.inf, 0
        order = self.order
        for trait, bits in groups:
            if bits.bit_count() ** 2 <= len(order):  # so few are sooner read than found
                for replica in replicas.members(bits):
                    index = replica.index
                    value = cost(self._filed[index], trait)
                    if value <= limit and self._unread >> index & 1:
                        value = cost(self._file(replica), trait)
                    if value <= least:
                        winners = winners * (value == least) | 1 << index
                        least, limit = value, value + abs(value) * _ROUNDING
                continue
            place = 0
            while place < len(order):
                load = order[place]
                value, found = cost(load, trait), self._groups[load] & bits
                if value > limit:
                    place = bisect_left(order, (load[0] + 1,), place)
                elif unread := found & self._unread:
                    self._read_again(replicas, unread)
                else:
                    place += 1
                    if found and value <= least:
                        winners = winners * (value == least) | found
                        least, limit = value, value + abs(value) * _ROUNDING
        return winners

    def _read_again(self, replicas: Fleet, bits: int) -> None:
        """Each stays where it is in the order, or moves back."""
        self._unread ^= bits
        for replica in replicas.members(bits):
            self._file(replica)

    def _file(self, replica: Replica) -> Load:
        load, old = self._load(replica), self._filed.get(replica.index)
        if load != old:
            bit = 1 << replica.index
            if old is not None:
                self._unfile(old, bit)
            self._filed[replica.index] = load
            if load in self._groups:
                self._groups[load] |= bit
            else:
                self._groups[load] = bit
                insort(self.order, load)
        return load

    def _unfile(self, load: Load, bit: int) -> None:
        if others := self._groups[load] ^ bit:
            self._groups[load] = others
        else:
            del self._groups[load], self.order[bisect_left(self.order, load)]


def in_flight(replica: Replica) -> Load:
    return (replica.in_flight,)


def first_of(bits: int) -> int:
    """The lowest index in a set of replicas."""
    return (bits & -bits).bit_length() - 1


def any_of(bits: int, random: Random) -> int:
    """Ties are drawn, or an idle fleet would send everything to its first replica."""
    place, index = random.randrange(bits.bit_count()), 0
    while place:
        half = bits.bit_length() // 2
        lower = bits & ((1 << half) - 1)
        if place < lower.bit_count():
            bits = lower
        else:
            place, index, bits = place - lower.bit_count(), index + half, bits >> half
    return index + first_of(bits)
