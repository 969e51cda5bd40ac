"""The ranks of DP attention. Each has a scheduler of its own, and all of them take every step together.

A rank whose batch only repeats is not asked: its cost just grows. If that holds for all ranks, the group leaps.
"""

from collections.abc import Callable, Sequence
from typing import Any

import simpy

from kvsim.clock import NEVER_PS
from kvsim.engines.output import SchedulerOutput, StepOutput
from kvsim.engines.scheduler import AnyScheduler
from kvsim.fleet.alarm import Alarm
from kvsim.fleet.leap import Leap
from kvsim.fleet.replica import MOST_STEPS_ALONE, SimulatedReplica
from kvsim.hardware.costs import StepCosts
from kvsim.hardware.lines import highest
from kvsim.record import Record


class Rank(SimulatedReplica):
    """It is what a router sees. Its loop is its group's."""

    group: "StepGroup"

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.is_idle = True
        self.batch: SchedulerOutput[Any] | None = None
        """Its part of the newest step, which takes it `work_ps` for `tokens` and `sequences`."""
        self.work_ps = self.growth_ps = self.tokens = self.sequences = 0
        self.repeats = 0
        """How many more passes would give that batch again, before `until_ps`."""
        self.until_ps = NEVER_PS
        self._untold = 0  # repeats that its scheduler has not heard of
        self._token_times = 0, 0, 0  # of those, as `Leap.token_times` gives them

    def take_pass(self, now_ps: int, awaited_step: int) -> None:
        if self.repeats and now_ps <= self.until_ps and not (self._inbox or self._mail):
            self.repeat(1, now_ps, now_ps, 0)
            return
        self._tell()
        scheduler, in_flight = self.scheduler, self._queued
        if self._awaited is not None:
            self._awaited.step = awaited_step
        self._take_inputs(now_ps)
        batch = self.batch = scheduler.schedule()
        output = StepOutput(batch, 0) if batch else None
        self._awaited, self._queued = (in_flight, output) if scheduler.overlap else (output, None)
        self.repeats, self.until_ps = 0, self._timer_ps()
        has_work = self._awaited or self._queued or self._inbox or (scheduler.num_unfinished and not scheduler.stalled)
        self.is_idle = not has_work
        if batch:
            self._price(batch, in_flight.scheduled if in_flight else None)

    def repeat(self, times: int, first_ps: int, last_ps: int, longest_gap_ps: int) -> None:
        if self._untold:
            earliest_ps, latest_ps, gap_ps = self._token_times
            first_ps, longest_gap_ps = earliest_ps, max(longest_gap_ps, gap_ps, first_ps - latest_ps)
        self._token_times = first_ps, last_ps, longest_gap_ps
        self.repeats -= times
        self._untold += times
        self.work_ps += times * self.growth_ps

    def catch_up_to(self, time_ps: int) -> None:
        self.group.commit_by(time_ps)
        self._tell()

    def ready_ps(self, start_ps: int) -> int:
        """When it can start the newest step, after the work of its connector."""
        connector = self.scheduler.connector
        if connector is None:
            return start_ps
        start_ps, connector.gpu_work_ps = start_ps + connector.gpu_work_ps, 0
        return max(start_ps, self.scheduler.blocked_until_ps)

    def _price(self, batch: SchedulerOutput[Any], in_flight: SchedulerOutput[Any] | None) -> None:
        scheduler, contexts = self.scheduler, self.scheduler.contexts(batch.decodes)
        prefills = [(new, past) for _, new, past in batch.prefills]
        self.tokens = len(contexts) * self._costs.decode_tokens + sum([new for new, _ in prefills])
        self.sequences = len(contexts) + len(prefills)
        if prefills:
            self._last_prefill_step = self.steps + 1
            self.work_ps, self.growth_ps = self._costs.rank_ps(prefills, contexts), 0
            return
        self.work_ps, self.growth_ps, linear_steps = self._costs.rank_line(contexts)
        if self._leaps and not self._inbox:
            self.repeats = min(scheduler.num_repeats(batch, in_flight), linear_steps - 1)

    def _interrupt(self) -> None:
        self.group.commit()
        self.is_idle, self.repeats = False, 0
        self.group.interrupt()

    def _steps_ahead(self) -> int:
        return self._untold + self.repeats

    def _catch_up(self) -> None:
        self.group.commit()
        self._tell()

    def _tell(self) -> None:
        if self._untold and self.batch:
            self.scheduler.leap(self.batch.decodes, self._untold)
            self.scheduler.note_tokens(self.batch.decodes, self._token_times)
            self._untold = 0


class StepGroup:
    def __init__(
        self,
        env: simpy.Environment,
        first_index: int,
        schedulers: Sequence[AnyScheduler],
        costs: StepCosts,
        *,
        leaps: bool,
        on_end: Callable[[Record], None],
    ) -> None:
        self.ranks = [
            Rank(env, index, scheduler, costs, leaps=leaps, on_end=on_end)
            for index, scheduler in enumerate(schedulers, first_index)
        ]
        for rank in self.ranks:
            rank.group = self
        self._env, self._costs, self._overlap = env, costs, schedulers[0].overlap
        self._steps = 0
        self._awaited_ps: int | None = None  # the end of the step that wakes the loop
        self._queued_ps: int | None = None  # with overlap, of the step queued behind it
        self._busy: list[Rank] = []
        self._leap: Leap | None = None
        self._alarm: Alarm | None = None

    def interrupt(self) -> None:
        """Something has reached a rank."""
        leap = self._leap
        if self._awaited_ps is None:
            self._wake_at(int(self._env.now) + 1)
        elif leap is not None and leap.done < leap.rounds:
            leap.rounds = leap.done
            self._wake_at(leap.next_round_ps(leap.rounds))

    def commit(self) -> None:
        now_ps = int(self._env.now)
        self._warn(now_ps)
        self.commit_by(now_ps)

    def commit_by(self, time_ps: int) -> None:
        """Tell the ranks of the rounds of the leap that have happened by then."""
        if (leap := self._leap) is not None:
            self._commit(leap, leap.rounds_by(time_ps))

    def _commit(self, leap: Leap, rounds: int) -> None:
        if rounds > leap.done:
            for rank in self._busy:
                rank.repeat(rounds - leap.done, *leap.token_times(leap.done, rounds))
            leap.done = rounds

    def _warn(self, now_ps: int) -> None:
        for rank in self.ranks:
            if rank.before_change is None:  # all have one, or none
                return
            rank.before_change(now_ps - 1)

    def _wake_at(self, time_ps: int | None) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        self._alarm = None if time_ps is None else Alarm(self._env, time_ps, self.ranks[0].index, self._loop)

    def _loop(self, alarm: Alarm) -> None:
        alone_until_ps, self._alarm = self.ranks[0].alone_until_ps(), None
        wake_ps = self._step(int(self._env.now))
        last_step = self._steps + MOST_STEPS_ALONE
        while wake_ps is not None and wake_ps <= alone_until_ps and self._steps < last_step:
            wake_ps = self._step(wake_ps)
        self._wake_at(wake_ps)
        for rank in self.ranks:
            if rank.scheduler.finished:
                rank.report_finished()

    def _step(self, now_ps: int) -> int | None:
        self._warn(now_ps)
        if (leap := self._leap) is not None:
            self._commit(leap, leap.rounds)
            self._steps += leap.rounds
            self._leap, self._queued_ps = None, self._queued_ps and leap.end_ps(leap.rounds)
        while True:
            awaited_step, busy = self._steps - (self._queued_ps is not None), []
            for rank in self.ranks:
                rank.steps = self._steps
                if not rank.is_idle or rank.until_ps < now_ps:
                    rank.take_pass(now_ps, awaited_step)
                    if rank.batch:
                        busy.append(rank)
            self._busy = busy
            end_ps = self._execute(now_ps if self._queued_ps is None else self._queued_ps) if busy else None
            self._awaited_ps, self._queued_ps = (self._queued_ps, end_ps) if self._overlap else (end_ps, None)
            if self._awaited_ps is not None:
                return self._leap.next_round_ps(self._leap.rounds) if self._leap else self._awaited_ps
            if all(rank.is_idle for rank in self.ranks):
                return min(filter(None, [rank.scheduler.next_load_ps for rank in self.ranks]), default=None)

    def _execute(self, earliest_ps: int) -> int:
        """Price the step, and begin a leap if it will repeat. Returns its end."""
        busy, start_ps, loaded_ps, only_decodes = self._busy, earliest_ps, 0, True
        self._steps += 1
        for rank in busy:
            assert rank.batch is not None
            start_ps = max(start_ps, rank.ready_ps(earliest_ps))
            if rank.batch.prefills:
                only_decodes, loaded_ps = False, max(loaded_ps, rank.batch.kv_loaded_ps)
        for rank in busy:
            if rank.on_launch and rank.batch and not rank._untold:
                rank.steps = self._steps
                rank.on_launch(rank.batch, start_ps)
        first_ps, growth_ps, max_steps = self._costs.group_line(
            highest([(rank.work_ps, rank.growth_ps, rank.repeats + 1) for rank in busy]),
            [rank.tokens for rank in busy],
            max([rank.sequences for rank in busy]),
            only_decodes=only_decodes,
        )
        end_ps = max(start_ps + first_ps, loaded_ps)
        if max_steps > 1 and start_ps == earliest_ps and self._is_steady():
            leap = self._leap = Leap(end_ps, max_steps - 1, first_ps, growth_ps, overlap=self._overlap)
            if (until_ps := min([rank.until_ps for rank in self.ranks])) < NEVER_PS:
                leap.rounds = leap.rounds_by(until_ps)
        return end_ps

    def _is_steady(self) -> bool:
        """No rank is between two kinds of batch."""
        return len(self._busy) + sum([rank.is_idle for rank in self.ranks]) == len(self.ranks)
