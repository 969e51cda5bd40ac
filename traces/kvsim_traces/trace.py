"""Requests as every reader and generator delivers them."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

import msgspec

Detail = Literal["pieces", "blocks", "tokens", "lengths"]
Prompt = tuple[Sequence[Hashable], Sequence[int]]
"""The keys of a prompt's segments, and their lengths in tokens."""


class Logged(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """What the log says really happened to a request. None is unknown."""

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    ttft_s: float | None = None
    e2e_s: float | None = None

    def if_any(self) -> "Logged | None":
        return None if self == _NOTHING_LOGGED else self


_NOTHING_LOGGED = Logged()


class TraceRequest(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """One request. Its prompt is a sequence of segments, never a sequence of materialised tokens.

    A segment's key stands for its content: within a trace, equal keys are equal tokens and have one length (at least
    1), and different keys differ from their first token. A token id is a segment of length 1. Keys and lengths are
    parallel tuples so that prefixes compare at C speed. In a long session they are heads of two lists that its turns
    share (see `shared`), which read as tuples do.
    """

    id: str
    segment_keys: Sequence[Hashable]
    segment_tokens: Sequence[int]
    prompt_tokens: int
    output_tokens: int
    arrival_s: float = 0.0
    max_tokens: int | None = None
    """The limit that the client asks for, where the trace gives one. Never below `output_tokens`."""
    tenant: str | None = None
    template: str | None = None
    endpoint: str | None = None
    priority: int = 0
    cache_salt: str | None = None
    session: str | None = None
    """Turns of one session are sent one after another, in trace order, and never before their `arrival_s`."""
    think_s: float = 0.0
    """The pause between the end of the session's previous turn and this one."""
    output_segment: Hashable | None = None
    """The key by which later prompts quote this output. That segment is `output_tokens` long."""
    private_segments: tuple[Hashable, ...] = ()
    """Keys of this prompt that segment reuse must not share with other tenants. Prefix caches ignore this."""
    logged: Logged | None = None
    skips_cache_read: bool = False
    """It computes its whole prompt, as for the prompt's log probabilities. What it computes is still cached."""
    adapter: str | None = None
    """Its LoRA adapter. Requests share KV only if they have the same one, and the same `cache_salt`."""
    deadline_s: float | None = None
    """The TTFT that the client asks for. Only policies read it, and `hints`."""
    hints: dict[str, Any] | None = None

    @property
    def namespace(self) -> tuple[str | None, str | None]:
        return self.cache_salt, self.adapter


class Trace(msgspec.Struct, frozen=True, kw_only=True):
    """Requests in arrival order (ties in file order), with unique ids."""

    name: str
    requests: list[TraceRequest]
    block_tokens: int | None = None
    """The size of the blocks that the format gives ids to, if it has one."""
    warnings: tuple[str, ...] = ()
    detail: Detail = "pieces"
    """What the keys stand for: declared pieces of a prompt, fixed-size blocks, single tokens, or nothing at all
    (the file gives only lengths). Only pieces keep their key wherever they stand in a prompt."""
    partial_block_ids: bool = False
    """Whether the format gives an id to a prompt's partial last block. If not, that block has a key of its own."""
    format: str = "generated"
    skipped_lines: int = 0
    faults: tuple[str, ...] = ()
    """What was wrong with the first few skipped lines."""
