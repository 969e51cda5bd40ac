"""What the routers that weigh a request's prefill have in common."""

from collections import defaultdict
from random import Random

from kvsim.policies import Fleet, Replica, Request, require

from ._loads import Load, Loads, any_of


class PrefillRouter:
    """Sends where `cost` is least, given the replica's `load` and the prefill that the request would add."""

    def __init__(self, seed: int, offloaded: float, *, reads_kv: bool) -> None:
        """`offloaded` is the share of a hit that a token in a tier counts for."""
        require(0 <= offloaded <= 1, "offloaded must be from 0 to 1")
        self._offloaded = offloaded
        self._random = Random(seed)
        self._totals: defaultdict[int, list[int]] = defaultdict(lambda: [0])  # running sums of the prefill sent
        self._loads = Loads(self.load, reads_kv=reads_kv)

    def load(self, replica: Replica) -> Load:
        raise NotImplementedError

    def cost(self, load: Load, new_tokens: int) -> float:
        raise NotImplementedError

    def route(self, request: Request, replicas: Fleet) -> Replica:
        self._loads.follow(replicas)
        hits = self._with_tiers(request, replicas) if self._offloaded else replicas.by_hit(request)
        groups = sorted([(request.prompt_tokens - hit, bits) for hit, bits in hits.items()])
        chosen = any_of(self._loads.cheapest(replicas, groups, self.cost), self._random)
        for new_tokens, bits in groups:
            if bits >> chosen & 1:
                self._totals[chosen].append(self._totals[chosen][-1] + new_tokens)
        return replicas[chosen]

    def queued_tokens(self, replica: Replica) -> int:
        """The prefill that waits on a replica, if its waiting requests are the latest that were sent to it."""
        totals = self._totals[replica.index]
        return totals[-1] - totals[max(len(totals) - 1 - replica.waiting, 0)]

    def _with_tiers(self, request: Request, replicas: Fleet) -> dict[int, int]:
        hits: dict[int, int] = {}
        for replica in replicas:
            hit = replica.cached_tokens(request) + int(self._offloaded * replica.offloaded_tokens(request))
            hits[hit] = hits.get(hit, 0) | 1 << replica.index
        return hits
