"""Mooncake's rows of block ids, and AIPerf's dialect of them, which adds sessions, text and messages."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import DecodeError, Meta, Struct, json

from kvsim_traces.format_base import Reader, Signatures, joined
from kvsim_traces.ingest.cells import session_or_none
from kvsim_traces.ingest.problems import BadRowError
from kvsim_traces.ingest.rows import HashIds, Label, Row, SomeTokens, Time, Tokens
from kvsim_traces.limits import MAX_SECONDS
from kvsim_traces.text.messages import Message
from kvsim_traces.trace import Prompt, TraceRequest

if TYPE_CHECKING:
    from kvsim_traces.text.conversation import Conversation

Milliseconds = Annotated[float, Meta(ge=0, le=MAX_SECONDS)]
_FEWEST_FOR_A_RATE = 5
_ODD_RATE_PER_S = 100
_SAMPLED_TIMES = 100
_WEEK_S = 7 * 86_400


class MooncakeRow(Row, kw_only=True):
    timestamp: Time | None = None
    input_length: Tokens | None = None
    output_length: Tokens | None = None
    hash_ids: HashIds | None = None
    session_id: Label | None = None
    delay: Milliseconds = 0.0
    context_mode: Label | None = None
    message_mode: Label | None = None
    text_input: str | None = None
    messages: list[Message] | None = None
    tools: list[Any] | None = None


class _PlainRow(Row):
    """All that Mooncake's own traces have."""

    timestamp: Annotated[float, Meta(gt=0)]
    input_length: SomeTokens
    output_length: SomeTokens
    hash_ids: tuple[int, ...]


class _SessionSoFar(Struct):
    last: TraceRequest
    messages: list[Message | TraceRequest]
    """The conversation so far. A request stands for its output, whose text is not known."""
    conversation: "Conversation | None"


class Mooncake(Reader[MooncakeRow]):
    row_type = MooncakeRow
    signatures: Signatures = (
        ("input_length", "output_length"),
        ("input_length", "hash_ids"),
        ("input_length", "session_id"),
        ("text_input",),
        ("messages", "output_length"),
        ("messages", "message_mode"),
    )
    time_unit = "ms"
    block_tokens = 512
    partial_block_ids = True

    def prepare(self) -> None:
        self._sessions: dict[str | None, _SessionSoFar] = {}
        self._decode_plain = json.Decoder(_PlainRow).decode
        self._counts: dict[int, int] = {}  # one object for each number of tokens

    def requests(self, row: MooncakeRow) -> Iterable[TraceRequest]:
        return (self._turn(row),)

    def plain_requests(self, lines: list[str]) -> list[TraceRequest] | None:
        size, counts, requests = self.block_tokens, self._counts, []
        if size is None or "blocks" not in self.detail_levels or not self.clock.reads_numbers:
            return None
        time, time_s = 0.0, 0.0
        try:
            for row in map(self._decode_plain, lines):
                ids, tokens, rest = row.hash_ids, row.input_length, row.input_length % size
                if len(ids) != -(-tokens // size) or (rest and not self.keeps_its_length(ids[-1], rest)):
                    return None
                if row.timestamp != time:
                    time, time_s = row.timestamp, self.clock.seconds(row.timestamp)
                request = TraceRequest(
                    id="",
                    segment_keys=self.block_keys(ids, rest),
                    segment_tokens=self.block_lengths(size, tokens),
                    prompt_tokens=counts.setdefault(tokens, tokens),
                    output_tokens=counts.setdefault(row.output_length, row.output_length),
                    arrival_s=time_s,
                )
                requests.append(request)
        except (DecodeError, BadRowError):
            return None
        return requests

    def finish(self, requests: list[TraceRequest]) -> None:
        """GuideLLM and others write seconds under Mooncake's names, and only fractions or the rate give that away."""
        if self.options.time_unit or not self.clock.reads_numbers:
            return
        has_fractions = any(round(request.arrival_s * 1000, 3) % 1 for request in requests[:_SAMPLED_TIMES])
        ends_s = abs(requests[-1].arrival_s - requests[0].arrival_s)
        if not has_fractions and (len(requests) < _FEWEST_FOR_A_RATE or ends_s * _ODD_RATE_PER_S / 10 >= len(requests)):
            return  # The two ends alone show a usual rate, which spares a pass over a long trace.
        times_s = [request.arrival_s for request in requests]
        span_s = max(times_s) - min(times_s)
        rate_per_s = len(requests) / span_s if span_s else 0.0
        is_dense = rate_per_s > _ODD_RATE_PER_S or (rate_per_s > _ODD_RATE_PER_S / 10 and span_s < 1)
        if is_dense or (has_fractions and 0 < span_s * 1000 < _WEEK_S):
            self.report.warn(
                f"Times were read as ms, so {len(requests):,} requests arrive within {span_s:.3g} s. If they are "
                "seconds, as GuideLLM writes them, give --time-unit s. --time-unit ms confirms this reading."
            )

    def _turn(self, row: MooncakeRow) -> TraceRequest:
        row.session_id = session_or_none(row.session_id)
        session = self._sessions.get(row.session_id)
        is_new_part = session is not None and self._gives_new_part(row)
        history: list[Message | TraceRequest] = []
        conversation = session.conversation if session else None
        if row.messages is None and row.text_input is None:
            prompt = self._counted_prompt(row, session.last if session and is_new_part else None)
        elif row.messages is None and row.session_id is None:
            prompt = self.prompts.text(row.text_input or "")
        else:
            history = [*session.messages] if session and is_new_part else []
            history += row.messages or [Message(role="user", content=row.text_input)]
            conversation = conversation or self.prompts.conversation()
            prompt = conversation.prompt(history, row.tools)
        think_s = row.delay / 1000
        if row.timestamp is None:
            follows = self._follows(row) or (session and session.last)
            arrival_s = (follows.arrival_s if follows else self.clock.missing_time()) + think_s
        else:
            arrival_s = self.clock.seconds(row.timestamp)
        output_tokens = self.assumed_output() if row.output_length is None else row.output_length
        request = self.request(
            prompt,
            output_tokens,
            arrival_s=arrival_s,
            session=row.session_id,
            think_s=think_s if session else 0.0,
            output_segment=self.unique_key() if row.session_id and output_tokens else None,
        )
        if row.session_id:
            self._sessions[row.session_id] = _SessionSoFar(request, [*history, request], conversation)
        return request

    def _follows(self, row: MooncakeRow) -> TraceRequest | None:
        """The request that this row waits for. Only Dynamo's rows can name one."""
        return None

    def _gives_new_part(self, row: MooncakeRow) -> bool:
        if self.options.session_rows:
            return self.options.session_rows == "new"
        if row.messages is not None:
            return row.message_mode == "delta"
        return not (row.context_mode or "").startswith("message_array")

    def _counted_prompt(self, row: MooncakeRow, after: TraceRequest | None) -> Prompt:
        if row.input_length is None:
            raise BadRowError("input_length is missing or empty. Add it, or text_input or messages.")
        if row.hash_ids is None and row.timestamp is not None and not self.options.time_unit:
            self.report.warn("Times were read as ms, as in Mooncake and AIPerf. If they are not, give --time-unit.")
        prompt = self.block_prompt(row.hash_ids, row.input_length)
        if after is None:
            return prompt
        if prompt[0][:1] == after.segment_keys[:1] and not self.options.session_rows:
            self.report.warn_at_row(
                "A later turn starts with its session's first id, yet was added to the history, as AIPerf does. "
                "If rows hold whole prompts, give --session-rows whole."
            )
        self.detail_levels.add("pieces")
        reply = ((after.output_segment,), (after.output_tokens,)) if after.output_tokens else ((), ())
        return joined((after.segment_keys, after.segment_tokens), reply, prompt)


READER = Mooncake
