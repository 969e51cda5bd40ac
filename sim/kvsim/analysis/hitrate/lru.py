"""LRU's hits at every capacity, from one pass over the trace (Mattson's stack algorithm, on runs of blocks)."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from kvsim.analysis.hitrate.accesses import Access, LineHead, Run, Totals
from kvsim.cache.forest import Line


class LruCurve:
    """A request puts its blocks on top of the stack, head uppermost, so tails are evicted first."""

    def __init__(self, accesses: Sequence[Access], block_tokens: int) -> None:
        self._block_tokens = block_tokens
        self._reuses: list[tuple[int, Run, int]] = []  # the blocks above a run when a prompt of that length wanted it
        # Each storing of a run takes the next slot. Its depth is the sum of the later slots, which are also summed in
        # buckets: two sums in C take less time than a Fenwick tree's loop in Python.
        shift = sum(len(access.stored) for access in accesses).bit_length() // 2
        slots: list[int] = []
        buckets = [0] * (4 << shift)
        slot_of: dict[Run, int] = {}
        lines = _Lines(slot_of, block_tokens)
        has_lines = any(type(run) is LineHead for access in accesses for run in access.stored)
        for access in accesses:
            above = depth = -1
            for run in lines.in_parts(access.looked_up) if has_lines else access.looked_up:
                slot = slot_of.get(run)
                if slot is None:
                    continue
                if slot + 1 != above:
                    bucket = (slot >> shift) + 1
                    depth = sum(slots[slot + 1 : bucket << shift]) + sum(buckets[bucket : (len(slots) >> shift) + 1])
                self._reuses.append((depth, run, access.request.prompt_tokens))
                above, depth = slot, depth + slots[slot]
            for run in lines.replace_parts(access.stored) if has_lines else access.stored:
                slot = slot_of.pop(run, None)
                if slot is not None:
                    slots[slot] -= run.blocks
                    buckets[slot >> shift] -= run.blocks
            for run in reversed(access.stored):
                slot_of[run] = slot = len(slots)
                slots.append(run.blocks)
                buckets[slot >> shift] += run.blocks
        self.distinct_blocks = sum(buckets)

    def totals(self, capacities_blocks: Sequence[int]) -> list[Totals]:
        ordered = sorted(set(capacities_blocks))
        # A run that fits whole in one capacity fits in all larger ones, so it is booked once and summed up after.
        blocks, tokens, shares = [0] * (len(ordered) + 1), [0] * (len(ordered) + 1), [0.0] * (len(ordered) + 1)
        head_blocks, head_shares = [0] * len(ordered), [0.0] * len(ordered)
        for depth, run, prompt_tokens in self._reuses:
            whole = bisect_left(ordered, depth + run.blocks)
            blocks[whole] += run.blocks
            tokens[whole] += run.tokens
            shares[whole] += run.tokens / prompt_tokens
            for cut in range(bisect_right(ordered, depth), whole):
                head_blocks[cut] += ordered[cut] - depth
                head_shares[cut] += (ordered[cut] - depth) / prompt_tokens
        size = self._block_tokens
        wholes = map(Totals, accumulate(blocks), accumulate(tokens), accumulate(shares))
        found = {
            capacity: Totals(full.blocks + heads, full.tokens + heads * size, full.request_shares + share * size)
            for capacity, full, heads, share in zip(ordered, wholes, head_blocks, head_shares, strict=False)
        }
        return [found[capacity] for capacity in capacities_blocks]


class _Lines:
    """Each line's blocks, in parts that were last stored together. Storing a head makes one part of all under it."""

    def __init__(self, slot_of: dict[Run, int], block_tokens: int) -> None:
        self._slot_of, self._block_tokens = slot_of, block_tokens
        self._parts: dict[Line, list[Run]] = {}  # deepest first

    def in_parts(self, runs: list[Run]) -> list[Run]:
        """Those runs, with the stored parts of each head in its place."""
        found = []
        for run in runs:
            if isinstance(run, LineHead):
                parts, count = self._under(run)
                found += parts[len(parts) - count :][::-1]
            else:
                found.append(run)
        return found

    def replace_parts(self, runs: list[Run]) -> list[Run]:
        """As `in_parts`, and each head becomes a part."""
        found = self.in_parts(runs)
        for run in runs:
            if isinstance(run, LineHead):
                parts, count = self._under(run)
                parts[len(parts) - count :] = [run]
        return found

    def _under(self, head: LineHead) -> tuple[list[Run], int]:
        """The line's parts, and how many of the last lie within `head`. One that straddles its end is cut."""
        parts, count = self._parts.setdefault(head.line, []), 0
        while count < len(parts) and (part := parts[-1 - count]).first < head.stop:
            count += 1
            if part.stop > head.stop:
                halves = [self._run(head.stop, part.stop), self._run(part.first, head.stop)]
                self._slot_of.update(dict.fromkeys(halves, self._slot_of.pop(part)))
                parts[len(parts) - count : len(parts) - count + 1] = halves
        return parts, count

    def _run(self, first: int, stop: int) -> Run:
        return Run(first, stop, stop - first, (stop - first) * self._block_tokens)
