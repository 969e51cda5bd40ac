"""A trace's hits as a function of capacity, for each way of evicting. Capacities are in blocks."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import cache

from kvsim.analysis.hitrate.accesses import Access, Totals
from kvsim.analysis.hitrate.belady import BeladyBound
from kvsim.analysis.hitrate.lru import LruCurve
from kvsim.policies import PolicyError
from kvsim.policies._loading import Policy, load_policy
from kvsim.policies._objects import label_of
from kvsim_traces.collector import collector_paused
from kvsim_traces.errors import InputError

_OCTAVES = 12


class EvictionChoice:
    """A choice of `--eviction`, checked."""

    def __init__(self, spec: object) -> None:
        self.label = spec if isinstance(spec, str) else label_of(spec)
        self.policy: Policy | None = None
        if spec not in ("lru", "belady"):
            with faults_as_input_errors():
                self.policy = load_policy("eviction", spec)
            if getattr(self.policy.factory, "needs_queue", False) or self.policy.needs_engine:
                raise InputError(
                    f"Policy {self.label} looks at the waiting requests or acts on an engine, and "
                    "`kvsim hitrate` has none. Use `kvsim compare` for it."
                )
        self.is_lru = spec == "lru"


class Curves:
    def __init__(
        self, joined: Sequence[Access], accesses: Callable[[], Sequence[Access]], block_tokens: int, seed: int
    ) -> None:
        """`joined` may have heads of lines. `accesses` has none, and is not needed for LRU."""
        self._accesses = cache(accesses)
        self._block_tokens = block_tokens
        self._seed = seed
        self._lru = LruCurve(joined, block_tokens)
        self._belady = cache(lambda: BeladyBound(self._accesses(), block_tokens))
        self.distinct_blocks = self._lru.distinct_blocks
        (self.unbounded,) = self._lru.totals([self.distinct_blocks])

    def whole_curve(self, eviction: EvictionChoice) -> list[int]:
        """Capacities that double up to a cache that never evicts. LRU's points are free, so it gets 4 a doubling."""
        top, cuts = max(self.distinct_blocks - 1, 0).bit_length(), 4 if eviction.is_lru else 1
        octaves = range(max(top - _OCTAVES, 0), top)
        return sorted({1 << top} | {((cuts + cut) << octave) // cuts for octave in octaves for cut in range(cuts)})

    def totals(self, eviction: EvictionChoice, capacities: Sequence[int | None]) -> Iterator[Totals]:
        """None is unbounded."""
        sizes = [self.distinct_blocks if blocks is None else blocks for blocks in capacities]
        if eviction.is_lru:
            return iter(self._lru.totals(sizes))
        return (self._simulate(eviction, blocks) for blocks in sizes)

    def smallest(self, eviction: EvictionChoice, reaches: Callable[[Totals], bool]) -> tuple[int, Totals] | None:
        """Found by bisection, which is exact for LRU and Belady, whose hits never fall as the cache grows."""
        if not reaches(self.unbounded):
            return None
        totals = cache(lambda capacity: next(self.totals(eviction, [capacity])))
        capacity = bisect_left(range(self.distinct_blocks), True, key=lambda capacity: reaches(totals(capacity)))
        return capacity, totals(capacity)

    def _simulate(self, eviction: EvictionChoice, capacity: int) -> Totals:
        from kvsim.analysis.hitrate.tree_cache import TreeCache

        policy = eviction.policy
        if capacity >= self.distinct_blocks:
            return self.unbounded
        if policy is None:
            return self._belady().totals(capacity)
        # A policy's print() must not get into --json.
        with faults_as_input_errors(), redirect_stdout(sys.stderr), collector_paused():
            return TreeCache(self._accesses(), self._block_tokens, capacity, policy, self._seed).run()


@contextmanager
def faults_as_input_errors() -> Iterator[None]:
    try:
        yield
    except PolicyError as error:
        raise InputError(str(error)) from error
