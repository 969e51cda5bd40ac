"""One engine in simulated time: its loop, its step costs, and when it leaps."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Final, cast

import simpy

from kvsim._compiled import Extensible
from kvsim.cache.forest import Node, Path
from kvsim.clock import NEVER_PS, to_ps
from kvsim.engines.output import SchedulerOutput, StepOutput
from kvsim.engines.scheduler import AnyScheduler
from kvsim.fleet.alarm import CLIENT, Alarm
from kvsim.fleet.leap import Leap
from kvsim.hardware.costs import StepCosts
from kvsim.policies import Request
from kvsim.record import Record
from kvsim.tiers.connector import KVConnector

MOST_STEPS_ALONE: Final = 100_000
"""Compiled code hears no Ctrl-C, and finished requests are reported only between two such stretches."""


class SimulatedReplica(Extensible):
    """It is also what a router sees: `kvsim.policies.Replica`."""

    def __init__(
        self,
        env: simpy.Environment,
        index: int,
        scheduler: AnyScheduler,
        costs: StepCosts,
        *,
        leaps: bool,
        on_end: Callable[[Record], None],
    ) -> None:
        self.index = index
        self.scheduler = scheduler
        self.steps = 0
        self.block_tokens = scheduler.block_tokens
        self.kv_tokens = scheduler.kv_tokens
        self._env = env
        self._costs = costs
        self._leaps = leaps
        self._on_end = on_end
        self._inbox: list[tuple[Record, Path]] = []
        self._mail: list[Callable[[], None]] = []
        self._awaited: StepOutput[Any] | None = None  # the step whose end wakes the loop
        self._queued: StepOutput[Any] | None = None  # with overlap, the step queued behind it
        self._leap: Leap | None = None
        self._alarm: Alarm | None = None
        self._prefetching = 0
        self._last_prefill_step = 0
        self._busy_ps = 0  # until then the GPU works for the connector
        self.alone_until_ps: Callable[[], int] = lambda: 0
        self.on_launch: Callable[[SchedulerOutput[Any], int], None] | None = None
        self.before_change: Callable[[int], None] | None = None
        """It is told the last instant at which the scheduler is as it is, but for the leap under way."""
        self.changed: set[int] = set()
        """It adds its index whenever it does anything but leap."""
        self.is_plain = not scheduler.is_hybrid and scheduler.acceptance is None
        """Its hit is the sum of the blocks that it has of each node, and a leap frees none."""

    @property
    def in_flight(self) -> int:
        return self.scheduler.num_unfinished + len(self._inbox) + self._prefetching

    @property
    def waiting(self) -> int:
        return len(self.scheduler.waiting) + len(self._inbox) + self._prefetching

    @property
    def kv_used_tokens(self) -> int:
        self._catch_up()
        return self.scheduler.kv_cache_manager.memory().in_use

    def cached_tokens(self, request: Request) -> int:
        self._catch_up()
        # No engine hits the last token. For a hybrid model that can cost far more than a block.
        num_tokens = request.prompt_tokens - self.scheduler.is_hybrid
        return self.scheduler.kv_cache_manager.num_cached_tokens(request._tokens.keys, num_tokens)  # type: ignore[arg-type]

    def offloaded_tokens(self, request: Request) -> int:
        connector, cached_tokens = self.scheduler.connector, self.cached_tokens(request)
        if connector is None:
            return 0
        path = cast(Path, request._tokens.keys)
        return connector.stored_tokens(path, cached_tokens, request.prompt_tokens, int(self._env.now)) - cached_tokens

    def next_victims(self) -> list[Node] | None:
        """The nodes that it may evict from before it next says that it has changed, or None if it cannot tell."""
        steps, newest = self._steps_ahead(), self._queued or self._awaited
        if not steps or newest is None:
            return []
        spare_tokens = 3 * self.block_tokens  # it allocates whole blocks, and SGLang evicts for two more than it needs
        return self.scheduler.kv_cache_manager.next_victims(len(newest.scheduled.decodes) * (steps + spare_tokens))

    def catch_up_to(self, time_ps: int) -> None:
        """Tell the scheduler of the part of a leap that has happened by then."""
        leap = self._leap
        if leap is not None:
            self._commit(leap, leap.rounds_by(time_ps))

    def notify(self, action: Callable[[], None]) -> None:
        """Its next pass begins with that."""
        self._mail.append(action)
        self._interrupt()

    def report_finished(self) -> None:
        finished, self.scheduler.finished = self.scheduler.finished, []
        for record in finished:
            self._on_end(record)

    def receive(self, record: Record, path: Path) -> None:
        now_ps = ready_ps = int(self._env.now)
        if self.scheduler.connector:
            self._catch_up()
            ready_ps = self.scheduler.prefetch(record, path, now_ps)
        if ready_ps > now_ps:
            self._prefetching += 1
            self.changed.add(self.index)
            Alarm(self._env, ready_ps, CLIENT + 3, partial(self._prefetched, record, path))
        else:
            self._enqueue(record, path)

    def _prefetched(self, record: Record, path: Path, alarm: Alarm) -> None:
        self._prefetching -= 1
        self._enqueue(record, path)

    def _enqueue(self, record: Record, path: Path) -> None:
        """The next pass that takes arrivals will see it."""
        self._inbox.append((record, path))
        self.changed.add(self.index)
        self._interrupt()

    def _interrupt(self) -> None:
        leap = self._leap
        if self._awaited is None:
            if self._alarm is not None:
                self._alarm.cancel()
            self._wake_at(int(self._env.now) + 1)  # after everything else that is sent at this instant
        elif leap is not None and self._alarm is not None and leap.done < leap.rounds:
            self._catch_up()
            if leap.done < leap.rounds:
                leap.rounds = leap.done
                self._alarm.cancel()
                self._wake_at(leap.next_round_ps(leap.rounds))

    def _wake_at(self, time_ps: int) -> None:
        self._alarm = Alarm(self._env, time_ps, self.index, self._loop)

    def _loop(self, alarm: Alarm) -> None:
        """While nothing outside can reach or see the replica, its passes follow one another with no SimPy event."""
        alone_until_ps = self.alone_until_ps()
        wake_ps = self._step(int(self._env.now))
        last_step = self.steps + MOST_STEPS_ALONE
        while wake_ps is not None and wake_ps <= alone_until_ps and self.steps < last_step:
            wake_ps = self._step(wake_ps)
        if wake_ps is None:
            self._alarm = None
        else:
            self._wake_at(wake_ps)
        if self.scheduler.finished:
            self.report_finished()

    def _step(self, now_ps: int) -> int | None:
        """Take a step's output and the arrivals, and schedule. Returns when to go on, or None if the engine is idle."""
        scheduler = self.scheduler
        if self.before_change:
            self.before_change(now_ps - 1)
        scheduler.now_ps = now_ps
        if self._leap is not None:
            self._land(self._leap)
        self._take_inputs(now_ps)
        while True:
            scheduled = scheduler.schedule()
            if scheduler.connector and scheduler.connector.gpu_work_ps:
                self._spend_gpu_time(scheduler.connector)
            output = self._execute(scheduled) if scheduled else None
            self._awaited, self._queued = (self._queued, output) if scheduler.overlap else (output, None)
            if self._awaited is not None:
                return self._leap.next_round_ps(self._leap.rounds) if self._leap else self._awaited.end_ps
            if scheduler.stalled or not (scheduled or scheduler.num_unfinished):
                return now_ps + 1 if self._inbox else scheduler.next_load_ps

    def _take_inputs(self, now_ps: int) -> None:
        scheduler = self.scheduler
        scheduler.now_ps = now_ps
        self.changed.add(self.index)
        if self._awaited is not None:
            scheduler.update_from_output(self._awaited)
        if self._mail:
            mail, self._mail = self._mail, []
            for action in mail:
                action()
        if self._inbox and (self._awaited is None or not self._steps_until_receiving()):
            for record, path in self._inbox:
                scheduler.add_request(record, path)
            self._inbox = []

    def _timer_ps(self) -> int:
        """The last instant before a policy's timer or a transfer calls for a pass."""
        wake_s, load_ps = self.scheduler.wake_s, self.scheduler.next_load_ps
        # It stops a little short, since the policy's timer is compared as a float.
        until_ps = to_ps(min(max(wake_s, 0.0), 1e18) * (1 - 1e-12)) - 2 if wake_s < math.inf else NEVER_PS
        return until_ps if load_ps is None else min(until_ps, load_ps - 1)

    def _steps_until_receiving(self) -> int:
        """A busy engine takes its arrivals after a prefill, and then once in every `recv_interval` steps."""
        return (self._last_prefill_step - self.steps) % self.scheduler.recv_interval

    def _spend_gpu_time(self, connector: KVConnector) -> None:
        """The connector's work goes behind the step that is running, and ahead of the next."""
        running_ps = self._queued.end_ps if self._queued else 0
        self._busy_ps = max(self._busy_ps, self.scheduler.now_ps, running_ps) + connector.gpu_work_ps
        connector.gpu_work_ps = 0

    def _execute(self, scheduled: SchedulerOutput[Any]) -> StepOutput[Any]:
        """Price the step, and begin a leap if it will repeat."""
        scheduler, in_flight = self.scheduler, self._queued
        self.steps += 1
        start_ps = scheduler.now_ps if in_flight is None else in_flight.end_ps
        delayed = self._busy_ps > start_ps or scheduler.blocked_until_ps > start_ps
        if delayed:
            start_ps = max(self._busy_ps, scheduler.blocked_until_ps)
        if self.on_launch:
            self.on_launch(scheduled, start_ps)
        contexts = scheduler.contexts(scheduled.decodes)
        repeats = 0
        if scheduled.prefills:
            self._last_prefill_step = self.steps
        elif self._leaps and not delayed:
            repeats = scheduler.num_repeats(scheduled, in_flight.scheduled if in_flight else None)
            if self._inbox:
                repeats = min(repeats, self._steps_until_receiving())
        if not repeats:
            prefills = [(new, past) for _, new, past in scheduled.prefills] if scheduled.prefills else ()
            end_ps = start_ps + self._costs.step_ps(prefills, contexts)
            return StepOutput(scheduled, self.steps, max(end_ps, scheduled.kv_loaded_ps))
        first_ps, growth_ps, linear_steps = self._costs.decode(contexts)
        output = StepOutput(scheduled, self.steps, start_ps + first_ps)
        rounds = min(repeats, linear_steps - 1)
        leap = self._leap = Leap(output.end_ps, rounds, first_ps, growth_ps, overlap=scheduler.overlap)
        if scheduler.wake_s < math.inf or scheduler.next_load_ps is not None:
            leap.rounds = leap.rounds_by(self._timer_ps())
        return output

    def _steps_ahead(self) -> int:
        """The repeats of its batch that its scheduler is yet to hear of."""
        return self._leap.rounds - self._leap.done if self._leap else 0

    def _catch_up(self) -> None:
        now_ps = int(self._env.now)
        if self.before_change:
            self.before_change(now_ps - 1)
        self.catch_up_to(now_ps)

    def _commit(self, leap: Leap, rounds: int) -> None:
        if rounds > leap.done and (newest := self._queued or self._awaited):
            self.scheduler.leap(newest.scheduled.decodes, rounds - leap.done)
            self.scheduler.note_tokens(newest.scheduled.decodes, leap.token_times(leap.done, rounds))
            leap.done = rounds

    def _land(self, leap: Leap) -> None:
        """End the leap. The steps that were in flight at its start now stand for its last ones."""
        self._commit(leap, leap.rounds)
        self.steps += leap.rounds
        self._leap = None
        if newest := self._queued or self._awaited:
            newest.end_ps = leap.end_ps(leap.rounds)
        for output in (self._awaited, self._queued):
            if output is not None:
                output.step += leap.rounds
