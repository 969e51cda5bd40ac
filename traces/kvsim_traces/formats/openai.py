"""OpenAI-style requests: batch files, logs of requests with their responses, or bare request bodies."""

import re
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from msgspec.structs import replace

from kvsim_traces.format_base import Reader, Signatures
from kvsim_traces.formats.table import REQUEST_FIELDS
from kvsim_traces.ingest.cells import is_true
from kvsim_traces.ingest.clock import TIME_COLUMNS
from kvsim_traces.ingest.problems import BadRowError
from kvsim_traces.ingest.rows import Time
from kvsim_traces.limits import MAX_SECONDS
from kvsim_traces.request_rows import Body, OpenAiRow, body_of, response_of
from kvsim_traces.text.conversation import Conversation
from kvsim_traces.text.messages import as_messages, with_system
from kvsim_traces.text.options import Api
from kvsim_traces.text.responses import Response, Usage
from kvsim_traces.trace import Logged, Prompt, TraceRequest

_ERROR_STATUS = re.compile(r"[45]\d\d(\.0)?|fail(ed|ure)")
_NO_OUTPUT = re.compile("embed|rerank|score|classify|pooling|tokenize|count_tokens")
_Reply = tuple[Hashable, ...]


class OpenAi(Reader[OpenAiRow]):
    row_type = OpenAiRow
    aliases: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("request", "request_body"), "body"),
        **dict.fromkeys(("created", *TIME_COLUMNS), "timestamp"),
        **dict.fromkeys(("endpoint", "path"), "url"),
        "request_id": "custom_id",
        "completion_tokens": "output_tokens",
        "session": "session_id",
        **dict.fromkeys(("system_prompt", "system_instructions"), "system"),
        "input_messages": "messages",
        "response_body": "response",
        "tenant": "user",
        "prompt_tokens": "logged_prompt_tokens",
        "cached_tokens": "logged_cached_tokens",
        "ttft_s": "logged_ttft_s",
        "e2e_s": "logged_e2e_s",
    }
    fallback_columns: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "status": ("status_code",),
        "response_id": ("id",),
        "logged_e2e_s": ("latency_s", "duration_s"),
        "e2e_ms": ("latency_ms", "duration_ms"),
    }
    signatures: Signatures = (
        ("custom_id", "body"),
        *((f"{outer}.{inner}",) for outer in ("body", "request") for inner in ("messages", "prompt", "input")),
        ("request_body",),
        ("request.body",),
        ("messages", "model"),
        ("input", "model"),
        ("prompt", "model", "max_tokens"),
        *((text, name) for text in ("messages", "prompt") for name in REQUEST_FIELDS),
        *((text, "n", "max_tokens") for text in ("messages", "prompt")),
    )
    time_unit = None

    def prepare(self) -> None:
        self._first_model = ""
        self._conversation: Conversation | None = None  # that of the latest row of the Responses API
        self._conversations: dict[str, Conversation | None] = {}  # by the id of its last response
        self._stored: dict[str, list[Any]] = {}
        """The history that each response's id stands for, oldest first."""
        self._has_cache_hit = False
        self._answered: set[int] = set()

    def forget_responses(self, keep: int) -> None:
        """For a reader that never comes to an end."""
        while len(self._stored) > keep:
            del self._stored[next(iter(self._stored))]

    def start_file(self, columns: Mapping[str, str]) -> None:
        self.clock.assume_unit_of(columns.get("timestamp", ""))
        self._has_cache_hit = "cache_hit" in columns

    def waits_until(self, row: OpenAiRow) -> float | None:
        previous = ((row.body.body or row.body) if row.body else row).previous_response_id
        if not previous or str(previous) in self._stored:
            return None
        time = response_of(row).created if row.timestamp is None else row.timestamp
        return None if time is None else self.clock.seconds(time)

    def requests(self, row: OpenAiRow) -> Iterator[TraceRequest]:
        """One request for each sample of each prompt, as the engines make them."""
        body, response = body_of(row), response_of(row)
        cap = body.max_completion_tokens or body.max_tokens or body.max_output_tokens or None
        time = response.created if row.timestamp is None else row.timestamp
        arrival_s = self.clock.missing_time() if time is None else self.clock.seconds(time)
        logged = self._logged(row, response, arrival_s)
        url = row.url or (row.body and str(row.body.url or row.body.path or ""))
        self._check(row, body)
        prompts = self._prompts(body, url or ("/messages" if response.is_anthropic else ""), logged)
        if (self._has_cache_hit or row.cache_hit) and self._is_from_the_gateway(row, prompts, logged):
            return
        samples = max(body.n, len(response.samples) // len(prompts), 1)
        if samples > 1:
            note = " SGLang computes their prompt once beforehand, so hits may be too low." * self.frontend.is_sglang
            self.report.warn_at_row(f"A request asks for several completions (n). Each counts as a request.{note}")
        if len(prompts) > 1:  # The log's counts are sums over the prompts.
            logged = replace(logged, prompt_tokens=None, cached_tokens=None)
        outputs = self._outputs(row, response, cap, len(prompts) * samples)
        skips_cache_read = body.skips_cache_read(self.frontend, is_chat=body.prompt is None)
        if skips_cache_read:
            self.report.warn_at_row(
                "A request asks for its prompt's log probabilities, so it reads nothing from the cache."
            )
        # A later request can quote an output that the log lacks only by a name.
        names_output = bool(body.input and response.id and not response.output)
        for index, (output_tokens, reply) in enumerate(outputs):
            request = self.request(
                body.truncated(prompts[index // samples], self.frontend, self.report),
                output_tokens,
                f"{row.custom_id}/{index}" if row.custom_id and len(outputs) > 1 else row.custom_id,
                arrival_s=arrival_s,
                max_tokens=cap and max(cap, output_tokens),  # Another tokenizer may count the reply as longer.
                tenant=row.user or body.user,
                template=row.template,
                endpoint=row.url,
                priority=row.priority or body.priority,
                cache_salt=body.namespace(self.frontend, body.cache_salt or row.cache_salt, index // samples),
                adapter=(adapter := body.adapter(self.frontend, index // samples)) and str(adapter),
                session=None if index % samples else row.session_id,  # Samples run side by side, and turns do not.
                output_segment=self.unique_key() if names_output and output_tokens else None,
                logged=(Logged(prompt_tokens=logged.prompt_tokens) if index else logged).if_any(),
                skips_cache_read=skips_cache_read,
            )
            yield request if names_output else self.record_reply(request, reply)
        if body.input and response.id and not body.messages:
            output = as_messages(response.output) if response.output else []
            history = self.prompts.rewriter.stored(self._history(body), output)
            self._stored[response.id] = history if output else [*history, request]
            self._conversations[response.id] = self._conversation

    def _is_from_the_gateway(self, row: OpenAiRow, prompts: list[Prompt], logged: Logged) -> bool:
        """`cache_hit` may also mean a hit of the prefix cache. A gateway answers only a prompt that it has seen."""
        seen, prompt = len(self._answered), hash(tuple(prompts))
        self._answered.add(prompt)
        if not is_true(row.cache_hit) or logged.cached_tokens:
            return False
        is_repeat = len(self._answered) == seen
        self.report.warn_at_row(
            "A repeated prompt with cache_hit was taken as answered by a gateway, and left out. If it reached the "
            "engine, give --columns cache_hit=-."
            if is_repeat
            else "A new prompt has cache_hit, and was kept. If a gateway answered it from its own cache, remove it."
        )
        return is_repeat

    def _prompts(self, body: Body, url: str, logged: Logged) -> list[Prompt]:
        if logged.prompt_tokens and not (body.messages or body.prompt or body.input or _NO_OUTPUT.search(url)):
            self.report.warn_at_row(
                "A request has no messages, as when they are redacted, so only its length is known. LiteLLM keeps "
                "them with store_prompts_in_spend_logs."
            )
            return [self.unshared(logged.prompt_tokens)]
        if isinstance(body.input, str) and body.input.isdecimal():
            self.report.warn_at_row("An input is a number, and was read as text. For counts, map prompt_tokens to it.")
        tools = body.tools or body.functions
        if body.messages:
            is_anthropic = "/messages" in url or (body.system and not url)
            api: Api = "anthropic" if is_anthropic else "chat"
            return [self.prompts.chat(with_system(body.system or body.instructions, body.messages), tools, body, api)]
        if body.input and "embedding" not in url:
            history = with_system(body.system or body.instructions, self._history(body))
            self._conversation = self._conversations.pop(str(body.previous_response_id), None)
            self._conversation = self._conversation or self.prompts.conversation()
            return [self._conversation.prompt(history, tools, body, "responses")]
        if body.system and isinstance(body.prompt, str):
            return [self.prompts.chat(with_system(body.system, as_messages(body.prompt)), tools, body)]
        given = body.prompt if isinstance(body.prompt, list) and not _is_token_ids(body.prompt) else [body.prompt]
        if not given or not all(isinstance(prompt, str) or _is_token_ids(prompt) for prompt in given):
            raise BadRowError("the request has no messages or prompt. Keep only chat and completion requests.")
        special = self.frontend.is_sglang or body.add_special_tokens is not False
        return [
            self.prompts.text(p, special_tokens=special) if isinstance(p, str) else self.token_prompt(tuple(p))
            for p in given
        ]

    def _history(self, body: Body) -> list[Any]:
        return [*self._stored.get(str(body.previous_response_id), ()), *as_messages(body.input)]

    def _outputs(self, row: OpenAiRow, response: Response, cap: int | None, number: int) -> list[tuple[int, _Reply]]:
        if response.failed or _ERROR_STATUS.fullmatch(str(row.status)):
            self.report.warn_at_row("A request's response is an error. It counts as rejected.")
            return [(0, ())] * number
        samples = [*response.samples, *[""] * number][:number]
        replies = [self.prompts.reply(text) if text else () for text in samples]
        for count in (row.output_tokens, response.output_tokens, (row.usage or Usage()).count):
            if count is not None:
                weights = list(map(len, replies)) if all(replies) else [1] * number
                return list(zip(_divided(count, weights), replies, strict=True))
        return [(len(reply) or self.assumed_output(cap), reply) for reply in replies]

    def _logged(self, row: OpenAiRow, response: Response, arrival_s: float) -> Logged:
        usages = response.usage, row.usage or Usage()
        cached = (row.logged_cached_tokens, *(usage.cached for usage in usages))
        e2e_s = self._duration_s(row.logged_e2e_s, row.e2e_ms, row.end_time, row, arrival_s)
        # A gateway gives the end as the first token's time if the response was not streamed.
        first_token = None if row.completion_start_time == row.end_time else row.completion_start_time
        return Logged(
            prompt_tokens=row.logged_prompt_tokens or usages[0].prompt or usages[1].prompt or None,
            cached_tokens=next((count for count in cached if count is not None), None),
            ttft_s=self._duration_s(row.logged_ttft_s, row.ttft_ms, first_token, row, arrival_s),
            e2e_s=e2e_s,
        )

    def _duration_s(
        self, seconds: float | None, ms: float | None, until: Time | None, row: OpenAiRow, arrival_s: float
    ) -> float | None:
        if seconds is None and ms is not None:
            seconds = ms / 1000
        elif seconds is None and until is not None and row.timestamp is not None:
            seconds = -1.0
            with suppress(BadRowError):
                seconds = round(self.clock.seconds(until) - arrival_s, 6)
        if seconds is None or 0 <= seconds <= MAX_SECONDS:
            return seconds
        self.report.warn_at_row("A logged latency is negative or unreadable, and was left out.")
        return None

    def _check(self, row: OpenAiRow, body: Body) -> None:
        body.warn_of_ignored(self.frontend, self.report)
        if body.previous_response_id and str(body.previous_response_id) not in self._stored:
            self.report.warn_at_row(
                "A previous_response_id names no earlier response in the log. The history that it stands for was "
                "left out. Log each response's id."
            )
        if isinstance(body.model, str) and not body.adapter(self.frontend):
            name = self.frontend.served_names[0] if body.model in self.frontend.served_names else body.model
            self._first_model = self._first_model or name
            if name != self._first_model and not (body.cache_salt or row.cache_salt):
                self.report.warn_at_row(
                    "Requests name several models, and were read as sharing one model's cache. To keep them apart, "
                    "map the model's column, as in --columns cache_salt=request.model. If they are adapters, give "
                    "the launch command in --serve."
                )


def _divided(total: int, weights: list[int]) -> Iterator[int]:
    """Whole shares of `total`, in proportion to `weights`."""
    weight_left = sum(weights)
    for weight in weights:
        share = round(total * weight / weight_left)
        total, weight_left = total - share, weight_left - weight
        yield share


def _is_token_ids(value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


READER = OpenAi
