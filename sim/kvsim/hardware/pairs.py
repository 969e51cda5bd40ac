"""How many (query, key) pairs a prefill's attention computes."""


def attended_pairs(new_tokens: int, cached_tokens: int, window: int) -> int:
    """The (query, key) pairs of causal attention. A window of 0 is no window."""
    total = new_tokens + cached_tokens
    if not window or total <= window:
        return new_tokens * (cached_tokens + total + 1) // 2
    growing = max(window - cached_tokens, 0)
    return growing * (cached_tokens + window + 1) // 2 + (new_tokens - growing) * window


def chunked_pairs(new_tokens: int, cached_tokens: int, chunk: int) -> int:
    """The same, where a token attends only within its own chunk."""
    return _pairs_in_chunks(cached_tokens + new_tokens, chunk) - _pairs_in_chunks(cached_tokens, chunk)


def _pairs_in_chunks(tokens: int, chunk: int) -> int:
    chunks, rest = tokens // chunk, tokens % chunk
    return (chunks * chunk * (chunk + 1) + rest * (rest + 1)) // 2
