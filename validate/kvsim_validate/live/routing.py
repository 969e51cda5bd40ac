"""The simulated router, before real replicas."""

from collections.abc import Sequence

import simpy

from kvsim.experiments.loading import LoadedRun
from kvsim.fleet.mirror import MirrorReplica
from kvsim.fleet.routing import Router
from kvsim.hardware.costs import StepCosts
from kvsim.policies import PolicyError
from kvsim.record import Record
from kvsim_traces.errors import InputError
from kvsim_validate.decisions import Shadow
from kvsim_validate.live.step_tail import StepTail


def _mirror(env: simpy.Environment, index: int, run: LoadedRun, steps: StepTail | None) -> MirrorReplica:
    """What a router sees of a real engine: a shadow of its step log.

    That stands in for the cache events that such routers get in production. The check of decisions covers the shadow.
    """
    shadow, followed = Shadow(run), 0

    def follow() -> int:
        nonlocal followed
        if steps is None or run.tiering:
            raise PolicyError(
                f"Router {run.policies.router.label} reads the replicas' caches or queues. kvsim knows those only of "
                "engines that it launches with a step log and without offloading. Choose a router such as cache-aware."
            )
        events = steps.since_reset()
        shadow.follow(events[followed:])
        followed = len(events)
        return shadow.arrivals

    costs = StepCosts(run.deployment, overlap=False, prefix_caching=False)  # never used: it takes no step
    return MirrorReplica(env, index, shadow.scheduler, costs, follow)


class LiveRouter:
    """For one replay, from empty caches."""

    def __init__(self, run: LoadedRun, steps: Sequence[StepTail | None]) -> None:
        env, self._forest = simpy.Environment(), run.forest
        self._replicas = [_mirror(env, index, run, own) for index, own in enumerate(steps)]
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
