"""ShareGPT: whole conversations. Each reply is a request, whose prompt is everything said before it."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, field

from kvsim_traces.format_base import Reader
from kvsim_traces.ingest.rows import Label, Row
from kvsim_traces.limits import MAX_MESSAGES
from kvsim_traces.text.messages import Message
from kvsim_traces.trace import TraceRequest

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}


class Utterance(Row, kw_only=True):
    speaker: Label = field(name="from")
    value: str = ""


class ShareGptConversation(Row, kw_only=True):
    id: Label | None = None
    conversations: Annotated[list[Utterance], Meta(max_length=MAX_MESSAGES)]


class ShareGpt(Reader[ShareGptConversation]):
    row_type = ShareGptConversation
    signatures = (("conversations",),)

    def prepare(self) -> None:
        self._sessions: set[str] = set()

    def requests(self, row: ShareGptConversation) -> Iterator[TraceRequest]:
        index = len(self._sessions)
        session = row.id if row.id and row.id not in self._sessions else f"{row.id or 'conversation'}#{index}"
        self._sessions.add(session)
        arrival_s = index * self.options.session_gap_s if self.options.session_gap_s else self.clock.missing_time()
        history: list[Message] = []
        conversation = self.prompts.conversation()
        for utterance in row.conversations:
            role = _ROLES.get(utterance.speaker.lower(), utterance.speaker.lower())
            if role == "assistant" and not history:
                self.report.warn_at_row("A conversation opens with a reply, which has no prompt and was left out.")
                continue
            if role == "assistant":
                prompt, reply = conversation.prompt(history), self.prompts.reply(utterance.value)
                request = self.request(prompt, self.counted_output(reply), arrival_s=arrival_s, session=session)
                yield self.record_reply(request, reply)
            history.append(Message(role=role, content=utterance.value))
        if all(message.role != "assistant" for message in history):
            self.report.warn_at_row("A conversation has no reply, so it makes no request.")


READER = ShareGpt
