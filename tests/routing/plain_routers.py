"""The routers' rules as they are stated, reading every replica for every request."""

from collections import defaultdict
from random import Random

from kvsim.policies import SentPrompts


def _cheapest(costs, random):
    least = min(costs)
    return random.choice([index for index, cost in enumerate(costs) if cost == least])


def _spread(values):
    low, high = min(values.values(), default=0), max(values.values(), default=0)
    return {index: (value - low) / (high - low) if high > low else 1.0 for index, value in values.items()}


class LeastLoaded:
    turn = 0

    def route(self, request, replicas):
        chosen = min(replicas[self.turn :] + replicas[: self.turn], key=lambda replica: replica.in_flight)
        self.turn = chosen.index + 1
        return chosen


class CacheAware:
    def __init__(self, balance_abs_threshold=64, record_tokens=2**24):
        self.threshold, self.sent = balance_abs_threshold, SentPrompts(record_tokens)

    def route(self, request, replicas):
        loads, matches = [replica.in_flight for replica in replicas], self.sent.matches(request, len(replicas))
        chosen = max(reversed(matches), key=matches.get, default=None)
        imbalanced = max(loads) - min(loads) > self.threshold and max(loads) > 1.5 * min(loads)
        if imbalanced or matches.get(chosen, 0) <= 0.3 * request.prompt_tokens:
            chosen = loads.index(min(loads))
        self.sent.add(request, chosen)
        return replicas[chosen]


class KvCost:
    def __init__(self, weight=1.0, offloaded=0.0, seed=0):
        self.weight, self.offloaded, self.random, self.sent = weight, offloaded, Random(seed), defaultdict(list)

    def cost(self, replica, new, queued):
        return self.weight * (new + queued) + replica.kv_used_tokens + queued

    def route(self, request, replicas):
        hits = [r.cached_tokens(request) + int(self.offloaded * r.offloaded_tokens(request)) for r in replicas]
        new = [request.prompt_tokens - hit for hit in hits]
        costs = [self.cost(r, new[r.index], sum(self.sent[r.index][::-1][: r.waiting])) for r in replicas]
        chosen = _cheapest(costs, self.random)
        self.sent[chosen].append(new[chosen])
        return replicas[chosen]


class Lmetric(KvCost):
    def cost(self, replica, new, queued):
        return (new + queued) * (replica.in_flight + 1)


class Scorers:
    def __init__(self, *, kv=2.0, host=0.0, cold=0.0, estimated=False, record_tokens=500_000, seed=0):
        self.weights, self.estimated, self.random = (3.0, 2.0, kv, host, cold), estimated, Random(seed)
        self.records, self.last_cold = (SentPrompts(record_tokens, 4096), SentPrompts(1_312_000, 4096)), {}

    def route(self, request, replicas):
        sent, hosts = (
            {index: n / record.compared_tokens(request) for index, n in record.matches(request, len(replicas)).items()}
            for record in self.records
        )
        prefixes = (
            sent if self.estimated else _spread({r.index: n for r in replicas if (n := r.cached_tokens(request))})
        )
        oldest_first = sorted(range(len(replicas)), key=lambda index: self.last_cold.get(index, -1))
        colds = {} if prefixes else _spread({index: -rank for rank, index in enumerate(oldest_first)})
        queues = _spread({r.index: -r.waiting for r in replicas})
        free = {r.index: 1 - r.kv_used_tokens / r.kv_tokens for r in replicas}
        costs = [0.0] * len(replicas)
        for weight, scores in zip(self.weights, (prefixes, queues, free, hosts, colds), strict=True):
            for index, score in scores.items():
                costs[index] -= weight * score
        chosen = _cheapest(costs, self.random)
        for record in self.records:
            record.add(request, chosen)
        if not prefixes:
            self.last_cold[chosen] = request.index
        return replicas[chosen]
