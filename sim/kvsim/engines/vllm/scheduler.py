"""vLLM's V1 scheduler. It has no phases: each step moves a request's `num_computed_tokens` towards its `num_tokens`."""

import math
from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter

from kvsim.cache.forest import Path
from kvsim.engines.acceptance import Acceptance
from kvsim.engines.output import SchedulerOutput, StepOutput
from kvsim.engines.request_queue import FcfsRequestQueue, PriorityRequestQueue
from kvsim.engines.scheduler import Plugins, Scheduler
from kvsim.engines.vllm.config import VllmConfig
from kvsim.engines.vllm.kv_cache_manager import VllmKVCacheManager
from kvsim.engines.vllm.loads import Loads
from kvsim.engines.vllm.request import VllmRequest
from kvsim.engines.vllm.request_queue import CacheAwareRequestQueue
from kvsim.record import Record

_by_rank = attrgetter("rank")


class VllmScheduler(Scheduler[VllmRequest, VllmKVCacheManager]):
    _align_chunk: Callable[[VllmRequest, int, int], int] | None = None

    def __init__(self, config: VllmConfig, plugins: Plugins, *, ignore_eos: bool) -> None:
        super().__init__(
            kv_tokens=config.usable_tokens,
            block_tokens=config.block_tokens,
            overlap=config.overlap,
            ignore_eos=ignore_eos,
            plugins=plugins,
        )
        self.config = config
        self.kv_cache_manager = self._create_manager()
        self.running: list[VllmRequest] = []
        if self._policy_queue is not None:
            self.waiting = self._policy_queue
        elif config.scheduling_policy == "priority":
            self.waiting = PriorityRequestQueue(_by_rank)
        elif config.cache_aware_admission_window and config.enable_prefix_caching:
            self.waiting = CacheAwareRequestQueue(config, self.kv_cache_manager)
        else:
            self.waiting = FcfsRequestQueue()
        self._sorts_by_hits = isinstance(self.waiting, CacheAwareRequestQueue)
        self._arrival_indices = count()
        self._longest_that_fit = 0
        self._token_budget = config.max_num_batched_tokens * config.pipeline_parallel_size
        self._max_num_seqs = config.max_num_seqs
        self._long_prefill_token_threshold = config.long_prefill_token_threshold
        self._num_spec_tokens = config.drafting.num_speculative_tokens
        self._lookahead = config.drafting.num_lookahead_tokens
        self._loads = Loads(self.connector, self.kv_cache_manager, config) if self.connector else None
        self._may_only_decode = not (self._loads or self._num_spec_tokens or config.role or self.is_hybrid)
        self.kv_cache_manager.is_running = lambda: bool(self.running)

    def _create_manager(self) -> VllmKVCacheManager:
        return VllmKVCacheManager(self.config, lambda: self.now_ps, self.connector, self._evictor)

    def rejection(self, record: Record) -> str | None:
        request = record.request
        if request.prompt_tokens + self._max_tokens(record) > self.config.max_model_len:
            return f"prompt and output limit exceed the context of {self.config.max_model_len:,} tokens"
        if (num_tokens := request.prompt_tokens + request.output_tokens - 1) > self._longest_that_fit:
            if not self.config.fits_alone(num_tokens):
                return f"prompt and output do not fit in the KV pool's {self.kv_tokens:,} usable tokens"
            self._longest_that_fit = num_tokens
        return None

    def add_request(self, record: Record, path: Path) -> None:
        request = VllmRequest(record, path, self._max_tokens(record), next(self._arrival_indices))
        self.kv_cache_manager.note_arrival(request)
        self.waiting.add_request(request)
        self._on_arrival(request)

    def schedule(self) -> SchedulerOutput[VllmRequest] | None:
        self.wake_s = math.inf
        if self._cancelled or (self._host and self._host.rejections):
            self._drop_unwanted()
        if self._may_only_decode and self.num_unfinished == len(self.running) and (output := self._schedule_decodes()):
            return output
        loads, threshold = self._loads, self._long_prefill_token_threshold
        if not threshold or (self.num_unfinished == 1 and self.config.rules.lone_request_ignores_threshold):
            threshold = self._token_budget
        num_scheduled_tokens: dict[VllmRequest, int] = {}
        if loads:
            loads.begin_pass(self.now_ps)

        preempted, token_budget = self._schedule_running(num_scheduled_tokens, threshold)
        for request in preempted:
            self._on_preemption(request)

        num_running, admitted = len(self.running), []
        if self._sorts_by_hits and not preempted:
            self.waiting.sort()
        if self.num_unfinished > num_running and not preempted and token_budget and num_running < self._max_num_seqs:
            admitted = self._schedule_waiting(num_scheduled_tokens, threshold, token_budget)
        elif self.num_unfinished > num_running:
            self.blocked_by = "KV memory" if preempted else "the batch size" if token_budget else "the token budget"
        for request, num_cached_tokens in admitted:
            self._on_admission(request, num_cached_tokens)

        output = self._update_after_schedule(num_scheduled_tokens)
        unchanged = not preempted and not admitted and num_running == len(self.running)
        self._batch_repeats = unchanged and 0 < len(output.decodes) == num_running
        if loads or self._held:
            self._end_pass(num_scheduled_tokens, unchanged=unchanged)
        else:
            self.stalled = False
        if output.drafts is not None and sum(output.drafts.values()) < self._num_spec_tokens * num_running:
            self._batch_repeats = False
        return output if num_scheduled_tokens else None

    def _schedule_decodes(self) -> SchedulerOutput[VllmRequest] | None:
        """A shortcut for most passes: nobody waits, and every request decodes and fits. Otherwise None."""
        decodes = []
        for request in self.running:
            if request.is_prefilling:
                return None
            if request.num_tokens + request.num_output_placeholders < request.num_tokens_limit:
                decodes.append(request)
        if not (0 < len(decodes) <= self._token_budget and self.kv_cache_manager.allocate_decodes(decodes)):
            return None
        for request in decodes:
            request.num_computed_tokens += 1
            request.num_output_placeholders += 1
        self._batch_repeats = len(decodes) == len(self.running)
        return SchedulerOutput([], decodes, decodes)

    def _end_pass(self, num_scheduled_tokens: dict[VllmRequest, int], *, unchanged: bool) -> None:
        """With KV in transfer, a pass that schedules nothing may have to wait for that."""
        self.stalled = not num_scheduled_tokens and unchanged and bool(self._held)
        if (loads := self._loads) is None:
            return
        if not self.running and not self._held and (stuck := loads.give_up()):
            self.waiting.prepend_request(stuck)
            self._on_preemption(stuck)
            unchanged = False
        self.next_load_ps = loads.end_pass(num_scheduled_tokens, self.now_ps, unchanged=unchanged)
        self.stalled |= not num_scheduled_tokens and self.next_load_ps is not None
        self._batch_repeats &= loads.is_quiet and not any(request.awaits_first_token for request in self.running)

    def _schedule_running(
        self, num_scheduled_tokens: dict[VllmRequest, int], threshold: int
    ) -> tuple[list[VllmRequest], int]:
        """Running requests go first, in order of admission. Returns the preempted ones, and the budget that is left."""
        token_budget, manager = self._token_budget, self.kv_cache_manager
        num_spec_tokens = self._num_spec_tokens
        preempted: list[VllmRequest] = []
        for request in self.running.copy():
            if not token_budget:
                break
            if preempted and request in preempted:
                continue
            if request.num_tokens + request.num_output_placeholders >= request.num_tokens_limit:
                continue  # the step in flight makes its last token
            num_new_tokens = 1
            if request.is_prefilling or num_spec_tokens:
                num_new_tokens = self._next_chunk(request, min(threshold, token_budget))
                if num_new_tokens <= 0:
                    continue

            while not manager.allocate_slots(request, num_new_tokens):
                if (victim := self._preempt()) is None:
                    return preempted, token_budget
                preempted.append(victim)
                token_budget += num_scheduled_tokens.pop(victim, 0)
                if victim is request:
                    break
            if request.block_table is not None:
                num_scheduled_tokens[request] = num_new_tokens
                token_budget -= num_new_tokens
            elif not self.config.rules.continues_after_self_preemption:
                break
        return preempted, token_budget

    def _next_chunk(self, request: VllmRequest, most_tokens: int) -> int:
        """Of a prefill, or a token with its drafts."""
        start = request.num_computed_tokens
        if not request.is_prefilling:
            return min(1 + self._num_spec_tokens, most_tokens, self.config.max_model_len - start - 1)
        num_new_tokens = min(request.num_tokens - start, most_tokens)
        return self._align_chunk(request, start, num_new_tokens) if self._align_chunk else num_new_tokens

    def _preempt(self) -> VllmRequest | None:
        """None if the victim's blocks cannot be freed yet."""
        by_priority = self.config.scheduling_policy == "priority"
        victim = self._preemption_order((sorted(self.running, key=_by_rank) if by_priority else self.running)[::-1])[0]
        if self._loads and not self._loads.can_free(victim):
            return None
        self.running.remove(victim)
        self.kv_cache_manager.free(victim)
        victim.num_computed_tokens = victim.num_output_placeholders = 0
        self.waiting.prepend_request(victim)
        return victim

    def _schedule_waiting(
        self, num_scheduled_tokens: dict[VllmRequest, int], threshold: int, token_budget: int
    ) -> list[tuple[VllmRequest, int]]:
        """Admit from the head of the queue, and return each with its hit. One that does not fit blocks the rest."""
        config, manager, loads = self.config, self.kv_cache_manager, self._loads
        admitted, skipped, blocked_by = [], [], "KV memory"
        may_pad = self._num_spec_tokens > 0 and not any(request.is_prefilling for request in num_scheduled_tokens)
        pads_from = 0 if num_scheduled_tokens else 1
        for request in loads.before(self.waiting, self.now_ps) if loads else self.waiting.candidates():
            is_loaded = request.block_table is not None
            if config.max_loras and self._lacks_adapter_slot(request):
                skipped += self._skip(request)
                continue
            if not is_loaded:
                hit = manager.get_computed_blocks(request)
                if loads and (load := manager.find_external(request, hit.num_tokens)):
                    if load.must_wait:
                        skipped += self._skip(request)
                        continue
                    if not loads.start(request, hit, load, self.running):
                        break
                    self.waiting.remove_request(request)
                    admitted.append((request, min(request.num_computed_tokens, request.num_tokens - 1)))
                    continue
            start = request.num_computed_tokens if is_loaded else hit.num_tokens
            num_new_tokens = self._first_chunk(request, start, threshold, token_budget, may_pad and start >= pads_from)
            if loads and is_loaded:
                if not (num_new_tokens and loads.resume(request, num_new_tokens)):
                    break
            elif num_new_tokens and manager.can_admit(request, hit, num_new_tokens):
                self.waiting.remove_request(request)
                manager.admit(request, hit, num_new_tokens)
                admitted.append((request, start))
            else:
                blocked_by = blocked_by if num_new_tokens else "the token budget"
                break
            self.running.append(request)
            num_scheduled_tokens[request] = num_new_tokens
            token_budget -= num_new_tokens
            if not token_budget or len(self.running) == self._max_num_seqs:
                blocked_by = "the batch size" if token_budget else "the token budget"
                break
        else:
            blocked_by = "the policy"
        self._leave_waiting(skipped, blocked_by)
        return admitted

    def _leave_waiting(self, skipped: list[VllmRequest], blocked_by: str) -> None:
        for request in reversed(skipped):
            self.waiting.prepend_request(request)
        if self.waiting:
            self.wake_s, self.blocked_by = self.waiting.wake_s, blocked_by

    def _first_chunk(self, request: VllmRequest, start: int, threshold: int, token_budget: int, pads: bool) -> int:
        """0 if it has to wait. Under speculation, a last token is padded to the size of a decode."""
        num_new_tokens, padded = request.num_tokens - start, 1 + self._num_spec_tokens
        if pads and num_new_tokens == 1 and start + padded < self.config.max_model_len:
            return min(padded, threshold) if padded <= token_budget else 0
        num_new_tokens = min(num_new_tokens, threshold)
        if num_new_tokens > token_budget and not self.config.enable_chunked_prefill:
            return 0
        num_new_tokens = min(num_new_tokens, token_budget)
        return self._align_chunk(request, start, num_new_tokens) if self._align_chunk else num_new_tokens

    def _lacks_adapter_slot(self, request: VllmRequest) -> bool:
        adapter = request.record.request.adapter
        in_use = {other.record.request.adapter for other in self.running} - {None} if adapter else set()
        return adapter not in in_use and len(in_use) >= self.config.max_loras

    def _skip(self, request: VllmRequest) -> list[VllmRequest]:
        """Others may go past it. Returns it if it has to be put back."""
        if request.block_table is not None:
            return []
        self.waiting.remove_request(request)
        return [request]

    def _update_after_schedule(self, num_scheduled_tokens: dict[VllmRequest, int]) -> SchedulerOutput[VllmRequest]:
        prefills, decodes, sampled = [], [], []
        drafts: dict[VllmRequest, int] | None = {} if self._num_spec_tokens else None
        for request, num_new_tokens in num_scheduled_tokens.items():
            if drafts is not None:
                known = request.num_tokens - request.num_computed_tokens if request.is_prefilling else 1
                if num_new_tokens > known:
                    drafts[request] = num_new_tokens - known
            if request.is_prefilling:
                prefills.append((request, num_new_tokens, request.num_computed_tokens))
            else:
                decodes.append(request)
            request.num_computed_tokens += num_new_tokens
            if request.num_computed_tokens >= request.num_tokens:
                request.is_prefilling = False
                request.num_output_placeholders += 1
                sampled.append(request)
        output = SchedulerOutput(prefills, decodes, sampled)
        output.drafts = drafts
        return output

    def update_from_output(self, output: StepOutput[VllmRequest]) -> None:
        if self._loads:
            self._loads.free_deferred()
        if self.acceptance and output.scheduled.drafts:
            self._judge_drafts(output.scheduled.drafts, self.acceptance)
        manager, now_ps = self.kv_cache_manager, self.now_ps
        for request in output.scheduled.sampled:
            if request.finished:
                continue  # it stopped on EOS after this step had been scheduled
            request.num_tokens += 1
            if now_ps - request.last_token_ps > request.max_token_gap_ps:
                request.max_token_gap_ps = now_ps - request.last_token_ps
            request.last_token_ps = now_ps
            if request.block_table is not None:  # a request that was preempted meanwhile still gets its token
                request.num_output_placeholders -= 1
                manager.cache_blocks(request)
            if request.awaits_first_token:
                self._on_first_token(request, output.step)
            if request.num_tokens >= request.num_final_tokens:
                self._free_request(request, output.step)
        if self._evictor and self._evictor.declines:
            self._drop_declined()

    def _judge_drafts(self, drafts: dict[VllmRequest, int], acceptance: Acceptance) -> None:
        for request, num_drafts in drafts.items():
            if not request.finished:
                accepted = 0 if request.awaits_first_token else acceptance.draw(request, num_drafts)  # padding never is
                accepted = min(accepted, request.num_final_tokens - request.num_tokens - 1)
                request.num_tokens += accepted
                if request.block_table is not None:
                    request.num_computed_tokens -= num_drafts - accepted

    def _free_request(self, request: VllmRequest, step: int) -> None:
        request.finished = True
        if request.block_table is None:
            self.waiting.remove_request(request)
        else:
            self.running.remove(request)
        if self.config.role == "prefill" and request.block_table is not None:
            self._held[request.record] = request
        elif request.block_table is not None:
            (self._loads or self.kv_cache_manager).free(request)
        self.kv_cache_manager.note_finish(request)
        self._on_finish(request, step=step)

    def _remove_waiting(self, request: VllmRequest) -> None:
        self.waiting.remove_request(request)
        self.kv_cache_manager.note_finish(request)

    def leap(self, decodes: list[VllmRequest], steps: int) -> None:
        super().leap(decodes, steps)
        if self._loads:
            self._loads.num_passes += steps

    def _num_tokens_that_fit(self, decodes: list[VllmRequest], wanted: int) -> int:
        manager, lookahead = self.kv_cache_manager, self._lookahead
        tokens = manager.num_decode_steps_that_fit(decodes, wanted + lookahead)
        if tokens and self._sorts_by_hits and len(self.waiting) > 1:  # every pass sorts, and each order lasts
            threshold = self.config.cache_aware_admission_threshold
            tokens = manager.num_decode_steps_that_keep_hits(decodes, tokens, threshold)
        return tokens - lookahead if tokens > lookahead else 0

    def _num_steady_tokens(self, request: VllmRequest) -> int:
        return min(super()._num_steady_tokens(request), self.config.max_model_len - 1 - request.num_computed_tokens)

    def _leap_with_drafts(self, decodes: list[VllmRequest], steps: int, acceptance: Acceptance) -> None:
        """Each request goes from one step in which it takes or releases blocks to the next, and all go in turn."""
        manager, width = self.kv_cache_manager, 1 + self._num_spec_tokens
        events: list[tuple[int, int, int]] = []

        def plan(place: int, done: int) -> None:
            tokens = manager.num_tokens_before_event(decodes[place], width)
            quiet = steps if tokens is None else acceptance.steps_within(decodes[place], tokens)
            heappush(events, (min(done + quiet + 1, steps), place, done))

        for place in range(len(decodes)):
            plan(place, 0)
        while events:
            step, place, done = heappop(events)
            request = decodes[place]
            gained = acceptance.advance(request, step - done)
            request.num_tokens += gained
            request.num_computed_tokens += gained - width
            if self.is_hybrid:
                manager.cache_blocks(request)
            manager.allocate_slots(request, width)
            request.num_computed_tokens += width
            if step < steps:
                plan(place, step)

    def begin_cycle(self) -> None:
        """vLLM changes its cache as it admits, and a policy's order is read lazily. It must see the cache as of now."""
        super().begin_cycle()
        self.kv_cache_manager.block_pool.freeze()

    def _on_admission(self, request: VllmRequest, num_cached_tokens: int) -> None:
        super()._on_admission(request, num_cached_tokens)
        if not self.waiting:  # nobody is left to read the order for
            self.kv_cache_manager.block_pool.thaw()

    def cached_tokens(self, handle: VllmRequest, start: int, end: int) -> int:
        return self.kv_cache_manager.num_prefix_tokens(handle.path, start, end, frozen=True)
