"""The turns of a long conversation share their segments, and are still what each would be if it were read alone."""

import json

import pytest
from msgspec.structs import replace

from kvsim.analysis.explain.pieces import in_pieces
from kvsim.cache.forest import Forest
from kvsim.experiments.config import resolve_config
from kvsim_traces.options import ReadOptions
from kvsim_traces.shared import Head, extended, head
from kvsim_traces.text import conversation
from kvsim_traces.text.prompts import Prompts
from kvsim_traces.traffic import load_traffic

TURNS = 70
PLAIN = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}<assistant>"
TEMPLATES = {
    "plain": PLAIN,
    "opens the reply in its own way": PLAIN + " think: ",
    "numbers the turns": PLAIN.replace("</>", " {{ loop.index }}</>"),
    "starts with a count": "{{ messages | length }}" + PLAIN,
    "marks the last message": PLAIN.replace("</>", "{% if loop.last %} now{% endif %}</>"),
}


def sharegpt():
    said = [{"from": ("human", "gpt")[n % 2], "value": f"say {n} and so on"} for n in range(2 * TURNS)]
    return json.dumps([{"conversations": said}])


def aiperf():
    return [{"session_id": "s", "text_input": f"ask {n}", "output_length": 5} for n in range(TURNS)]


def responses():
    def turn(n):
        output = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": f"it is {n}"}]}]
        body = {"model": "m", "input": f"ask {n}", "previous_response_id": f"r{n - 1}" if n else None}
        return {"time_s": n, "url": "/v1/responses", "request": body, "response": {"id": f"r{n}", "output": output}}

    return list(map(turn, range(TURNS)))


def read_under(path, template):
    serve = f"vllm serve meta-llama/Llama-3.1-8B-Instruct --chat-template {template}"
    frontend = resolve_config(path, {"serve": serve}).engine.frontend
    return load_traffic(path, ReadOptions(tokenizer="approximate"), frontend)


@pytest.mark.parametrize("rows", [sharegpt, aiperf, responses])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_made_from_the_last_equals_one_rendered_whole(save, monkeypatch, rows, name):
    pytest.importorskip("jinja2")
    path, template = save(rows()), save(TEMPLATES[name], "chat.jinja")
    trace = read_under(path, template)
    monkeypatch.setattr(conversation, "_FEWEST_MESSAGES", 10**6)
    assert trace == read_under(path, template)


@pytest.mark.parametrize("rows", [sharegpt, aiperf, responses])
def test_a_long_chat_is_rendered_whole_only_as_it_doubles(read, monkeypatch, rows):
    lengths, chat = [], Prompts.chat
    monkeypatch.setattr(Prompts, "chat", lambda self, said, *rest: lengths.append(len(said)) or chat(self, said, *rest))
    *_, earlier, last = read(rows()).requests
    assert sum(length > 34 for length in lengths) <= 3
    assert earlier.segment_keys.items is last.segment_keys.items


@pytest.mark.parametrize(
    "row",
    [
        lambda n: {"session_id": "s", "input_length": 7, "output_length": 5},
        lambda n: {"session": "s", "prompt_tokens": 12 * n + 7, "output_tokens": 5, "cached_tokens": 12 * n},
    ],
)
def test_counted_turns_share_their_segments(read, hits, row):
    trace = read([row(n) for n in range(TURNS)])
    assert hits(trace) == [12 * n for n in range(TURNS)]
    assert trace.requests[-1].segment_keys.items is trace.requests[-2].segment_keys.items


def test_a_head_reads_as_a_tuple_and_a_fork_leaves_it_alone():
    first = extended(tuple(range(60)), [60])
    longer, fork = extended(first, [61, 62]), extended(first, ["other"])
    assert isinstance(first, Head)
    assert (first, longer, fork) == (tuple(range(61)), tuple(range(63)), (*range(61), "other"))
    assert (first[-1], first[58:], first[::-30], head(longer, 2)) == (60, (58, 59, 60), (60, 30, 0), (0, 1))
    assert hash(first) == hash(tuple(range(61)))
    assert 61 not in first
    with pytest.raises(IndexError):
        first[61]


def test_turns_that_share_their_tokens_are_cut_into_the_same_pieces_as_others(read):
    repeated = "one two three four " * 10
    shared = read(sharegpt().replace("say 50 ", repeated).replace("say 90 ", f"as said: {repeated}"))
    apart = replace(shared, requests=[replace(r, segment_keys=tuple(r.segment_keys)) for r in shared.requests])
    assert in_pieces(shared, Forest(shared.requests)) == in_pieces(apart, Forest(apart.requests))
