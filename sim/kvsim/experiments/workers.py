"""The engines that one launch command starts, with their tiers and their router."""

from collections.abc import Callable, Sequence
from functools import partial

import simpy

from kvsim.cache.forest import Path
from kvsim.cache.future import TraceFuture
from kvsim.experiments.loading import LoadedRun
from kvsim.fleet.front_end import FrontEnd
from kvsim.fleet.replica import SimulatedReplica
from kvsim.fleet.routing import Router
from kvsim.hardware.costs import StepCosts
from kvsim.record import Record
from kvsim.tiers.connector import KVConnector
from kvsim.tiers.hierarchy import Hierarchy


class Workers:
    """`replicas` has an entry for each scheduler, so under data parallelism one for each rank."""

    def __init__(
        self,
        env: simpy.Environment,
        run: LoadedRun,
        records: list[Record],
        on_end: Callable[[Record], None],
        connect: Callable[[StepCosts], KVConnector] | None = None,
    ) -> None:
        settings, count, in_step = run.settings, run.num_ranks, run.deployment.parallel.dp
        self.future = TraceFuture(records, run.forest) if run.policies.oracle else None
        self.costs = costs = run.step_costs()
        self.hierarchy = Hierarchy(run.tiering, costs, replicas=count, seed=settings.seed) if run.tiering else None
        connectors = self.hierarchy.connectors if self.hierarchy else [connect and connect(costs)] * count
        schedulers = [run.create_scheduler(self.future, connector) for connector in connectors]
        self.replicas: Sequence[SimulatedReplica]
        if in_step == 1:
            create = partial(SimulatedReplica, leaps=not settings.step_by_step, on_end=on_end)
            self.replicas = [create(env, index, scheduler, costs) for index, scheduler in enumerate(schedulers)]
        else:
            from kvsim.fleet.step_group import StepGroup  # most runs start sooner without it

            group = partial(StepGroup, leaps=not settings.step_by_step, on_end=on_end)
            firsts = range(0, count, in_step)
            self.replicas = [r for i in firsts for r in group(env, i, schedulers[i : i + in_step], costs).ranks]
        self._in_step = in_step
        engines = [FrontEnd(costs.front_end) for _ in range(count // run.engine.ranks)]
        self.front_ends = [front_end for front_end in engines for _ in range(run.engine.ranks)]
        """That of each of `replicas`. The ranks of one engine share theirs."""
        self._router = Router(env, run.policies.router, self.replicas, lag_s=settings.router_lag_s, seed=settings.seed)
        self.router_lag = self._router.lag

    @property
    def steps(self) -> int:
        return sum(replica.steps for replica in self.replicas[:: self._in_step])

    def lose_last(self, ranks: int) -> None:
        self._router.lose(ranks)

    def route(self, record: Record, path: Path) -> SimulatedReplica:
        replica = self._router.route(record, path)
        record.replica = replica.index
        return replica
