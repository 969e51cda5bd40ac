"""Finds the pieces that prompts are made of, where a trace gives only single tokens.

As in LZ77, a prompt is covered with copies from earlier ones. Each token then has an origin, the place at which it was
first written, and a piece is a stretch of origins that every prompt has whole or not at all.

The prefix forest gives the copies at a prompt's start. It cannot find a repeat elsewhere, so n-grams are indexed too.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvsim.cache.forest import Forest, Node
from kvsim.policies._tokens import first_difference
from kvsim_traces.shared import Head, family
from kvsim_traces.trace import Trace, TraceRequest

_GRAM_TOKENS = 16
# Any repeat this long holds a whole indexed n-gram. Shorter ones are common phrases, not pieces.
_LEAST_REPEAT_TOKENS = 2 * _GRAM_TOKENS
Keys = Sequence[Hashable]


def in_pieces(trace: Trace, forest: Forest) -> Trace:
    """The trace with its prompts cut into pieces. Any two prompts keep the common prefix that they had."""
    outputs = list(dict.fromkeys(r.output_segment for r in trace.requests if r.output_segment is not None))
    origins = _Origins(outputs)
    first_users: dict[Node, int] = {}
    families: dict[Hashable, list[int]] = {}  # the prompts that are heads of one list are cut together
    for position, request in enumerate(trace.requests):
        node = forest.prompt_end(position)
        while node.parent is not None and first_users.setdefault(node, position) == position:
            node = node.parent
        name: Hashable = (
            position if family(request.segment_keys) is None else (family(request.segment_keys), request.namespace)
        )
        families.setdefault(name, []).append(position)
        origins.add(request.segment_keys, name, first_users.get(node))
    runs = {name: _runs(origins.of(name)) for name in families}
    cuts = sorted({origin for prompt in runs.values() for run in prompt for origin in run} | origins.ends())
    requests = list(trace.requests)
    for name, positions in families.items():
        longest = max((requests[position] for position in positions), key=lambda request: request.prompt_tokens)
        keys, lengths = _cut(longest, runs[name], cuts, outputs)
        ends = list(accumulate(lengths))
        for position in positions:
            count = bisect_left(ends, requests[position].prompt_tokens) + 1
            own = (Head(keys, count), Head(lengths, count)) if positions[1:] else (tuple(keys), tuple(lengths))
            requests[position] = replace(requests[position], segment_keys=own[0], segment_tokens=own[1])
    return replace(trace, requests=requests, detail="pieces")


class _Origins:
    def __init__(self, outputs: list[Hashable]) -> None:
        self._outputs = {key: 2 * number for number, key in enumerate(outputs)}  # spaced, to be pieces of their own
        self._next = 2 * len(outputs)
        self._prompts: list[tuple[Keys, NDArray[np.int64]]] = []
        self._grams: dict[int, tuple[int, int]] = {}  # by hash: the prompt and the place
        self._families: dict[Hashable, tuple[NDArray[np.int64], int]] = {}  # the origins, and how many are known

    def of(self, name: Hashable) -> NDArray[np.int64]:
        origins, known = self._families[name]
        return origins[:known]

    def ends(self) -> set[int]:
        return {int(origins[-1]) + 1 for _, origins in self._prompts}

    def add(self, keys: Keys, name: Hashable, prefix_source: int | None) -> None:
        """`name` is that of its family."""
        room = len(keys.items) if isinstance(keys, Head) else len(keys)
        shared, known = self._families.get(name) or (np.empty(room, dtype=np.int64), 0)
        self._families[name] = shared, max(known, len(keys))
        origins, known = shared[: len(keys)], min(known, len(keys))
        origins[known:] = np.arange(self._next + known, self._next + len(keys), dtype=np.int64)
        self._next += len(keys) + 1
        done = 0
        if prefix_source is not None:
            source_keys, source_origins = self._prompts[prefix_source]
            done = first_difference(keys, source_keys, known, len(source_keys))
            origins[known:done] = source_origins[known:done]
        prefix, fresh = done, []
        for start, copied in self._copies(keys, done):
            fresh.append((done, start))
            done = start + len(copied)
            origins[start:done] = copied
        for start, stop in (*fresh, (done, len(keys))):
            for at in range(start, min(stop, len(keys) - _GRAM_TOKENS + 1), _GRAM_TOKENS):
                self._grams.setdefault(hash(keys[at : at + _GRAM_TOKENS]), (len(self._prompts), at))
        if self._outputs:
            for at in range(prefix, len(keys)):
                if keys[at] in self._outputs:
                    origins[at] = self._outputs[keys[at]]
        self._prompts.append((keys, origins))

    def _copies(self, keys: Keys, done: int) -> Iterator[tuple[int, NDArray[np.int64]]]:
        at = done
        while at <= len(keys) - _GRAM_TOKENS:
            if found := self._grams.get(hash(keys[at : at + _GRAM_TOKENS])):
                (source, origins), shift = self._prompts[found[0]], found[1] - at
                start, stop = _extent(keys, source, shift, at, max(done, -shift))
                if stop - start >= _LEAST_REPEAT_TOKENS:
                    yield start, origins[start + shift : stop + shift]
                    at = done = stop
                    continue
            at += 1


def _extent(keys: Keys, source: Keys, shift: int, at: int, lowest: int) -> tuple[int, int]:
    """The longest range around `at` in which `keys[i] == source[i + shift]`."""
    start = stop = at
    highest = min(len(keys), len(source) - shift)
    for step in (256, _GRAM_TOKENS, 1):
        while stop + step <= highest and keys[stop : stop + step] == source[stop + shift : stop + shift + step]:
            stop += step
    while start > lowest and keys[start - 1] == source[start - 1 + shift]:
        start -= 1
    return start, stop


def _runs(origins: NDArray[np.int64]) -> list[tuple[int, int]]:
    breaks = [0, *(np.flatnonzero(np.diff(origins) != 1) + 1).tolist(), len(origins)]
    return [(int(origins[start]), int(origins[stop - 1]) + 1) for start, stop in pairwise(breaks)]


def _cut(
    request: TraceRequest, runs: list[tuple[int, int]], cuts: list[int], outputs: list[Hashable]
) -> tuple[list[Hashable], list[int]]:
    keys: list[Hashable] = []
    lengths, at = [], 0
    for first, stop in runs:
        for start, end in pairwise(cuts[bisect_left(cuts, first) : bisect_left(cuts, stop) + 1]):
            keys.append(outputs[start // 2] if start < 2 * len(outputs) else ("piece", start))
            lengths.append(sum(request.segment_tokens[at : at + end - start]))
            at += end - start
    return keys, lengths
