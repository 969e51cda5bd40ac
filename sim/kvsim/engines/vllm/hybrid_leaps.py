"""Leaps for a hybrid model, whose requests release blocks as they decode, besides taking them."""

from collections.abc import Callable, Iterable
from heapq import heapreplace
from math import fsum

from kvsim.engines.vllm.hybrid_manager import HybridKVCacheManager
from kvsim.engines.vllm.request import VllmRequest


class LeapingKVCacheManager(HybridKVCacheManager):
    """Steps count from 0, the first one after the batch that is scheduled."""

    def num_decode_steps_that_fit(self, requests: list[VllmRequest], wanted: int) -> int:
        wanted = super().num_decode_steps_that_fit(requests, wanted)
        if not wanted or self._refused is None:
            return wanted
        # The head of the queue must go on not fitting. What it needs is known while nothing is evicted.
        request, hit, shortfall = self._refused
        pool, steps = self.block_pool, 0
        if self.connector is None:
            unchanged = self._num_steps_within(pool.num_empty_in_front, requests, wanted)
            steps = self._num_steps_releasing_under(shortfall, requests, unchanged)
        if steps < wanted and self._reserves_full_sequence:  # Whatever becomes of its hit, it needs this much.
            least = self._num_blocks(request.num_tokens - hit.num_tokens) + hit.num_free_blocks + self.watermark_blocks
            least += sum(manager.fewest_blocks_to_admit(request, hit.num_tokens) for manager in self.managers)
            steps = max(steps, self._num_steps_releasing_under(least - pool.num_free_blocks, requests, wanted))
        return steps

    def allocate_decode_steps(self, requests: list[VllmRequest], steps: int) -> None:
        """Only what bears on the order of the free queue is done in turn. While nothing is evicted, that is little."""
        busy = []
        for request in requests:
            end = request.num_computed_tokens = request.num_computed_tokens + steps
            request.num_hashed_tokens = request.num_tokens
            if end > request.num_slots or end > request.release_at or request.has_reusable_output:
                busy.append(request)
        if self._most_growth(len(busy), steps) > self.block_pool.num_empty_in_front:
            self._decode_in_turn(busy, steps, self._next_event)
        elif self._hashes_outputs or self._states:
            self._decode_in_turn(busy, steps, self._before_next_release)
        else:
            self._release_checkpoints(busy, steps)
        for request in busy:
            self._decode(request, 1)

    def _decode_in_turn(
        self, requests: list[VllmRequest], steps: int, next_event: Callable[[VllmRequest], int]
    ) -> None:
        def next_step(request: VllmRequest) -> int:
            return next_event(request) - request.num_computed_tokens + steps

        events = sorted((max(next_step(request), 0), place) for place, request in enumerate(requests))
        while events and events[0][0] < steps:
            step, place = events[0]
            self._decode(requests[place], steps - step)
            heapreplace(events, (max(next_step(requests[place]), step + 1), place))

    def _decode(self, request: VllmRequest, steps_from_end: int) -> None:
        """One step of a leap, for a request whose counts already stand at the end of the leap."""
        start, known = request.num_computed_tokens - steps_from_end, request.num_tokens - steps_from_end + 1
        processed = start - self._counts_in_flight
        if start >= request.num_slots or processed >= request.release_at:
            if self._hashes_outputs and processed >= request.release_at:
                self._cache(request, known - 1)
            self._allocate(request, start, start + 1, processed)
        if request.has_reusable_output:
            self._cache(request, known)

    def _next_event(self, request: VllmRequest) -> int:
        """The computed tokens at the next step in which it takes, releases or publishes a block."""
        event = min(request.num_slots, request.release_at + self._counts_in_flight)
        if request.has_reusable_output and self._enable_caching:
            return min(event, request.num_cacheable_tokens + self._alignment - 1 + self.config.overlap)
        return event

    def _before_next_release(self, request: VllmRequest) -> int:
        """It must have all of its blocks, so that they can be hashed, before any of them goes."""
        return request.release_at + self._counts_in_flight - 1

    def _release_checkpoints(self, requests: list[VllmRequest], steps: int) -> None:
        """The hashed blocks that windows move past. All of a window's other blocks are only counted."""
        events = []
        for kind, manager in enumerate(self.managers):
            for place, request in enumerate(requests):
                if held := request.group_blocks[kind].held[0]:
                    first = request.num_computed_tokens - steps - self._counts_in_flight
                    skipped = manager.num_skipped_blocks(first + steps - 1)
                    events += [
                        (manager.tokens_that_skip(block) - first, place, kind)
                        for _, start, stop in held
                        for block in range(start, stop if stop < skipped else skipped)
                    ]
        for _, place, kind in sorted(events):
            self.managers[kind].release_checkpoint_block(requests[place].group_blocks[kind])

    def _most_growth(self, num_requests: int, steps: int) -> int:
        """At no point of those steps have the requests taken more blocks than this, beyond the empty ones released."""
        each = self._num_blocks(steps)
        for manager in self.managers:
            each += manager.count * min(-(-steps // manager.block_size), manager.most_growth)
        return num_requests * each

    def _num_steps_within(self, free_blocks: int, requests: list[VllmRequest], wanted: int) -> int:
        if self._most_growth(len(requests), wanted) <= free_blocks:
            return wanted
        sizes = [(manager.block_size, manager.count) for manager in self.managers]
        taken = dict.fromkeys([size for size, _ in sizes], 0) | {self.block_size: self._num_blocks(1)}
        for size, count in sizes:
            taken[size] += count
        per_step = len(requests) * fsum([count / size for size, count in taken.items()])
        wanted = min(wanted, int(free_blocks / per_step) + max(taken))  # by then they have taken more than is free
        events = [
            (step, count)
            for size, count in taken.items()
            for request in requests
            for step in range(-request.num_computed_tokens % size, wanted, size)
        ]
        return _first_step_over(events, free_blocks, wanted)

    def _num_steps_releasing_under(self, num_blocks: int, requests: list[VllmRequest], wanted: int) -> int:
        """How many of `wanted` steps surely add fewer blocks than that to the free ones."""
        if num_blocks > len(requests) * sum([manager.count * manager.most_released for manager in self.managers]):
            return wanted
        if num_blocks <= 0:
            return 0
        events = [
            (step, manager.count * manager.most_released)
            for kind, manager in enumerate(self.managers)
            for request in requests
            for step in range(
                max(request.group_blocks[kind].release_at - request.num_computed_tokens, 0),
                wanted,
                manager.release_period,
            )
        ]
        return _first_step_over(events, num_blocks - 1, wanted)


def _first_step_over(events: Iterable[tuple[int, int]], num_blocks: int, otherwise: int) -> int:
    """Each event is a step and a number of blocks."""
    for step, count in sorted(events):
        num_blocks -= count
        if num_blocks < 0:
            return step
    return otherwise
