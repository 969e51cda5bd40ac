from kvsim.policies import Fleet, Replica, Request, router

from .least_loaded import LeastLoaded


@router("session")
class Session:
    """Keep a session on the replica that had its first turn. That turn, and a lone request, go to the least loaded."""

    def __init__(self) -> None:
        self._first = LeastLoaded()
        self._homes: dict[str, int] = {}

    def route(self, request: Request, replicas: Fleet) -> Replica:
        if request.session is None:
            return self._first.route(request, replicas)
        if self._homes.get(request.session, len(replicas)) >= len(replicas):  # it is new, or its replica has failed
            self._homes[request.session] = self._first.route(request, replicas).index
        return replicas[self._homes[request.session]]
