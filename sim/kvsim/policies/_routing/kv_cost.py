import math

from kvsim.policies import Replica, require, router

from ._costs import PrefillRouter
from ._loads import Load


@router("kv-cost")
class KvCost(PrefillRouter):
    """Dynamo's KV router: the least of weight x blocks to prefill + blocks that the requests in flight need."""

    def __init__(self, weight: float = 1.0, seed: int = 0, offloaded: float = 0.0) -> None:
        require(0 <= weight < math.inf, "weight must be finite and not negative")
        super().__init__(seed, offloaded, reads_kv=True)
        self._weight = weight

    def load(self, replica: Replica) -> Load:
        queued_tokens, used_tokens = self.queued_tokens(replica), replica.kv_used_tokens
        return 0, (self._weight + 1) * queued_tokens + used_tokens, queued_tokens, used_tokens

    def cost(self, load: Load, new_tokens: int) -> float:
        # Blocks have one size throughout a fleet, so tokens rank the replicas as blocks would.
        _, _, queued_tokens, used_tokens = load
        return self._weight * (new_tokens + queued_tokens) + used_tokens + queued_tokens
