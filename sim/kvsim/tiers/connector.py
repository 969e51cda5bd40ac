"""One replica's KV connector: what an admission can load from the tiers, and what is saved to them as requests go."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from kvsim.cache.forest import Node, Path
from kvsim.hardware.costs import StepCosts
from kvsim.record import Record
from kvsim.tiers.layout import TierLayout
from kvsim.tiers.store import Span, Tier

_LEAST_PREFETCH_TOKENS = 256  # SGLang's threshold


@dataclass
class KVLoad:
    """What the tiers can add to a request's GPU hit."""

    spans: dict[int, list[Span]] = field(default_factory=dict)
    """What has to be read, by tier."""
    saved: dict[int, int] = field(default_factory=dict)
    """The tokens that then need no computing, by tier."""
    segments: list[tuple[int, int]] = field(default_factory=list)
    """As in `Record.reused_segments`."""
    must_wait: bool = False
    """Blocks that it needs are in transfer, so the answer has to be asked for again."""

    @property
    def num_tokens(self) -> int:
        return sum(self.saved.values())

    def add(self, level: int, span: Span, saved_tokens: int) -> None:
        self.spans.setdefault(level, []).append(span)
        self.saved[level] = self.saved.get(level, 0) + saved_tokens


class KVConnector:
    """Tiers that continue the GPU's prefix hit. They are ordered from the nearest."""

    works_in_passes = False
    """It must hear of each of the scheduler's passes."""
    has_whole_prompts = False
    """It leads to a prefill worker."""

    def __init__(self, tiers: Sequence[Tier], costs: StepCosts, block_tokens: int, *, may_recompute: bool) -> None:
        self.tiers = tiers
        self.saves_on_eviction = bool(tiers) and tiers[0].spec.write == "back"
        self.gpu_work_ps = 0
        """GPU time that the connector has used beside the engine's steps. The replica spends it, and resets this."""
        self._layout = tiers[0].spec.layout if tiers else TierLayout(0)
        self._costs = costs
        self._block_tokens = block_tokens
        self._may_recompute = may_recompute
        self._prefetched: dict[int, dict[int, int]] = {}
        self._last_user: dict[Node, Record] = {}

    def match(self, record: Record, path: Path, hit_tokens: int, num_tokens: int, now_ps: int) -> KVLoad | None:
        """vLLM's `get_num_new_matched_tokens`. It changes nothing. The last token is always left to compute."""
        load = self._match(record, path, hit_tokens, num_tokens - 1, now_ps)
        if load.num_tokens and self._layout.has_checkpoints:  # the hit must end at one
            end = max(tier.checkpoints.last(path, hit_tokens + load.num_tokens) for tier in self.tiers)
            load = self._match(record, path, hit_tokens, end, now_ps)
            if hit_tokens + load.num_tokens != end:
                return None
        return load if self._is_worth_it(load, hit_tokens, now_ps) else None

    def stored_tokens(self, path: Path, start: int, end: int, now_ps: int) -> int:
        """Up to where the tiers continue a hit of `start` tokens, for a router."""
        reach = start + self._match_prefix(path, start, end, now_ps).num_tokens
        if self._layout.has_checkpoints:
            return max(start, *[tier.checkpoints.last(path, reach) for tier in self.tiers])
        return reach

    def begin_pass(self, number: int, num_landed: int, now_ps: int) -> None:
        """The scheduler has the outputs of the passes up to number `num_landed`."""

    def end_pass(self, scheduled: Iterable[tuple[Record, Path, int]]) -> None:
        """Each scheduled request comes with the tokens that it has in KV after that step."""

    @property
    def wants_a_pass(self) -> bool:
        return False

    @property
    def next_event_ps(self) -> int | None:
        return None

    def _is_worth_it(self, load: KVLoad, hit_tokens: int, now_ps: int) -> bool:
        if not (load.num_tokens and self._may_recompute):
            return load.num_tokens > 0
        done_ps = max(self.tiers[n].reads.estimate(size, now_ps) for n, size in self._sizes(load.spans).items())
        return done_ps - now_ps <= self._costs.step_ps([(load.num_tokens, hit_tokens)], [])

    def start_load(self, load: KVLoad, record: Record, now_ps: int) -> int:
        """Returns when the KV will be on the GPU."""
        if record.admitted_ps is None:
            saved = [load.saved.get(level, 0) for level in range(len(self.tiers))]
            for level, tokens in self._prefetched.pop(record.position, {}).items():
                # These tokens are in host memory only because they were prefetched from that tier.
                credited = min(tokens, saved[0])
                saved[0] -= credited
                saved[level] += credited
            record.loaded_tokens, record.reused_segments = tuple(saved), tuple(load.segments)
        return self._read(load.spans, now_ps)

    def prefetch(self, record: Record, path: Path, hit_tokens: int, now_ps: int) -> int:
        """Bring what only deeper tiers have into host memory, as SGLang does on arrival. Returns when it is in."""
        load = self.match(record, path, hit_tokens, record.request.prompt_tokens, now_ps)
        deeper = {level: tokens for level, tokens in load.saved.items() if level} if load else {}
        if load is None or self.tiers[0].spec.name != "host" or sum(deeper.values()) < _LEAST_PREFETCH_TOKENS:
            return now_ps
        self._prefetched[record.position] = deeper
        done_ps = self._read({level: load.spans[level] for level in deeper}, now_ps)
        self.tiers[0].put([span for level in deeper for span in load.spans[level]], record, now_ps)
        return max(done_ps, self.tiers[0].writes.estimate(0, now_ps))

    def save_prompt(self, record: Record, path: Path, now_ps: int) -> None:
        self._offer(self.tiers, list(self._spans(path, 0, record.request.prompt_tokens)), record, now_ps)

    def save_output(self, record: Record, path: Path, now_ps: int) -> None:
        if keeping := [tier for tier in self.tiers if tier.spec.outputs and tier.spec.write != "back"]:
            output = list(self._spans(path[-1:], 0, path[-1].end - 1))
            for tier in keeping:
                tier.put(tier.wanted(output), record, now_ps, behind=path[:-1])

    def save_checkpoint(self, path: Path, num_tokens: int, now_ps: int) -> None:
        """A hybrid model's windows and states at that point."""
        node = next(node for node in path if node.end >= num_tokens)
        for tier in self.tiers:
            size_bytes = self._layout.checkpoint_bytes(num_tokens - tier.checkpoints.last(path, num_tokens - 1))
            if tier.accepts_writes(now_ps) and tier.checkpoints.save(node, num_tokens, size_bytes):
                tier.writes.transfer(size_bytes, now_ps)

    def note_admission(self, record: Record, path: Path) -> None:
        if self.saves_on_eviction:
            self._last_user.update(dict.fromkeys(path, record))

    def save_evicted(self, node: Node, start: int, end: int, now_ps: int) -> None:
        self.tiers[0].put([Span(node, start, end)], self._last_user[node], now_ps)

    def _match(self, record: Record, path: Path, start: int, limit: int, now_ps: int) -> KVLoad:
        return self._match_prefix(path, start, limit, now_ps)

    def _match_prefix(self, path: Path, start: int, limit: int, now_ps: int) -> KVLoad:
        load = KVLoad()
        for key, first, end in self._spans(path, start, limit):
            while first < end:
                for level, tier in enumerate(self.tiers):
                    if (reach := min(tier.reach(key, first, now_ps), end)) > first:
                        load.add(level, Span(key, first, reach), reach - first)
                        first = reach
                        break
                else:
                    return load
        return load

    def _spans(self, path: Path, start: int, end: int) -> Iterator[Span]:
        """The whole blocks within `start..end`, node by node."""
        size = self._block_tokens
        for node in path:
            first, stop = max(node.start // size * size, start), min(node.end, end) // size * size
            if first < stop:
                yield Span(node, first, stop)

    def _read(self, spans_by_level: dict[int, list[Span]], now_ps: int) -> int:
        done_ps = now_ps
        for level, size_bytes in self._sizes(spans_by_level).items():
            done_ps = max(done_ps, self.tiers[level].reads.transfer(size_bytes, now_ps))
            self.tiers[level].touch(spans_by_level[level], now_ps)
        return done_ps

    def _sizes(self, spans_by_level: dict[int, list[Span]]) -> dict[int, int]:
        """The bytes to read from each tier. The windows and states at the hit's end come from the nearest."""
        tokens = {level: sum(span.end - span.start for span in spans) for level, spans in spans_by_level.items()}
        sizes = {level: count * self._layout.bytes_per_token for level, count in tokens.items()}
        sizes[min(sizes)] += self._layout.checkpoint_bytes(sum(tokens.values()))
        return sizes

    @staticmethod
    def _offer(tiers: Sequence[Tier], spans: list[Span], record: Record, now_ps: int) -> None:
        for tier in tiers:
            if tier.spec.exclusive:
                tier.touch(spans, now_ps)  # the GPU has them now
            else:
                tier.put(tier.wanted(spans), record, now_ps)
