"""SGLang's scheduler with `--disaggregation-mode decode`. It never prefills.

waiting ──▶ has slots, and its prefill worker starts ──▶ its KV and its first token have come ──▶ running
"""

import math
from collections import deque

from kvsim.engines.output import SchedulerOutput
from kvsim.engines.request_queue import FcfsRequestQueue
from kvsim.engines.scheduler import Plugins
from kvsim.engines.sglang.config import SglangConfig
from kvsim.engines.sglang.request import SglangRequest
from kvsim.engines.sglang.scheduler import SglangScheduler
from kvsim.engines.sglang.window_manager import WindowKVCacheManager
from kvsim.record import Record
from kvsim.tiers.connector import KVLoad


class SglangDecodeScheduler(SglangScheduler):
    def __init__(self, config: SglangConfig, plugins: Plugins, *, ignore_eos: bool) -> None:
        super().__init__(config, plugins, ignore_eos=ignore_eos)
        self.waiting = FcfsRequestQueue()
        self._transferring: dict[Record, SglangRequest] = {}
        self._ready: deque[SglangRequest] = deque()

    def schedule(self) -> SchedulerOutput[SglangRequest] | None:
        self._batch_repeats, self.wake_s = True, math.inf
        if self._running_has_finished:
            self._filter_batch([])
        if self.waiting:
            self._preallocate()
        if joining := min(len(self._ready), self.config.max_running_requests - len(self.running)):
            self.running = self.running + [self._ready.popleft() for _ in range(joining)]
        batch = self.last_batch = self._update_running_batch() if self.running else None
        self.stalled = batch is None and not (self.running or self._ready) and bool(self._transferring)
        return batch

    def receive_kv(self, record: Record, step: int, rejection: str | None) -> None:
        request, manager = self._transferring.pop(record), self.kv_cache_manager
        if rejection is None:
            request.num_tokens, request.last_token_ps = request.num_tokens + 1, self.now_ps
            self._on_first_token(request, step)
            manager.cache_request(request, request.extend_end)
        if rejection or request.num_tokens >= request.num_final_tokens:
            manager.free(request)
            self._on_finish(request, step=step, rejection=rejection)
        else:
            self._ready.append(request)

    def _preallocate(self) -> None:
        """Each request that holds slots is also promised `num_reserved_decode_tokens` more."""
        config, manager = self.config, self.kv_cache_manager
        for request in self.waiting.candidates():
            is_retracted = request.record.admitted_ps is not None  # its KV comes back from host memory
            num_tokens = request.num_tokens - is_retracted
            if manager.num_holders >= config.max_running_requests + config.decode_extra_slots:
                break
            if manager.num_holders and not self._has_room(manager.ceil_paged_tokens(num_tokens)):
                break
            self.waiting.remove_request(request)
            hit = manager.get_computed_blocks(request)
            manager.lock(request, hit)
            manager.admit(request, hit)
            request.extend_start = request.extend_end = num_tokens
            request.kv_load = KVLoad(saved={0: num_tokens - hit.end})
            manager.allocate_slots([request])
            self._on_admission(request, hit.end)
            if is_retracted:
                self._ready.append(request)
            else:
                self._transferring[request.record] = request

    def _has_room(self, num_tokens: int) -> bool:
        manager = self.kv_cache_manager
        reserved = self.config.num_reserved_decode_tokens * (manager.num_holders + 1)
        if num_tokens + reserved > manager.available_tokens:
            return False
        if isinstance(manager, WindowKVCacheManager):
            window_tokens = min(num_tokens, manager.config.sliding_window_size) + 2 * manager.block_size
            self._batch_repeats = window_tokens + reserved <= manager.available_window_tokens  # decoding frees some
        return self._batch_repeats

    def _requeue(self, request: SglangRequest) -> None:
        self.waiting.prepend_request(request)
