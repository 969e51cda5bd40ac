"""A file as people save it gives the clean file's result, or a message that names the cause."""

import bz2
import gzip
import json
import lzma
from itertools import count

import pytest

from kvsim_traces.errors import InputError

ROWS = [
    {"id": "a", "arrival_s": 0.5, "segments": [["système", 1024], ["q1", 40]], "output_tokens": 128, "tenant": "é"},
    {"id": "b", "arrival_s": 1.25, "segments": [["système", 1024], ["q2", 7]], "output_tokens": 1500},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
JSONL = "\n".join(LINES) + "\n"
HEADER = "arrived_at,num_prefill_tokens,num_decode_tokens"
CSV = f"{HEADER}\n0.5,1064,128\n1.25,1031,1500\n"


def stringly(value):
    return [stringly(item) for item in value] if isinstance(value, list) else str(value)


@pytest.mark.parametrize(
    "content",
    [
        *(JSONL.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        JSONL.encode("utf-32-le"),
        b"\xef\xbb\xbf" + LINES[0].encode() + b"\n" + LINES[1].encode("cp1252"),
        *(compress(JSONL.encode("utf-16")) for compress in (gzip.compress, bz2.compress, lzma.compress)),
        JSONL.replace("\n", "\r\n"),
        JSONL.replace("\n", "\r"),
        "\n \n" + JSONL.replace("\n", "\n\n"),
        "# exported\n" + JSONL.strip(),
        JSONL.replace("\n", ",\n"),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        json.dumps({"requests": ROWS}, indent=2),
        "".join(json.dumps(row, indent=2) for row in ROWS),
        [{name.upper().replace("_", " "): value for name, value in row.items()} for row in ROWS],
        [{name: stringly(value) for name, value in row.items()} for row in ROWS],
        [row | {"output_tokens": float(row["output_tokens"]), "session": None, "template": ""} for row in ROWS],
        ROWS[::-1],
    ],
    ids=count(),
)
def test_json_variants(read, content):
    assert read(content) == read(JSONL)


def test_half_a_surrogate_pair_is_replaced_and_a_whole_one_is_kept(read):
    trace = read([ROWS[0] | {"tenant": "\U0001f600 \ud83d \\ud83d"}])
    assert trace.requests[0].tenant == "\U0001f600 \ufffd \\ud83d"


def test_an_array_longer_than_any_buffer(read):
    rows = [{"token_ids": list(range(index % 900, 1000)), "output_tokens": 1} for index in range(200)]
    assert read(json.dumps(rows)) == read(rows)


@pytest.mark.parametrize(
    "content",
    [
        "Traffic, week 7\n\n" + CSV,
        "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.upper().replace("\n", ",,\r\n") + ",,,,\r\n",
        CSV.replace("1064", '"1,064"').replace("1500", "1 500").replace("128", "128.0"),
        CSV.replace(",", ";").replace("0.5", "0,500").replace("1.25", "1,250").replace("1500", "1.500"),
        CSV.replace("\n1.25", f"\n{HEADER}\n1.25"),
    ],
    ids=count(),
)
def test_csv_variants(read, content):
    requests = read(content).requests
    assert [(r.arrival_s, r.prompt_tokens, r.output_tokens) for r in requests] == [(0.5, 1064, 128), (1.25, 1031, 1500)]


def test_a_number_that_reads_two_ways_needs_an_option(read):
    content = f'{HEADER}\n"1,250",10,1\n'
    with pytest.raises(InputError, match=r"line 2: '1,250'.*--decimal-mark"):
        read(content)
    assert [read(content, decimal_mark=mark).requests[0].arrival_s for mark in ("point", "comma")] == [1250, 1.25]


def dated(*dates):
    return "TIMESTAMP;ContextTokens;GeneratedTokens\n" + "".join(f"{date};5;1\n" for date in dates)


@pytest.mark.parametrize(
    "dates",
    [
        ("2023-11-12 23:59:59.5000000", "2023-11-13 00:00:01.0000000"),
        ("2023-11-12T23:59:59.5Z", "2023-11-13T01:00:01+01:00"),
        ("12.11.2023 23:59:59,5", "13.11.2023 00:00:01"),
        ("11/12/2023 11:59:59.5 PM", "11/13/2023 12:00:01 AM"),
        ("2023/11/12 23:59:59.5", "2023/11/13 00:00:01"),
        ("Sun, 12 Nov 2023 23:59:59.5 GMT", "Nov 13 2023 03:00:01 GMT+0300"),
        ("01/02/2023 10:00:00", "01/02/2023 10:00:01.5"),
        ("1970-01-01 00:00:00", "1970-01-01 00:00:01.5"),
        ("1699833599500", "1699833601000"),
    ],
)
def test_date_spellings(read, dates):
    assert [request.arrival_s for request in read(dated(*dates)).requests] == [0, 1.5]


def test_dates_that_read_two_ways_need_an_option(read):
    content = dated("01/02/2023 00:00", "02/02/2023 00:00")
    with pytest.raises(InputError, match=r"line 2: .*'01/02/2023 00:00'.*--date-order"):
        read(content)
    assert [read(content, date_order=order).requests[1].arrival_s / 86400 for order in ("dmy", "mdy")] == [1, 31]


@pytest.mark.parametrize(
    "content",
    [JSONL[:-30], json.dumps(ROWS, indent=1)[:-30], CSV[:-6], gzip.compress(JSONL.encode(), 0)[: -len(LINES[1]) - 10]],
    ids=["lines", "array", "csv", "gzip"],
)
def test_an_end_cut_short_is_reported_or_counted(read, content):
    with pytest.raises(InputError, match=r"line \d+: .*cut short.*--skip-bad-lines"):
        read(content)
    trace = read(content, skip_bad_lines=True)
    assert (len(trace.requests), trace.skipped_lines) == (1, 1)
    assert any("Skipped 1 bad line." in warning for warning in trace.warnings)


@pytest.mark.parametrize("compress", [lambda raw: gzip.compress(raw, 0), gzip.compress, bz2.compress, lzma.compress])
def test_a_compressed_table_says_that_it_is_cut_short_wherever_the_cut_falls(read, compress):
    whole = compress(CSV.encode())
    for end in range(8, len(whole)):
        with pytest.raises(InputError, match="the compressed file is cut short"):
            read(whole[:end])


def test_a_cut_inside_a_cell_of_several_lines_is_named_too(read):
    whole = gzip.compress(("output_tokens,prompt,tenant\n" + '5,"one\ntwo\nthree",t\n' * 3).encode(), 0)
    for end in range(50, len(whole)):
        with pytest.raises(InputError, match="the compressed file is cut short"):
            read(whole[:end])


def test_a_bad_row_before_the_cut_keeps_its_own_message(read):
    with pytest.raises(InputError, match="line 2: num_decode_tokens is empty"):
        read(gzip.compress(CSV.replace("128", "").encode(), 0)[:-12])


def test_a_broken_first_line_does_not_hide_the_format(read):
    with pytest.raises(InputError, match="line 1: not valid JSON"):
        read(JSONL[20:])
    assert [request.id for request in read(JSONL[20:], skip_bad_lines=True).requests] == ["b"]


def test_a_limit_stops_before_the_rest_is_looked_at(read):
    assert len(read(JSONL + "broken", limit=2).requests) == 2


def test_text_that_starts_like_bzip2_is_text(read):
    assert read("BZh," + CSV.replace("\n", "\n0,").removesuffix("0,")).requests == read(CSV).requests


def test_bzip2_is_read_at_any_level(read):
    assert read(bz2.compress(JSONL.encode(), 1)).requests == read(JSONL).requests


@pytest.mark.parametrize(("last", "warned"), [("00:00:01", True), ("23:59:50", False)])
def test_times_without_dates_that_pass_midnight_are_reported(read, last, warned):
    trace = read([{"time": time, "prompt_tokens": 1, "output_tokens": 1} for time in ("23:59:58", last)])
    assert any("midnight" in warning for warning in trace.warnings) == warned


def test_files_that_a_folder_passes_over_are_reported(save, load):
    save("Notes", "logs/README.md")
    folder = save(JSONL, "logs/tuesday.log").parent
    with pytest.raises(InputError, match=r"1 passed over.*tuesday\.log"):
        load(folder)
    save(JSONL, "logs/monday.jsonl")
    assert any("tuesday.log" in warning for warning in load(folder).warnings)
