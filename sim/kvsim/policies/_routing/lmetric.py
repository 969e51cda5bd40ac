from kvsim.policies import Replica, router

from ._costs import PrefillRouter
from ._loads import Load


@router("lmetric")
class Lmetric(PrefillRouter):
    """LMetric: the least of tokens to prefill x batch size, both as they would be with this request."""

    def __init__(self, seed: int = 0, offloaded: float = 0.0) -> None:
        super().__init__(seed, offloaded, reads_kv=False)

    def load(self, replica: Replica) -> Load:
        return replica.in_flight, self.queued_tokens(replica)

    def cost(self, load: Load, new_tokens: int) -> float:
        in_flight, queued_tokens = load
        return (new_tokens + queued_tokens) * (in_flight + 1)
