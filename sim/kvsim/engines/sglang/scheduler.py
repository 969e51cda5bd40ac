"""SGLang's scheduler. It builds a prefill batch whenever it can, and decodes only when it cannot."""

import math

from kvsim.cache.forest import Node, Path
from kvsim.engines.acceptance import Acceptance
from kvsim.engines.output import SchedulerOutput, StepOutput
from kvsim.engines.scheduler import Plugins, Scheduler
from kvsim.engines.sglang.config import SglangConfig, SglangMambaConfig, SglangWindowConfig
from kvsim.engines.sglang.dfs_weight import DfsWeightQueue
from kvsim.engines.sglang.kv_cache_manager import SglangKVCacheManager
from kvsim.engines.sglang.mamba_manager import MambaKVCacheManager
from kvsim.engines.sglang.new_token_ratio import NewTokenRatio
from kvsim.engines.sglang.prefill_adder import AddReqResult, PrefillAdder
from kvsim.engines.sglang.refusal import Refusal
from kvsim.engines.sglang.request import SglangRequest
from kvsim.engines.sglang.schedule_policy import SchedulePolicy
from kvsim.engines.sglang.window_manager import WindowKVCacheManager
from kvsim.record import Record

_RETRACT_DECODE_STEPS = 20
_TOO_LARGE = "prompt and output do not fit in the KV pool"


class SglangScheduler(Scheduler[SglangRequest, SglangKVCacheManager]):
    def __init__(self, config: SglangConfig, plugins: Plugins, *, ignore_eos: bool) -> None:
        tokens, page, overlap = config.max_total_tokens, config.page_size, config.overlap
        self.is_hybrid = config.is_hybrid
        super().__init__(kv_tokens=tokens, block_tokens=page, overlap=overlap, ignore_eos=ignore_eos, plugins=plugins)
        self.config = config
        self.rules, self._context_length = config.rules, config.context_length
        self.recv_interval = config.scheduler_recv_interval
        world = (lambda: self.now_ps, self.connector, self._evictor)
        if isinstance(config, SglangWindowConfig):
            self.kv_cache_manager = WindowKVCacheManager(config, *world)
        elif isinstance(config, SglangMambaConfig) and config.prefix_caching:
            self.kv_cache_manager = MambaKVCacheManager(config, *world)
        else:
            self.kv_cache_manager = SglangKVCacheManager(config, *world, is_lazy=plugins.has_lines)
        if self.connector and self.connector.saves_on_eviction:
            self.kv_cache_manager.eviction_listeners.append(self._wait_for_write_back)
        self._retries_when_full = isinstance(config, SglangWindowConfig)  # since decoding frees window slots
        if self._policy_queue is not None:
            self.waiting = self._policy_queue
        elif config.schedule_policy == "dfs-weight" and config.prefix_caching:
            self.waiting = DfsWeightQueue(self.kv_cache_manager, is_hybrid=config.is_hybrid)
        else:
            self.waiting = SchedulePolicy(config, self.kv_cache_manager, own_eviction=plugins.eviction is None)
        self._skips_last_decode = overlap and config.rules.skips_decode_past_max_tokens
        self._only_prefills = config.role == "prefill"
        self.running: list[SglangRequest] = []
        self.chunked_req: SglangRequest | None = None
        self.batch_is_full = False
        self.last_batch: SchedulerOutput[SglangRequest] | None = None
        self.new_token_ratio = NewTokenRatio(config.schedule_conservativeness)
        self._running_has_finished = False
        self._refusal: Refusal | None = None  # of the last pass, if the next will try the same again

    def rejection(self, record: Record) -> str | None:
        prompt_tokens: int = record.request.prompt_tokens
        if prompt_tokens + self._max_tokens(record) > self._context_length:
            return f"prompt and output limit exceed the context of {self._context_length:,} tokens"
        # SGLang cuts an output short to make it fit. That would be another request, so it counts as rejected.
        longest = min(self._context_length, self.kv_tokens)
        if prompt_tokens >= longest - 6 or self._max_new_tokens(record) < record.request.output_tokens:
            return f"prompt and output come too near the context or the KV pool ({longest:,})"
        return None

    def _max_new_tokens(self, record: Record) -> int:
        prompt_tokens: int = record.request.prompt_tokens
        longest = min(self._context_length, self.kv_tokens) - self.rules.unusable_context_tokens
        tokens = min(self._max_tokens(record), longest - prompt_tokens)
        if not self.rules.clips_output_to_pool:
            return tokens
        paged_prompt_tokens = self.kv_cache_manager.ceil_paged_tokens(prompt_tokens)
        return min(tokens, self.kv_tokens - paged_prompt_tokens - self.block_tokens - 1)

    def prefetch(self, record: Record, path: Path, now_ps: int) -> int:
        """HiCache fetches from storage into host memory before it queues a request."""
        if self.connector is None or len(self.connector.tiers) < 2:
            return now_ps
        hit = self.kv_cache_manager.num_cached_tokens(path, record.request.prompt_tokens)
        return self.connector.prefetch(record, path, hit, now_ps)

    def cached_tokens(self, handle: SglangRequest, start: int, end: int) -> int:
        return self.kv_cache_manager.num_matched_tokens(handle.path, end)

    def usable_tokens(self, handle: SglangRequest, cached_tokens: int) -> int:
        return self.kv_cache_manager.num_cached_tokens(handle.path, cached_tokens)

    def _wait_for_write_back(self, node: Node, start: int, end: int) -> None:
        """Evicted slots cannot be used again until host memory has what was in them."""
        if self.connector and (entry := self.connector.tiers[0].entries.get(node)):
            self.blocked_until_ps = max(self.blocked_until_ps, entry.written_ps)

    def add_request(self, record: Record, path: Path) -> None:
        request = SglangRequest(record, path, self._max_new_tokens(record))
        self.waiting.add_request(request)
        self._on_arrival(request)

    def schedule(self) -> SchedulerOutput[SglangRequest] | None:
        """SGLang's `get_next_batch_to_run`."""
        self._batch_repeats, self.wake_s, self._refusal = True, math.inf, None
        if self._cancelled or (self._host and self._host.rejections):
            self._drop_unwanted()
        chunked, last = self.chunked_req, self.last_batch
        if chunked is not None and chunked.extend_start < chunked.extend_end:
            self.kv_cache_manager.cache_request(chunked, chunked.extend_end)
            chunked.extend_start = chunked.extend_end
        if last is not None and last.prefills:
            self._merge_batch(last)
        if self._running_has_finished and self.rules.filters_finished_before_prefill:
            self._filter_batch([])
        if not self.running or self._retries_when_full:
            self.batch_is_full = False

        batch = None
        if chunked is not None or (not self.batch_is_full and self.waiting):
            batch = self._get_new_batch_prefill()
        if batch is None and self.running:
            batch = self._update_running_batch()

        nothing_runs = batch is None and not (self.overlap and last)
        if nothing_runs and not (self.num_unfinished and self.rules.resets_ratio_only_when_idle):
            self.new_token_ratio.reset()
        self.last_batch, self.stalled = batch, nothing_runs and bool(self._held)
        return batch

    def _merge_batch(self, prefilled: SchedulerOutput[SglangRequest]) -> None:
        joining = [request for request in prefilled.sampled if not request.finished and not self._only_prefills]
        # SGLang keeps `batch_is_full` on the running batch, and replaces that batch when it is empty.
        if len(joining) < len(prefilled.prefills) + len(prefilled.decodes) or not self.running:
            self.batch_is_full = False
        self.running = self.running + joining

    def _filter_batch(self, finishing: list[SglangRequest]) -> bool:
        """Drop these and the finished requests from the running batch. Returns whether it shrank."""
        before, self._running_has_finished = len(self.running), False
        self.running = [request for request in self.running if not request.finished and request not in finishing]
        if len(self.running) < before:
            self.batch_is_full = False
        return len(self.running) < before

    def _get_new_batch_prefill(self) -> SchedulerOutput[SglangRequest] | None:
        manager, num_allocatable = self.kv_cache_manager, self._get_num_allocatable_reqs()
        if num_allocatable <= 0 and self.chunked_req is None and self.rules.checks_request_slots_before_sorting:
            self.batch_is_full, self.blocked_by = True, "the batch size"
            return None
        self.waiting.sort()
        adder = PrefillAdder(
            self.config, manager, self.running, self.new_token_ratio.current, ignore_eos=self.ignore_eos
        )
        tries_queue = True
        chunked = self.chunked_req
        if chunked is not None and not adder.add_chunked_req(chunked):
            self._park(chunked)
            tries_queue = not self.rules.parks_chunks and adder.new_chunked_req is self.chunked_req is not None
        admitted = self._admit(adder, num_allocatable) if self.waiting and tries_queue else []
        if not adder.can_run_list:
            if self.chunked_req or (self._retries_when_full and self.batch_is_full):
                self._refusal = adder.refusal or Refusal(None, 0)
                self.wake_s = self.waiting.wake_s if self.waiting else math.inf
            return None

        self._batch_repeats, self.chunked_req = False, adder.new_chunked_req
        batch = SchedulerOutput(
            prefills=[(r, r.extend_end - r.extend_start, r.extend_start) for r in adder.can_run_list],
            decodes=[],
            sampled=[request for request in adder.can_run_list if request is not self.chunked_req],
            kv_loaded_ps=manager.allocate_slots(adder.can_run_list),
        )
        if self.config.enable_mixed_chunk and self.running:
            self._mix_with_running(batch)
        for request in admitted:
            self._on_admission(request, request.extend_start)
        return batch

    def _park(self, chunked: SglangRequest) -> None:
        """Its next chunk waits for memory. If nothing will give any back, SGLang would wait for ever."""
        if self.waiting:
            self.waiting.hold_order()
        if self.kv_cache_manager.num_holders == 1 and not self.running:
            self.kv_cache_manager.free(chunked)
            self._on_finish(chunked, rejection=_TOO_LARGE)
            self.chunked_req = None

    def _admit(self, adder: PrefillAdder, num_allocatable: int) -> list[SglangRequest]:
        """Go through the queue, up to the first request that is refused or that uses up a budget."""
        admitted: list[SglangRequest] = []
        never_fits, skipped, blocked_by = None, [], "the policy"
        checks_budgets = self.rules.checks_budgets_before_first_request
        if self.config.is_hybrid:
            self.waiting.hold_order()
        for request in self.waiting.candidates():
            if not admitted and checks_budgets and adder.budget_state() is AddReqResult.OTHER:
                self._batch_repeats, blocked_by = False, "the token budget"
                break
            self.batch_is_full |= len(adder.can_run_list) >= num_allocatable
            if self.batch_is_full:
                blocked_by = "the batch size" if len(adder.can_run_list) >= num_allocatable else "KV memory"
                break
            if self.config.max_loras_per_batch and self._lacks_adapter_slot(request, adder):
                self.waiting.remove_request(request)
                skipped.append(request)
                continue
            result = adder.add_one_req(request)
            if request.last_node is not None:
                self.waiting.remove_request(request)
                admitted.append(request)
            elif not self.kv_cache_manager.num_holders and not self.running:
                never_fits = request
            if result is not AddReqResult.CONTINUE:
                self.batch_is_full = result is AddReqResult.NO_TOKEN and bool(adder.can_run_list or self.running)
                self._batch_repeats = self.batch_is_full
                blocked_by = "KV memory" if result is AddReqResult.NO_TOKEN else "the token budget"
                break
        for request in reversed(skipped):
            self.waiting.prepend_request(request)
        self.blocked_by = blocked_by if self.waiting else self.blocked_by
        self.wake_s = math.inf if self.batch_is_full else self.waiting.wake_s
        if never_fits is not None:  # SGLang would offer it the same empty pool for ever
            self.waiting.remove_request(never_fits)
            self._on_finish(never_fits, rejection=_TOO_LARGE)
        return admitted

    def _lacks_adapter_slot(self, request: SglangRequest, adder: PrefillAdder) -> bool:
        """The base model takes a place too."""
        adapters = {each.record.request.adapter for each in (*self.running, *adder.can_run_list, request)}
        return len(adapters) > self.config.max_loras_per_batch

    def _get_num_allocatable_reqs(self) -> int:
        taken = len(self.running)
        if self.rules.counts_slots_of_all_holders:
            taken = max(taken, self.kv_cache_manager.num_holders - (self.chunked_req is not None))
        return self.config.max_running_requests - taken

    def _mix_with_running(self, batch: SchedulerOutput[SglangRequest]) -> None:
        self._filter_finishing()
        if self.running and self.kv_cache_manager.allocate_decode(self.running):
            batch.decodes, self.running = self.running, []
            batch.sampled += batch.decodes
            self.kv_cache_manager.note_mixed_decodes(batch.decodes)

    def _filter_finishing(self) -> bool:
        """Also drop the requests that the step in flight will end by length. Returns whether there are any."""
        last = self.last_batch
        sampled = last.sampled if last is not None and self._skips_last_decode else []
        finishing = [r for r in sampled if r.num_tokens + 1 >= r.num_tokens_limit and not r.finished]
        if (finishing or self._running_has_finished) and self._filter_batch(finishing):
            self._batch_repeats = False
        return bool(finishing)

    def _update_running_batch(self) -> SchedulerOutput[SglangRequest] | None:
        some_finish = self._filter_finishing()
        if not self.running:
            return None
        if self.kv_cache_manager.allocate_decode(self.running):
            self.new_token_ratio.decode_steps += 1
        elif some_finish:
            return None  # their memory comes back before the next pass
        else:
            self._retract_decode()
            if not (self.running and self.kv_cache_manager.allocate_decode(self.running)):
                return None
        return SchedulerOutput([], self.running, self.running)

    def _retract_decode(self) -> None:
        """The fewest generated tokens go first, then the longest prompt. They go to the back of the queue."""
        manager = self.kv_cache_manager
        self._batch_repeats = self.batch_is_full = False
        kept = sorted(self.running, key=lambda r: (r.num_output_tokens, -r.num_prompt_tokens), reverse=True)
        kept = self._preemption_order(kept[::-1])[::-1]
        retracted: list[SglangRequest] = []
        while kept and not (retracted and manager.check_decode_mem(kept)):
            retracted.append(kept.pop())
            manager.free(retracted[-1])
            manager.evict_for(kept, _RETRACT_DECODE_STEPS * len(kept))
        aborted = None if kept else retracted.pop()  # it does not fit even alone
        for request in retracted:
            self._requeue(request)
            self._on_preemption(request)
        if aborted is not None:
            self._on_finish(aborted, rejection=_TOO_LARGE)
        generated = sum(request.num_output_tokens + _RETRACT_DECODE_STEPS for request in kept)
        self.new_token_ratio.reset(min(1.0, generated / (sum(request.max_tokens for request in kept) + 1)))
        self.running = kept

    def _requeue(self, request: SglangRequest) -> None:
        self.waiting.add_request(request)

    def update_from_output(self, output: StepOutput[SglangRequest]) -> None:
        """SGLang's `process_batch_result`."""
        manager, now_ps = self.kv_cache_manager, self.now_ps
        num_prefilled = len(output.scheduled.sampled) - len(output.scheduled.decodes)
        for position, request in enumerate(output.scheduled.sampled):
            if request.last_node is None or request.finished:
                continue  # it finished or was retracted after this step had been scheduled, and its token is dropped
            request.num_tokens += 1
            if now_ps - request.last_token_ps > request.max_token_gap_ps:
                request.max_token_gap_ps = now_ps - request.last_token_ps
            request.last_token_ps = now_ps
            with_kv = request.num_computed_tokens
            if self.acceptance:
                if position >= num_prefilled:
                    request.num_tokens += self.acceptance.draw(request, self.config.num_speculative_tokens)
                with_kv = min(request.num_tokens - 1, request.num_final_tokens)
                request.num_tokens = min(request.num_tokens, request.num_final_tokens)
            if request.awaits_first_token:
                self._on_first_token(request, output.step)
            if request.num_tokens >= request.num_final_tokens:
                manager.cache_request(request, min(with_kv, request.num_tokens), finished=True)
                if self._only_prefills:
                    self._held[request.record] = request
                else:
                    manager.free(request)
                self._on_finish(request, step=output.step)
                self._running_has_finished = True
            elif position < num_prefilled:
                manager.cache_request(request, request.extend_end)
        if self._evictor and self._evictor.declines:
            self._drop_declined()

    def num_repeats(
        self, scheduled: SchedulerOutput[SglangRequest], in_flight: SchedulerOutput[SglangRequest] | None
    ) -> int:
        repeats = super().num_repeats(scheduled, in_flight)
        if not repeats or self._refusal is None:
            return repeats
        if self.connector or self.acceptance or not self.rules.has_unified_tree:
            return 0  # time, the drafts or freed windows can change the answer
        sure = self._refusal.num_sure_steps(scheduled.decodes, self.block_tokens, self.new_token_ratio.decay)
        # An eviction would depend on which of the tries' lookups came before it.
        return sure and self.kv_cache_manager.num_steps_without_eviction(scheduled.decodes, min(repeats, sure))

    def leap(self, decodes: list[SglangRequest], steps: int) -> None:
        if self._refusal is not None:
            self.waiting.repeat_sort(steps)
            if self._refusal.request is not None:
                self.kv_cache_manager.get_computed_blocks(self._refusal.request)
        super().leap(decodes, steps)
        self.new_token_ratio.decode_steps += steps

    def _num_tokens_that_fit(self, decodes: list[SglangRequest], wanted: int) -> int:
        manager = self.kv_cache_manager
        if self.acceptance:
            return manager.num_tokens_within_free(decodes, wanted)
        return manager.num_decode_steps_that_fit(decodes, wanted)

    def _leap_with_drafts(self, decodes: list[SglangRequest], steps: int, acceptance: Acceptance) -> None:
        manager = self.kv_cache_manager
        for request in decodes:
            left = steps
            while left:
                tokens = manager.num_tokens_before_retiring(request)
                taken = left if tokens is None else min(acceptance.steps_within(request, tokens) + 1, left)
                request.num_tokens += acceptance.advance(request, taken)
                manager.retire(request)
                left -= taken
        manager.grow_ahead(decodes)
