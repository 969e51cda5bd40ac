"""Prefixes for prompts of which a log gives only the length, and how many tokens the server found in its cache.

Each such prompt repeats that many tokens of an earlier prompt, and goes on with tokens of its own:

    turn 1   |-------- 900 --------|
    turn 2   |---- 800 cached ---|---- 400 ----|
    segments |         a         |b|               turn 1 is a, b
                                 |      c      |   turn 2 is a, c

A key must have one length, so segments are made only when it is known where every later prompt branches off.
"""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import pairwise
from operator import attrgetter

from msgspec.structs import force_setattr, replace

from kvsim_traces.caveats import INFERRED_PREFIXES
from kvsim_traces.errors import InputError
from kvsim_traces.format_base import Unnamed
from kvsim_traces.ingest.problems import ReadReport
from kvsim_traces.limits import MAX_SEGMENTS
from kvsim_traces.shared import Sums, extended, head
from kvsim_traces.trace import Prompt, TraceRequest

LARGEST_BLOCK_TOKENS = 128
"""Servers count cached tokens in whole blocks, and OpenAI's are this large."""


class _Stretch:
    """The tokens of a prompt from `start` on. Those before are the first `start` tokens of the `parent`'s prompt."""

    __slots__ = ("cuts", "parent", "quotes_output", "request", "start")

    def __init__(self, request: TraceRequest, parent: "_Stretch | None", start: int) -> None:
        while parent is not None and start <= parent.start:
            parent = parent.parent
        self.quotes_output = False
        if parent is not None:
            source = parent.request
            self.quotes_output = source.prompt_tokens < start == source.prompt_tokens + source.output_tokens
            if not self.quotes_output:  # An output is one segment, so no prompt can branch off inside it.
                start = min(start, source.prompt_tokens)
                parent.cuts.add(start)
        self.request: TraceRequest = request
        self.parent: _Stretch | None = parent
        self.start: int = start
        self.cuts: set[int] = {start, request.prompt_tokens}


class _EarlierPrompts:
    """The latest prompt of each length."""

    def __init__(self) -> None:
        self._lengths: list[int] = []
        self._latest: dict[int, _Stretch] = {}

    def add(self, stretch: _Stretch) -> None:
        tokens = stretch.request.prompt_tokens
        if tokens not in self._latest:
            insort(self._lengths, tokens)
        self._latest[tokens] = stretch

    def shortest_with(self, tokens: int) -> _Stretch | None:
        index = bisect_left(self._lengths, tokens)
        return self._latest[self._lengths[index]] if index < len(self._lengths) else None

    def longest(self) -> _Stretch | None:
        return self._latest[self._lengths[-1]] if self._lengths else None


def has_only_length(request: TraceRequest) -> bool:
    keys = request.segment_keys
    return len(keys) == 1 and isinstance(keys[0], Unnamed) and request.output_segment is None


def rebuild_prefixes(requests: list[TraceRequest], new_key: Callable[[], Hashable], report: ReadReport) -> bool:
    """Rewrite the prompts in place, and say what was inferred. False if the log gives nothing to infer from."""
    counted = [request for request in filter(attrgetter("logged"), requests) if has_only_length(request)]
    for request in counted:
        assert request.logged is not None
        force_setattr(request, "logged", replace(request.logged, prompt_tokens=request.prompt_tokens))
    if not any(map(_cached_tokens, counted)):
        return False
    if over := sum(_cached_tokens(request) > request.prompt_tokens for request in counted):
        report.warn(
            f"Requests have more cached tokens than prompt tokens ({over:,} in all). If the prompt's count leaves the "
            "cached ones out, as Anthropic's does, give --columns cache_read_input_tokens=NAME."
        )
    last_turns: dict[str | None, _Stretch] = {}
    earlier: defaultdict[object, _EarlierPrompts] = defaultdict(_EarlierPrompts)
    stretches = []
    guessed = unexplained = 0
    for request in sorted(requests, key=attrgetter("arrival_s")):
        cached = min(_cached_tokens(request), request.prompt_tokens) if has_only_length(request) else 0
        source = last_turn = last_turns.get(request.session)
        others = earlier[request.namespace]
        if cached and (last_turn is None or cached > last_turn.request.prompt_tokens + last_turn.request.output_tokens):
            source = others.shortest_with(cached) or last_turn or others.longest()
            guessed += source is not last_turn
        repeated = _repeated_tokens(request, cached, source.request, source is last_turn) if source else 0
        unexplained += max(cached - repeated, 0)
        stretches.append(stretch := _Stretch(request, source, repeated))
        if request.output_tokens:  # A rejected request leaves nothing in the cache.
            others.add(stretch)
            if request.session:
                last_turns[request.session] = stretch
    _make_segments(stretches, new_key)
    report.warn(_what_was_inferred(len(counted), guessed, unexplained))
    return True


def repeat_previous_prompts(requests: list[TraceRequest], new_key: Callable[[], Hashable]) -> None:
    """The narrowest reading of the counts: a prompt repeats nothing but its session's previous prompt."""
    last_turns: dict[str | None, _Stretch] = {}
    stretches = []
    for request in sorted(requests, key=attrgetter("arrival_s")):
        source = last_turns.get(request.session)
        repeated = min(_cached_tokens(request), request.prompt_tokens, source.request.prompt_tokens if source else 0)
        stretches.append(_Stretch(request, source, repeated))
        last_turns[request.session] = stretches[-1]
    _make_segments(stretches, new_key)


def _cached_tokens(request: TraceRequest) -> int:
    return (request.logged.cached_tokens or 0) if request.logged else 0


def _repeated_tokens(request: TraceRequest, cached: int, source: TraceRequest, is_last_turn: bool) -> int:
    """An output is one segment, so it is repeated whole or not at all."""
    with_output = source.prompt_tokens + source.output_tokens
    reaches_output = cached > max(source.prompt_tokens, with_output - LARGEST_BLOCK_TOKENS - 1)
    if is_last_turn and reaches_output and with_output <= request.prompt_tokens:
        return with_output
    return min(cached, source.prompt_tokens)


def _make_segments(stretches: list[_Stretch], new_key: Callable[[], Hashable]) -> None:
    """`stretches` are in arrival order, so each comes after its parent."""
    segments, sums = 0, Sums()
    for stretch in [stretch for stretch in stretches if has_only_length(stretch.request)]:
        keys, lengths = _inherited(stretch, new_key, sums)
        own = tuple(end - start for start, end in pairwise(sorted({sums.total(lengths), *stretch.cuts})))
        force_setattr(stretch.request, "segment_keys", extended(keys, [new_key() for _ in own]))
        force_setattr(stretch.request, "segment_tokens", extended(lengths, own))
        segments += len(keys) + len(own)
        if segments > MAX_SEGMENTS:
            raise InputError(f"The rebuilt prefixes are over {MAX_SEGMENTS:,} segments. Read a part with --limit.")


def _inherited(stretch: _Stretch, new_key: Callable[[], Hashable], sums: Sums) -> Prompt:
    if stretch.parent is None:
        return (), ()
    source = stretch.parent.request
    if stretch.quotes_output:
        if source.output_segment is None:
            force_setattr(source, "output_segment", new_key())
        keys = extended(source.segment_keys, [source.output_segment])
        return keys, extended(source.segment_tokens, [source.output_tokens])
    count = bisect_right(sums.running(source.segment_tokens), stretch.start) - 1
    return head(source.segment_keys, count), head(source.segment_tokens, count)


def _what_was_inferred(counted: int, guessed: int, unexplained: int) -> str:
    sentences = [
        f"{INFERRED_PREFIXES}, for {counted:,} prompts without text. Each repeats as much "
        "of its session's previous turn as the server had cached. What that server missed is taken as new, so a larger "
        "cache or a better policy shows no gain over the log."
    ]
    if guessed:
        sentences.append(f"For {guessed:,} with no such turn, the earlier prompt was guessed by its length.")
    if unexplained:
        sentences.append(f"{unexplained:,} cached tokens match nothing earlier in the log, and count as misses.")
    return " ".join(sentences)
