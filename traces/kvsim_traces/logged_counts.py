"""Comparing the token counts that a log gives with the prompts that were read from it."""

from collections.abc import Iterator

from kvsim_traces.caveats import caveats_in
from kvsim_traces.ingest.problems import shown
from kvsim_traces.shared import Sums, head
from kvsim_traces.token_tree import TokenNode, end_nodes, whole_keys
from kvsim_traces.trace import Trace, TraceRequest

_EXACT_TOLERANCE = 0.01, 2  # A share of the prompt, or so many tokens if that is more.
_APPROXIMATE_TOLERANCE = 0.15, 32
_HIT_RATIO_TOLERANCE = 0.05
_STEADY = 0.2  # Differences within this share of their median count as one difference.


def disagreements(trace: Trace) -> list[str]:
    """A warning for each count that contradicts the prompts, with its likely cause."""
    if trace.detail == "lengths" or not any(request.logged for request in trace.requests):
        return []
    approximate = "approximate_counts" in caveats_in(trace.warnings)
    return [*_prompt_lengths(trace.requests, approximate), *_cached_tokens(trace)]


def _prompt_lengths(requests: list[TraceRequest], approximate: bool) -> Iterator[str]:
    share, slack = _APPROXIMATE_TOLERANCE if approximate else _EXACT_TOLERANCE
    counted = [(r, r.logged.prompt_tokens) for r in requests if r.logged and r.logged.prompt_tokens]
    wrong = [(r, logged) for r, logged in counted if abs(r.prompt_tokens - logged) > max(share * logged, slack)]
    if wrong:
        worst, logged = max(wrong, key=lambda pair: abs(pair[0].prompt_tokens - pair[1]))
        yield (
            f"{len(wrong):,} of {len(counted):,} prompts differ in length from the log's own count: request "
            f"{shown(worst.id)} was read as {worst.prompt_tokens:,} tokens, and the log says {logged:,}. "
            f"{_length_cause(wrong, max(count for _, count in counted), approximate)}"
        )


def _length_cause(wrong: list[tuple[TraceRequest, int]], longest: int, approximate: bool) -> str:
    from statistics import median  # Most runs start sooner without it.

    excess = [request.prompt_tokens - logged for request, logged in wrong]
    cached = [request.logged.cached_tokens or 0 if request.logged else 0 for request, _ in wrong]
    if min(excess) > 0:
        if all(abs(extra - hit) <= _STEADY * hit for extra, hit in zip(excess, cached, strict=True)):
            return "The log's count seems to leave out cached tokens, which does no harm."
        if all(logged == longest for _, logged in wrong) and len({r.prompt_tokens for r, _ in wrong}) > 1:
            return f"The server seems to have truncated prompts to {longest:,} tokens, so hits are overstated."
    typical = median(excess)
    if all(abs(extra - typical) <= _STEADY * abs(typical) for extra in excess):
        return (
            "The difference is steady, as from another chat template, or from tools or a system prompt that the log "
            "lacks. Give the real launch command, with its --chat-template, in --serve, and the model's --tokenizer."
        )
    if approximate:
        return "The rule of thumb may not suit this text, or the text is truncated or redacted. Give --tokenizer."
    return (
        "The likely cause is another tokenizer or chat template, or text that is truncated or redacted. Check "
        "--tokenizer, and the engine and --chat-template in --serve."
    )


def _cached_tokens(trace: Trace) -> Iterator[str]:
    if not any(request.logged and request.logged.cached_tokens is not None for request in trace.requests):
        return
    total = served = possible = 0.0
    # Whatever the first request hit was cached before the log began.
    for request, repeated in list(zip(trace.requests, _repeated_tokens(trace.requests), strict=True))[1:]:
        if request.logged and request.logged.cached_tokens is not None:
            # Each hit is a share of the prompt as its own side counts it, so that another tokenizer does not matter.
            length = max(request.logged.prompt_tokens or request.prompt_tokens, request.logged.cached_tokens)
            total += length
            served += request.logged.cached_tokens
            possible += repeated * length / request.prompt_tokens
    if not total:
        return
    said = f"The log says that {served / total:.1%} of prompt tokens were cached"
    if served - possible > _HIT_RATIO_TOLERANCE * total:
        yield (
            f"{said}, but only {possible / total:.1%} repeat an earlier prompt as they were read, so hits are "
            "understated. The server may use another engine or chat template (give its command in --serve), the text "
            "may be redacted, or the log may be a sample or start with a warm cache."
        )
    elif trace.detail == "tokens" and served < possible / 4 and possible - served > total / 4:
        yield (
            f"{said}, though {possible / total:.1%} repeat an earlier prompt as they were read. Unless the server's "
            "cache was small, off or spread over replicas, hits are overstated: the log may be truncated or redacted, "
            "or lack an adapter or a salt, or the server may use another chat template (give it in --serve)."
        )


def _repeated_tokens(requests: list[TraceRequest]) -> Iterator[int]:
    """What each request would hit in one cache that never evicts."""
    seen: set[TokenNode] = set()
    prompts: dict[object, list[TraceRequest]] = {}
    for request in requests:
        prompts.setdefault(request.namespace, []).append(request)
    ends = {namespace: iter(end_nodes(map(whole_keys, some))) for namespace, some in prompts.items()}
    sums = Sums()
    for request in requests:
        node = next(ends[request.namespace])
        while node.parent is not None and node not in seen:
            seen.add(node)
            node = node.parent
        yield 0 if request.skips_cache_read else sums.total(head(request.segment_tokens, node.end))
