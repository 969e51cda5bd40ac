"""Runs a routing policy."""

from collections.abc import Sequence
from itertools import count

import simpy

from kvsim.cache.forest import Path, as_tokens
from kvsim.clock import to_ps, to_s
from kvsim.fleet.replica import SimulatedReplica
from kvsim.fleet.stale import Lag
from kvsim.fleet.view import FleetView
from kvsim.policies import PolicyError, Replica, Request
from kvsim.policies._errors import FAULTS, blame
from kvsim.policies._loading import Policy
from kvsim.record import Record

_SHORTEST_LAG_PS = to_ps(0.001)


class Router:
    def __init__(
        self, env: simpy.Environment, policy: Policy, replicas: Sequence[SimulatedReplica], *, lag_s: float, seed: int
    ) -> None:
        self._env = env
        self._policy = policy
        self._oracle = policy.oracle
        self._object = policy.create(seed)
        self._replicas = replicas
        self.lag = Lag(max(to_ps(lag_s), _SHORTEST_LAG_PS)) if lag_s else None
        self._fleet = FleetView(replicas, self.lag)
        self._indices = count()

    def lose(self, count: int) -> None:
        """The last replicas have failed, and the policy no longer sees them."""
        self._fleet.lose(count)

    def route(self, record: Record, path: Path) -> SimulatedReplica:
        request = record.request
        view = Request(
            id=request.id,
            prompt_tokens=request.prompt_tokens,
            arrival_s=to_s(record.sent_ps),
            index=next(self._indices),
            tenant=request.tenant,
            session=request.session,
            priority=request.priority,
            max_tokens=request.max_tokens,
            output_tokens=request.output_tokens if self._oracle else None,
            deadline_s=None if request.deadline_s is None else to_s(record.sent_ps) + request.deadline_s,
            hints=dict(request.hints) if request.hints else {},
            _tokens=as_tokens(path[:-1]),
        )
        self._fleet.advance(int(self._env.now))
        try:
            chosen: Replica = self._object.route(view, self._fleet)
        except FAULTS as error:
            raise blame(self._policy.label, error) from error
        if chosen not in self._fleet:
            raise PolicyError(f"Policy {self._policy.label} returned {chosen!r}. Return one of the replicas.")
        self._fleet.note_sent(chosen.index, record, path)
        return self._replicas[chosen.index]
