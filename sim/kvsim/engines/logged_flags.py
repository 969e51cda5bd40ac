"""From the arguments in an engine's log to its launch command.

Only flags that bear on a simulation are taken, so that no address, credential or code from a log gets into a result.
"""

import json
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from kvsim.engines.catalog import engine_named
from kvsim.engines.command import Command, is_secret
from kvsim.engines.flag_names import flag_names
from kvsim.engines.vllm.connectors import EXTRA_CONFIG_KEYS

_FOR_PROMPTS = """chat-template chat-template-content-format default-chat-template-kwargs hf-chat-template-name
    reasoning-parser tool-call-parser enable-auto-tool-choice exclude-tools-when-tool-choice-none tokenizer
    tokenizer-path lora-modules served-model-name
    reasoning-effort-map anthropic-disabled-thinking-effort"""
_MODELLED = {
    "vllm": """tensor-parallel-size dtype quantization kv-cache-dtype enforce-eager enable-expert-parallel max-model-len
        enable-chunked-prefill gpu-memory-utilization kv-cache-memory-bytes block-size num-gpu-blocks-override
        enable-prefix-caching long-prefill-token-threshold scheduler-reserve-full-isl watermark scheduling-policy
        async-scheduling kv-offloading-size max-num-seqs max-num-batched-tokens performance-mode optimization-level
        compilation-config max-cudagraph-capture-size cudagraph-capture-sizes cuda-graph-sizes attention-backend
        attention-config enable-extensible-kv-cache cache-aware-admission-window cache-aware-admission-threshold
        prefix-cache-retention-interval disable-hybrid-kv-cache-manager mamba-cache-mode mamba-block-size
        gdn-prefill-backend kda-prefill-backend all2all-backend data-parallel-size decode-context-parallel-size
        prefill-context-parallel-size pipeline-parallel-size eplb-config kv-offloading-backend
        kv-transfer-config enable-lora max-loras max-lora-rank speculative-config speculative-model
        num-speculative-tokens spec-method spec-model spec-tokens
        hf-overrides rope-scaling language-model-only limit-mm-per-prompt mm-encoder-tp-mode disable-sliding-window
        mamba-cache-dtype mamba-ssm-cache-dtype api-server-count""",
    "sglang": """tp-size dtype quantization kv-cache-dtype disable-cuda-graph disable-decode-cuda-graph ep-size
        page-size chunked-prefill-size mem-fraction-static max-total-tokens context-length max-running-requests
        disable-radix-cache max-prefill-tokens prefill-max-requests schedule-policy schedule-conservativeness
        radix-eviction-policy enable-mixed-chunk disable-overlap-schedule enable-hierarchical-cache enable-hicache
        scheduler-recv-interval attn-cp-size attn-dp-size dcp-size dp-size pp-size enable-dp-attention enable-dp-lm-head
        moe-dense-tp-size moe-a2a-backend ep-num-redundant-experts load-balance-method enable-prefill-cp
        enable-dsa-cache-layer-split enable-nsa-prefill-context-parallel
        disaggregation-mode disaggregation-decode-extra-slots disaggregation-decode-enable-radix-cache
        num-reserved-decode-tokens enable-lora lora-paths max-loras-per-batch max-lora-rank speculative-algorithm
        speculative-num-steps speculative-eagle-topk speculative-num-draft-tokens speculative-draft-model-path
        speculative-dflash-block-size speculative-dspark-block-size hicache-storage-backend
        hicache-storage-prefetch-policy
        hicache-write-policy hicache-size hicache-ratio json-model-override-args language-model-only language-only
        mm-enable-dp-encoder mamba-ssm-dtype enable-deepseek-v4-fp4-indexer dsa-prefill-backend dsa-decode-backend
        nsa-prefill-backend nsa-decode-backend enable-multimodal max-running-requests-cap attention-backend
        prefill-attention-backend decode-attention-backend swa-full-tokens-ratio disable-hybrid-swa-memory
        mamba-radix-cache-strategy mamba-scheduler-strategy max-mamba-cache-size mamba-full-memory-ratio
        mamba-track-interval mamba-max-states-per-path hybrid-cache-checkpoints-level cuda-graph-config
        cuda-graph-backend-decode cuda-graph-backend-prefill cuda-graph-bs cuda-graph-bs-decode cuda-graph-bs-prefill
        cuda-graph-max-bs cuda-graph-max-bs-decode cuda-graph-max-bs-prefill disable-prefill-cuda-graph
        piecewise-cuda-graph-max-tokens piecewise-cuda-graph-tokens tokenizer-worker-num""",
}
_ON_BY_DEFAULT = (
    *("enable-prefix-caching", "enable-chunked-prefill", "async-scheduling", "scheduler-reserve-full-isl"),
    "enable-extensible-kv-cache",
)
# SGLang and older releases of vLLM print every argument. These values mean that the flag was not given.
_DEFAULTS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("*-parallel-size", "[tdpe]p-size", "*cp-size", "*-interval", "max-*-partial-prefills"), (1,)),
    **dict.fromkeys(("num-scheduler-steps", "offload-num-in-group", "offload-prefetch-step"), (1,)),
    "tokenizer-worker-num": (1,),
    **dict.fromkeys(
        ("dtype", "kv-cache-dtype", "runner", "convert", "task", "chat-template-content-format"), ("auto",)
    ),
    **dict.fromkeys(("scheduling-policy", "schedule-policy"), ("fcfs",)),
    "scheduler-cls": ("vllm.core.scheduler.Scheduler",),
    "spec-decoding-acceptance-method": ("rejection_sampler",),
    "kv-offloading-backend": ("native",),
    "mamba-cache-mode": ("none",),
    "load-balance-method": ("auto", "round_robin"),
    "max-loras-per-batch": (8,),
    "moe-a2a-backend": ("none",),
    "num-reserved-decode-tokens": (512,),
    "performance-mode": ("balanced",),
    "disaggregation-mode": ("null",),
    "hicache-host-memory-mode": ("cache",),
    "hicache-ratio": (2,),
    "hicache-storage-prefetch-policy": ("best_effort", "timeout"),
    "hicache-write-policy": ("write_through",),
    "json-model-override-args": ("{}",),
    "mamba-*-dtype": ("auto",),
    "mm-encoder-tp-mode": ("weights",),
    "hybrid-cache-checkpoints-level": (2,),
    "mamba-*-strategy": ("auto",),
    "mamba-full-memory-ratio": (0.9,),
    "mamba-track-interval": (256,),
    "max-prefill-tokens": (16384,),
    "offload-group-size": (-1,),
    "offload-mode": ("cpu",),
    "page-size": (1,),
    "radix-eviction-policy": ("lru",),
    "retraction-policy": ("length",),
    "schedule-conservativeness": (1,),
    "swa-full-tokens-ratio": (0.8,),
}


def logged_command(engine: str, arguments: Mapping[str, object]) -> tuple[Command, list[str]]:
    """The command, and the names of the arguments that are set and that no known release has as a flag."""
    engine_type = engine_named(engine)
    wanted = {*_MODELLED[engine].split(), *_FOR_PROMPTS.split()}
    patterns = [pattern.partition("=")[0] for pattern in (*engine_type.refused, *engine_type.warned)]
    model = arguments.get("model_tag") or arguments.get("model") or arguments.get("model_path")
    command, unknown = Command(engine, _model_name(model) if isinstance(model, str) else None), []
    for argument, value in arguments.items():
        name = argument.replace("_", "-")
        if name in ("config", "model", "model-tag", "model-path"):  # what --config read is among the other arguments
            continue
        if name == "cuda-graph-config" and isinstance(value, dict):  # as resolved, with every size; see below
            continue
        if value is False and name in _ON_BY_DEFAULT:
            command = command.with_flag(f"no-{name}")
        elif _is_default(name, value):
            continue
        elif name not in flag_names(engine):
            unknown.append(name)
        elif name in wanted or any(fnmatchcase(name, pattern) for pattern in patterns):
            command = command.with_flag(name, *_words(value))
    match arguments.get("cuda_graph_config"):  # SGLang folds its switches for CUDA graphs into this
        case {"decode": {"backend": "disabled"}}:
            command = command.with_flag("disable-decode-cuda-graph")
    return command, unknown


def _is_default(name: str, value: object) -> bool:
    if name in ("schedule-conservativeness", "chunked-prefill-size") and value == 0:
        return False
    return not value or any(fnmatchcase(name, pattern) and value in usual for pattern, usual in _DEFAULTS.items())


def _model_name(model: str) -> str:
    """The server's path into Hugging Face's cache, which this machine may lack, still tells the model."""
    cached = re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/", model)
    return f"{cached[1]}/{cached[2]}" if cached and not Path(model).is_dir() else model.rstrip("/")


def _words(value: object) -> list[str]:
    if value is True:
        return []
    items = value if isinstance(value, list) else [value]
    return [json.dumps(_public(item)) if isinstance(item, dict | list) else str(item) for item in items]


def _public(value: object) -> object:
    """A connector's extra configuration is free-form, so any part of it that is not known may be a credential."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None and not is_secret(key)}
        for key, extra in kept.items():
            if "extra_config" in key:
                kept[key] = {n: extra[n] for n in extra if n in EXTRA_CONFIG_KEYS} if isinstance(extra, dict) else {}
        return {key: _public(item) for key, item in kept.items()}
    return [_public(item) for item in value] if isinstance(value, list) else value
