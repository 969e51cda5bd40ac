"""A replica that takes no steps of its own, so that a router can be put before a real engine."""

from collections.abc import Callable

import simpy

from kvsim.engines.scheduler import AnyScheduler
from kvsim.fleet.replica import SimulatedReplica
from kvsim.hardware.costs import StepCosts


class MirrorReplica(SimulatedReplica):
    """The client counts its requests. For the rest, `follow` makes the scheduler repeat the engine's steps so far, and
    returns how many requests have arrived there.
    """

    def __init__(
        self, env: simpy.Environment, index: int, scheduler: AnyScheduler, costs: StepCosts, follow: Callable[[], int]
    ) -> None:
        super().__init__(env, index, scheduler, costs, leaps=False, on_end=lambda record: None)
        self.sent = self.unanswered = 0
        self.is_plain = False  # it changes without notice, so it is asked each time
        self._follow = follow

    @property
    def in_flight(self) -> int:
        return self.unanswered

    @property
    def waiting(self) -> int:
        on_their_way = self.sent - self._follow()
        return len(self.scheduler.waiting) + on_their_way

    def _catch_up(self) -> None:
        self._follow()
