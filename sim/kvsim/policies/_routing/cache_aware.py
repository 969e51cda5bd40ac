from kvsim.policies import Fleet, Replica, Request, SentPrompts, require, router

from ._loads import Loads, first_of, in_flight


@router("cache-aware")
class CacheAware:
    """SGLang's router: follow the longest match among the prompts that it has sent, unless the loads are far apart.

    It never hears of evictions. Its record holds 2**26 characters per replica, taken here at four to a token.
    """

    def __init__(
        self,
        cache_threshold: float = 0.3,
        balance_abs_threshold: int = 64,
        balance_rel_threshold: float = 1.5,
        record_tokens: int = 2**24,
    ) -> None:
        require(0 <= cache_threshold <= 1, "cache_threshold must be from 0 to 1")
        require(min(balance_abs_threshold, balance_rel_threshold) >= 0, "a balance threshold must not be negative")
        require(record_tokens > 0, "record_tokens must be positive")
        self._cache_threshold = cache_threshold
        self._abs_threshold = balance_abs_threshold
        self._rel_threshold = balance_rel_threshold
        self._sent = SentPrompts(record_tokens)
        self._loads = Loads(in_flight)

    def route(self, request: Request, replicas: Fleet) -> Replica:
        self._loads.follow(replicas)
        least, most = self._loads.order[0][0], self._loads.order[-1][0]
        imbalanced = most - least > self._abs_threshold and most > least * self._rel_threshold
        matched, chosen = (0, 0) if imbalanced else self._sent.longest(request, len(replicas))
        if matched <= self._cache_threshold * request.prompt_tokens:
            chosen = first_of(self._loads.least)
        self._sent.add(request, chosen)
        return replicas[chosen]
