"""Why each token of a prompt missed, judged when the request is first scheduled."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from kvsim.cache.forest import Forest, Node, Path
from kvsim.cache.segments import segments
from kvsim.record import Record
from kvsim.tiers.store import Tier
from kvsim_traces.trace import Trace

CAUSES = {
    "first_seen": "first seen",
    "block_rounding": "block rounding",
    "evicted": "evicted",
    "still_computing": "still being computed",
    "other_replica": "on another replica",
    "salted": "salted",
    "recomputed": "recomputed by choice",
    "caching_off": "caching is off",
    "window_released": "window released",
    "no_state": "no state saved there",
}
CHECKPOINT_CAUSES = ("window_released", "no_state")


class Evicted(NamedTuple):
    """How the evictions on its replica bear on a prompt."""

    first: float
    """The first of its tokens that is gone now; infinite if none is."""
    reach: int
    """The end of the deepest tokens that were ever evicted."""


class ComputedPrefixes:
    """How far the requests so far have computed each node of the forest, or will have once they end."""

    def __init__(self) -> None:
        self._ends: dict[Node, int] = {}

    def reach(self, path: Path) -> int:
        """How many leading tokens of the prompt have been computed."""
        node = path[-1].parent
        while node is not None and node not in self._ends:
            node = node.parent
        return 0 if node is None else self._ends[node]

    def add(self, path: Path, *, with_output: bool = True) -> None:
        output = path[-1]
        node = output.parent
        while node is not None and self._ends.get(node) != node.end:
            self._ends[node], node = node.end, node.parent
        if with_output and output.is_reusable_output:
            self._ends.setdefault(output, output.end - 1)  # an output's last token is never fed back, so it has no KV


class FinishedPrefixes:
    """How far one replica has really got with each node of the forest."""

    def __init__(self) -> None:
        self._computed = ComputedPrefixes()
        self._unfinished: dict[Record, tuple[Path, bool]] = {}
        self._prefilled: set[Record] = set()

    def add(self, record: Record, path: Path, *, with_output: bool) -> None:
        self._unfinished[record] = path, with_output

    def reach(self, path: Path) -> int:
        for record, (its_path, with_output) in list(self._unfinished.items()):
            if record.finish_ps is not None:
                del self._unfinished[record]
                self._computed.add(its_path, with_output=with_output)
                self._prefilled.discard(record)
            elif record.first_token_ps is not None and record not in self._prefilled:
                self._computed.add(its_path, with_output=False)
                self._prefilled.add(record)
        return self._computed.reach(path)


class PrefixCauses:
    """Asks how long the hit would have been under ever fewer limits: no eviction, one shared cache, no salts.

    The tokens that lifting a limit would gain are put down to that limit.
    """

    def __init__(
        self, trace: Trace, block_tokens: int, *, caching: bool, checkpoint_cause: str | None, decodes: bool = True
    ) -> None:
        """`checkpoint_cause` is for computed tokens at which a hit could not end. Dense models have none.

        Unless a replica `decodes`, its requests' outputs are on another.
        """
        self._checkpoint_cause, self._decodes = checkpoint_cause, decodes
        self._finished: defaultdict[int | None, FinishedPrefixes] = defaultdict(FinishedPrefixes)
        self._block_tokens = block_tokens
        self._caching = caching
        self._on_replica: defaultdict[int | None, ComputedPrefixes] = defaultdict(ComputedPrefixes)
        self._in_salt, self._in_any_salt = ComputedPrefixes(), ComputedPrefixes()
        self._unsalted = None
        if any(request.cache_salt is not None for request in trace.requests):
            self._unsalted = Forest(without_salts(trace).requests)

    def classify(self, record: Record, path: Path, evicted: Evicted, tiers: Sequence[Tier]) -> Counter[str]:
        prompt_tokens, here = record.request.prompt_tokens, self._on_replica[record.replica]
        in_salt = in_any_salt = self._in_salt.reach(path)
        if self._unsalted:
            unsalted = self._unsalted.path(record.position)
            in_any_salt = self._in_any_salt.reach(unsalted)
            self._in_any_salt.add(unsalted)
        finished = 0
        if self._checkpoint_cause:
            finished = self._finished[record.replica].reach(path)
            self._finished[record.replica].add(record, path, with_output=self._decodes)
        usable = partial(self._usable, prompt_tokens=prompt_tokens)
        reaches = (
            ("caching_off", 0 if self._caching else usable(in_salt)),
            ("recomputed", usable(in_salt) if record.request.skips_cache_read else 0),
            (self._checkpoint_cause, usable(int(min(finished, evicted.first)))),
            ("evicted", usable(min(evicted.reach, in_salt))),
            (self._checkpoint_cause, usable(finished)),
            ("still_computing", usable(here.reach(path))),
            ("other_replica", usable(in_salt)),
            ("block_rounding", in_salt),
            ("salted", in_any_salt),
            ("first_seen", prompt_tokens),
        )
        here.add(path, with_output=self._decodes)
        self._in_salt.add(path)
        causes: Counter[str] = Counter()
        explained = record.cached_tokens
        for cause, reach in reaches:
            if cause and reach > explained:
                causes[cause] += reach - explained
                explained = reach
        return causes

    def _usable(self, tokens: int, prompt_tokens: int) -> int:
        """Engines hit whole blocks, and always compute a prompt's last token."""
        return min(tokens, prompt_tokens - 1) // self._block_tokens * self._block_tokens


class SegmentCauses:
    """Under segment reuse, each segment after the GPU's prefix hit has a cause of its own."""

    def __init__(self) -> None:
        self._keys: set[Hashable] = set()
        self._first_users: dict[Hashable, dict[int | None, Record]] = {}  # by identity, then by replica

    def classify(self, record: Record, path: Path, evicted: Evicted, tiers: Sequence[Tier]) -> Counter[str]:
        request, loaded = record.request, dict(record.reused_segments)
        gpu_hit, last = record.cached_tokens - sum(loaded.values()), request.prompt_tokens - 1
        parts = list(zip(request.segment_keys, segments(request), strict=True))
        causes: Counter[str] = Counter()
        for index, (key, (identity, start, tokens)) in enumerate(parts):
            cause = "recomputed" if index in loaded else self._cause(key, identity, record, tiers)
            if cause == "first_seen" and start < evicted.reach:
                cause = "evicted"  # an earlier output that this prompt repeats: only the GPU had its KV
            causes[cause] += max(min(start + tokens, last) - max(start, gpu_hit), 0) - loaded.get(index, 0)
            if start + tokens > last:
                causes["block_rounding" if cause == "recomputed" else cause] += 1
        for key, (identity, _, _) in parts:
            self._keys.add(key)
            self._first_users.setdefault(identity, {}).setdefault(record.replica, record)
        return +causes

    def _cause(self, key: Hashable, identity: Hashable, record: Record, tiers: Sequence[Tier]) -> str:
        users = self._first_users.get(identity)
        if users is None:
            return "salted" if key in self._keys else "first_seen"
        if entries := [tier.entries[identity] for tier in tiers if identity in tier.entries]:
            written = min(entry.written_ps for entry in entries) <= (record.admitted_ps or 0)
            return "recomputed" if written else "still_computing"
        first = next(iter(users.values())) if tiers[-1].spec.shared else users.get(record.replica)
        if first is None:
            return "other_replica"
        return "still_computing" if first.first_token_ps is None else "evicted"


def without_salts(trace: Trace) -> Trace:
    return replace(trace, requests=[replace(request, cache_salt=None) for request in trace.requests])
