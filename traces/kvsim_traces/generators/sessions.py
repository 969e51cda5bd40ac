"""Chats and agents: each turn sends the last prompt, its reply and some new input, after a pause."""

from collections.abc import Iterator

from kvsim_traces.options import ReadOptions
from kvsim_traces.synthesis import (
    Count,
    Distribution,
    Generator,
    Quantity,
    RandomStreams,
    Segment,
    Share,
    Skew,
    request_of,
)
from kvsim_traces.trace import TraceRequest


class Sessions(Generator, frozen=True, kw_only=True):
    tenants: Count = 1
    """Each has a system prompt of its own."""
    skew: Skew = 1.0
    system_tokens: Quantity = 500
    task_tokens: Quantity = 0
    """Added to the first turn's input."""
    turns: Quantity = Distribution(min=2, max=10)
    input_tokens: Quantity = Distribution(median=80, max=2000)
    output_tokens: Quantity = Distribution(median=200, sigma=0.7, max=2000)
    think_s: Quantity = Distribution(median=15, max=600)
    rewritten_share: Share = 0.0
    """The share of replies that the client edits before it sends them back, as when it drops reasoning."""
    context_tokens: Count = 32_000
    """A session ends before a later turn that, with its output, would be longer."""

    def stream(self, streams: RandomStreams, options: ReadOptions) -> Iterator[TraceRequest]:
        pick_tenant = streams.zipf("tenant", self.tenants, self.skew)
        turns, pause_s = streams.repeats("turns", self.turns), streams.amounts("think", self.think_s)
        is_rewritten = streams.chance("rewritten", self.rewritten_share)
        system_length = streams.counts("system", self.system_tokens, at_least=0)
        task_length = streams.counts("task", self.task_tokens, at_least=0)
        input_length = streams.counts("input", self.input_tokens)
        output_length = streams.counts("output", self.output_tokens)
        systems = [(f"system-{tenant}", system_length()) for tenant in range(self.tenants)]
        for session, start_s in enumerate(self.arrivals(streams)):
            tenant, earliest_s = pick_tenant(), start_s
            new: list[Segment] = [systems[tenant], (f"task-{session}", task_length())]
            request = None
            for turn in turns():
                new.append((f"input-{session}-{turn}", input_length()))
                think_s = round(pause_s(), 6) if turn else 0.0
                earliest_s += think_s
                request = request_of(
                    new,
                    after=request,
                    arrival_s=round(earliest_s, 6),
                    output_tokens=output_length(),
                    tenant=f"tenant-{tenant}" if self.tenants > 1 else None,
                    session=f"session-{session}",
                    think_s=think_s,
                    output_segment=f"reply-{session}-{turn}",
                )
                if turn and request.prompt_tokens + request.output_tokens > self.context_tokens:
                    break
                yield request
                quoted = f"edited-{session}-{turn}" if is_rewritten() else request.output_segment
                new = [(quoted, request.output_tokens)]


GENERATOR = Sessions
