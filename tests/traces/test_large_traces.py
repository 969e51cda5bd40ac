"""Traces of millions of rows: read in batches, packed, and refused early if they cannot fit."""

import gzip
import json
import random

import pytest

import kvsim
from kvsim.experiments import statistics
from kvsim_traces import format_base, formats, memory
from kvsim_traces.errors import InputError
from kvsim_traces.formats.mooncake import Mooncake
from kvsim_traces.packed import PackedIds, pack

GIB = 2**30


def mooncake_rows(count):
    rng, rows = random.Random(0), []
    for number in range(count):
        ids = [0, *rng.choice([[], [1, 2], [1, 2**62]]), *range(100 * number + 10, 100 * number + rng.randint(11, 14))]
        tokens = 512 * len(ids) - rng.choice([0, 5, 300])
        rows.append({"timestamp": 700 * (number // 2), "input_length": tokens, "output_length": 3, "hash_ids": ids})
    return rows


@pytest.mark.parametrize("options", [{}, {"limit": 1500}, {"time_unit": "s"}])
@pytest.mark.parametrize(
    "odd",
    [{}, {"session_id": "s"}, {"hash_ids": [0], "input_length": 7}, {"input_length": 10**5}, {"timestamp": 1e300}],
)
def test_batches_are_read_as_their_rows_would_be(read, monkeypatch, odd, options):
    rows = mooncake_rows(3000)
    rows[1400] |= odd
    rows[1401] |= {"hash_ids": [0], "input_length": 9}
    in_batches = read(rows, skip_bad_lines=True, **options)
    monkeypatch.setattr(Mooncake, "plain_requests", lambda self, lines: None)
    assert in_batches == read(rows, skip_bad_lines=True, **options)


def test_the_short_cut_to_mooncake_agrees_with_the_signatures(monkeypatch):
    columns = set(formats._MOONCAKE)
    monkeypatch.setattr(formats, "_MOONCAKE", set())
    assert formats._recognise(columns) == "mooncake"


def test_packed_ids_change_no_result(read, monkeypatch):
    plain = read(mooncake_rows(200))
    monkeypatch.setattr(format_base, "_UNPACKED_IDS", 100)
    packed = read(mooncake_rows(200))
    assert isinstance(packed.requests[-1].segment_keys, PackedIds)
    assert packed == plain
    for command in (kvsim.run, kvsim.hitrate):
        assert command(packed, users=2).summary == command(plain, users=2).summary


@pytest.mark.parametrize("ids", [("a", "b"), (1, "b"), (1, 2**70)])
def test_other_ids_are_not_packed(ids):
    assert pack(ids, 0) is None


@pytest.fixture
def spare_gib(monkeypatch):
    """One GiB beyond what the tests hold, and checks that come soon."""
    limit = memory._used_bytes() + GIB
    monkeypatch.setattr(memory, "memory_limit", lambda: limit)
    monkeypatch.setattr(memory, "CHECK_EVERY", 2**16)


def test_a_small_gzip_of_too_many_rows_is_refused_from_its_start(read, spare_gib):
    rows = gzip.compress((json.dumps(mooncake_rows(1)[0]) + "\n").encode() * 20_000)
    with pytest.raises(
        InputError, match=r"trace seems to have at least [\d,]{9,} requests, which need .* GiB .* --limit \d+\."
    ):
        read(rows * 3000)
    assert len(read(rows * 3000, limit=5000).requests) == 5000


def test_a_generator_that_is_asked_for_too_many_is_refused(load, spare_gib):
    with pytest.raises(InputError, match=r"about 40,000,000 requests, which need .* Ask for [\d,]+ or fewer"):
        load("chat", generator="requests=40000000")


def test_too_many_users_are_refused(spare_gib):
    with pytest.raises(InputError, match=r"--users adds .* which need .* Lower --users"):
        kvsim.run("chat", limit=1000, users=5000)


def test_many_values_have_the_distribution_that_few_would(monkeypatch):
    values = [random.Random(number).random() for number in range(999)]
    few = statistics.distribution(values)
    monkeypatch.setattr(statistics, "_MANY", 10)
    assert statistics.distribution(values) == few
