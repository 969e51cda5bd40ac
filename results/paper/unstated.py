"""Settings that the paper does not state, and that could explain where it does not reproduce."""

from itertools import product

from kvsim.experiments.config import resolve_config
from kvsim_traces.workload import workload_settings

GRID = (("sglang", "vllm"), ("baseline", "peek"))
PREFIX_TOKENS = {"w1-a": 1024, "w1-c": 4096, "w2-moderate": 8192, "w2-heavy": 8192}
UNPUBLISHED = ("w1-b", "w3-c")
EVEN_STOP_TOKENS = 1150  # under the paper's mix of limits, this too gives a mean output of 850


def from_flags(engine, workload):
    """A command that is given drops the preset's pool."""
    return {"serve": workload_settings(workload, engine=engine)["serve"]}


def explanations(engine, workload):
    """For the cells with published figures."""
    flags = from_flags(engine, workload)
    kv_tokens = resolve_config(workload, {"engine": engine, **flags}).scheduler.kv_tokens
    found = {"nothing": {}, "a pool 25% larger": {"kv_tokens": round(1.25 * kv_tokens)}}
    found["the paper's pool of 50,000"] = {"kv_tokens": 50_000}
    for share in (0.9, 0.8, 0.7):
        generator = f"prefix_tokens={round(share * PREFIX_TOKENS[workload])}"
        found[f"prefixes of {share:.0%} of the stated length"] = {"generator": generator}
    if workload.startswith("w2"):
        generator = f"prefix_tokens={round(0.8 * PREFIX_TOKENS[workload])},stop_tokens={EVEN_STOP_TOKENS}"
        found["prefixes of 80%, and answers that all stop at one length"] = {"generator": generator}
    return {name: flags | settings for name, settings in found.items()}


def levers(engine, workload):
    """For the others."""
    preset = resolve_config(workload, {"engine": engine})
    tokens_per_gib = 2**30 * preset.deployment.tp // preset.deployment.kv_bytes_per_token
    return {
        "1 GiB more KV on each GPU": {"kv_tokens": preset.scheduler.kv_tokens + tokens_per_gib},
        "1.5 times the client's cap": {"concurrency": round(1.5 * preset.settings.concurrency)},
        "questions of 8 tokens": {"generator": "question_tokens=8"},
    }


def settings_by_cell():
    """By (engine, workload, policy, what is supposed)."""
    return {
        (engine, workload, policy, name): settings
        for workloads, suppose in ((PREFIX_TOKENS, explanations), (UNPUBLISHED, levers))
        for workload, engine, policy in product(workloads, *GRID)
        for name, settings in suppose(engine, workload).items()
    }
