"""From `vllm serve`'s flags to the settings that it would schedule by."""

from dataclasses import replace
from functools import partial

from kvsim.engines.args import EngineArgs
from kvsim.engines.flags import Flags
from kvsim.engines.model_flags import vllm_model_options
from kvsim.engines.roles import Role
from kvsim.engines.scheduler import Plugins
from kvsim.engines.vllm.config import VllmConfig
from kvsim.engines.vllm.connectors import read_stores
from kvsim.engines.vllm.frontend import read_frontend
from kvsim.engines.vllm.layout import checkpoint_flags, has_states, with_layout
from kvsim.engines.vllm.parallel import read_parallelism
from kvsim.engines.vllm.scheduler import VllmScheduler
from kvsim.engines.vllm.speculation import drafting, read_speculation
from kvsim.engines.vllm.unmodelled import REFUSED, WARNED
from kvsim.engines.vllm.worker import is_ampere, with_cuda_graphs
from kvsim.hardware.deployment import Deployment, deploy
from kvsim.hardware.sizing import GIB, vllm_kv_bytes
from kvsim.releases import VLLM_RULES, VllmRules
from kvsim_traces.errors import InputError

_OWN_ADMISSION = {name: ("scheduling-policy", name) for name in ("fcfs", "priority")}


class VllmArgs(EngineArgs[VllmConfig]):
    name = "vllm"
    title = "vLLM"
    versions = tuple(VLLM_RULES)
    refused = REFUSED
    warned = WARNED
    tp_flag = "tensor-parallel-size"
    block_size_flag = "block-size"
    no_cache_flag = "no-enable-prefix-caching"
    no_windows_flag = "disable-hybrid-kv-cache-manager"
    own_admission = _OWN_ADMISSION
    balancer = "vllm"

    def __init__(
        self, flags: Flags, *, model: str, gpu: str, release: str, kv_tokens: int | None, role: Role | None = None
    ) -> None:
        self.version = self.nearest_version(release)
        rules = VLLM_RULES[self.version]
        parallel = read_parallelism(flags)
        self.ranks = parallel.dp
        deployment = deploy(
            engine=self.name,
            engine_version=release,
            model=model,
            gpu=gpu,
            tp=flags.integer(self.tp_flag, 1),
            dtype=flags.text("dtype") or "auto",
            quantization=flags.text("quantization"),
            kv_cache_dtype=flags.text("kv-cache-dtype") or "auto",
            expert_parallel=flags.switch("enable-expert-parallel"),
            options=vllm_model_options(flags),
            parallel=parallel,
            speculation=read_speculation(flags),
        )
        self.deployment = with_cuda_graphs(deployment, flags).with_front_ends(
            flags.integer("api-server-count", self.ranks)
        )
        self._fit_context_to_pool = flags.text("max-model-len") in ("auto", "-1")
        context = deployment.model.max_context
        context = context if self._fit_context_to_pool else flags.integer("max-model-len", context)
        self.frontend = read_frontend(flags, model, context)
        stores = read_stores(flags, deployment.rank_gpus, flags.integer("block-size", rules.default_block_size))
        self.tiers, self.tier_chunk_tokens, self.has_native_offloading = (
            stores.tiers,
            stores.chunk_tokens,
            stores.is_native,
        )
        drafts = drafting(deployment.speculation, flags, rules, has_connector=stores.has_connector or role is not None)
        settings = replace(self._read_settings(flags, context), drafting=drafts, role=role)
        if settings.max_num_batched_tokens <= drafts.num_speculative_tokens:
            flags.refuse("--max-num-batched-tokens leaves no room for a token and its drafts. Raise it.")
        self._settings, self._block_bytes = with_layout(settings, flags, self.deployment)
        self.block_size, self.checkpoint_flags = self._settings.block_size, checkpoint_flags(self._settings)
        extensible = _has_extensible_kv_cache(flags, rules)
        utilization = 1.0 if extensible else deployment.rules.default_gpu_memory_utilization
        self._affordable_kv_bytes = partial(
            vllm_kv_bytes,
            self.deployment,
            utilization=flags.number("gpu-memory-utilization", utilization),
            extensible=extensible,
            max_num_batched_tokens=self._settings.max_num_batched_tokens,
            max_num_seqs=self._settings.max_num_seqs,
            max_model_len=context,
            kv_cache_memory_bytes=flags.integer("kv-cache-memory-bytes", None),
        )
        self.num_gpu_blocks_override = (
            self._settings.blocks_for(kv_tokens) if kv_tokens else flags.integer("num-gpu-blocks-override", None)
        )

    def _read_settings(self, flags: Flags, max_model_len: int) -> VllmConfig:
        """With no pool yet, and no block size."""
        rules = VLLM_RULES[self.version]
        chunked = flags.switch("enable-chunked-prefill", True)
        budget, sequences = _batch_limits(flags, self.deployment, rules, max_model_len, chunked=chunked)
        threshold = flags.integer("long-prefill-token-threshold", 0, lowest=0)
        window = flags.integer("cache-aware-admission-window", 0, lowest=0)
        if window and not rules.has_cache_aware_window:
            flags.refuse(f"vLLM {self.version} has no --cache-aware-admission-window. Give a newer --engine-version.")
        caches_by_default = rules.has_checkpoints or not has_states(self.deployment)
        return VllmConfig(
            version=self.version,
            num_gpu_blocks=0,
            max_model_len=max_model_len,
            max_num_batched_tokens=budget,
            max_num_seqs=sequences,
            enable_prefix_caching=flags.switch("enable-prefix-caching", caches_by_default),
            enable_chunked_prefill=chunked,
            long_prefill_token_threshold=0 if rules.threshold_needs_chunked_prefill and not chunked else threshold,
            scheduler_reserve_full_isl=flags.switch("scheduler-reserve-full-isl", True),
            watermark=flags.number("watermark", 0.0) if rules.has_watermark else 0.0,
            scheduling_policy=flags.choice("scheduling-policy", _OWN_ADMISSION, "fcfs", otherwise="--admission"),
            cache_aware_admission_window=window,
            cache_aware_admission_threshold=flags.number("cache-aware-admission-threshold", 0.5),
            async_scheduling=flags.switch("async-scheduling", True),
            pipeline_parallel_size=self.deployment.parallel.pp,
            max_loras=self.deployment.options.max_loras,
        )

    def affordable_kv_tokens(self) -> int:
        return self.config_for_kv_bytes(self._affordable_kv_bytes()).kv_tokens

    def scheduler_config(self) -> VllmConfig:
        affordable_blocks = self._affordable_kv_bytes() // self._block_bytes
        blocks = affordable_blocks if self.num_gpu_blocks_override is None else self.num_gpu_blocks_override
        if blocks < 2:
            raise InputError(f"The KV pool needs at least 2 blocks of {self.block_size} tokens. Raise --kv-tokens.")
        return self.config_for_kv_bytes(blocks * self._block_bytes)

    def config_for_kv_bytes(self, kv_bytes: int) -> VllmConfig:
        config = replace(self._settings, num_gpu_blocks=max(kv_bytes // self._block_bytes, 1))
        return replace(config, max_model_len=max(config.longest_context, 1)) if self._fit_context_to_pool else config

    def kv_bytes(self, config: VllmConfig) -> int:
        return config.num_gpu_blocks * self._block_bytes

    @staticmethod
    def create_scheduler(config: VllmConfig, plugins: Plugins, *, ignore_eos: bool) -> VllmScheduler:
        if not config.is_hybrid:
            return VllmScheduler(config, plugins, ignore_eos=ignore_eos)
        from kvsim.engines.vllm.hybrid_scheduler import VllmHybridScheduler  # a dense run starts sooner without it

        return VllmHybridScheduler(config, plugins, ignore_eos=ignore_eos)

    @staticmethod
    def own_eviction(version: str) -> dict[str, tuple[str, ...]]:
        return {"lru": ()}


def _batch_limits(
    flags: Flags, deployment: Deployment, rules: VllmRules, max_model_len: int, *, chunked: bool
) -> tuple[int, int]:
    """`max_num_batched_tokens` and `max_num_seqs`, whose defaults depend on the GPU and on each other."""
    usual_budget, usual_sequences, memory_bytes = 8192, 1024, deployment.gpu.device.memory_bytes
    if memory_bytes >= 160 * GIB and rules.has_larger_budget_on_large_gpus:
        usual_budget = 16384
    elif memory_bytes < 70 * GIB or is_ampere(deployment):
        usual_budget, usual_sequences = 2048, 256
    if flags.text("performance-mode") == "throughput":
        usual_budget, usual_sequences = 2 * usual_budget, 2 * usual_sequences
    if not chunked:
        usual_budget = max(usual_budget, max_model_len)
    sequences = flags.integer("max-num-seqs", None)
    budget = flags.integer("max-num-batched-tokens", min(usual_budget, (sequences or usual_sequences) * max_model_len))
    if not chunked and budget < max_model_len:
        flags.refuse(
            f"without chunked prefill, vLLM needs --max-num-batched-tokens ({budget:,}) to be at least "
            f"--max-model-len ({max_model_len:,}). Raise the one or lower the other."
        )
    return budget, sequences or min(usual_sequences, budget)


def _has_extensible_kv_cache(flags: Flags, rules: VllmRules) -> bool:
    """LMCache shares the pool with its own process, which that kind of memory does not allow."""
    lmcache = flags.text("kv-offloading-backend") == "lmcache" or "LMCacheMP" in (
        flags.text("kv-transfer-config") or ""
    )
    return flags.switch("enable-extensible-kv-cache", True) and rules.has_extensible_kv_cache and not lmcache
