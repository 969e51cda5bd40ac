"""Text and chat messages as segments."""

import hashlib
from collections.abc import Hashable, Sequence
from typing import Any

from kvsim_traces.caveats import APPROXIMATE_COUNTS
from kvsim_traces.errors import InputError
from kvsim_traces.frontend import Frontend
from kvsim_traces.ingest.problems import ReadReport
from kvsim_traces.options import ReadOptions
from kvsim_traces.text.approximate import Approximation
from kvsim_traces.text.conversation import Conversation
from kvsim_traces.text.gaps import Gaps, is_redacted
from kvsim_traces.text.messages import Message, as_turns, texts
from kvsim_traces.text.options import Api, ChatOptions
from kvsim_traces.text.pretrained import Pretrained
from kvsim_traces.text.sglang_rewrites import SglangRewriter
from kvsim_traces.text.templates import Templates
from kvsim_traces.text.vllm_rewrites import VllmRewriter
from kvsim_traces.trace import Prompt, TraceRequest

_APPROXIMATE = "approximate"
_PLACEHOLDER = "\ufdd0reply\ufdd0"  # Unicode reserves that character for a program's own use.


class Prompts:
    def __init__(self, options: ReadOptions, frontend: Frontend, report: ReadReport) -> None:
        self._report, self._frontend = report, frontend
        self._tokenizer = _tokenizer(options.tokenizer, frontend.tokenizer or frontend.model, report)
        self._delimiter = (options.segment_delimiter or "").replace(r"\n", "\n").replace(r"\t", "\t")
        self._piece_tokens: dict[Hashable, int] = {}
        self.gaps = Gaps(report)
        templates = Templates(self._tokenizer if isinstance(self._tokenizer, Pretrained) else None, frontend, report)
        rewriter = SglangRewriter if frontend.is_sglang else VllmRewriter
        self.rewriter = rewriter(frontend, templates, self.gaps, report)

    def conversation(self) -> Conversation:
        """For chats of which each continues the one before."""
        return Conversation(self, self._report)

    def reply(self, text: str) -> tuple[Hashable, ...]:
        return () if is_redacted(text) else self._tokenizer.encode(text)

    def text(self, text: str, *, special_tokens: bool = True) -> Prompt:
        """A prompt as the completions endpoint takes it, with the special tokens that the tokenizer adds."""
        if is_redacted(text):
            return self._segments(self.gaps.redacted())
        return self._segments(text, opens_prompt=special_tokens)

    def chat(
        self,
        history: Sequence[Message | TraceRequest],
        tools: list[Any] | None = None,
        options: ChatOptions | None = None,
        api: Api | None = None,
    ) -> Prompt:
        """A prompt as the engine renders it. A request in `history` stands for its output, whose text is not known."""
        options = options or ChatOptions()
        quoted = [item for item in history if isinstance(item, TraceRequest) and item.output_tokens]
        turns = []
        for item in history:
            if isinstance(item, Message):
                turns += as_turns(item)
            else:
                turns.append({"role": "assistant", "content": _PLACEHOLDER if item.output_tokens else ""})
        contents = [text for turn in turns for text in texts(turn.get("content")) if text]
        if contents and all(map(is_redacted, contents)):  # Even the roles may be a placeholder's.
            return self._segments(self.gaps.redacted())
        if not any(turn.get("content") or turn.get("tool_calls") for turn in turns):
            self._report.warn_at_row("A chat's messages have no content, so such prompts all match each other.")
        first, *later = self.rewriter.prompt(turns, tools, options, api).split(_PLACEHOLDER, len(quoted))
        special_tokens = bool(options.add_special_tokens) and not self._frontend.is_sglang
        keys, lengths = map(list[Any], self._segments(first, opens_prompt=special_tokens))
        for request, text in zip(quoted, later, strict=False):
            more_keys, more_lengths = self._segments(text)
            keys += request.output_segment, *more_keys
            lengths += request.output_tokens, *more_lengths
        return tuple(keys), tuple(lengths)

    def _segments(self, text: str, *, opens_prompt: bool = False) -> Prompt:
        first, *rest = self.gaps.split(text)
        prompt = self._text_segments(str(first), opens_prompt)
        if not rest:
            return prompt
        keys, lengths = map(list[Any], prompt)
        for piece in rest:
            more_keys, more_lengths = (
                ((piece,), (1,)) if isinstance(piece, bytes) else self._text_segments(piece, False)
            )
            keys += more_keys
            lengths += more_lengths
        return tuple(keys), tuple(lengths)

    def _text_segments(self, text: str, opens_prompt: bool) -> Prompt:
        if not self._delimiter:
            keys = self._tokenizer.encode(text, opens_prompt=opens_prompt)
            return keys, (1,) * len(keys)
        *closed, last = text.split(self._delimiter)
        if text and not closed:
            self._report.warn_at_row("A prompt lacks the segment delimiter, so it matches only as a whole.")
        pieces = [key for piece in [*(p + self._delimiter for p in closed), last] if (key := self._piece(piece))]
        return tuple(pieces), tuple(self._piece_tokens[key] for key in pieces)

    def _piece(self, text: str) -> Hashable | None:
        """A key that depends on the text alone, wherever it stands. None if it makes no tokens."""
        key = ("text", hashlib.blake2b(text.encode(), digest_size=16).digest())
        if key not in self._piece_tokens:
            self._piece_tokens[key] = len(self._tokenizer.encode(text))
        return key if self._piece_tokens[key] else None


def _tokenizer(name: str | None, model: str | None, report: ReadReport) -> Approximation | Pretrained:
    if name and name != _APPROXIMATE:
        return Pretrained(name, download=True)
    fix = "For exact counts, name the model's with --tokenizer."
    if model and not name:
        try:
            return Pretrained(model, download=False)
        except InputError as error:
            fix = str(error)
    report.warn(f"{APPROXIMATE_COUNTS}: text was cut by a rule of thumb, not by a tokenizer. {fix}")
    return Approximation()
