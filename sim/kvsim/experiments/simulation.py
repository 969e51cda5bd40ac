"""One simulation: a client, a router and the replicas, run until every request has ended."""

import gc
import traceback
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import simpy

from kvsim.clock import NEVER_PS, to_ps
from kvsim.experiments.judging import Judge
from kvsim.experiments.load_figures import TIMED_OUT
from kvsim.experiments.loading import LoadedRun
from kvsim.experiments.tiering import tier_layout
from kvsim.experiments.timeline import Sample, sample_fleet
from kvsim.experiments.workers import Workers
from kvsim.fleet.alarm import CLIENT, Alarm
from kvsim.fleet.client import Client
from kvsim.fleet.front_end import FrontEnd
from kvsim.fleet.observer import Observer, attach
from kvsim.policies import PolicyError
from kvsim.policies._errors import report_interruption
from kvsim.record import Record
from kvsim_traces.errors import InputError

if TYPE_CHECKING:
    from kvsim.fleet.disaggregation import Disaggregation

Progress = Callable[[int, int], None]
"""Called with the amount of work done so far, and the total."""
_NO_OUTPUT = "no output is asked for"


class _Hopeless(Exception):
    """Leaves the event loop of a run that can no longer meet its goal."""


def part_of(progress: Progress | None, before: int, parts: int) -> Progress | None:
    """The callback for one of `parts` equal runs that share a progress bar, after `before` of them are done."""
    return None if progress is None else lambda done, total: progress(before * total + done, parts * total)


class Simulation:
    """Under disaggregation, `workers` are the decode workers. An observer watches those that prefill."""

    def __init__(self, run: LoadedRun, progress: Progress | None = None, observer: Observer | None = None) -> None:
        self._run, settings = run, run.settings
        self.records = [Record(request, position) for position, request in enumerate(run.trace.requests)]
        self._env = env = simpy.Environment()
        self._progress, self._observer, self._done = progress, observer, 0
        self.disaggregation: Disaggregation | None = None
        if run.prefill:
            self._disaggregate(run, run.prefill_run)
        else:
            self.workers = self.prefill_workers = Workers(env, run, self.records, self._ended)
        self.replicas = [replica for pool in self.pools for replica in pool.replicas]
        self._client = Client(
            env,
            self.records,
            self._send,
            concurrency=settings.concurrency,
            time_scale=settings.time_scale,
            session_concurrency=settings.session_concurrency,
        )
        self._start_faults()
        if self.workers.router_lag and not run.prefill and self._lost_s is None:  # all routing is the client's doing
            self.workers.router_lag.earliest_route_ps = self._client.earliest_send_ps
        self.judge = None
        if run.goal and run.targets:
            arrivals_s = self._client.arrivals_s
            self.judge = Judge(
                self.records, arrivals_s, run.warmup, run.targets, run.goal, self._lost_s, run.idle_tpot_s(1)
            )
        self.ended: list[Record] = []
        if observer:
            for replica in self.prefill_workers.replicas:
                attach(observer, replica)
        elif self._client.open_loop and not (settings.step_by_step or run.prefill or self._has_faults):
            self._let_replicas_run_ahead()

    @property
    def pools(self) -> list[Workers]:
        return list(dict.fromkeys((self.workers, self.prefill_workers)))

    def _disaggregate(self, decode: LoadedRun, prefill: LoadedRun) -> None:
        from kvsim.fleet.disaggregation import Disaggregation, RemotePrefill  # most runs start sooner without them

        def prefilled(record: Record) -> None:
            if self._observer:
                self._observer.ended(record)
            fleet.prefilled(record)

        layout = tier_layout(decode.engine, decode.scheduler)
        # Where GPUs hold copies of the same KV, as under MLA, each of the receiver's needs its own.
        sent_bytes, received_bytes = prefill.deployment.kv_bytes_per_token, decode.deployment.kv_bytes_per_token
        gpu_bytes_per_s = 1e9 * decode.settings.kv_link_gb_per_s
        links = (
            gpu_bytes_per_s * prefill.deployment.rank_gpus * max(received_bytes / sent_bytes, 1),
            gpu_bytes_per_s * decode.deployment.rank_gpus,
        )
        reserves_first = decode.engine.name == "sglang"
        self.disaggregation = fleet = Disaggregation(
            self._env, layout, links, self._ended, reserves_first=reserves_first
        )
        connect = partial(RemotePrefill, fleet, loads_last_token=not decode.scheduler.is_hybrid)
        fleet.decode = self.workers = Workers(self._env, decode, self.records, fleet.decoded, connect)
        fleet.prefill = self.prefill_workers = Workers(self._env, prefill, self.records, prefilled)

    def _start_faults(self) -> None:
        settings = self._run.settings
        self._timeout_ps = None if settings.timeout_s is None else to_ps(min(settings.timeout_s, 1e12))
        self._lost_s = settings.lose_replica_at_s
        self._has_faults = self._timeout_ps is not None or self._lost_s is not None
        self._lost_ps = NEVER_PS
        if self._lost_s is not None:
            self._lost_s += min(self._client.arrivals_s)
            self._lost_ps = to_ps(self._lost_s)
            Alarm(self._env, self._lost_ps, CLIENT - 2, self._lose_replica)

    def _lose_replica(self, alarm: Alarm) -> None:
        """What it was serving starts again elsewhere. Under disaggregation, a decode worker finishes that first."""
        self.workers.lose_last(self._run.engine.ranks)
        for old in list(self.records):
            if self._is_lost(old):
                self._cancel(old, "its replica failed")
                again = Record(old.request, old.position, arrival_ps=old.arrival_ps, sent_ps=old.sent_ps)
                self.records[old.position] = again
                self._send(again)

    def _is_lost(self, record: Record) -> bool:
        """Whether it is on the replica that fails, and unanswered by then."""
        if self.disaggregation or (record.replica or 0) < self._run.num_ranks - self._run.engine.ranks:
            return False
        return record.finish_ps is None or record.finish_ps > self._lost_ps

    def _cancel(self, record: Record, reason: str, alarm: Alarm | None = None) -> None:
        if record.finish_ps is None and record.replica is not None:
            replica = self.workers.replicas[record.replica]
            replica.notify(partial(replica.scheduler.cancel, record, reason))

    def _let_replicas_run_ahead(self) -> None:
        """A replica that shares no tier and prefetches nothing is independent, so it may run up to the next arrival."""
        specs = self._run.tiering.specs if self._run.tiering else ()
        if len(specs) < 2 and not any(spec.shared for spec in specs):
            for replica in self.replicas:
                replica.alone_until_ps = self._client.next_arrival_ps

    def sample(self) -> list[Sample]:
        """The timeline's samples. Call this before `run`, which fills the list."""
        for replica in self.replicas:
            replica.alone_until_ps = lambda: 0  # a sample must find every replica at the same instant
        last_arrival_s = max(self._client.arrivals_s)
        return sample_fleet(self._env, self.replicas, last_arrival_s, lambda: self._done == len(self.records))

    def run(self) -> None:
        thresholds = gc.get_threshold()
        gc.set_threshold(10**6, *thresholds[1:])  # a run makes little garbage, and collecting often costs 10%
        try:
            self._env.run()
        except _Hopeless:
            pass
        except PolicyError as error:
            raise InputError(str(error)) from error
        except KeyboardInterrupt as interrupt:
            report_interruption(traceback.extract_tb(interrupt.__traceback__))
            raise
        finally:
            gc.set_threshold(*thresholds)

    def _send(self, record: Record) -> None:
        path, asks_for_output = self._run.forest.path(record.position), record.request.output_tokens > 0
        if self.disaggregation:
            record.rejection = self.disaggregation.send(record, path) if asks_for_output else _NO_OUTPUT
            if record.rejection is None:
                self._front_end(record).receive(record, int(self._env.now), 0)
        else:
            replica = self.workers.route(record, path)
            record.rejection = replica.scheduler.rejection(record) if asks_for_output else _NO_OUTPUT
            if record.rejection is None:
                self._front_end(record).receive(record, int(self._env.now), replica.in_flight - replica.waiting)
                replica.receive(record, path)
                if self._timeout_ps is not None:
                    at_ps = max(record.sent_ps + self._timeout_ps, int(self._env.now))
                    Alarm(self._env, at_ps, CLIENT - 2, partial(self._cancel, record, TIMED_OUT))
        if record.rejection is not None:
            record.finish_ps = int(self._env.now)
            for future in filter(None, [pool.future for pool in self.pools]):
                future.note_served(record)
            if self._observer and self.disaggregation:
                self._observer.ended(record)
            self._ended(record)

    def _front_end(self, record: Record) -> FrontEnd:
        """Under disaggregation a request has no decode worker at first, so they take turns."""
        front_ends = self.workers.front_ends
        return front_ends[record.position % len(front_ends) if self.disaggregation else record.replica or 0]

    def _ended(self, record: Record) -> None:
        if record is not self.records[record.position]:  # it was on a replica that failed
            return
        front_end_ps = 0
        if record.first_token_ps is not None and record.finish_ps is not None:
            front_end_ps = self._front_end(record).release(record)
            record.first_token_ps += front_end_ps
            record.finish_ps += front_end_ps
        if self._timeout_ps is not None and (record.finish_ps or 0) - record.sent_ps > self._timeout_ps:
            record.rejection = record.rejection or TIMED_OUT
            record.finish_ps = max(record.sent_ps + self._timeout_ps, (record.finish_ps or 0) - front_end_ps)
            if (record.first_token_ps or 0) > (record.finish_ps or 0):
                record.first_token_ps = None
        if self._lost_s is not None and self._env.now <= self._lost_ps and self._is_lost(record):
            return  # its front end fails before the client has the answer
        self._client.answered(record)
        if self._observer:
            (self._observer.decoded if self.disaggregation else self._observer.ended)(record)
        self._done += 1
        if self.judge:
            self.ended.append(record)
            if self.judge.is_hopeless_after(record, front_end_ps):
                raise _Hopeless
        if self._progress and (self._done % 64 == 0 or self._done == len(self.records)):
            self._progress(self._done, len(self.records))
