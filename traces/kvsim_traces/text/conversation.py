"""The prompts of a long chat, each made from the one before, so that no turn renders and tokenises them all.

What a turn adds is seen in an excerpt: the chat's opening and its last messages, rendered without and with the new
ones. That holds for any template that renders a message by its neighbours alone. To catch the others, the whole chat
is rendered too, the first time and whenever it has doubled.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from kvsim_traces.ingest.problems import BadRowError, ReadReport
from kvsim_traces.shared import extended, head
from kvsim_traces.text.messages import Message
from kvsim_traces.text.options import Api, ChatOptions
from kvsim_traces.trace import Prompt, TraceRequest

if TYPE_CHECKING:
    from kvsim_traces.text.prompts import Prompts

History = list[Message | TraceRequest]
_FEWEST_MESSAGES = 32
_EXCERPT_MESSAGES = 4  # at each end


class Conversation:
    def __init__(self, prompts: "Prompts", report: ReadReport) -> None:
        self._prompts, self._report = prompts, report
        self._history: History = []
        self._prompt: Prompt = ((), ())
        self._tools: list[Any] | None = None
        self._options: ChatOptions | None = None
        self._api: Api | None = None
        self._checked_messages = 0
        self._is_regular = True

    def prompt(
        self,
        history: Sequence[Message | TraceRequest],
        tools: list[Any] | None = None,
        options: ChatOptions | None = None,
        api: Api | None = None,
    ) -> Prompt:
        """As `Prompts.chat`."""
        messages, known = list(history), len(self._history)
        continued = None
        is_alike = tools == self._tools and api == self._api and _fields(options) == _fields(self._options)
        self._tools, self._options, self._api = tools, options, api
        if self._is_regular and is_alike and known >= _FEWEST_MESSAGES and messages[:known] == self._history:
            continued = self._continued(messages, known)
        if continued is None or len(messages) >= 2 * self._checked_messages:
            warnings = self._report.num_row_warnings
            whole = self._render(messages)
            # A warning is counted for each prompt that it applies to, so those must be rendered whole.
            self._is_regular &= self._report.num_row_warnings == warnings and continued in (None, whole)
            self._checked_messages = len(messages) if continued else self._checked_messages
            continued = continued if continued == whole else whole
        self._history, self._prompt = messages, continued
        return continued

    def _render(self, messages: History) -> Prompt:
        return self._prompts.chat(messages, self._tools, self._options, self._api)

    def _continued(self, messages: History, known: int) -> Prompt | None:
        opening, cut = messages[:_EXCERPT_MESSAGES], known - _EXCERPT_MESSAGES - known % 2
        if not _takes_turns(messages[cut:]):
            return None
        with self._report.trial():
            warnings = self._report.num_row_warnings
            try:
                before, _ = self._render(opening + messages[cut:known])
                keys, tokens = self._render(opening + messages[cut:])
            except BadRowError:
                return None
            if self._report.num_row_warnings != warnings:
                return None
        same = len(before)
        if keys[:same] != before:
            same = next((at for at, (old, new) in enumerate(zip(before, keys, strict=False)) if old != new), 0)
        all_keys, all_tokens = self._prompt
        kept = len(all_keys) - (len(before) - same)
        if not same or kept < 1 or all_keys[kept - 1 :] != before[same - 1 :]:
            return None
        return extended(head(all_keys, kept), keys[same:]), extended(head(all_tokens, kept), tokens[same:])


def _fields(options: ChatOptions | None) -> list[object]:
    return [getattr(options, name) for name in ChatOptions.__struct_fields__] if options else []


def _takes_turns(messages: History) -> bool:
    """Templates look further back around calls of tools, so those are left to a whole rendering."""
    roles = [message.role if isinstance(message, Message) else "assistant" for message in messages]
    has_calls = any(isinstance(message, Message) and (message.tool_calls or message.parts) for message in messages)
    return not has_calls and all({one, other} == {"user", "assistant"} for one, other in pairwise(roles))
