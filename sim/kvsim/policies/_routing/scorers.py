import math
from random import Random

from kvsim.policies import Fleet, Replica, Request, SentPrompts, require, router

from ._loads import Load, Loads, any_of

Scores = list[tuple[float, int]]
"""Scores from 0 to 1, each with the set of the replicas that have it."""


@router("scorers")
class Scorers:
    """llm-d's scheduler: the highest weighted sum of scores for the cached prefix, a short queue and free KV.

    The prefix score comes from the caches' true contents, or with `estimated` from a record of past routing. That
    record compares 256 blocks and holds 31,250 per replica, of 64 characters each, taken here as 16 tokens.
    `host` weighs a second, larger record that stands for a host tier. `cold` weighs llm-d's no-hit LRU score, which
    spreads the prompts that match nowhere.
    """

    def __init__(
        self,
        prefix: float = 3.0,
        queue: float = 2.0,
        kv: float = 2.0,
        host: float = 0.0,
        cold: float = 0.0,
        estimated: bool = False,
        record_tokens: int = 500_000,
        host_record_tokens: int = 1_312_000,
        compared_tokens: int = 4096,
        seed: int = 0,
    ) -> None:
        self._weights = (prefix, queue, kv, host, cold)
        require(all(0 <= weight < math.inf for weight in self._weights), "weights must be finite and not negative")
        require(min(record_tokens, host_record_tokens, compared_tokens) > 0, "counts of tokens must be positive")
        self._sent = SentPrompts(record_tokens, compared_tokens) if estimated else None
        self._sent_to_host = SentPrompts(host_record_tokens, compared_tokens) if host else None
        self._sees_caches = bool(prefix or cold) and not estimated
        self._last_cold: dict[int, int] = {}
        self._random = Random(seed)
        self._loads = Loads(self._load, reads_kv=kv > 0)

    def route(self, request: Request, replicas: Fleet) -> Replica:
        prefix_weight, queue_weight, kv_weight, host_weight, cold_weight = self._weights
        self._loads.follow(replicas)
        shortest, longest = self._loads.order[0][0], self._loads.order[-1][0]

        def cost(load: Load, scores: tuple[float, float, float]) -> float:
            prefix, host, cold = scores
            queue = (longest - load[0]) / (longest - shortest) if longest > shortest else 1.0
            score = prefix_weight * prefix + queue_weight * queue + kv_weight * (1 - load[1])
            return -(score + host_weight * host + cold_weight * cold)

        count = len(replicas)
        prefixes = _spread(replicas.by_hit(request)) if self._sees_caches else _shares(self._sent, request, count)
        is_cold = cold_weight > 0 and not prefixes[0][0]
        hosts = _shares(self._sent_to_host, request, count)
        colds = self._longest_since_cold(count) if is_cold else [(0.0, (1 << count) - 1)]
        groups = [
            ((p, h, c), bits) for p, ps in prefixes for h, hs in hosts for c, cs in colds if (bits := ps & hs & cs)
        ]
        chosen = any_of(self._loads.cheapest(replicas, groups, cost), self._random)
        for record in (self._sent, self._sent_to_host):
            if record:
                record.add(request, chosen)
        if is_cold:
            self._last_cold[chosen] = request.index
        return replicas[chosen]

    def _load(self, replica: Replica) -> Load:
        return replica.waiting, replica.kv_used_tokens / replica.kv_tokens if self._weights[2] else 0.0

    def _longest_since_cold(self, count: int) -> Scores:
        oldest_first = sorted(range(count), key=lambda index: self._last_cold.get(index, -1))
        return [((count - 1 - rank) / max(count - 1, 1), 1 << index) for rank, index in enumerate(oldest_first)]


def _shares(record: SentPrompts | None, request: Request, count: int) -> Scores:
    """The share of the prompt that the record matches, highest first."""
    if record is None:
        return [(0.0, (1 << count) - 1)]
    compared, groups = record.compared_tokens(request), record.by_match(request, count)
    return [(tokens / compared, groups[tokens]) for tokens in sorted(groups, reverse=True)]


def _spread(by_hit: dict[int, int]) -> Scores:
    """Highest first. Of the hits, the longest becomes 1 and the shortest 0, unless all are equal. A miss is 0."""
    hits = sorted(by_hit, reverse=True)
    high, low = hits[0], hits[-2] if len(hits) > 1 and not hits[-1] else hits[-1]
    return [((hit - low) / (high - low) if hit > low else float(0 < hit == high), by_hit[hit]) for hit in hits]
