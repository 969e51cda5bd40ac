"""The requests that hold blocks and wait for a KV connector to fill them: vLLM's `WAITING_FOR_REMOTE_KVS`."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter

from kvsim.cache.block_pool import CacheHit
from kvsim.clock import to_ps
from kvsim.engines.request_queue import RequestQueue
from kvsim.engines.vllm.config import VllmConfig
from kvsim.engines.vllm.kv_cache_manager import VllmKVCacheManager
from kvsim.engines.vllm.request import VllmRequest
from kvsim.tiers.connector import KVConnector, KVLoad

_POLL_PS = to_ps(0.001)  # the engine sleeps that long after a pass that schedules nothing


class Loads:
    """The scheduler hears that a transfer is done with the output of a step, and so one pass later under overlap."""

    def __init__(self, connector: KVConnector, manager: VllmKVCacheManager, config: VllmConfig) -> None:
        self.num_passes = 0
        self.is_quiet = True
        """The passes after the last one would be like it, until the time that `end_pass` gave."""
        self._connector, self._manager, self._overlap = connector, manager, config.overlap
        self._by_priority = config.scheduling_policy == "priority"
        self._requests: list[VllmRequest] = []
        self._in_flight: Mapping[VllmRequest, int] = {}  # the step whose output is outstanding
        self._deferred: list[VllmRequest] = []
        self._num_landed = 0
        self._is_blocked = False  # in this pass, a request that has its KV did not fit

    def begin_pass(self, now_ps: int) -> None:
        self._num_landed = self.num_passes - bool(self._in_flight)
        self.num_passes, self._is_blocked = self.num_passes + 1, False
        if self._connector.works_in_passes:
            self._connector.begin_pass(self.num_passes, self._num_landed, now_ps)

    def before(self, waiting: RequestQueue[VllmRequest], now_ps: int) -> Iterator[VllmRequest]:
        """The requests whose KV has come, and then the queue."""
        if self._by_priority:
            self._requests.sort(key=attrgetter("rank"))
        for request in self._requests.copy():
            if request.kv_loaded_ps and request.kv_loaded_ps <= now_ps and request.load_pass <= self._num_landed:
                self._manager.finish_load(request)
            if not request.kv_loaded_ps:
                yield request
        if waiting:
            yield from waiting.candidates()

    def start(self, request: VllmRequest, hit: CacheHit, load: KVLoad, running: Sequence[VllmRequest]) -> bool:
        prefilling = [*self._requests, *[other for other in running if other.is_prefilling]]
        if not self._manager.can_load(request, hit, load, prefilling):
            return False
        self._manager.start_load(request, hit, load)
        request.load_pass, request.kv_loaded_ps = self.num_passes, request.kv_loaded_ps or 1
        self._requests.append(request)
        return True

    def resume(self, request: VllmRequest, num_new_tokens: int) -> bool:
        self._is_blocked = not self._manager.can_resume(request, num_new_tokens)
        if not self._is_blocked:
            self._manager.allocate_slots(request, num_new_tokens)
            self._requests.remove(request)
            if self._connector.has_whole_prompts and request.num_computed_tokens == request.num_tokens - 1:
                request.is_prefilling = False  # the kernels take a single token for a decode
        return not self._is_blocked

    def give_up(self) -> VllmRequest | None:
        """For an engine in which nothing runs: the request that must lose its KV, if the others cannot go on."""
        if not self._is_blocked or self._deferred or any(request.kv_loaded_ps for request in self._requests):
            return None
        request = self._requests.pop()
        self._manager.free(request)
        request.num_computed_tokens = 0
        return request

    def end_pass(self, scheduled: Mapping[VllmRequest, int], now_ps: int, *, unchanged: bool) -> int | None:
        """Returns when a transfer calls for another pass, if one does."""
        connector = self._connector
        self._in_flight = scheduled if self._overlap else {}
        times_ps = [request.kv_loaded_ps for request in self._requests if request.kv_loaded_ps]
        if connector.works_in_passes:
            connector.end_pass([(r.record, r.path, r.num_computed_tokens) for r in scheduled])
            times_ps += filter(None, [connector.next_event_ps])
        if scheduled:  # a request that has its KV may be kept out by the batch's size, for as long as that lasts
            is_due = any(request.load_pass > self._num_landed for request in self._requests)
            is_due |= (connector.next_event_ps or now_ps + 1) <= now_ps
            self.is_quiet = not (connector.wants_a_pass or self._deferred or self._is_blocked or is_due)
            return min([time_ps for time_ps in times_ps if time_ps > now_ps], default=None)
        if connector.wants_a_pass or (times_ps and not unchanged):
            return now_ps + _POLL_PS
        return now_ps + max(-((now_ps - min(times_ps)) // _POLL_PS), 1) * _POLL_PS if times_ps else None

    def can_free(self, request: VllmRequest) -> bool:
        """A load could overwrite blocks that a step in flight still uses."""
        return request not in self._in_flight

    def free(self, request: VllmRequest) -> None:
        if self.can_free(request):
            self._manager.free(request)
        else:
            self._deferred.append(request)

    def free_deferred(self) -> None:
        """A step's output has come."""
        for request in self._deferred:
            self._manager.free(request)
        self._deferred.clear()
