"""SGLang's PrefillAdder: the budgets that one prefill batch is filled against."""

from enum import Enum, auto
from typing import Final

from kvsim.cache.radix import RadixNode
from kvsim.engines.sglang.config import SglangConfig
from kvsim.engines.sglang.kv_cache_manager import SglangKVCacheManager
from kvsim.engines.sglang.peak_memory import UnsharedPeak, peak_shortfall
from kvsim.engines.sglang.refusal import Refusal
from kvsim.engines.sglang.request import SglangRequest
from kvsim.engines.sglang.window_budget import window_budget

_CLIP_MAX_NEW_TOKENS: Final = 4096  # it clips estimates, not outputs

_UNLIMITED_TOKENS: Final = 2**50


class AddReqResult(Enum):
    CONTINUE = auto()
    NO_TOKEN = auto()  # out of memory, which stops further attempts until something finishes
    OTHER = auto()  # out of this step's compute budget


class PrefillAdder:
    def __init__(
        self,
        config: SglangConfig,
        manager: SglangKVCacheManager,
        running: list[SglangRequest],
        new_token_ratio: float,
        *,
        ignore_eos: bool,
    ) -> None:
        self.can_run_list: list[SglangRequest] = []
        self.new_chunked_req: SglangRequest | None = None
        """The request whose prompt does not end in this batch."""
        self.refusal: Refusal | None = None
        """Why the batch is still empty, if that is for want of memory."""
        self._config = config
        self._manager = manager
        self._running = running
        self._window = window_budget(manager)
        self._rules = rules = config.rules
        self._projects_peak = ignore_eos and rules.projects_peak_under_ignore_eos
        checks_unshared_peak = ignore_eos and config.disable_radix_cache and not self._projects_peak
        self._unshared_peak = UnsharedPeak() if checks_unshared_peak else None
        self._spare_tokens = manager.block_size if rules.reserves_spare_page else 0
        num_mixed_decodes = len(running) if config.enable_mixed_chunk else 0
        self._rem_input_tokens = config.max_prefill_tokens - num_mixed_decodes
        self._rem_chunk_tokens = (config.chunked_prefill_size or _UNLIMITED_TOKENS) - num_mixed_decodes
        if ignore_eos and rules.reserves_whole_output_under_ignore_eos:
            new_token_ratio = 1.0
        self._reserved_now = num_mixed_decodes  # for this step
        self._reserved_total = float(num_mixed_decodes)  # and for the outputs that are expected after it
        if running:
            self._reserved_total += sum(
                [min(r.num_tokens_limit - r.num_tokens, _CLIP_MAX_NEW_TOKENS) * new_token_ratio for r in running]
            )

    @property
    def _rem_total_tokens(self) -> float:
        return self._manager.available_tokens - self._reserved_total

    def budget_state(self) -> AddReqResult:
        available = self._manager.available_tokens
        if available - self._reserved_total <= 0 or available - self._reserved_now <= 0:
            return AddReqResult.NO_TOKEN
        if self._window and self._window.remaining <= 0:
            return AddReqResult.NO_TOKEN
        if self._rem_input_tokens <= 0 or self._rem_chunk_tokens <= 0:
            return AddReqResult.OTHER
        return AddReqResult.CONTINUE

    def add_chunked_req(self, request: SglangRequest) -> bool:
        """The request that is mid-prompt goes first, with no test. False if it has to wait."""
        room = int(self._rem_total_tokens)
        if self._window:
            room = min(room, self._window.remaining - self._config.page_size)
        if room <= 0 and (self._window or self._rules.parks_chunks):
            self.new_chunked_req, self.refusal = request, Refusal(None, -self._rem_total_tokens)
            return False
        start = request.num_computed_tokens
        chunk_limit = min(self._rem_chunk_tokens, room) if room > 0 else self._rem_chunk_tokens
        cut = self._manager.branch_cut(request, start, chunk_limit)
        num_new_tokens = min(request.num_tokens - start, cut or chunk_limit)
        # SGLang would crash on a chunk that its pool cannot hold. Here the chunk shrinks, or waits for a finish.
        num_new_tokens = min(num_new_tokens, self._manager.num_tokens_that_fit(request))
        if num_new_tokens > 0:
            self._update_prefill_budget(request, start, num_new_tokens, commits_rest=bool(cut))
        return num_new_tokens > 0

    def add_one_req(self, request: SglangRequest) -> AddReqResult:
        """Match, lock and admit one waiting request. It was admitted if it now has a `last_node`."""
        config, manager = self._config, self._manager
        node = manager.get_computed_blocks(request)
        if len(self.can_run_list) == config.prefill_max_requests:
            return AddReqResult.OTHER
        max_new_tokens = min(request.num_tokens_limit - request.num_tokens, _CLIP_MAX_NEW_TOKENS)
        total_tokens = request.num_tokens - node.end + max_new_tokens + self._spare_tokens
        load = manager.find_external(request, node.end)  # what is loaded needs memory, and no compute budget
        input_tokens = request.num_tokens - node.end - (load.num_tokens if load else 0)
        over_input_budget = (
            bool(self.can_run_list)
            and not self._unshared_peak
            and manager.ceil_paged_tokens(input_tokens) >= self._rem_input_tokens
        )
        if over_input_budget and self._rules.checks_input_budget_before_lock and total_tokens < self._rem_total_tokens:
            return AddReqResult.OTHER

        manager.lock(request, node)  # its hit stops being evictable, which lowers `_rem_total_tokens`
        start = request.num_tokens - input_tokens
        cut = None if self.new_chunked_req else manager.branch_cut(request, start, self._rem_chunk_tokens)
        chunk_limit = self._fit_window(input_tokens, max_new_tokens, cut or self._rem_chunk_tokens, loads=bool(load))
        num_new_tokens = self._first_chunk(input_tokens, chunk_limit or 0)
        shortfall = self._shortfall(request, node, total_tokens)
        if chunk_limit is None or shortfall >= 0:
            self.refusal = Refusal(request, min(shortfall, self.refusal.shortfall) if self.refusal else shortfall)
            result = AddReqResult.NO_TOKEN
        elif num_new_tokens <= 0 or (over_input_budget and config.chunked_prefill_size is None):
            result = AddReqResult.OTHER
        elif num_new_tokens < input_tokens and self.new_chunked_req is not None:
            result = AddReqResult.OTHER  # at most one request is mid-prompt
        else:
            manager.admit(request, node)
            request.kv_load = load
            self._update_prefill_budget(request, start, num_new_tokens, commits_rest=bool(cut))
            return self.budget_state()
        manager.unlock(request, node)
        return result

    def _fit_window(self, input_tokens: int, max_new_tokens: int, chunk_limit: int, *, loads: bool) -> int | None:
        """The limit on its chunk, or None if the window pool has no room for it."""
        if self._window is None:
            return chunk_limit
        if self._unshared_peak:
            fits = self._window.estimate(input_tokens, max_new_tokens, chunk_limit) <= self._window.remaining
            return chunk_limit if fits else None
        paged_tokens = self._manager.ceil_paged_tokens(input_tokens)
        return self._window.fit_chunk(paged_tokens, max_new_tokens, chunk_limit, loads=loads)

    def _first_chunk(self, input_tokens: int, chunk_limit: int) -> int:
        if self._unshared_peak:
            return min(input_tokens, chunk_limit)
        if self._manager.ceil_paged_tokens(input_tokens) <= chunk_limit:
            return input_tokens
        return chunk_limit // self._manager.block_size * self._manager.block_size

    def _update_prefill_budget(
        self, request: SglangRequest, start: int, num_new_tokens: int, *, commits_rest: bool
    ) -> None:
        """`commits_rest` is for a chunk that leaves room in the batch: others must not take what its rest needs."""
        manager = self._manager
        paged_tokens = manager.ceil_paged_tokens(num_new_tokens)
        request.extend_start, request.extend_end = start, start + num_new_tokens
        self.can_run_list.append(request)
        taken = manager.ceil_paged_tokens(request.extend_end - request.num_computed_tokens) + self._spare_tokens
        self._reserved_now += taken
        # All of `max_tokens` is reserved, even for a retracted request that has generated part of it.
        later = min(request.max_tokens, _CLIP_MAX_NEW_TOKENS)
        if request.extend_end < request.num_tokens:
            self.new_chunked_req = request
            later = later + manager.ceil_paged_tokens(request.num_tokens - request.extend_end) if commits_rest else 0
        self._reserved_total += taken + later
        if self._window:
            self._window.reserve(paged_tokens, later, self._rem_chunk_tokens, loads=bool(request.kv_load))
        self._rem_input_tokens -= paged_tokens
        self._rem_chunk_tokens -= paged_tokens

    def _shortfall(self, request: SglangRequest, hit: RadixNode, total_tokens: int) -> float:
        """Negative if there is room for all of its prompt and output, beside what the others are expected to need."""
        if not (self._projects_peak or self._unshared_peak):
            return total_tokens - self._rem_total_tokens
        paged, available = self._manager.ceil_paged_tokens, self._manager.available_tokens
        prompt_tokens = paged(request.num_tokens - hit.end) + self._spare_tokens
        free_tokens = available - self._reserved_now - prompt_tokens
        others = (*self._running, *self.can_run_list)
        if self._unshared_peak:
            fits_now = prompt_tokens <= available - max(self._reserved_total, self._reserved_now)
            return -1 if fits_now and (self._window or self._unshared_peak.fits(request, others, free_tokens)) else 0
        if chunked := self.new_chunked_req:
            free_tokens -= paged(chunked.num_tokens - chunked.extend_end)
        return peak_shortfall([*[(r, r.last_node) for r in others if r.last_node], (request, hit)], free_tokens)
