"""What one prefill batch may take of SGLang's window pool."""

from kvsim.engines.sglang.kv_cache_manager import SglangKVCacheManager
from kvsim.engines.sglang.window_manager import WindowKVCacheManager


class WindowBudget:
    """Unlike the budget of the first pool, it keeps nothing back for the running requests."""

    def __init__(self, manager: WindowKVCacheManager) -> None:
        self._config = manager.config
        self._manager = manager
        self._reserved = 0

    @property
    def remaining(self) -> int:
        return self._manager.available_window_tokens - self._reserved

    def estimate(self, input_tokens: int, max_new_tokens: int, chunk_limit: int, *, loads: bool = False) -> int:
        """A request needs its next chunk, or else one window. It also needs the window of a hit that it loads."""
        window, paged = self._config.sliding_window_size, self._manager.ceil_paged_tokens
        beyond_window = max(min(input_tokens, chunk_limit) - window, 0)
        return (
            beyond_window + min(input_tokens + max_new_tokens, window) + self._config.page_size + loads * paged(window)
        )

    def fit_chunk(self, input_tokens: int, max_new_tokens: int, chunk_limit: int, *, loads: bool) -> int | None:
        """None if it must wait. Its chunks are cut only if it would not fit even an empty pool."""
        needed = self.estimate(input_tokens, max_new_tokens, chunk_limit, loads=loads)
        if needed < self.remaining:
            return chunk_limit
        if needed < self._config.swa_tokens or self._config.chunked_prefill_size is None:
            return None
        page = self._config.page_size
        cap = (self.remaining - self.estimate(0, max_new_tokens, 0, loads=loads)) // page * page
        return min(chunk_limit, cap) if cap > 0 else None

    def reserve(self, input_tokens: int, max_new_tokens: int, chunk_limit: int, *, loads: bool) -> None:
        self._reserved += self.estimate(input_tokens, max_new_tokens, chunk_limit, loads=loads)


def window_budget(manager: SglangKVCacheManager) -> WindowBudget | None:
    if isinstance(manager, WindowKVCacheManager) and manager.config.is_hybrid and manager.config.rules.has_unified_tree:
        return WindowBudget(manager)
    return None
