from collections import Counter
from dataclasses import dataclass
from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvsim
from kvsim.policies import Fleet, Request, SentPrompts
from kvsim.policies._loading import load_policy
from kvsim.policies._registry import classes
from kvsim.policies._tokens import Tokens


@dataclass
class Replica:
    index: int
    in_flight: int = 0
    waiting: int = 0
    kv_used_tokens: int = 0
    cached: int = 0
    kv_tokens: int = 1000
    block_tokens: int = 1

    def cached_tokens(self, request):
        return self.cached


class Listed(list, Fleet):
    def changed(self, *, kv=False):
        return self

    def by_hit(self, request):
        return {one.cached: sum(1 << other.index for other in self if other.cached == one.cached) for one in self}


def fleet(**columns):
    return Listed(
        Replica(index, **dict(zip(columns, row, strict=True)))
        for index, row in enumerate(zip(*columns.values(), strict=True))
    )


def prompt(text="x" * 100, cuts=None, **fields):
    """A token per letter, in pieces of those lengths."""
    ends = list(accumulate(cuts or [1] * len(text)))
    keys = [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return Request(id=text, prompt_tokens=len(text), arrival_s=0.0, _tokens=Tokens(keys, ends), **fields)


def make(spec, seed=0):
    router = load_policy("routing", spec).create(seed)
    return lambda request, replicas: router.route(request, replicas).index


def test_random_is_even_and_follows_the_seed():
    def picks(seed):
        route = make("random", seed)
        return [route(prompt("a"), fleet(waiting=[0, 0, 0])) for _ in range(600)]

    assert picks(1) == picks(1) != picks(2)
    assert all(160 < count < 240 for count in Counter(picks(1)).values())


def test_least_loaded_takes_turns_among_equals():
    route = make("least-loaded")
    assert [route(prompt(), fleet(in_flight=[1, 5, 1, 1])) for _ in range(4)] == [0, 2, 3, 0]


def test_a_session_stays_where_it_began():
    route = make("session")
    assert route(prompt(session="s"), fleet(in_flight=[1, 0])) == 1
    assert [route(prompt(session=name), fleet(in_flight=[0, 99])) for name in ("s", "t", None)] == [1, 0, 0]


@pytest.mark.parametrize(
    ("text", "loads", "expected"),
    [
        ("aaaabbbbbb", [0, 10], 1),  # 40% matches
        ("aaabbbbbbb", [0, 10], 0),  # 30% is not over the threshold
        ("aaaaaaaaaa", [0, 64], 1),
        ("aaaaaaaaaa", [0, 65], 0),
        ("aaaaaaaaaa", [200, 300], 1),  # far apart, but not by over 1.5 times
        ("aaaaaaaaaa", [200, 301], 0),
    ],
)
def test_cache_aware_follows_sglangs_thresholds(text, loads, expected):
    route = make("cache-aware")
    assert route(prompt("a" * 10), fleet(in_flight=[1, 0])) == 1
    assert route(prompt(text), fleet(in_flight=loads, cached=[10, 0])) == expected


def test_cache_aware_moves_a_prefix_to_where_it_last_spilled():
    route = make("cache-aware")
    assert [route(prompt(), fleet(in_flight=loads)) for loads in ([0, 0], [99, 0], [0, 9])] == [0, 1, 1]


@pytest.mark.parametrize(("weight", "expected"), [(1, 1), (2, 0)])
def test_kv_cost_weighs_prefill_against_memory_in_use(weight, expected):
    # 20 w + 150 against 100 w + 50
    assert make(f"kv-cost:weight={weight}")(prompt(), fleet(cached=[80, 0], kv_used_tokens=[150, 50])) == expected


@pytest.mark.parametrize(("busy", "expected"), [(3, 0), (5, 1)])
def test_lmetric_multiplies_prefill_by_batch_size(busy, expected):
    # 20 x (busy + 1) against 100 x 1
    assert make("lmetric")(prompt(), fleet(cached=[80, 0], in_flight=[busy, 0])) == expected


@pytest.mark.parametrize("spec", ["kv-cost", "lmetric"])
@pytest.mark.parametrize(("waiting", "expected"), [(0, 0), (1, 1)])
def test_prefill_that_still_waits_counts(spec, waiting, expected):
    route = make(spec)
    assert route(prompt("y" * 500), fleet(cached=[1, 0])) == 0
    assert route(prompt(), fleet(cached=[80, 0], waiting=[waiting, 0])) == expected


@pytest.mark.parametrize(("weights", "expected"), [("", 0), (":prefix=2", 1), (":prefix=2,kv=18", 2)])
def test_scorers_add_up(weights, expected):
    # Prefix 1, 0, 0; queue 0, 1, 0.5; free KV 0.5, 0.6, 0.9.
    replicas = fleet(cached=[16, 0, 0], waiting=[4, 0, 2], kv_used_tokens=[500, 400, 100])
    assert make(f"scorers{weights}")(prompt(), replicas) == expected


@pytest.mark.parametrize(
    ("settings", "expected"), [("", 0), (",record_tokens=100", 1), (",record_tokens=100,host=1", 0)]
)
def test_estimated_scorers_go_by_their_own_record(settings, expected):
    route = make(f"scorers:estimated=true{settings}")
    assert [route(prompt(letter * 100), fleet(kv_used_tokens=[0, 1])) for letter in "ab"] == [0, 0]
    assert route(prompt("a" * 100), fleet(kv_used_tokens=[1, 0], cached=[0, 100])) == expected


def test_the_cold_score_spreads_prompts_that_match_nowhere():
    route = make("scorers:cold=1")
    assert [route(prompt(index=index), fleet(kv_used_tokens=[0, 1, 2])) for index in range(5)] == [0, 1, 2, 0, 1]


WORDS = {"a": "a", "b": "bbb", "c": "ccccc"}


@given(
    sent=st.lists(st.tuples(st.text("abc", min_size=1, max_size=4), st.integers(0, 2)), max_size=25),
    capacity=st.integers(1, 30),
    leading=st.integers(1, 20),
    in_pieces=st.booleans(),
)
def test_the_record_is_an_lru_of_single_tokens_wherever_prompts_are_cut(sent, capacity, leading, in_pieces):
    record, held = SentPrompts(capacity, leading), {0: [], 1: [], 2: []}
    for letters, replica in sent:
        text = "".join(WORDS[letter] for letter in letters)
        request = prompt(text, [len(WORDS[letter]) for letter in letters] if in_pieces else None)
        prefixes = [text[:end] for end in range(min(len(text), leading), 0, -1)]
        counts = {index: sum(prefix in kept for prefix in prefixes) for index, kept in held.items()}
        assert record.matches(request) == {index: count for index, count in counts.items() if count}
        for left in (2, 3):
            sets = {n: sum(1 << i for i in range(left) if counts[i] == n) for n in list(counts.values())[:left]}
            assert record.by_match(request, left) == sets
            pairs = [(n, index) for index, n in record.matches(request, left).items()]
            assert record.longest(request, left) == max(reversed(pairs), key=lambda pair: pair[0], default=(0, 0))
        record.add(request, replica)
        held[replica] = ([prefix for prefix in held[replica] if prefix not in prefixes] + prefixes)[-capacity:]


@pytest.mark.parametrize("router", sorted(classes("routing")))
def test_leaping_equals_stepping_behind_every_router(router):
    settings = {"generator": "requests=60,output_tokens=12,rate_per_s=80", "replicas": 3, "router": router}
    leaping, stepping = (kvsim.run("w1-a", step_by_step=slow, **settings).requests for slow in (False, True))
    assert leaping.equals(stepping)


def test_round_robin_can_beat_cache_aware_routing_and_the_imbalance_shows_why(tmp_path):
    # Over 30% of every prompt is one system prompt, so cache-aware routing sends all to the replica that saw it first.
    (workload := tmp_path / "hot.toml").write_text(
        "format = 1\n[generator]\nrequests = 60\ngroups = 1\nprefix_tokens = 2000\nquestion_tokens = 2000\n"
        "output_tokens = 16\nrate_per_s = 20\n"
    )
    comparison = kvsim.compare(workload, replicas=4, router=["round-robin", "cache-aware"])
    even, sticky = comparison.table.itertuples()
    assert sticky.hit_ratio > even.hit_ratio
    assert sticky.ttft_mean_s > 2 * even.ttft_mean_s
    assert (even.imbalance, sticky.imbalance) == (1, 4)
    assert "imbalance" in repr(comparison) and "hit ratio" in repr(comparison)


def test_a_router_that_exits_does_not_pass_for_a_finished_run(tmp_path):
    (file := tmp_path / "mine.py").write_text("class Quits:\n    def route(self, *_): raise SystemExit(0)")
    with pytest.raises(kvsim.InputError, match="Quits raised SystemExit"):
        kvsim.run("w1-a", limit=2, replicas=2, router=f"{file}:Quits")
