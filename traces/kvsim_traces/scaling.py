"""`--users`: the same service with more or fewer users."""

import math
import random
from collections.abc import Hashable, Iterator

from msgspec.structs import replace

from kvsim_traces.errors import InputError
from kvsim_traces.limits import MAX_GENERATED, MAX_SEGMENTS
from kvsim_traces.memory import MemoryGuard
from kvsim_traces.shared import extended, starts_with
from kvsim_traces.token_tree import Keys, whole_keys
from kvsim_traces.trace import Trace, TraceRequest
from kvsim_traces.users import number_users, sent_by_several, shared_depths

# A copy starts near its original, so that busy hours stay busy, and far enough away not to arrive in step with it.
_SPREAD_S = 60.0
_SPREAD_GAPS = 10


def scale_users(trace: Trace, factor: float, seed: int) -> Trace:
    """With one seed, a larger factor only adds users to those of a smaller one."""
    requests = trace.requests
    if (factor - 1) * len(requests) > MAX_GENERATED or factor * sum(
        len(r.segment_keys) for r in requests
    ) > MAX_SEGMENTS:
        raise InputError(f"--users {factor:g} makes {trace.name} too large. Lower it, or read a part with --limit.")
    users = number_users(trace)
    turns: list[list[int]] = [[] for _ in range(max(users) + 1)]
    for position, user in enumerate(users):
        turns[user].append(position)
    wanted = round(factor * len(turns))
    if not wanted:
        raise InputError(f"--users {factor:g} leaves none of the {len(turns):,} users of {trace.name}. Raise it.")
    warnings = [*trace.warnings, *_warnings(trace, turns, factor, wanted)]
    if wanted <= len(turns):
        kept = sorted(position for user in _draw(seed, 0, len(turns))[1][:wanted] for position in turns[user])
        return replace(trace, requests=[requests[position] for position in kept], warnings=tuple(warnings))

    copier, starts = _Copier(trace, users), _Starts([requests[own[0]].arrival_s for own in turns])
    # The second number orders requests that have the same time, which all do in a closed loop.
    placed = [(request.arrival_s, float(position), request) for position, request in enumerate(requests)]
    guard = MemoryGuard("Lower --users, or read a part with --limit.")
    for copy in range(1, math.ceil(wanted / len(turns))):
        rng, chosen = _draw(seed, copy, len(turns))
        for user in chosen[: wanted - copy * len(turns)]:
            first = turns[user][0]
            start_s, rank = starts.near(requests[first].arrival_s, rng), rng.uniform(0, len(requests))
            for position in turns[user]:
                arrival_s = start_s + (requests[position].arrival_s - requests[first].arrival_s)
                placed.append((arrival_s, rank + position - first, copier.copy(position, copy, arrival_s)))
                if guard.is_due(len(requests[position].segment_tokens)):
                    added = len(placed) - len(requests)
                    guard.check("--users adds about", added, max(int((factor - 1) * len(requests)), added))
    placed.sort(key=lambda entry: entry[:2])
    return replace(trace, requests=[request for _, _, request in placed], warnings=tuple(warnings))


def _draw(seed: int, copy: int, users: int) -> tuple[random.Random, list[int]]:
    """That copy's random numbers, and the users in the order in which they are taken for it."""
    rng = random.Random(f"users {seed} {copy}")
    return rng, rng.sample(range(users), users)


def _warnings(trace: Trace, turns: list[list[int]], factor: float, wanted: int) -> Iterator[str]:
    requests = trace.requests
    if inferred := sum(len(own) - 1 for own in turns if requests[own[0]].session is None):
        yield (
            f"--users took {inferred:,} of {len(requests):,} requests, which name no session, for later turns of the "
            "prompts that they extend. Any other prefix that repeats counts as shared between users."
        )
    if not math.isclose(wanted, factor * len(turns), rel_tol=0.02):
        yield f"{trace.name} has only {len(turns):,} users, so --users {factor:g} makes {wanted:,} of them."
    if len(turns) == 1:
        yield f"{trace.name} has one user, so nothing shows what users share. The copies share nothing."
    if requests[turns[-1][0]].arrival_s == requests[0].arrival_s:
        yield (
            f"All users of {trace.name} start at once, so --users changes the amount of work and not its rate. "
            "Set the load with --concurrency."
        )


class _Starts:
    """The period in which users start."""

    def __init__(self, starts_s: list[float]) -> None:
        self._first_s, self._last_s = starts_s[0], starts_s[-1]
        span_s = self._last_s - self._first_s
        self._spread_s = min(max(_SPREAD_S, _SPREAD_GAPS * span_s / len(starts_s)), span_s)

    def near(self, start_s: float, rng: random.Random) -> float:
        """A time past either end is mirrored back, so that the rate is as high at the ends as in the middle."""
        moved_s = start_s + rng.uniform(-self._spread_s, self._spread_s)
        moved_s = self._first_s + abs(moved_s - self._first_s)
        return max(self._last_s - abs(self._last_s - moved_s), self._first_s)


class _Copier:
    def __init__(self, trace: Trace, users: list[int]) -> None:
        self._requests = requests = trace.requests
        self._depths = shared_depths(requests, users)
        self._shared_salts = sent_by_several([(request.cache_salt,) for request in requests], users) | {None}
        # Only pieces are the same wherever they stand. Segment reuse finds a shared one behind private text.
        pieces = trace.detail == "pieces"
        self._shared_pieces = sent_by_several(list(map(whole_keys, requests)), users) if pieces else set()
        self._new_keys: dict[Hashable, Hashable] = {}  # so that each new key is one object
        self._mark = "~"
        self._last: tuple[str, int, Keys, Keys] = ("", 0, (), ())  # the last copy's suffix, depth, old and new keys
        names = [f"{request.id} {request.session} {request.cache_salt}" for request in requests]
        while any(self._mark in name for name in names):  # as in a trace that was scaled before
            self._mark += "~"

    def copy(self, position: int, number: int, arrival_s: float) -> TraceRequest:
        request, depth, suffix = self._requests[position], self._depths[position], f"{self._mark}{number}"
        old, last = request.segment_keys, self._last
        is_next_turn = last[:2] == (suffix, depth) and len(last[2]) > depth and starts_with(old, last[2])
        new = last[3] if is_next_turn else old[:depth]
        new = extended(new, [self._key(old[at], at - depth, suffix) for at in range(len(new), len(old))])
        self._last = suffix, depth, old, new
        output = request.output_segment
        if output is not None and depth <= len(old):
            output = self._key(output, len(old) - depth, suffix)
        private = request.private_segments
        return replace(
            request,
            id=request.id + suffix,
            arrival_s=arrival_s,
            segment_keys=new,
            output_segment=output,
            private_segments=private and tuple(key for key, was in zip(new, old, strict=True) if was in private),
            session=None if request.session is None else request.session + suffix,
            cache_salt=request.cache_salt
            if request.cache_salt in self._shared_salts
            else f"{request.cache_salt}{suffix}",
            logged=None,
        )

    def _key(self, key: Hashable, offset: int, suffix: str) -> Hashable:
        """The first key past the shared prefix is always new, or the copy would hit more than its original could."""
        return key if offset and key in self._shared_pieces else self._new_keys.setdefault((suffix, key), (suffix, key))
