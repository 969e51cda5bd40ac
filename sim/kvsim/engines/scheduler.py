"""The contract between a scheduler and its driver, and the bookkeeping that both engines' schedulers share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from kvsim.cache.forest import Path, as_tokens
from kvsim.cache.future import TraceFuture
from kvsim.cache.memory import Memory
from kvsim.clock import to_s
from kvsim.engines.acceptance import Acceptance
from kvsim.engines.kv_cache_manager import KVCacheManager
from kvsim.engines.output import R, SchedulerOutput, StepOutput
from kvsim.engines.request_queue import PolicyRequestQueue, RequestQueue
from kvsim.hardware.lines import UNLIMITED_STEPS
from kvsim.policies._engine import PrefillCurve
from kvsim.policies._host import PolicyHost
from kvsim.policies._live_prefix import PoolStore
from kvsim.policies._loading import Policy
from kvsim.record import Record
from kvsim.tiers.connector import KVConnector

M = TypeVar("M", bound=KVCacheManager[Any], covariant=True)


class Plugins(NamedTuple):
    """What is plugged into an engine: policies that replace its own, and stores behind its GPU."""

    admission: Policy | None = None
    eviction: Policy | None = None
    seed: int = 0
    future: TraceFuture | None = None
    connector: KVConnector | None = None
    acceptance: Acceptance | None = None
    """Under speculation, it stands in for the model's verdict on the drafts."""
    prefill_curve: Callable[[], PrefillCurve | None] = lambda: None
    has_lines: bool = False
    """Whether the forest does. It changes no decision, only which cache is the quicker."""


class Scheduler(ABC, Generic[R, M]):
    """It decides what each step computes, and has no notion of how long a step takes.

    The driver sets `now_ps`, adds arrivals, and calls `schedule` and `update_from_output` in turn. With `overlap` it
    schedules step N+1 before it has the output of step N. After each call it takes the records in `finished`.
    """

    kv_cache_manager: M
    waiting: RequestQueue[R]
    is_hybrid = False
    """A hit must end where windows or states were saved. The scheduler is then the policies' `HybridWorld`."""

    def __init__(self, *, kv_tokens: int, block_tokens: int, overlap: bool, ignore_eos: bool, plugins: Plugins) -> None:
        self.kv_tokens = kv_tokens
        """The tokens that requests can hold."""
        self.block_tokens = block_tokens
        self.overlap = overlap
        self.ignore_eos = ignore_eos
        self.connector = plugins.connector
        self.acceptance = plugins.acceptance
        self.now_ps = 0
        self.num_unfinished = 0
        self.finished: list[Record] = []
        self.wake_s = math.inf
        """When the admission policy's timer calls for another pass."""
        self.next_load_ps: int | None = None
        """When the first request that waits for KV from the connector can go on."""
        self.blocked_until_ps = 0
        """No step starts before this."""
        self.recv_interval = 1
        """While it only decodes, it takes arrivals once in this many steps."""
        self.stalled = False
        """The last pass did nothing, and none will before `next_load_ps` or an arrival."""
        self.blocked_by: str | None = None
        """What last left requests waiting: KV memory, the batch size, the token budget or the policy."""
        self._requests: dict[Record, R] = {}
        self._cancelled: dict[Record, str] = {}
        self._batch_repeats = False  # the last pass only decoded, and so will the next ones until something changes
        self._held: dict[Record, R] = {}  # on a prefill worker, finished requests whose KV has not been fetched
        self._future = plugins.future
        self._host = None
        if plugins.admission or plugins.eviction:
            self._host = PolicyHost(
                self,
                plugins.admission,
                plugins.eviction,
                seed=plugins.seed,
                future=plugins.future,
                prefill_curve=plugins.prefill_curve,
            )
        self._policy_queue: RequestQueue[R] | None = None
        if self._host and plugins.admission:
            self._policy_queue = PolicyRequestQueue(self._host)
        self._evictor = self._host.evictor if self._host else None

    @abstractmethod
    def rejection(self, record: Record) -> str | None:
        """Why the engine would reject that request, if it would."""

    @abstractmethod
    def add_request(self, record: Record, path: Path) -> None:
        """Queue a request that has no rejection."""

    @abstractmethod
    def schedule(self) -> SchedulerOutput[R] | None:
        """One scheduling pass. While requests are unfinished, a few passes always lead to a step or to an end."""

    @abstractmethod
    def update_from_output(self, output: StepOutput[R]) -> None: ...

    @property
    def policy_counters(self) -> dict[str, float]:
        return dict(self._host.counters) if self._host else {}

    def prefetch(self, record: Record, path: Path, now_ps: int) -> int:
        """Start the transfers that an arrival waits for before it is queued. Returns when they are done."""
        return now_ps

    def cancel(self, record: Record, reason: str) -> None:
        """Its client has gone. It leaves the queue before the next pass, or if it runs, ends with its next token."""
        if record.finish_ps is None:
            self._cancelled[record] = reason

    def release(self, record: Record) -> None:
        """A decode worker has fetched the KV of a request that this prefill worker finished."""
        if request := self._held.pop(record, None):
            self.kv_cache_manager.free(request)

    def contexts(self, decodes: list[R]) -> Sequence[float]:
        """The lengths at which their step is priced."""
        if self.acceptance:
            return self.acceptance.contexts(decodes)
        return [request.num_computed_tokens for request in decodes]

    def num_repeats(self, scheduled: SchedulerOutput[R], in_flight: SchedulerOutput[R] | None) -> int:
        """How many more passes would schedule that same batch, if nothing arrives and no timer runs out."""
        decodes = scheduled.decodes
        if not self._batch_repeats or self._cancelled or (self._host and self._host.rejections):
            return 0
        if self.overlap and (not in_flight or in_flight.prefills or in_flight.decodes != decodes):
            return 0
        if self.acceptance:
            is_steady = not in_flight or in_flight.drafts == scheduled.drafts
            return self._num_repeats_with_drafts(decodes, self.acceptance) if is_steady else 0
        wanted = UNLIMITED_STEPS
        for request in decodes:
            wanted = min(wanted, request.num_final_tokens - request.num_tokens - 1 - self.overlap)
        return self._num_tokens_that_fit(decodes, wanted) if wanted > 0 else 0

    def note_tokens(self, decodes: list[R], times_ps: tuple[int, int, int]) -> None:
        """When the tokens of a leap came: the first, the last, and the longest gap between two."""
        first_ps, last_ps, longest_gap_ps = times_ps
        for request in decodes:
            gap_ps = first_ps - request.last_token_ps
            request.last_token_ps = last_ps
            if gap_ps < longest_gap_ps:
                gap_ps = longest_gap_ps
            if gap_ps > request.max_token_gap_ps:
                request.max_token_gap_ps = gap_ps

    def leap(self, decodes: list[R], steps: int) -> None:
        """Do at once what that many rounds of `update_from_output` and `schedule` would, within `num_repeats`."""
        if self.acceptance:
            self._leap_with_drafts(decodes, steps, self.acceptance)
            return
        for request in decodes:
            request.num_tokens += steps
        self.kv_cache_manager.allocate_decode_steps(decodes, steps)

    def _num_tokens_that_fit(self, decodes: list[R], wanted: int) -> int:
        """By how many of `wanted` tokens each of them can grow, and leave the scheduler nothing to decide."""
        return self.kv_cache_manager.num_decode_steps_that_fit(decodes, wanted)

    def _num_repeats_with_drafts(self, decodes: list[R], acceptance: Acceptance) -> int:
        steps = min([acceptance.steps_within(request, self._num_steady_tokens(request)) for request in decodes])
        if not steps:
            return 0
        wanted = max([acceptance.gain(request, steps) for request in decodes])
        if (tokens := self._num_tokens_that_fit(decodes, wanted)) == wanted:
            return steps
        return min(steps, *[acceptance.steps_within(request, tokens) for request in decodes])

    def _num_steady_tokens(self, request: R) -> int:
        """How many it can gain and still be scheduled as it is now."""
        return request.num_final_tokens - request.num_tokens - 1 - self.overlap

    @abstractmethod
    def _leap_with_drafts(self, decodes: list[R], steps: int, acceptance: Acceptance) -> None: ...

    # What the policy host asks of its engine.

    def now_s(self) -> float:
        return to_s(self.now_ps)

    def begin_cycle(self) -> None:
        self._kv_usage = self.kv_cache_manager.memory()

    def kv_usage(self) -> Memory:
        return self._kv_usage

    @property
    def pool_store(self) -> PoolStore | None:
        return self.kv_cache_manager.pool_store

    def cached_tokens(self, handle: R, start: int, end: int) -> int:
        return self.kv_cache_manager.num_cached_tokens(handle.path, end)

    def generated_tokens(self, handle: R) -> int:
        return handle.num_output_tokens

    # The events of a request's life, told to its record, the connector and the policies.

    def _max_tokens(self, record: Record) -> int:
        """The limit that the engine is told. Outputs that run to their limit need it to be their length."""
        limit: int | None = None if self.ignore_eos else record.request.max_tokens
        return record.request.output_tokens if limit is None else limit

    def _remove_waiting(self, request: R) -> None:
        self.waiting.remove_request(request)

    def _drop_unwanted(self) -> None:
        """The requests that a policy has rejected, and those that their clients have cancelled."""
        for request, reason in self._host.take_rejections() if self._host else ():
            self._remove_waiting(request)
            self._on_finish(request, rejection=reason)
        for request in [self._requests[record] for record in self._cancelled if record in self._requests]:
            if self.kv_cache_manager.holds(request):
                request.num_final_tokens = min(request.num_final_tokens, request.num_tokens + 1)
            else:
                self._remove_waiting(request)
                self._on_finish(request)

    def _drop_declined(self) -> None:
        assert self._host is not None
        self.kv_cache_manager.allocating_for = ()
        self._host.end_output()

    def _preemption_order(self, running: list[R]) -> list[R]:
        """They are in the engine's own order, the first victim first."""
        if self._host and self._host.chooses_victims:
            return self._host.preemption_order([request.policy_view for request in running])
        return running

    def _on_arrival(self, request: R) -> None:
        self.num_unfinished += 1
        self._requests[request.record] = request
        if self._host:
            request.policy_view = self._host.arrived(request, request.record.request, as_tokens(request.path[:-1]))

    def _on_admission(self, request: R, num_cached_tokens: int) -> None:
        record = request.record
        request.awaits_first_token = True
        if record.admitted_ps is None:
            record.admitted_ps, record.cached_tokens = self.now_ps, num_cached_tokens
            record.waited_for = self.blocked_by
            if self._future:
                self._future.note_served(record)
        else:
            record.rehit_tokens += num_cached_tokens
        if self.connector:
            self.connector.note_admission(record, request.path)
        if self._host:
            self._host.admitted(request.policy_view, num_cached_tokens)

    def _on_preemption(self, request: R) -> None:
        request.record.preemptions += 1
        if self._host:
            self._host.preempted(request.policy_view)

    def _on_first_token(self, request: R, step: int) -> None:
        record = request.record
        request.awaits_first_token = False
        if record.first_token_step is None:
            request.max_token_gap_ps = 0
            record.first_token_ps, record.first_token_step = self.now_ps, step
            if self.connector:
                self.connector.save_prompt(record, request.path, self.now_ps)
        if self._host:
            self._host.prefilled(request.policy_view)

    def _on_finish(self, request: R, *, step: int | None = None, rejection: str | None = None) -> None:
        request.finished = True
        record = request.record
        del self._requests[record]
        rejection = self._cancelled.pop(record, rejection) if self._cancelled else rejection
        record.max_token_gap_ps = request.max_token_gap_ps
        record.finish_ps, record.finish_step, record.rejection = self.now_ps, step, rejection
        self.num_unfinished -= 1
        self.finished.append(record)
        if self._future and rejection:
            self._future.note_served(record)
        if self.connector and rejection is None:
            self.connector.save_output(record, request.path, self.now_ps)
        if self._host:
            self._host.finished(request.policy_view)


AnyScheduler = Scheduler[Any, KVCacheManager[Any]]
