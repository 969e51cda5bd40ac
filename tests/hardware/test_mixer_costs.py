import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvsim.clock import to_s
from kvsim.hardware.costs import StepCosts
from kvsim.hardware.deployment import deploy
from kvsim.hardware.pairs import chunked_pairs
from kvsim.hardware.profile import load_profile
from kvsim_traces.errors import InputError

KINDS = {
    "mla": "deepseek-ai/DeepSeek-R1",
    "sparse": "deepseek-ai/DeepSeek-V3.2",
    "reused indexer": "zai-org/GLM-5.2-FP8",
    "compressed": "deepseek-ai/DeepSeek-V4-Flash",
    "block sparse": "MiniMaxAI/MiniMax-M3",
    "gdn": "Qwen/Qwen3.5-397B-A17B",
    "kda": "moonshotai/Kimi-K3",
    "mamba2": "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "chunked": "meta-llama/Llama-4-Scout-17B-16E-Instruct",
    "wide heads": "google/gemma-4-31B-it",
}
ENGINES, GPUS = ["vllm", "sglang"], ["h100", "h200", "b200", "a100"]


@cache
def deployed(**flags):
    return deploy(**flags)


def costs(model, engine="vllm", gpu="h200", tp=8, overlap=True, **flags):
    deployment = deployed(engine=engine, model=KINDS.get(model, model), gpu=gpu, tp=tp, **flags)
    return StepCosts(deployment, overlap=overlap, prefix_caching=True)


def context_s(model_costs, batch, short, long):
    """What a decode step gains as every context grows from `short` to `long`."""
    return to_s(model_costs.attention_ps([], [long] * batch) - model_costs.attention_ps([], [short] * batch))


setups = st.fixed_dictionaries(
    {
        "engine": st.sampled_from(ENGINES),
        "gpu": st.sampled_from(GPUS),
        "overlap": st.booleans(),
        "cuda_graphs": st.booleans(),
    }
)
near_a_limit = st.builds(int.__add__, st.sampled_from([128, 1024, 2048, 8192, 16_384]), st.integers(-3, 3))


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40)
@given(setups, st.lists(near_a_limit | st.integers(1, 200_000), min_size=1, max_size=8), st.floats(0, 1))
def test_a_leap_costs_exactly_what_its_steps_do(kind, setup, contexts, position):
    model_costs = costs(kind, **setup)
    first_ps, growth_ps, max_steps = model_costs.decode(contexts)
    assert [type(value) for value in (first_ps, growth_ps, max_steps)] == [int] * 3
    assert first_ps > 0 <= growth_ps
    assert max_steps >= 1
    max_steps = min(max_steps, 2**24)  # longer than any context; the compiled costs round from 2**53 ps on
    for k in (0, min(1, max_steps - 1), int(position * (max_steps - 1)), max_steps - 1):
        assert model_costs.step_ps([], [context + k for context in contexts]) == first_ps + k * growth_ps


@given(st.integers(1, 40), st.integers(0, 40), st.integers(1, 20))
def test_chunked_pairs_match_counting_them(new, cached, chunk):
    assert chunked_pairs(new, cached, chunk) == sum(position % chunk + 1 for position in range(cached, cached + new))


def test_chunked_layers_forget_at_the_end_of_a_chunk():
    model_costs = costs("chunked")  # 36 of its 48 layers have chunks of 8,192
    assert model_costs.step_ps([], [8193] * 64) < model_costs.step_ps([], [4000] * 64)
    assert model_costs.decode([8190, 100])[2] == 3


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("gpu", GPUS)
def test_every_gpu_of_a_replica_reads_the_whole_latent_cache(engine, gpu):
    peak_s = 64 * 30_000 * 61 * 576 * 2 / load_profile(gpu).device.memory_bytes_per_s
    assert 1 < context_s(costs("mla", engine, gpu), 64, 1000, 31_000) / peak_s < 2.5


def test_an_mla_prefill_expands_its_cached_prefix_and_says_that_this_is_an_estimate():
    model_costs = costs("mla", "sglang", "b200", kv_cache_dtype="fp8")
    short_ps = model_costs.attention_ps([(1, 0)], [])
    assert model_costs.warnings() == []
    expansion_flops = 2 * 16_000 * 61 * 512 * 16 * (128 + 128)
    beyond_reading_s = to_s(model_costs.attention_ps([(1, 16_000)], []) - short_ps) - context_s(
        model_costs, 1, 1, 16_001
    )
    assert beyond_reading_s > expansion_flops / 4.5e15
    assert "MLA's prefill over cached tokens" in model_costs.warnings()[0]


@pytest.mark.parametrize("engine", ENGINES)
def test_past_top_k_only_the_indexer_reads_more(engine):
    sparse_s, dense_s = (context_s(costs(kind, engine), 64, 2048, 66_048) for kind in ("sparse", "mla"))
    assert 64 * 64_000 * 61 * 132 / 4.8e12 < sparse_s < dense_s / 3


def test_layers_that_reuse_a_choice_run_no_indexer():
    every_layer_s, some_layers_s = (context_s(costs(m), 8, 4096, 100_000) for m in ("GLM-5-FP8", "reused indexer"))
    mixers = deployed(engine="vllm", model=KINDS["reused indexer"]).mixers
    own = sum(mixer.layers for mixer in mixers if not mixer.indexer.reused)
    assert 0 < own < 78
    assert some_layers_s / every_layer_s == pytest.approx(own / 78, rel=1e-3)


def test_a_state_costs_each_sequence_a_read_and_a_write_whatever_its_context():
    model_costs = costs("Qwen/Qwen3.5-27B", tp=1)  # 48 layers with 48 heads of 128 x 128, and 16 of attention
    sequence_s = to_s(model_costs.attention_ps([], [1] * 2) - model_costs.attention_ps([], [1]))
    assert 1 < sequence_s / (2 * 48 * 48 * 128 * 128 * 4 / 4.8e12) < 1.35
    assert 1 < context_s(model_costs, 1, 1000, 11_000) / (10_000 * 16 * 2 * 4 * 256 * 2 / 4.8e12) < 1.25


def test_nvfp4_speeds_up_a_prefill_only_on_a_gpu_that_computes_in_it():
    def against_bf16(gpu, prefills, decodes):
        models = ("nvidia/Llama-3.3-70B-Instruct-FP4", "meta-llama/Llama-3.3-70B-Instruct")
        fp4, bf16 = (costs(model, gpu=gpu, tp=2, kv_cache_dtype="bfloat16") for model in models)
        return fp4.step_ps(prefills, decodes) / bf16.step_ps(prefills, decodes), fp4.warnings()

    ratio, warnings = against_bf16("b200", [(8192, 0)], [])
    assert (ratio < 0.6, warnings) == (True, [])
    ratio, warnings = against_bf16("h200", [(8192, 0)], [])
    assert ratio == pytest.approx(1, abs=0.03)
    assert "matmul in nvfp4; engines unpack such weights to 16 bits" in warnings[0]
    assert against_bf16("h200", [], [100])[0] < 0.5  # a decode still reads fewer bytes


@pytest.mark.parametrize(
    ("model", "gpu", "missing"),
    [
        ("mamba2", "h200", "Mamba2's scan; the cost is estimated"),
        ("mla", "a100", "MLA; the cost is estimated"),
        ("mla", "a100", "experts in fp8_block; engines unpack such weights to 16 bits on this GPU, so those for int4"),
        ("Qwen/Qwen3-32B-AWQ", "h100", "matmul in int4"),
        ("compressed", "b200", "hyper-connections; the cost is estimated"),
        ("wide heads", "a100", "attention with heads of size 512"),
    ],
)
def test_a_missing_table_is_named(model, gpu, missing):
    assert [text for text in costs(model, gpu=gpu).warnings() if f"Profile {gpu} has no timings of {missing}" in text]


@pytest.mark.parametrize("kind", ["mla", "sparse", "compressed", "block sparse", "gdn", "kda"])
def test_a_profile_from_before_the_newer_layers_estimates_them_and_says_so(kind, tmp_path):
    tree = json.loads(load_profile("h200").to_json())
    for part in tree["engines"].values():
        newer = ("module_", "state_", "_by_head_dim")
        part["kernels"] = {key: value for key, value in part["kernels"].items() if not any(n in key for n in newer)}
        del part["serving"]["layer_overheads"]
    (tmp_path / "old.json").write_text(json.dumps(tree))
    estimated, fitted = costs(kind, gpu=str(tmp_path / "old.json")), costs(kind)
    assert [text for text in estimated.warnings() if "is estimated" in text and text not in fitted.warnings()]
    for step in (([], [8000] * 32), ([(8192, 0)], [])):
        assert 0.6 < estimated.step_ps(*step) / fitted.step_ps(*step) < 1.2


def test_another_gpu_is_told_how_to_get_a_profile():
    with pytest.raises(InputError, match=r"a100, b200, h100, h200.*kvsim profile.*kvsim calibrate --tables"):
        load_profile("l40s")
