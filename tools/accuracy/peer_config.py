"""A published run as a configuration of aisimulate, with every setting of the launch command that it can take."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from accuracy.published import PublishedRun, has_command
from kvsim.engines.acceptance import mean_gain
from kvsim.engines.sglang.config import SglangConfig
from kvsim.engines.vllm.config import VllmConfig
from kvsim.experiments.config import RunConfig, resolve_config
from kvsim_traces.trace import Trace

_CHECKPOINTS = {
    r"DeepSeek-R1-0528-(NV)?FP4": ("nvidia/DeepSeek-V3.1-NVFP4", None),
    r"DeepSeek-R1": ("deepseek-ai/DeepSeek-R1", None),
    r"DeepSeek-V3\.2": ("deepseek-ai/DeepSeek-V3.2", None),
    r"Kimi-K2-Instruct": ("moonshotai/Kimi-K2.5", "fp8_block"),
    r"Kimi-K2\.5-NVFP4": ("nvidia/Kimi-K2.5-NVFP4", None),
    r"Kimi-K2(\.5|-Thinking)": ("moonshotai/Kimi-K2.5", None),
    r"MiniMax-M2\.5|GLM-5.*-FP8|gpt-oss": (None, None),
    r"Llama-3\.[13]-70B.*FP4": ("meta-llama/Meta-Llama-3.1-70B", "nvfp4"),
    r"Llama-3\.[13]-70B.*FP8": ("nvidia/Llama-3.1-70B-Instruct-FP8", None),
    r"Llama-3\.1-70B": ("meta-llama/Meta-Llama-3.1-70B", None),
    r"Llama-3\.1-8B": ("meta-llama/Meta-Llama-3.1-8B", None),
    r"Qwen3-235B.*FP8": ("Qwen/Qwen3-235B-A22B-FP8", None),
    r"Qwen3-235B": ("Qwen/Qwen3-235B-A22B", None),
    r"Qwen3-32B-AWQ": ("Qwen/Qwen3-32B", "int4_wo"),
    r"Qwen3-32B": (None, None),
    r"Qwen3-8B-FP8": ("Qwen/Qwen3-8B", "fp8_block"),
    r"Qwen3\.5-35B-A3B-FP8": ("Qwen/Qwen3.5-35B-A3B", "fp8_block"),
    r"Qwen3\.5-397B-A17B-FP8": ("Qwen/Qwen3.5-397B-A17B", "fp8_block"),
    r"Qwen3\.5-(35B|397B)": (None, None),
}
"""By the published name: the peer's bundled checkpoint of the same shapes, if it has another name, and the weights'
type, if that checkpoint has another. The first match counts."""
_BLOCK_TOKENS = 512


class UnsupportedError(Exception):
    """The run cannot be put to the peer."""


def peer_config(published: PublishedRun, trace_file: Path) -> dict[str, Any]:
    """Writes the run's requests to `trace_file`."""
    row, run, _ = published
    config = resolve_config(run.trace, run.settings(row.gpu))
    engine = {
        "hardware": f"{row.gpu}_sxm",
        "backend": config.engine.name,
        **_model(row, config),
        **_speculation(config),
    }
    if config.prefill:
        workers = {"prefill": _worker(config.prefill, config.settings.prefill_replicas)}
        engine |= {"mode": "disaggregated", "workers": workers | {"decode": _worker(config, config.settings.replicas)}}
    else:
        engine["workers"] = {"aggregated": _worker(config, config.settings.replicas) | _host_loop(config)}
    _write_trace(run.trace, trace_file)
    source = {"type": "trace", "paths": [str(trace_file)], "format": "mooncake", "block_size": _BLOCK_TOKENS}
    load = {"type": "concurrency", "concurrency": run.concurrency} if run.concurrency else {"type": "trace_timestamps"}
    return {"traffic": {"source": source, "load": load}, "engine": engine}


def _model(row: Any, config: RunConfig) -> dict[str, Any]:
    name = str(config.command.model)
    found = next((entry for pattern, entry in _CHECKPOINTS.items() if re.search(pattern, name)), None)
    if found is None:
        known = "Qwen3.5" in name
        raise UnsupportedError("the model's config is not bundled" if known else "it lacks the model's architecture")
    checkpoint, weights = found
    settings = {"model": checkpoint or name}
    if "Llama-3.1" in name and row.weight_dtype.startswith("fp8"):
        weights = row.weight_dtype  # as NVIDIA's file labels these runs
    if weights:
        settings |= {"gemm_quant_mode": weights} | ({"moe_quant_mode": weights} if config.deployment.model.moe else {})
    if has_command(row):
        settings["kvcache_quant_mode"] = "bfloat16" if config.deployment.kv_dtype == "bf16" else "fp8"
    return settings


def _speculation(config: RunConfig) -> dict[str, Any]:
    """Both simulators get the same acceptance."""
    if (speculation := config.deployment.speculation) is None:
        return {}
    if speculation.method != "mtp":
        raise UnsupportedError("the draft model's config is not bundled")
    return {"nextn": speculation.depth, "nextn_accepted": mean_gain(config.accept_rate, speculation.depth) - 1}


def _worker(config: RunConfig, replicas: int) -> dict[str, Any]:
    deployment, scheduler, parallel = config.deployment, config.scheduler, config.deployment.parallel
    layout = {
        "replicas": replicas * config.engine.ranks // parallel.dp,
        **{"tensor": deployment.tp, "pipeline": parallel.pp, "attention_data": parallel.dp},
    }
    if deployment.model.moe:
        layout["moe_expert" if deployment.expert_parallel else "moe_tensor"] = deployment.expert_gpus
    layout |= {name: n for name, n in (("prefill_context", parallel.cp), ("decode_context", parallel.dcp)) if n > 1}
    cache: dict[str, Any]
    if isinstance(scheduler, VllmConfig):
        limits = {"max_batched_tokens": scheduler.max_num_batched_tokens, "max_sequences": scheduler.max_num_seqs}
        cache = {"prefix_caching": scheduler.enable_prefix_caching}
    else:
        assert isinstance(scheduler, SglangConfig)
        budget = min(scheduler.chunked_prefill_size or scheduler.max_prefill_tokens, scheduler.max_prefill_tokens)
        limits = {"max_batched_tokens": budget, "max_sequences": scheduler.max_running_requests}
        cache = {"prefix_caching": not scheduler.disable_radix_cache}
    flags = config.command.flags
    if block_size := flags.get(config.engine.block_size_flag):
        cache["block_size"] = int(block_size[0])
    if fraction := flags.get("gpu-memory-utilization") or flags.get("mem-fraction-static"):
        cache["capacity"] = {"memory_fraction": float(fraction[0])}
    return {"parallelism": layout, "scheduler": limits, "kv_cache": cache}


def _host_loop(config: RunConfig) -> dict[str, bool]:
    """Its model of SGLang's overlap scheduler is off by default, and lowers its error in TTFT."""
    overlaps = isinstance(config.scheduler, SglangConfig) and not config.scheduler.disable_overlap_schedule
    return {"host_loop": True} if overlaps and not config.features else {}


def _write_trace(trace: Trace, path: Path) -> None:
    """In Mooncake's format. No two prompts share a block."""
    blocks = 0
    with path.open("w") as file:
        for request in trace.requests:
            first, blocks = blocks, blocks - (-request.prompt_tokens // _BLOCK_TOKENS)
            row = {"timestamp": request.arrival_s * 1e3, "hash_ids": list(range(first, blocks))}
            row |= {"input_length": request.prompt_tokens, "output_length": request.output_tokens}
            print(json.dumps(row), file=file)


def attempts(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """What to try in turn until the peer answers, each with a name for what it gives up."""
    engine = config["engine"]
    changes: dict[str, dict[str, str | None]] = {"": {}}
    if kv_type := engine.get("kvcache_quant_mode"):
        changes["attention in the KV's type"] = {"fmha_quant_mode": kv_type}
        changes["its own choice of KV type"] = {"kvcache_quant_mode": None}
    changes["estimates for missing tables"] = {"database_mode": "HYBRID"}
    for name, change in changes.items():
        yield name, config | {"engine": engine | change}
