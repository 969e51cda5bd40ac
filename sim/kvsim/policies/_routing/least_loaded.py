from kvsim.policies import Fleet, Replica, Request, router

from ._loads import Loads, first_of, in_flight

_FEW = 16  # so few replicas are sooner read than followed


@router("least-loaded")
class LeastLoaded:
    """Send to the replica with the fewest requests in flight. Equals take turns."""

    def __init__(self) -> None:
        self._next = 0
        self._loads = Loads(in_flight)

    def route(self, request: Request, replicas: Fleet) -> Replica:
        if len(replicas) <= _FEW:
            loads = [replica.in_flight for replica in replicas]
            chosen = (loads + loads).index(min(loads), min(self._next, len(loads))) % len(loads)
        else:
            self._loads.follow(replicas)
            least = self._loads.least
            chosen = first_of(least >> self._next << self._next or least)
        self._next = chosen + 1
        return replicas[chosen]
