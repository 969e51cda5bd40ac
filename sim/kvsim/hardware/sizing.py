"""How much memory is left for the KV cache, by each engine's own rule.

Bytes are per GPU. Where layers are dealt over several GPUs, the result is for one GPU of each share together.
"""

from kvsim.hardware.deployment import Deployment
from kvsim.hardware.formats import WEIGHT_BYTES
from kvsim.hardware.mixers import CompressedAttention, LatentAttention, Mixer
from kvsim_traces.errors import InputError

MIB, GIB = 2**20, 2**30

# What vLLM 0.15 to 0.19 logged on H100s, as published by the llm-d planner's accuracy report.
_VLLM_NON_TORCH_BYTES = 0.25 * GIB
_VLLM_COMMUNICATOR_BYTES = 1.85 * GIB
_VLLM_GRAPH_BYTES = 1.0 * GIB
_VLLM_HELD_ACTIVATION_BYTES = 0.16 * GIB

# Estimates of what is gone before an engine first looks at the free memory.
_CUDA_CONTEXT_BYTES = 0.6 * GIB
_SGLANG_COMMUNICATOR_BYTES = {1: 0, 2: 0.9 * GIB, 3: 1.25 * GIB}  # by TP; the last holds for more GPUs too

_SMALL_ROTARY_TABLE = 2**25  # the constants above were logged with tables up to this size, and include them

_SGLANG_MULTIMODAL_BYTES = 100 * MIB
_SGLANG_TEXT_ONLY_FAMILIES = ("gemma3_text", "llama4_text")


def vllm_kv_bytes(
    deployment: Deployment,
    *,
    utilization: float,
    max_num_batched_tokens: int,
    max_num_seqs: int,
    kv_cache_memory_bytes: int | None,
    extensible: bool = False,
    max_model_len: int | None = None,
) -> int:
    """vLLM takes a share of all memory, less the weights and the peak of a trial step of the largest size."""
    memory_bytes = deployment.gpu.device.memory_bytes
    held_bytes = _loaded_bytes(deployment) + _VLLM_NON_TORCH_BYTES + (deployment.gpus > 1) * _VLLM_COMMUNICATOR_BYTES
    if kv_cache_memory_bytes is not None:
        fits = held_bytes + kv_cache_memory_bytes <= memory_bytes
        return _checked(deployment, fits * kv_cache_memory_bytes, "change --kv-cache-memory-bytes")
    if deployment.cuda_graphs and deployment.rules.profiles_graph_memory:
        held_bytes += _VLLM_GRAPH_BYTES
    model = deployment.model
    if model.towers:  # the encoder's cache, and a buffer of embeddings
        held_bytes += 2 * max_num_batched_tokens * model.hidden * WEIGHT_BYTES[deployment.dtype]
    context = max_model_len or model.max_context
    peak_bytes = _vllm_peak_activation_bytes(deployment, max_num_batched_tokens, max_num_seqs, context)
    kv_bytes = memory_bytes * utilization - held_bytes - peak_bytes
    if extensible:  # it measures what is really free, and leaves some of that
        spare_bytes = max(GIB, 0.75 * peak_bytes)
        kv_bytes = min(kv_bytes, memory_bytes - _CUDA_CONTEXT_BYTES - held_bytes - spare_bytes - peak_bytes)
    return _checked(deployment, kv_bytes, "raise --gpu-memory-utilization")


def _vllm_peak_activation_bytes(deployment: Deployment, step_tokens: int, sequences: int, context: int) -> float:
    """The largest of the MLP's buffers, attention's and the sampler's."""
    model = deployment.model
    widest = (
        model.moe.width * model.moe.top_k if model.moe else max((mlp.width for mlp in model.mlps), default=0)
    ) / deployment.expert_gpus
    forward = (
        step_tokens
        * (deployment.parallel.dp if model.moe else 1)
        * (2 * model.hidden + 3 * widest)
        * WEIGHT_BYTES[deployment.dtype]
    )
    attention = max(_vllm_attention_bytes(mixer, context) for mixer in deployment.mixers)
    sampler = min(sequences, step_tokens) * model.vocab * deployment.rules.sampler_bytes_per_logit
    return _VLLM_HELD_ACTIVATION_BYTES + max(forward, attention, sampler)


def _vllm_attention_bytes(mixer: Mixer, context: int) -> float:
    """Latent attention expands a piece of the context. An indexer gathers several contexts' keys, and scores them."""
    if isinstance(mixer, LatentAttention | CompressedAttention) and mixer.indexer:
        keys = (
            context
            * (40 if context <= 2**18 else 16)
            / (1 if isinstance(mixer, LatentAttention) else mixer.compress_ratio)
        )
        return keys * (mixer.indexer.head_dim + 4) + 512 * MIB
    if isinstance(mixer, LatentAttention):
        return min(8 * context, 2**16) * mixer.heads * (mixer.qk_nope_head_dim + mixer.v_head_dim) * 2
    return 0


def _loaded_bytes(deployment: Deployment) -> float:
    """The weights, and what an engine derives from them as it loads."""
    table = deployment.model.rotary_table
    table_bytes = table * (4 if deployment.engine == "sglang" else 2) if table > _SMALL_ROTARY_TABLE else 0
    absorbed = sum(each.layers * each.outputs * each.inputs for each in deployment.projections if each.absorbed)
    copy_bytes = absorbed * (2 if deployment.engine == "vllm" and "attention" in deployment.formats else 0)
    return deployment.weight_bytes + table_bytes + copy_bytes * deployment.stage_share


def sglang_kv_bytes(
    deployment: Deployment,
    *,
    mem_fraction_static: float | None,
    chunked_prefill_size: int,
    decode_graph_requests: int | None = None,
) -> int:
    """SGLang takes a share of the memory that is free before loading, less the weights."""
    memory_bytes, model = deployment.gpu.device.memory_bytes, deployment.model
    takes_images = deployment.options.enable_multimodal or model.family not in _SGLANG_TEXT_ONLY_FAMILIES
    tower = next((tower for tower in model.towers if takes_images and tower.modality == "image"), None)
    if mem_fraction_static is None:
        reserve_bytes = _sglang_reserve_bytes(deployment, chunked_prefill_size, decode_graph_requests)
        mem_fraction_static = 1 - reserve_bytes / memory_bytes
        if tower:  # it leaves more room, the more the tower exceeds ViT-Large
            size = tower.stated_layers * tower.hidden**2 / (24 * 1024**2)
            mem_fraction_static *= 0.95 * min(max(1.1 - 0.1 * size, 0.8), 1.05)
    free_bytes = memory_bytes - _CUDA_CONTEXT_BYTES - _SGLANG_COMMUNICATOR_BYTES[min(deployment.gpus, 3)]
    kv_bytes = free_bytes * mem_fraction_static - _loaded_bytes(deployment) - bool(tower) * _SGLANG_MULTIMODAL_BYTES
    return _checked(deployment, kv_bytes, "raise --mem-fraction-static")


def _sglang_reserve_bytes(
    deployment: Deployment, chunked_prefill_size: int, decode_graph_requests: int | None
) -> float:
    """SGLang's rule of thumb for activations and CUDA graphs, which sets the default fraction."""
    memory_bytes = deployment.gpu.device.memory_bytes
    step_tokens = max(chunked_prefill_size, 2048) if chunked_prefill_size > 0 else 16384
    reserve_mib = 512 + 1.5 * step_tokens + 128 * deployment.gpus
    if deployment.cuda_graphs:
        largest = decode_graph_requests or deployment.default_graph_size
        reserve_mib += 2 * largest
        if deployment.parallel.dp > 1:
            reserve_mib += largest * deployment.parallel.dp * (4.5 if largest > 300 else 3)
    if deployment.piecewise_graph_tokens:
        prefill_graphs = 50 + (max(step_tokens, 8192) - 4096) // 512  # 50 sizes up to 4,096 tokens, then one in 512
        latent = any(isinstance(mixer, LatentAttention) for mixer in deployment.mixers)
        reserve_mib += 1536 if latent else 8 * prefill_graphs
    return max(reserve_mib * MIB, 10 * GIB if memory_bytes > 60 * GIB else 0)


def _checked(deployment: Deployment, kv_bytes: float, fix: str) -> int:
    model, parallel = deployment.model, deployment.parallel
    kv_bytes *= (parallel.cp if parallel.cp_splits_kv else 1) / deployment.stage_share
    if kv_bytes < deployment.kv_bytes_per_token / deployment.tp:
        raise InputError(
            f"{model.name} does not fit on {deployment.gpus} x {deployment.gpu.name}: its weights take "
            f"{deployment.weight_bytes / GIB:.1f} of each GPU's {deployment.gpu.device.memory_bytes / GIB:.1f} GiB, "
            f"which leaves no room for the KV cache. Raise --tp, use fp8 weights, or {fix}."
        )
    return int(kv_bytes)
