"""`--mix`: two traces on one service, which share no content."""

from collections.abc import Hashable, Iterator
from operator import attrgetter

from msgspec.structs import replace

from kvsim_traces.shared import Mapper
from kvsim_traces.trace import Detail, Trace, TraceRequest

_FINEST_FIRST: tuple[Detail, ...] = ("tokens", "blocks", "pieces", "lengths")
_ALIKE_SPANS = 0.8


def mix_traces(first: Trace, second: Trace) -> Trace:
    """Both start together. Ids, sessions and tenants get their trace's name in front, which `source_of` reads."""
    one, other = (trace.name.replace("/", "-") for trace in (first, second))
    other += "-2" * (one == other)
    shift_s = first.requests[0].arrival_s - second.requests[0].arrival_s
    requests = [_named(request, one) for request in first.requests]
    requests += (_named(request, other) for request in _apart(second, other, shift_s))
    # Requests that have the same time, as all do in a closed loop, take turns in proportion to the traces' lengths.
    shares = [position / len(trace.requests) for trace in (first, second) for position in range(len(trace.requests))]
    requests = [requests[position] for position in sorted(range(len(requests)), key=shares.__getitem__)]
    requests.sort(key=attrgetter("arrival_s"))
    same_blocks = first.block_tokens == second.block_tokens
    warnings = [f"{name}: {text}" for name, trace in ((one, first), (other, second)) for text in trace.warnings]
    return Trace(
        name=f"{one} + {other}",
        requests=requests,
        block_tokens=first.block_tokens if same_blocks else None,
        partial_block_ids=same_blocks and first.partial_block_ids and second.partial_block_ids,
        detail=min(first.detail, second.detail, key=_FINEST_FIRST.index),
        warnings=(*warnings, *_mismatches({one: first, other: second}, same_blocks)),
        format=first.format if first.format == second.format else f"{first.format} + {second.format}",
        skipped_lines=first.skipped_lines + second.skipped_lines,
        faults=first.faults + second.faults,
    )


def source_of(request_id: str) -> str:
    """The name of the trace that a request of a mix came from."""
    return request_id.partition("/")[0]


def _named(request: TraceRequest, source: str) -> TraceRequest:
    return replace(
        request,
        id=f"{source}/{request.id}",
        session=None if request.session is None else f"{source}/{request.session}",
        tenant=source if request.tenant is None else f"{source}/{request.tenant}",
    )


def _apart(trace: Trace, source: str, shift_s: float) -> Iterator[TraceRequest]:
    """With keys of their own, since two traces may use the same name or hash id for different text."""
    new_keys: dict[Hashable, Hashable] = {}

    def own(key: Hashable) -> Hashable:
        return new_keys.get(key) or new_keys.setdefault(key, ("mixed", source, key))

    own_keys = Mapper(own)
    for request in trace.requests:
        yield replace(
            request,
            arrival_s=request.arrival_s + shift_s,
            segment_keys=own_keys.map(request.segment_keys),
            output_segment=None if request.output_segment is None else own(request.output_segment),
            private_segments=tuple(map(own, request.private_segments)),
        )


def _mismatches(traces: dict[str, Trace], same_blocks: bool) -> Iterator[str]:
    spans = [(trace.requests[-1].arrival_s - trace.requests[0].arrival_s, name) for name, trace in traces.items()]
    (short_s, short), (long_s, long) = sorted(spans)
    if short_s < _ALIKE_SPANS * long_s:
        yield (
            f"The arrivals of {short} last {short_s:,.0f} s and those of {long} {long_s:,.0f} s, so {long} runs alone "
            "for the rest. Give traces of about the same duration."
        )
    for name, trace in traces.items():
        if trace.block_tokens and not same_blocks:
            yield f"{name} shows sharing only in blocks of {trace.block_tokens} tokens."
