from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from accuracy import attention
from kvsim.clock import to_s
from kvsim.hardware.costs import StepCosts
from kvsim.hardware.deployment import deploy
from kvsim.hardware.pairs import attended_pairs

BYTES_PER_S = {"h100": 3.35e12, "h200": 4.8e12}
BF16_FLOPS = 989e12

# name: (active weights without the input embedding, bytes per weight, FLOP/s over bf16's, layers, heads, KV heads)
MODELS = {
    "meta-llama/Llama-3.1-8B": (8_030_261_248 - 128_256 * 4096, 2, 1, 32, 32, 8),
    "meta-llama/Llama-3.1-70B-FP8": (70_553_706_496 - 128_256 * 8192, 1, 2, 80, 64, 8),
    "Qwen/Qwen3-30B-A3B": (3_353_032_704 - 151_936 * 2048, 2, 1, 48, 32, 4),
}
HEAD_WEIGHTS = dict(zip(MODELS, (128_256 * 4096, 128_256 * 8192, 151_936 * 2048), strict=True))


@cache
def deployed(**flags):
    return deploy(**flags)


def costs(model="meta-llama/Llama-3.1-8B", engine="vllm", overlap=True, prefix_caching=True, **flags):
    return StepCosts(deployed(engine=engine, model=model, **flags), overlap=overlap, prefix_caching=prefix_caching)


setups = st.fixed_dictionaries(
    {
        "engine": st.sampled_from(["vllm", "sglang"]),
        "gpu": st.sampled_from(["h100", "h200"]),
        "tp": st.sampled_from([1, 2, 8]),
        "overlap": st.booleans(),
        "cuda_graphs": st.booleans(),
    }
)
lengths = st.one_of(st.integers(1, 200), st.integers(4000, 4200), st.integers(1, 100_000))
prefills = st.lists(st.tuples(st.integers(1, 16_384), st.integers(0, 100_000)), max_size=4)


@settings(max_examples=300)
@given(
    setups,
    st.sampled_from([*MODELS, "openai/gpt-oss-20b", "google/gemma-2-27b", "mistralai/Mistral-7B-v0.1"]),
    st.lists(lengths, min_size=1, max_size=20),
    st.sampled_from([1, 1, 40]),
    st.floats(0, 1),
)
def test_a_leap_costs_exactly_what_its_steps_do(setup, model, contexts, copies, position):
    model_costs, contexts = costs(model, **setup), contexts * copies
    first_ps, growth_ps, max_steps = model_costs.decode(contexts)
    assert first_ps > 0
    assert growth_ps >= 0
    assert max_steps >= 1
    max_steps = min(max_steps, 2**24)  # longer than any context; the compiled costs round from 2**53 ps on
    for k in (0, min(1, max_steps - 1), int(position * (max_steps - 1)), max_steps - 1):
        assert model_costs.step_ps([], [context + k for context in contexts]) == first_ps + k * growth_ps


@settings(max_examples=300)
@given(setups, st.sampled_from(list(MODELS)), prefills, st.lists(lengths, min_size=1, max_size=300))
def test_no_step_beats_the_gpus_peak_flops_or_bandwidth(setup, model, prefills, decodes):
    weights, weight_bytes, speedup, layers, heads, kv_heads = MODELS[model]
    gpu_s = to_s(costs(model, **setup).step_ps(prefills, decodes)) * setup["tp"]
    tokens = len(decodes) + sum(new for new, _ in prefills)
    pairs = sum(new * cached + new * new / 2 for new, cached in prefills)
    flops = 2 * (weights - HEAD_WEIGHTS[model]) * tokens / speedup + 4 * pairs * layers * heads * 128
    kv_bytes = (sum(decodes) + sum(cached for _, cached in prefills)) * 2 * layers * kv_heads * 128 * 2
    assert flops / gpu_s <= BF16_FLOPS
    assert (weights * weight_bytes + kv_bytes) / gpu_s <= BYTES_PER_S[setup["gpu"]]


@given(setups, st.integers(1, 8192), st.integers(0, 50_000), st.integers(1, 2000))
def test_more_work_never_takes_less_time(setup, new, cached, more):
    model_costs = costs("openai/gpt-oss-20b", **setup)
    step_ps = model_costs.step_ps([(new, cached)], [])
    assert model_costs.step_ps([(new + more, cached)], []) >= step_ps
    assert model_costs.step_ps([(new, cached + more)], []) >= step_ps
    assert model_costs.step_ps([(new, cached)], [more]) >= step_ps


@given(st.integers(1, 40), st.integers(0, 40), st.integers(0, 50))
def test_attended_pairs_match_counting_them(new, cached, window):
    seen = [min(position + 1, window or position + 1) for position in range(cached, cached + new)]
    assert attended_pairs(new, cached, window) == sum(seen)


def test_context_beyond_the_window_is_free_and_does_not_end_a_leap():
    model_costs = costs("mistralai/Mistral-7B-v0.1")  # every layer has a window of 4,096
    assert model_costs.step_ps([], [4000]) < model_costs.step_ps([], [4096]) == model_costs.step_ps([], [30_000])
    assert model_costs.decode([5000])[2] > 10**6


def test_a_cached_prefix_is_cheaper_than_computing_it_but_not_free():
    step_ps = costs().step_ps
    assert step_ps([(1024, 0)], []) < step_ps([(1024, 7168)], []) < step_ps([(8192, 0)], []) / 4


def test_a_longer_context_adds_only_attention_to_a_step():
    model_costs = costs()
    short, long = ([(2048, 0)], [100] * 8), ([(2048, 30_000)], [9000] * 8)
    added_ps = model_costs.attention_ps(*long) - model_costs.attention_ps(*short)
    assert model_costs.step_ps(*long) - model_costs.step_ps(*short) == added_ps > 0


def test_attention_over_a_cached_prefix_is_as_near_the_published_timings_as_the_docs_say():
    errors = attention.compare().set_index("group").step_error.abs()
    assert errors[["cached prefix", "beside short decodes"]].max() < 0.125
    assert errors["beside long decodes"].max() < 0.065


@pytest.mark.parametrize(("gpu", "waits"), [("h100", True), ("a100", True), ("b200", False)])
def test_one_long_decode_holds_up_a_prefill_only_under_flash_attention(gpu, waits):
    attention_ps = costs(gpu=gpu).attention_ps
    one_long, several_short = (attention_ps([(1024, 0)], decodes) for decodes in ([32_000], [1000] * 32))
    assert (one_long > 1.3 * several_short) == waits
    assert attention_ps([], [32_000]) <= attention_ps([], [1000] * 32)


def test_an_older_vllm_scans_a_mixed_steps_decodes_as_prefills():
    def ratio(release):
        attention_ps = costs("Qwen/Qwen3.5-9B", engine_version=release).attention_ps
        return attention_ps([(16, 0)], [100] * 256) / attention_ps([], [100] * 256)

    assert ratio("0.17.1") > 2
    assert ratio("0.33.0") < 1.1


def test_older_releases_are_slower_and_newer_ones_no_faster():
    steps_ps = [
        costs("Qwen/Qwen3-30B-A3B", engine_version=release, overlap=False).step_ps([], [100] * 8)
        for release in ("0.12.0", "0.16.0", "0.19.0", "0.36.0")
    ]
    assert steps_ps[0] > steps_ps[1] > steps_ps[2] == steps_ps[3]


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_decodes_beyond_the_largest_graph_are_launched_from_python(engine):
    step_ps = costs("Qwen/Qwen3-30B-A3B", engine, tp=4).step_ps
    assert step_ps([], [10] * 513) > 1.3 * step_ps([], [10] * 512)


def test_a_short_prefill_replays_graphs_where_the_engine_has_them():
    def hit_ps(**flags):
        return costs(tp=4, **flags).step_ps([(16, 1024)], [])

    assert hit_ps() < hit_ps(cuda_graphs=False) / 2
    assert hit_ps(engine="sglang") < hit_ps(engine="sglang", engine_version="0.5.9") / 2


def test_prefix_caching_costs_time_on_a_unique_prompt():
    assert costs(prefix_caching=True).request_ps(10_000) > costs(prefix_caching=False).request_ps(10_000) > 0


def test_overlap_and_cuda_graphs_each_shorten_a_decode():
    fastest_ps = costs(tp=4).step_ps([], [100])
    assert fastest_ps < costs(tp=4, overlap=False).step_ps([], [100])
    assert fastest_ps < costs(tp=4, cuda_graphs=False).step_ps([], [100])


@pytest.mark.parametrize(
    ("prefills", "decodes", "warning"),
    [
        ([(1000, 16_000)], [], "Prompts of over 16,384 tokens"),
        ([(10_000, 0)] * 4, [], "Steps of over 32,768 tokens"),
        ([], [200_000], "Decoding contexts of over 131,072 tokens"),
    ],
)
def test_leaving_the_calibrated_range_is_reported(prefills, decodes, warning):
    model_costs = costs()
    model_costs.step_ps([(8192, 8192)], [50_000])
    assert model_costs.warnings() == []
    model_costs.step_ps(prefills, decodes)
    assert [text for text in model_costs.warnings() if text.startswith(warning)]


def test_approximations_are_reported():
    assert costs("google/gemma-2-27b").warnings() == []
    assert "no timings of matmul in fp32" in costs(dtype="float32").warnings()[0]
