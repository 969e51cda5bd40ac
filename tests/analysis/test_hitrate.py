import json
from functools import cache
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvsim
from analysis.prompts import LENGTHS, letters, request, spelled, trace, words
from kvsim.analysis.hitrate.accesses import prefix_accesses, segment_accesses
from kvsim.analysis.hitrate.tree_cache import TreeCache
from kvsim.policies._loading import load_policy

REUSES = st.sampled_from(["prefix", "segment"])


def cached(workload, capacities, **options):
    return [
        point["cached_tokens"]
        for point in kvsim.hitrate(workload, capacity_tokens=capacities, **options).summary["points"]
    ]


def blocks_of(word, size, reuse):
    """A prompt's blocks, each as its identity and its tokens, by spelling out every token."""
    if reuse == "segment":
        return [((c, at), min(size, LENGTHS[c] - at)) for c in word for at in range(0, LENGTHS[c], size)]
    text = "".join(letter * LENGTHS[letter] for letter in word)
    return [(text[:end], size) for end in range(size, len(text) + 1, size)]


@given(words, st.sampled_from([1, 2, 4]), REUSES)
def test_the_one_pass_curve_equals_direct_simulation(word_list, size, reuse):
    capacities = range(0, 60, 3)
    points = kvsim.hitrate(spelled(word_list), capacity_tokens=capacities, block_size=size, reuse=reuse).summary[
        "points"
    ]
    prompts = [blocks_of(word, size, reuse) for word in word_list]
    lengths = [sum(map(LENGTHS.get, word)) for word in word_list]
    for capacity, point in zip(capacities, points, strict=True):
        stack, hits = [], []
        for blocks in prompts:
            hits.append([tokens for block, tokens in blocks if (block, tokens) in stack])
            stack = list(dict.fromkeys(blocks + stack))[: capacity // size]
        assert point["cached_tokens"] == sum(map(sum, hits)) == sum(lengths) - point["computed_tokens"]
        assert point["block_hit_ratio"] == sum(map(len, hits)) / max(sum(map(len, prompts)), 1)
        shares = [sum(hit) / length for hit, length in zip(hits, lengths, strict=True)]
        assert point["request_hit_ratio"] == pytest.approx(sum(shares) / len(shares))


@settings(max_examples=60)
@given(words, st.sampled_from([1, 4]), REUSES)
def test_the_one_pass_curve_equals_lrus_class(word_list, size, reuse):
    options = {"capacities": range(0, 50, 4), "block_size": size, "reuse": reuse}
    by_class = cached(spelled(word_list), eviction=load_policy("eviction", "lru").factory, **options)
    assert cached(spelled(word_list), eviction="lru", **options) == by_class


@settings(max_examples=60)
@given(words, st.integers(0, 30), st.sampled_from([prefix_accesses, segment_accesses]))
def test_the_cache_under_a_policy_keeps_its_books(word_list, capacity_blocks, accesses):
    cache = TreeCache(accesses(spelled(word_list), 2), 2, capacity_blocks, load_policy("eviction", "s3-fifo"), seed=0)
    assert cache.run().blocks <= capacity_blocks * len(word_list)
    cache.check_integrity()


@given(st.lists(st.text("abc", min_size=1, max_size=3), min_size=1, max_size=8), st.integers(3, 5))
def test_belady_equals_the_best_of_all_choices(word_list, capacity):
    prompts = [frozenset(word[: end + 1] for end in range(len(word))) for word in word_list]

    @cache
    def most_hits(position, held):
        if position == len(prompts):
            return 0
        prompt = prompts[position]
        others = held - prompt
        choices = combinations(others, min(len(others), capacity - len(prompt)))
        return len(held & prompt) + max(most_hits(position + 1, prompt.union(kept)) for kept in choices)

    found = cached(letters(" ".join(word_list), 1), [capacity], block_size=1, eviction="belady")
    assert found == [most_hits(0, frozenset())]


@settings(max_examples=40)
@given(words, st.integers(0, 40))
def test_no_policy_beats_belady(word_list, capacity):
    bound, *others = cached(
        spelled(word_list), [capacity], block_size=1, eviction=["belady", "lru", "lfu", "fifo", "slru", "s3-fifo"]
    )
    assert bound >= max(others)


def test_a_burst_flushes_a_hot_prefix_from_lru_but_not_from_slru():
    assert cached(letters("A A X Y Z A"), [3 * 16], eviction="lru,slru,belady") == [1 * 16, 2 * 16, 2 * 16]


def test_a_cycle_one_longer_than_the_cache_defeats_lru():
    assert cached(letters("A B C " * 3), [2 * 16, 3 * 16], eviction=["lru", "belady"]) == [0, 6 * 16, 3 * 16, 6 * 16]


def test_a_changing_header_hides_all_that_follows():
    stamped = [((f"time-{n}", 8), ("fixed", 1600)) for n in range(4)]
    assert cached(trace(request(*parts) for parts in stamped), "inf") == [0]
    assert cached(trace(request(*parts[::-1]) for parts in stamped), "inf") == [3 * 1600]
    assert cached(trace(request(*parts) for parts in stamped), "inf", reuse="segment") == [3 * 1600]


def test_a_quoted_output_is_cached():
    first = request(("question", 20), output_tokens=30, output_segment="answer")
    second = request(("question", 20), ("answer", 30), ("more", 5))
    assert cached(trace([first, second]), "inf", eviction=["lru", "belady", "lfu"]) == [48] * 3
    assert cached(trace([first, second]), [32], eviction=["lru", "belady", "lfu"]) == [32] * 3


@pytest.mark.parametrize(("block_size", "tokens"), [(None, 700), (256, 512)])
def test_a_partial_block_counts_only_at_the_size_that_has_ids(tmp_path, block_size, tokens):
    row = {"timestamp": 0, "input_length": 700, "output_length": 1, "hash_ids": [1, 2]}
    (tmp_path / "t.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    assert cached(tmp_path / "t.jsonl", "inf", block_size=block_size) == [tokens]


@pytest.mark.parametrize("private", [{"cache_salt": "s"}, {"private_segments": ("doc",)}])
def test_private_segments_stay_within_their_tenant(private):
    requests = [request((f"q{n}", 16), ("doc", 64), tenant=tenant, **private) for n, tenant in enumerate("aba")]
    assert cached(trace(requests), "inf", reuse="segment") == [64]


def test_segment_reuse_says_what_it_costs():
    summary = kvsim.hitrate(letters("xAB yBA zA wC"), reuse="segment").summary
    assert summary["several_documents_share"] == 1 / 4
    assert all(words in summary["warnings"][0] for words in ("changes answers", "0.80 to 0.50", "25.0% of requests"))


def test_the_smallest_cache_for_a_target():
    curve = kvsim.hitrate(letters("A B C " * 3), eviction=["lru", "belady"], target=1 / 3)
    assert [point["capacity_tokens"] for point in curve.summary["smallest"]] == [48, 32]
    beyond = kvsim.hitrate(letters("A B C " * 3), target="90%").summary
    assert beyond["smallest"] == []
    assert "an unbounded one hits 66.67%" in beyond["warnings"][0]


def test_gib_follow_the_model_and_its_launch_command():
    # Qwen2.5-7B: 2 x 28 layers x 4 KV heads x 128 x 2 bytes = 57,344 bytes per token, and half that in fp8.
    points = kvsim.hitrate(letters("A"), capacity_gib=7, model="Qwen/Qwen2.5-7B-Instruct").points
    assert points["capacity_tokens"].tolist() == [7 * 2**30 / 57_344]
    fp8 = kvsim.hitrate(letters("A"), serve="vllm serve Qwen/Qwen2.5-7B-Instruct --kv-cache-dtype fp8")
    assert fp8.summary["kv_bytes_per_token"] == 28_672


def test_mooncake_gives_the_published_ratios(shared):
    blocks = [1_000, 10_000, 30_000, 50_000, 100_000]
    capacities = [*(512 * count for count in blocks), None]
    curve = kvsim.hitrate(shared / "traces/mooncake/conversation_trace.jsonl", capacity_tokens=capacities)
    *bounded, unbounded = curve.summary["points"]
    assert [round(point["block_hit_ratio"], 4) for point in bounded] == [0.0445, 0.2116, 0.3257, 0.3546, 0.3637]
    ratios = [round(unbounded[name], 4) for name in ("block_hit_ratio", "hit_ratio", "request_hit_ratio")]
    assert ratios == [0.3664, 0.3736, 0.4094]


@pytest.mark.parametrize(("reuse", "ratio"), [("prefix", 0.315), ("segment", 0.720)])
def test_most_of_what_ragpulse_repeats_is_not_a_prefix(shared, reuse, ratio):
    curve = kvsim.hitrate(shared / "traces/ragpulse/0_trace.jsonl", capacity_tokens="inf", block_size=1, reuse=reuse)
    # The reference divides by the chunks' tokens. Ours also counts the 6 to 12 per prompt that are in no chunk.
    chunk_tokens = curve.summary["total_tokens"] - 9 * curve.summary["requests"]
    assert round(curve.summary["points"][0]["cached_tokens"] / chunk_tokens, 3) == ratio


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"capacity_tokens": "-1"}, "--capacity-tokens"),
        ({"capacity_tokens": "nan"}, "--capacity-tokens"),
        ({"capacity_tokens": "10,000"}, "write 10000"),
        ({"capacity_tokens": []}, "--capacity-tokens"),
        ({"capacity_gib": "lots"}, "--capacity-gib"),
        ({"block_size": 0}, "--block-size"),
        ({"target": 30}, "--target"),
        ({"eviction": "lur"}, "Did you mean 'lru'"),
        ({"eviction": "peek"}, "waiting requests"),
        ({"reuse": "segments"}, "--reuse"),
        ({"replicas": 2}, "replicas"),
    ],
)
def test_bad_options_are_named(options, named):
    with pytest.raises(kvsim.InputError, match=named):
        kvsim.hitrate(letters("A"), **options)


def test_the_command_runs_a_users_class_and_keeps_its_results(cli, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([[1], [2], [3], [1]]))
    (tmp_path / "mine.py").write_text(
        "class Mru:\n    def order(self, cache):\n        print('thinking')\n        return list(cache)[::-1]\n"
    )
    arguments = ["hitrate", "t.json", "--block-size", 1, "--capacity-tokens", "2,inf", "--eviction", "mine.py:Mru"]
    summary = json.loads(cli(*arguments, "--json", "--out", "kept", "--plot", "kept/curve.svg").stdout)
    assert [(point["capacity_tokens"], point["cached_tokens"]) for point in summary["points"]] == [(2, 1), (None, 1)]
    assert json.loads((tmp_path / "kept/summary.json").read_text()) == summary
    assert "mine.py:Mru" in (tmp_path / "kept/curve.svg").read_text()
    assert cli(*arguments, "--out", "kept").returncode == 2
    assert "25.00%" in cli(*arguments).stdout


def test_segment_reuse_reaches_what_prefix_reuse_does_on_conversations():
    prefix, segment = (
        kvsim.hitrate("chat", limit=200, capacity_tokens="inf", reuse=r).points for r in ("prefix", "segment")
    )
    assert segment["hit_ratio"][0] >= prefix["hit_ratio"][0]
    for engine in ("vllm", "sglang"):
        run = kvsim.run("chat", limit=200, reuse="segment", engine=engine)
        assert segment["hit_ratio"][0] >= run.summary["hit_ratio"]
