"""Tables whose quotes, times or familiar columns do not mean what they seem to."""

import pytest

from kvsim_traces.errors import InputError
from kvsim_traces.trace import Logged


def table(header, *rows):
    return "\n".join([header, *rows]) + "\n"


def warned(trace, word):
    return any(word in warning for warning in trace.warnings)


@pytest.mark.parametrize(
    "tenants", [['"a', "b", "c", "d"], ['"a', "b", 'c"', "d"], ["a", '"b', '"c"', '"d'], ['"a', "b", '5" c', "d"]]
)
def test_a_stray_quote_swallows_no_rows(read, tenants):
    trace = read(table("time_s,input_tokens,output_tokens,tenant", *(f"{i},9,1,{t}" for i, t in enumerate(tenants))))
    assert [request.arrival_s for request in trace.requests] == [0, 1, 2, 3]
    assert warned(trace, "quote is not closed")


def test_a_quoted_prompt_may_span_lines_with_commas(read):
    trace = read(table("time_s,output_tokens,prompt", '0,1,"a, b, c\nd, e, f\n1, 2, 3, 4"', "1,1,next"))
    assert len(trace.requests) == 2
    assert not warned(trace, "quote")


def test_a_stray_quote_that_cannot_be_mended_names_its_line(read):
    with pytest.raises(InputError, match="line 3: a quote opens"):
        read(table("time_s,input_tokens,output_tokens,tenant", "0,9,1,a", '1,9,1,"b, c', "2,9,1,d"))


@pytest.mark.parametrize("marker", ["NULL", "N/A", "-", r"\N", "None", "nan", "undefined"])
def test_a_marker_for_no_value_is_not_a_session(read, marker):
    as_csv = read(table("time_s,input_tokens,output_tokens,session_id", f"0,9,1,{marker}", "1,9,1,s"))
    as_json = read([{"input_length": 9, "output_length": 1, "session_id": name} for name in (marker, marker)])
    assert [request.session for request in as_csv.requests] == [None, "s"]
    assert [(request.session, request.prompt_tokens) for request in as_json.requests] == [(None, 9)] * 2


def test_blanks_around_a_name_do_not_make_another_tenant(read):
    names = ['"Acme Corp "', "Acme Corp", "NULL", "NA"]
    trace = read(table("input_tokens,output_tokens,tenant", *(f"9,1,{name}" for name in names)))
    assert [request.tenant for request in trace.requests] == ["Acme Corp", "Acme Corp", None, "NA"]


@pytest.mark.parametrize(
    ("first", "second", "gap_s"),
    [
        ("59:58.5", "00:01.0", 2.5),
        ("2026-10-25 02:59:00 CEST", "2026-10-25 02:00:00 CET", 60),
        ("2026-10-25 02:00:00 IST", "2026-10-25 02:00:07 IST", 7),
        ("Feb 2, 2026 @ 08:00:00.250", "Feb 2, 2026 @ 08:00:01.000", 0.75),
        ("[02/Feb/2026:08:00:00 +0100]", "[02/Feb/2026:07:00:03 +0000]", 3),
    ],
)
def test_times_as_tools_write_them(read, first, second, gap_s):
    trace = read(table("timestamp,input_tokens,output_tokens", f'"{first}",1,1', f'"{second}",2,1'))
    assert [(r.prompt_tokens, r.arrival_s) for r in trace.requests] == [(1, 0), (2, gap_s)]


def test_two_zones_of_unknown_offset_are_refused(read):
    with pytest.raises(InputError, match="line 3: times are in the zones IDT and IST"):
        read(table("time,input_tokens,output_tokens", "2026-10-25 01:59 IDT,1,1", "2026-10-25 01:00 IST,1,1"))


@pytest.mark.parametrize("days", [("2026-02-13", "2026-02-15"), ("13/02/2026 00:00", "15/02/2026 00:00")])
def test_a_time_of_day_takes_its_date_from_another_column(read, days):
    trace = read(table("Date,Time,input_tokens,output_tokens", f"{days[0]},10:00:00,1,1", f"{days[1]},9:00:00,1,1"))
    assert trace.requests[1].arrival_s == 47 * 3600


@pytest.mark.parametrize(
    "times", [(1790000000, 0, 1790000004), ("2026-02-02 08:00:00", "1970-01-01 01:00:00", "2026-02-02 08:00:04")]
)
def test_a_time_that_was_never_set_does_not_stretch_the_trace(read, times):
    trace = read(table("time_s,input_tokens,output_tokens", *(f"{time},1,1" for time in times)))
    assert [request.arrival_s for request in trace.requests] == [0, 0, 4]
    assert warned(trace, "1970")


def test_pandas_notation_reads_like_json(read):
    messages = [{"role": "user", "content": "it's here", "name": None}]
    saved = read(table("output_tokens,messages", f'5,"{str(messages).replace(chr(34), chr(34) * 2)}"'))
    assert saved.requests == read([{"output_tokens": 5, "messages": messages}]).requests


@pytest.mark.parametrize(
    ("gap", "options", "warns"), [(1.25, {}, True), (2, {}, True), (1250, {}, False), (2, {"time_unit": "ms"}, False)]
)
def test_mooncake_rows_in_seconds_get_a_warning(read, gap, options, warns):
    rows = [{"timestamp": i * gap, "input_length": 9, "output_length": 1, "hash_ids": [i]} for i in range(20)]
    assert warned(read(rows, **options), "--time-unit s") == warns


ANTHROPIC = {"input_tokens": 5, "cache_creation_input_tokens": 20, "cache_read_input_tokens": 100, "output_tokens": 7}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda usage: usage,
        lambda usage: {"usage": usage},
        lambda usage: {"response": {"usage": usage}},
        lambda usage: {f"usage.{name}": count for name, count in usage.items()},
    ],
)
def test_anthropics_input_tokens_leave_out_the_cache(read, wrap):
    trace = read([wrap({"input_tokens": 110, "output_tokens": 7}), wrap(ANTHROPIC)])
    assert [request.prompt_tokens for request in trace.requests] == [110, 125]
    assert trace.requests[1].logged == Logged(prompt_tokens=125, cached_tokens=100)


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 125, "cache_read_input_tokens": 100, "completion_tokens": 7},
        {"prompt_tokens": 125, "prompt_tokens_details": {"cached_tokens": 100}, "completion_tokens": 7},
        {"input_tokens": 125, "input_tokens_details": {"cached_tokens": 100}, "output_tokens": 7},
    ],
)
def test_openais_counts_include_the_cache(read, usage):
    assert read([{"usage": usage}]).requests[0].logged == Logged(prompt_tokens=125, cached_tokens=100)


@pytest.mark.parametrize(
    ("header", "cells", "columns"),
    [
        ("TTFT (ms),e2e_s", "250,1.5", None),
        ("ttft_s,latency_ms", "0.25,1500", None),
        ("wait_ms,took", "250,1.5", "logged_ttft_s=wait_ms,logged_e2e_s=took"),
        ("first_token_s,last_token_s", "2.25,3.5", None),
    ],
)
def test_logged_times_are_read_in_the_unit_of_their_name(read, header, cells, columns):
    trace = read(table(f"arrival_s,input_tokens,output_tokens,{header}", f"2,9,1,{cells}"), columns=columns)
    assert trace.requests[0].logged == Logged(prompt_tokens=9, ttft_s=0.25, e2e_s=1.5)


def test_mapping_what_was_logged_keeps_a_files_format(read):
    row = {"timestamp": 0, "input_length": 600, "output_length": 1, "hash_ids": [1, 2], "stats": {"hit": 512}}
    trace = read([row], columns="logged_cached_tokens=stats.hit")
    assert (trace.format, trace.detail, trace.requests[0].logged.cached_tokens) == ("mooncake", "blocks", 512)


def test_a_bad_logged_value_stops_reading_only_if_it_was_asked_for(read):
    content = table("input_tokens,output_tokens,ttft_ms", "9,1,-1")
    assert warned(read(content), "ttft_ms cannot be used")
    with pytest.raises(InputError, match="line 2: ttft_ms is '-1'"):
        read(content, columns="logged_ttft_s=ttft_ms")


def test_blanks_around_any_other_name_are_dropped_too(read):
    fields = ("session", "template", "endpoint", "cache_salt", "adapter")
    rows = (f"9,1,4,{','.join([name] * 6)}" for name in ("Acme", '" Acme "', "Acme\u00a0"))
    trace = read(table(f"input_tokens,output_tokens,prefix_tokens,prefix,{','.join(fields)}", *rows))
    assert {getattr(request, field) for request in trace.requests for field in fields} == {"Acme"}
    assert len({request.segment_keys[0] for request in trace.requests}) == 1
    events = '"[{""event_type"": ""text"", ""timestamp"": 5}]"'
    rounds = (f"{name},9,0,1,{events}" for name in ("Acme", '"Acme "'))
    trace = read(table("session_id,input_tokens_total,prefix_tokens,output_tokens,timing_events", *rounds))
    assert [request.session for request in trace.requests] == ["Acme"] * 2
