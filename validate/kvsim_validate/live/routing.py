"""The simulated router, before real replicas."""

from collections.abc import Sequence

import simpy

from kvsim.experiments.loading import LoadedRun
from kvsim.fleet.replica import SimulatedReplica
from kvsim.fleet.routing import Router
from kvsim.hardware.costs import StepCosts
from kvsim.policies import PolicyError
from kvsim.record import Record
from kvsim_traces.errors import InputError
from kvsim_validate.decisions import Shadow
from kvsim_validate.live.step_tail import StepTail


class _LiveReplica(SimulatedReplica):
    """What a router sees of a real engine. The client counts its requests, and a shadow of its step log has the rest.

    That stands in for the cache events that such routers get in production. The check of decisions covers the shadow.
    """

    def __init__(self, env: simpy.Environment, index: int, run: LoadedRun, steps: StepTail | None) -> None:
        self._shadow, self._steps, self._followed = Shadow(run), None if run.tiering else steps, 0
        self._router_label = run.policies.router.label
        costs = StepCosts(run.deployment, overlap=False, prefix_caching=False)  # never used: it takes no step
        super().__init__(env, index, self._shadow.scheduler, costs, leaps=False, on_end=lambda record: None)
        self.sent = self.unanswered = 0
        self.is_plain = False  # it changes without notice, so it is asked each time

    @property
    def in_flight(self) -> int:
        return self.unanswered

    @property
    def waiting(self) -> int:
        self._catch_up()
        return len(self.scheduler.waiting) + self.sent - self._shadow.arrivals

    def _catch_up(self) -> None:
        if self._steps is None:
            raise PolicyError(
                f"Router {self._router_label} reads the replicas' caches or queues. kvsim knows those only of engines "
                "that it launches with a step log and without offloading. Choose a router such as cache-aware."
            )
        events = self._steps.since_reset()
        self._shadow.follow(events[self._followed :])
        self._followed = len(events)


class LiveRouter:
    """For one replay, from empty caches."""

    def __init__(self, run: LoadedRun, steps: Sequence[StepTail | None]) -> None:
        env, self._forest = simpy.Environment(), run.forest
        self._replicas = [_LiveReplica(env, index, run, own) for index, own in enumerate(steps)]
        self._router = Router(env, run.policies.router, self._replicas, lag_s=0, seed=run.settings.seed)

    def route(self, record: Record, in_flight: Sequence[int]) -> int:
        for replica, count in zip(self._replicas, in_flight, strict=True):
            replica.unanswered = count
            replica.changed.add(replica.index)
        try:
            index = self._router.route(record, self._forest.path(record.position)).index
        except PolicyError as error:
            raise InputError(str(error)) from error
        self._replicas[index].sent += record.rejection is None
        return index
