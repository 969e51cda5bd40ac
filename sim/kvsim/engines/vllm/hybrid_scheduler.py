"""vLLM's scheduler for a hybrid model. It is the same one, but its manager must hear of each pass."""

from functools import partial

from kvsim.engines.output import SchedulerOutput
from kvsim.engines.vllm.hybrid_config import VllmHybridConfig
from kvsim.engines.vllm.hybrid_leaps import LeapingKVCacheManager
from kvsim.engines.vllm.mamba_chunks import align_chunk
from kvsim.engines.vllm.request import VllmRequest
from kvsim.engines.vllm.scheduler import VllmScheduler


class VllmHybridScheduler(VllmScheduler):
    config: VllmHybridConfig
    _manager: LeapingKVCacheManager
    is_hybrid = True

    def _create_manager(self) -> LeapingKVCacheManager:
        if self.config.saves_states:
            self._align_chunk = partial(align_chunk, self.config)
        self._manager = LeapingKVCacheManager(self.config, lambda: self.now_ps, self.connector, self._evictor)
        return self._manager

    def schedule(self) -> SchedulerOutput[VllmRequest] | None:
        self._manager.new_step_starts()
        return super().schedule()

    def _update_after_schedule(self, num_scheduled_tokens: dict[VllmRequest, int]) -> SchedulerOutput[VllmRequest]:
        self._manager.note_scheduled(num_scheduled_tokens)
        return super()._update_after_schedule(num_scheduled_tokens)

    def cached_tokens(self, handle: VllmRequest, start: int, end: int) -> int:
        return self._manager.num_matched_tokens(handle.path, end, frozen=True)

    def usable_tokens(self, handle: VllmRequest, cached_tokens: int) -> int:
        return self._manager.num_usable_tokens(handle.path, cached_tokens, frozen=True)
