"""What a trace format is: a type of row, the fields that identify it, and how a row becomes requests."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic

import msgspec

from kvsim_traces.frontend import Frontend
from kvsim_traces.ingest.cells import session_or_none
from kvsim_traces.ingest.clock import Clock
from kvsim_traces.ingest.numbers import Numbers
from kvsim_traces.ingest.problems import BadRowError, ReadReport, shown
from kvsim_traces.ingest.rows import RowT
from kvsim_traces.limits import MAX_TOKENS
from kvsim_traces.options import ReadOptions
from kvsim_traces.packed import pack
from kvsim_traces.shared import Sums, extended
from kvsim_traces.trace import Detail, Prompt, TraceRequest

if TYPE_CHECKING:
    from kvsim_traces.text.prompts import Prompts

Signatures = tuple[tuple[str, ...], ...]
_UNPACKED_IDS = 1_000_000  # Packing takes time, so a trace's first ids stay as they are.


class Unnamed(msgspec.Struct, frozen=True, gc=False):
    """The key of content that the trace does not identify. It equals no key that a file can give."""

    number: int


class Reader(Generic[RowT]):
    """Reads one trace, which may be several files. A module in `formats` names its subclass `READER`."""

    row_type: type[RowT]
    signatures: Signatures
    """A first row that has all the fields of one of these is in this format. The longest match wins."""
    aliases: ClassVar[Mapping[str, str]] = {}
    """Other names for fields, each with its field."""
    fallback_columns: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """For each field, the columns to try if the first row has neither its name nor an alias. Dots lead inside."""
    time_unit: ClassVar[str | None] = "s"
    companions: ClassVar[str | None] = None
    """A glob for files beside the trace that belong to it and hold no requests."""
    mixed_rows: ClassVar[bool] = False
    """Whether a row may be something other than one request. The format is then also detected from later rows."""
    rebuilds_prefixes: ClassVar[bool] = False
    """Whether `finish` turns cached-token counts into prefixes by a rule of the format's own."""
    block_tokens: int | None = None
    partial_block_ids = False

    def __init__(
        self, path: Path, options: ReadOptions, frontend: Frontend, numbers: Numbers, report: ReadReport
    ) -> None:
        self.path, self.options, self.report = path, options, report
        self.clock = Clock(options, self.time_unit, numbers, report)
        self.block_tokens = options.hash_block_tokens or self.block_tokens
        self.detail_levels: set[Detail] = set()
        self.frontend = frontend
        self._unique_keys = 0
        self._has_text = False
        self._sums = Sums()
        self._token_ids: dict[int, int] = {}
        self._partial_blocks: dict[Hashable, int] = {}
        self._block_lengths: dict[tuple[int, int], tuple[int, ...]] = {}
        self._num_ids = 0
        self.replies: list[tuple[TraceRequest, tuple[Hashable, ...]]] = []
        self.prepare()

    def prepare(self) -> None:
        """Set up whatever the format remembers between rows."""

    @classmethod
    def implied_columns(cls, columns: Mapping[str, str]) -> dict[str, str]:
        """More columns to read, given the column that fills each field. The first row need not have them."""
        return {}

    def start_file(self, columns: Mapping[str, str]) -> None:
        """Called before each file with the column that fills each field."""

    def unknown_field(self, name: str) -> None:
        """Called for a field that `row_type` lacks. Most formats have some that a simulation does not need."""

    def waits_until(self, row: RowT) -> float | None:
        """The row's time, if it needs a row that has not come yet. Such rows are read last, in the order of time."""
        return None

    def requests(self, row: RowT) -> Iterable[TraceRequest]:
        """Raise BadRowError for a row that cannot be used. An empty id becomes the request's index."""
        raise NotImplementedError

    def plain_requests(self, lines: list[str]) -> list[TraceRequest] | None:
        """A short cut for rows that come by the million: one request for each line of JSON, with no warning.

        None, with nothing changed that matters, has them read one by one.
        """
        return None

    def finish(self, requests: list[TraceRequest]) -> None:
        """Amend, in place, whatever depends on later rows. `requests` are in file order."""

    def request(self, prompt: Prompt, output_tokens: int, id: str | None = None, **fields: Any) -> TraceRequest:
        if self._has_text:
            prompt = self.prompts.gaps.filled(prompt, fields.get("logged"))
        keys, tokens = prompt
        total = self._sums.total(tokens)
        if not 0 < total <= MAX_TOKENS:
            raise BadRowError(f"the prompt has {total:,} tokens, not 1 to {MAX_TOKENS:,}. Correct or remove the row.")
        limit = fields.get("max_tokens")
        if limit is not None and limit < output_tokens:
            raise BadRowError(f"the output of {output_tokens} tokens is over max_tokens, {limit}. Correct one of them.")
        if fields.get("session"):
            fields["session"] = session_or_none(fields["session"])
        return TraceRequest(
            id=id or "",
            segment_keys=keys,
            segment_tokens=tokens,
            prompt_tokens=total,
            output_tokens=output_tokens,
            **fields,
        )

    def unique_key(self) -> Unnamed:
        self._unique_keys += 1
        return Unnamed(self._unique_keys)

    def unshared(self, tokens: int) -> Prompt:
        """Tokens of which only the number is known, so that they match no other prompt."""
        return ((self.unique_key(),), (tokens,)) if tokens else ((), ())

    def token_prompt(self, ids: tuple[int, ...]) -> Prompt:
        self.detail_levels.add("tokens")
        return tuple(map(self._token_ids.setdefault, ids, ids)), (1,) * len(ids)  # One object for each distinct id.

    def block_prompt(self, ids: tuple[Hashable, ...] | None, tokens: int) -> Prompt:
        """A prompt from hash ids. An id need not hash the blocks before it, since a hit needs those to match too."""
        if not ids:
            return self.unshared(tokens)
        size = self.block_tokens
        assert size is not None
        full, rest = divmod(tokens, size)
        if len(ids) != full + bool(rest) and len(ids) != full:
            raise BadRowError(
                f"{tokens} tokens fill {full + bool(rest)} blocks of {size}, but the row has {len(ids)} hash ids. "
                "Correct the row, or give the right block size with --hash-block-tokens."
            )
        self.detail_levels.add("blocks")
        if rest and len(ids) == full:
            if self.partial_block_ids:
                self.report.warn_at_row("A partial last block has no hash id, so it matches nothing.")
            return (*ids, self.unique_key()), self.block_lengths(size, tokens)
        if rest and not self.keeps_its_length(ids[-1], rest):
            self.report.warn_at_row("A hash id has two lengths, and was read as two blocks.", f"id {shown(ids[-1])}")
        return self.block_keys(ids, rest), self.block_lengths(size, tokens)

    def keeps_its_length(self, partial_block: Hashable, tokens: int) -> bool:
        """To save memory, only the ids of a long trace's start are remembered."""
        look_up = self._partial_blocks.get if self._num_ids > _UNPACKED_IDS else self._partial_blocks.setdefault
        return look_up(partial_block, tokens) == tokens

    def block_keys(self, ids: tuple[Hashable, ...], rest: int) -> Sequence[Hashable]:
        """`rest` is the length of the last block, if that is partial."""
        self._num_ids += len(ids)
        packed = pack(ids, rest) if self._num_ids > _UNPACKED_IDS else None
        if packed is not None:
            return packed
        return ids[:-1] + ((ids[-1], rest),) if rest else ids  # noqa: RUF005  unpacking copies twice

    def block_lengths(self, size: int, tokens: int) -> tuple[int, ...]:
        """Prompts of one length share the result."""
        lengths = self._block_lengths.get((size, tokens))
        if lengths is None:
            full, rest = divmod(tokens, size)
            lengths = self._block_lengths[size, tokens] = (size,) * full + (rest,) * (rest > 0)
        return lengths

    @cached_property
    def prompts(self) -> "Prompts":
        from kvsim_traces.text.prompts import Prompts  # Most traces hold no text, and start sooner without it.

        self._has_text = True
        self.detail_levels.add("pieces" if self.options.segment_delimiter else "tokens")
        return Prompts(self.options, self.frontend, self.report)

    def record_reply(self, request: TraceRequest, reply: tuple[Hashable, ...]) -> TraceRequest:
        """Record the tokens of an output, so that a later prompt which repeats them is known to quote it."""
        # A server's count includes the stop token, which the text lacks.
        if reply and request.output_tokens - len(reply) in (0, 1) and not self.options.segment_delimiter:
            self.replies.append((request, reply))
        return request

    def assumed_output(self, max_tokens: int | None = None) -> int:
        assumed = self.options.assumed_output_tokens
        self.report.warn_at_row(
            f"The output length is not given, and was taken as {assumed} tokens, or max_tokens if that is less. "
            "Change it with --assumed-output-tokens, or name its column with --columns output_tokens=NAME."
        )
        return min(assumed, max_tokens or assumed)

    def counted_output(self, reply: tuple[Hashable, ...]) -> int:
        if not reply:
            self.report.warn_at_row("An output has no text, as with a tool call, and was taken as 1 token.")
        return len(reply) or 1


def joined(first: Prompt, *others: Prompt) -> Prompt:
    keys, tokens = first
    for more_keys, more_tokens in others:
        keys, tokens = extended(keys, more_keys), extended(tokens, more_tokens)
    return keys, tokens
