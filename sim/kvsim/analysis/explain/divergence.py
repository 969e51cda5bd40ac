"""Where each prompt first differs from all earlier ones, what repeats after that, and rewrites that would reuse it."""

from bisect import bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from itertools import pairwise
from statistics import median_low
from typing import Any, NamedTuple

from msgspec.structs import replace

from kvsim.cache.forest import Forest, Node
from kvsim.cache.segments import identity_of
from kvsim_traces.shared import Head, family
from kvsim_traces.trace import Trace, TraceRequest

KINDS = {
    "changing": "content that few prompts share, such as a timestamp",
    "new_version": "new content that later prompts repeat, such as a new prompt version",
    "moved": "known content behind other text than before, such as reordered tools",
}
_RARER = 20  # a piece is "changing" if the repeated content after it is this many times as common
Piece = tuple[Hashable, int]


class Divergence(NamedTuple):
    at_token: int
    reusable_tokens: int = 0
    """The tokens from `at_token` on that an earlier request had too."""
    kind: str | None = None
    segment: Hashable = None


class TracePrompts:
    """A trace's prompts in pieces. They are compared in arrival order, with no engine and no eviction."""

    def __init__(self, trace: Trace, forest: Forest) -> None:
        if trace.detail == "tokens":
            from kvsim.analysis.explain.pieces import in_pieces

            trace = in_pieces(trace, forest)
            forest = Forest(trace.requests)
        self._trace = trace
        self._users = _count_users(trace.requests)
        self.divergences: list[Divergence] = []
        nodes: set[Node] = set()
        known: set[Hashable] = set()
        num_known: dict[Hashable, int] = {}  # of a shared list of keys, under one way of identifying them
        for position, request in enumerate(trace.requests):
            node = output = forest.output(position)
            while (parent := node.parent) is not None and parent.parent is not None and parent not in nodes:
                nodes.add(node := parent)
            if output.is_reusable_output:
                nodes.add(output)
            first, start = len(request.segment_keys), request.prompt_tokens
            while start > node.start:
                first -= 1
                start -= request.segment_tokens[first]
            keys, tokens = request.segment_keys[first:], request.segment_tokens[first:]
            behind = list(zip(keys, _identities(request, first), tokens, strict=True))
            self.divergences.append(self._divergence(node.start, behind, known))
            way = family(request.segment_keys), request.namespace, request.tenant, request.private_segments
            known.update(_identities(request, num_known.get(way, 0)))
            if way[0] is not None:
                num_known[way] = max(len(request.segment_keys), num_known.get(way, 0))

    def _divergence(
        self, at_token: int, behind: list[tuple[Hashable, Hashable, int]], known: set[Hashable]
    ) -> Divergence:
        reusable = [(tokens, self._users[key]) for key, identity, tokens in behind if identity in known]
        if not reusable:
            return Divergence(at_token)
        key, identity, _ = behind[0]
        if self._users[key] == 1 or self._users[key] * _RARER <= max(reusable)[1]:
            kind = "changing"
        else:
            kind = "moved" if identity in known else "new_version"
        return Divergence(at_token, sum(tokens for tokens, _ in reusable), kind, key)

    def sites(self, positions: Iterable[int]) -> list[dict[str, Any]]:
        """Those requests' divergences that have reusable tokens after them, the largest first.

        They are grouped by kind, and by `at_token` to within a power of two.
        """
        groups: defaultdict[tuple[str, int], list[int]] = defaultdict(list)
        for position in positions:
            divergence = self.divergences[position]
            if divergence.kind is not None:
                groups[divergence.kind, divergence.at_token.bit_length()].append(position)
        sites = []
        for (kind, _), members in groups.items():
            found = [self.divergences[position] for position in members]
            at_token = median_low(divergence.at_token for divergence in found)
            typical = next(position for position in members if self.divergences[position].at_token == at_token)
            segment = self.divergences[typical].segment
            sites.append(
                {
                    "kind": kind,
                    "at_token": at_token,
                    "requests": len(members),
                    "reusable_tokens": sum(divergence.reusable_tokens for divergence in found),
                    "example": self._trace.requests[typical].id,
                    "segment": segment if isinstance(segment, str) else None,
                }
            )
        return sorted(sites, key=lambda site: site["reusable_tokens"], reverse=True)

    def with_changing_content_last(self) -> Trace:
        return self._rewritten(self._move_rare_pieces_back)

    def with_fixed_order(self) -> Trace:
        return self._rewritten(self._in_first_use_order)

    def _move_rare_pieces_back(self, pieces: list[Piece]) -> list[Piece]:
        """A piece moves behind the following pieces that are at least twice as common, if together they are longer."""
        done: list[Piece] = []  # the end of the prompt, last piece first
        for key, tokens in reversed(pieces):
            place, passed_tokens = len(done), 0
            while place and self._users[done[place - 1][0]] >= 2 * self._users[key]:
                place -= 1
                passed_tokens += done[place][1]
            done.insert(place if passed_tokens > tokens else len(done), (key, tokens))
        return done[::-1]

    def _in_first_use_order(self, pieces: list[Piece]) -> list[Piece]:
        """Adjacent pieces that are about equally common, as a set of tools is, are sorted by their first use."""
        stretches = [0]
        for (before, _), (key, _) in pairwise(pieces):
            fewer, more = sorted((self._users[before], self._users[key]))
            stretches.append(stretches[-1] + (more >= 2 * fewer))
        ranks = [(stretch, self._first_use[key]) for stretch, (key, _) in zip(stretches, pieces, strict=True)]
        return [pieces[place] for place in sorted(range(len(pieces)), key=ranks.__getitem__)]

    @cached_property
    def _first_use(self) -> dict[Hashable, int]:
        return {key: rank for rank, key in enumerate(self._users)}

    def _rewritten(self, arrange: Callable[[list[Piece]], list[Piece]]) -> Trace:
        def rewrite(request: TraceRequest) -> TraceRequest:
            pieces = arrange(list(zip(request.segment_keys, request.segment_tokens, strict=True)))
            keys, tokens = zip(*pieces, strict=True)
            return replace(request, segment_keys=keys, segment_tokens=tokens)

        return replace(self._trace, requests=list(map(rewrite, self._trace.requests)))


def _identities(request: TraceRequest, first: int) -> list[Hashable]:
    private = request.private_segments
    return [identity_of(key, request, private=key in private) for key in request.segment_keys[first:]]


def _count_users(requests: list[TraceRequest]) -> Counter[Hashable]:
    """How many prompts hold each key, in the order of first use."""
    users: Counter[Hashable] = Counter()
    families: dict[int, tuple[dict[Hashable, int], list[int]]] = {}  # where each key first stands; the prompts' lengths
    for request in requests:
        keys = request.segment_keys
        if not isinstance(keys, Head):
            users.update(dict.fromkeys(keys, 1))
            continue
        places, lengths = families.setdefault(id(keys.items), ({}, [0]))
        for place in range(lengths[-1], keys.length):
            places.setdefault(keys.items[place], place)
            users.setdefault(keys.items[place], 0)
        insort(lengths, keys.length)
    for places, lengths in families.values():
        users.update({key: len(lengths) - bisect_right(lengths, place) for key, place in places.items()})
    return users
