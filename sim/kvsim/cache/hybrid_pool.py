"""vLLM's block pool for several KV cache groups. Each group besides the first of full attention has a cache."""

from collections.abc import Iterator
from itertools import chain

from kvsim.cache.block_pool import BlockPool
from kvsim.cache.block_runs import BlockRun, oldest_copy
from kvsim.cache.forest import Node
from kvsim.cache.group_cache import GroupCache, GroupCopy, Held, HitParts
from kvsim.cache.memory import EvictionListener


class HybridBlockPool(BlockPool):
    """Its free queue has three parts: empty blocks, superseded Mamba states, and the other cached blocks."""

    def __init__(
        self, num_blocks: int, block_size: int, listeners: list[EvictionListener], *, frees_unhashed_to_back: bool
    ) -> None:
        super().__init__(num_blocks, block_size, listeners, frees_unhashed_to_back=frees_unhashed_to_back)
        self._caches: list[GroupCache] = []
        self._superseded = BlockRun(self._unhashed, 0, 0, 0)
        self._superseded.prev_free = self._superseded.next_free = self._superseded

    def add_groups(self, caches: list[GroupCache]) -> None:
        self._caches += caches

    def freeze(self) -> None:
        super().freeze()
        for cache in self._caches:
            cache.frozen = {}

    def thaw(self) -> None:
        super().thaw()
        for cache in self._caches:
            cache.frozen = None

    def hold(self, parts: HitParts) -> Held:
        """Take a further group's hit out of the free queue. Runs that decoding cut up are joined again."""
        held: Held = []
        deeper = None
        for run, first, stop in reversed(parts):
            if run.first < first or run.stop > stop:
                run = self._isolate(run, first, stop)
            if not run.ref_cnt:
                run.unlink()
                self.num_free_blocks -= stop - first
            run.ref_cnt += 1
            run.hits += 1
            if deeper is not None and deeper.copy is run.copy and deeper.ref_cnt == run.ref_cnt:
                run.stop = deeper.stop
                run.copy.runs.remove(deeper)
                stop = held.pop()[2]
            held.append((run.copy, first, stop))
            deeper = run
        return held[::-1]

    def release(self, held: Held, first: int, stop: int) -> int:
        """Let go of the hashed blocks within `first..stop`, deepest first. Returns how many those were."""
        released, queue = 0, self._queue
        for place in range(len(held) - 1, -1, -1):
            copy, start, end = held[place]
            if start >= stop or end <= first:
                continue
            if end > stop:
                held[place], end = (copy, stop, end), stop
            else:
                del held[place]
            if start < first:
                held.insert(place, (copy, start, first))
                start = first
            released += end - start
            for run in reversed(copy.runs):
                if run.first < end:
                    if run.stop > end:
                        run.split(end)
                    if is_last := run.first <= start:
                        run = run.split(start) if run.first < start else run
                    run.ref_cnt -= 1
                    if not run.ref_cnt:
                        run.link_after(queue.prev_free)
                        self.num_free_blocks += run.stop - run.first
                    if is_last:
                        break
        return released

    def release_first_blocks(self, helds: list[Held]) -> None:
        """As `release` would, for one block of each group. A long window does this for most of its checkpoint."""
        for held in helds:
            copy, block, end = held[0]
            if end > block + 1:
                held[0] = (copy, block + 1, end)
            else:
                del held[0]
            runs = copy.runs
            place = len(runs) - 1
            while runs[place].first > block:
                place -= 1
            run = runs[place]
            if run.first < block:
                run = self._isolate(run, block, block + 1)
            elif run.stop > block + 1:
                run.first += 1
                run = BlockRun(copy, block, block + 1, run.ref_cnt)
                runs.insert(place, run)
            run.ref_cnt -= 1
            if not run.ref_cnt:
                run.link_after(self._queue.prev_free)
                self.num_free_blocks += 1

    def drop(self, cache: GroupCache, node: Node, first: int, stop: int) -> None:
        """Empty every free copy of those blocks."""
        for copy in list(cache.copies.get(node, ())):
            for run in [run for run in copy.runs if not run.ref_cnt and run.first < stop and run.stop > first]:
                run = self._isolate(run, first, stop)
                self.num_empty_in_front += run.stop - run.first
                cache.shorten(run, run.first)

    def deprioritize(self, cache: GroupCache, node: Node, block: int) -> None:
        """That block goes before all cached ones that are not superseded too."""
        found = oldest_copy(cache.copies.get(node, ()), block, block + 1)
        if found and not found[0].ref_cnt:
            run = self._isolate(found[0], block, block + 1)
            run.unlink()
            run.link_after(self._superseded.prev_free)

    def _evict(self, num_blocks: int) -> None:
        superseded, queue = self._superseded, self._queue
        while num_blocks:
            run = queue.next_free if superseded.next_free is superseded else superseded.next_free
            copy = run.copy
            if type(copy) is GroupCopy:
                stop = run.first if run.stop - run.first < num_blocks else run.stop - num_blocks
                num_blocks -= run.stop - stop
                copy.cache.shorten(run, stop)
            else:
                num_blocks -= self._evict_tail(run, num_blocks)

    def _all_runs(self) -> Iterator[BlockRun]:
        yield from super()._all_runs()
        yield from [run for cache in self._caches for copies in cache.copies.values() for c in copies for run in c.runs]

    def _free_runs(self) -> Iterator[BlockRun]:
        return chain(self._superseded.others(), super()._free_runs())

    @staticmethod
    def _isolate(run: BlockRun, first: int, stop: int) -> BlockRun:
        """The part of a further group's run that lies within `first..stop`, as a run of its own."""
        if stop < run.stop:
            run.split(stop)
        return run.split(first) if first > run.first else run
