"""From `sglang.launch_server`'s flags to the settings that it would schedule by."""

import json
from dataclasses import replace

from kvsim.cache.radix import EVICTION_ORDERS
from kvsim.engines.args import EngineArgs
from kvsim.engines.flags import Flags
from kvsim.engines.model_flags import sglang_model_options
from kvsim.engines.roles import Role
from kvsim.engines.scheduler import Plugins
from kvsim.engines.sglang.backends import is_blackwell
from kvsim.engines.sglang.config import SglangConfig
from kvsim.engines.sglang.cuda_graphs import with_cuda_graphs
from kvsim.engines.sglang.hybrid_flags import checkpoint_flags, read_pools
from kvsim.engines.sglang.parallel import read_balancer, read_layout
from kvsim.engines.sglang.scheduler import SglangScheduler
from kvsim.engines.sglang.speculation import DEFAULT_RUNNING_REQUESTS, decode_ahead, read_speculation
from kvsim.engines.sglang.unmodelled import REFUSED, WARNED
from kvsim.hardware.deployment import deploy
from kvsim.hardware.kv_cache_spec import MambaSpec
from kvsim.hardware.sizing import sglang_kv_bytes
from kvsim.releases import SGLANG_RULES
from kvsim.tiers.spec import TierOption, unsized_tier
from kvsim_traces.frontend import Frontend

_WRITE_POLICIES = {"write_through": "through", "write_through_selective": "selective", "write_back": "back"}
_LOCAL_BACKENDS = ("file", "nixl")
_OWN_ADMISSION = {name: ("schedule-policy", name) for name in ("fcfs", "lpm", "dfs-weight")}


class SglangArgs(EngineArgs[SglangConfig]):
    name = "sglang"
    title = "SGLang"
    versions = tuple(SGLANG_RULES)
    refused = REFUSED
    warned = WARNED
    tp_flag = "tp-size"
    block_size_flag = "page-size"
    no_cache_flag = "disable-radix-cache"
    no_windows_flag = "disable-hybrid-swa-memory"
    own_admission = _OWN_ADMISSION

    def __init__(
        self, flags: Flags, *, model: str, gpu: str, release: str, kv_tokens: int | None, role: Role | None = None
    ) -> None:
        self.version = self.nearest_version(release)
        self.frontend = Frontend(
            engine=self.name,
            model=model,
            tokenizer=flags.text("tokenizer-path"),
            chat_template=flags.text("chat-template") or flags.text("custom-jinja-template"),
            chat_template_name=flags.text("hf-chat-template-name"),
            default_template_kwargs=json.dumps(flags.json_object("default-chat-template-kwargs")),
            has_reasoning_parser=bool(flags.text("reasoning-parser")),
            served_names=flags.values("served-model-name") or (model,),
        )
        tp, parallel, self.ranks = read_layout(flags)
        self.balancer = read_balancer(flags)
        deployment = deploy(
            engine=self.name,
            engine_version=release,
            model=model,
            gpu=gpu,
            tp=tp,
            dtype=flags.text("dtype") or "auto",
            quantization=flags.text("quantization"),
            kv_cache_dtype=flags.text("kv-cache-dtype") or "auto",
            expert_parallel=flags.integer("ep-size", 1) > 1 or parallel.all_to_all,
            parallel=parallel,
            speculation=read_speculation(flags, model),
            options=sglang_model_options(flags),
        )
        self.deployment = with_cuda_graphs(deployment, flags).with_front_ends(flags.integer("tokenizer-worker-num", 1))
        self._kv_tokens = kv_tokens
        self.max_total_tokens = kv_tokens or flags.integer("max-total-tokens", None)
        self._pools = read_pools(flags, self.deployment, self._read_settings(flags, role))
        settings = self._pools.settings
        self.checkpoint_flags = checkpoint_flags(self._pools)
        self._mem_fraction_static = flags.number("mem-fraction-static", None)
        self._max_running_requests_cap = flags.integer("max-running-requests-cap", None)
        if (settings.chunked_prefill_size or 0) % settings.page_size:
            flags.refuse(
                f"SGLang needs --chunked-prefill-size ({settings.chunked_prefill_size}) to be a multiple of "
                f"--page-size ({settings.page_size})."
            )
        if settings.is_hybrid and not settings.rules.has_unified_tree:
            flags.leave_out("engine-version", f"SGLang {self.version}'s hybrid caches are followed only in outline")
        hicache = flags.switch("enable-hierarchical-cache") or flags.switch("enable-hicache")
        # HiCache is a part of the radix cache, and is off with it.
        self.tiers = _hicache_tiers(flags, self.deployment.rank_gpus) if hicache and settings.prefix_caching else {}
        if not hicache:
            flags.note_unused("hicache-*", "without --enable-hierarchical-cache")
        elif not self.tiers:
            flags.note_unused("enable-hi*cache", "with no radix cache, which a decode worker lacks by default")
        if not self.deployment.speculation:
            flags.note_unused("speculative-*", "without --speculative-algorithm")

    def affordable_kv_tokens(self) -> int:
        return self._pools.tokens_for(self._affordable_kv_bytes)

    def scheduler_config(self) -> SglangConfig:
        affordable = self.affordable_kv_tokens()
        # SGLang's own flag can only lower the pool, whereas --kv-tokens sets it.
        tokens = self._kv_tokens or min(self.max_total_tokens or affordable, affordable)
        return self._config(tokens, self._affordable_kv_bytes)

    def config_for_kv_bytes(self, kv_bytes: int) -> SglangConfig:
        return self._config(self._pools.tokens_for(kv_bytes), kv_bytes)

    def kv_bytes(self, config: SglangConfig) -> int:
        return self._pools.kv_bytes(config)

    def _config(self, tokens: int, kv_bytes: int) -> SglangConfig:
        config, cap = self._pools.config(tokens, kv_bytes), self._max_running_requests_cap
        return replace(config, max_running_requests=min(config.max_running_requests, cap)) if cap else config

    @property
    def _affordable_kv_bytes(self) -> int:
        settings = self._pools.settings
        graph_requests = settings.max_running_requests if settings.rules.sizes_graphs_by_request_limit else None
        return sglang_kv_bytes(
            self.deployment,
            mem_fraction_static=self._mem_fraction_static,
            chunked_prefill_size=settings.batch_tokens if settings.chunked_prefill_size else -1,
            decode_graph_requests=self.deployment.rules.full_graph_requests or graph_requests,
        )

    def _read_settings(self, flags: Flags, role: Role | None) -> SglangConfig:
        """For one rank. A size that no flag gives is 0."""
        rules, speculation = SGLANG_RULES[self.version], self.deployment.speculation
        dp, pp = self.deployment.parallel.dp, self.deployment.parallel.pp
        chunk = flags.integer("chunked-prefill-size", 16384 if is_blackwell(self.deployment) else 8192, lowest=-1)
        chunk = max(chunk // dp, 1) if chunk > 0 else chunk
        least_input_budget = chunk if rules.raises_input_budget_to_chunk else 0
        running = flags.integer("max-running-requests", DEFAULT_RUNNING_REQUESTS if speculation else 0)
        running = running and max(running // dp, 1)
        asks_for_overlap = flags.environment.get("SGLANG_ENABLE_SPEC_V2", "0").lower() in ("1", "true")
        overlap = pp == 1 and (not speculation or rules.speculates_with_overlap or asks_for_overlap)
        # In a pipeline, other micro-batches decode while one prefills.
        is_mixed = (flags.switch("enable-mixed-chunk") or pp > 1) and chunk > 0 and not speculation
        has_no_tree = role == "decode" and not flags.switch("disaggregation-decode-enable-radix-cache")
        has_states = any(isinstance(spec, MambaSpec) for spec in self.deployment.kv_cache_specs)
        conservativeness = flags.number("schedule-conservativeness", 1.0, highest=1000)
        return SglangConfig(
            version=self.version,
            max_total_tokens=0,
            page_size=flags.integer(self.block_size_flag, 0),
            context_length=flags.integer("context-length", self.deployment.model.max_context),
            max_running_requests=running,
            chunked_prefill_size=pp * chunk if chunk > 0 else None,
            max_prefill_tokens=pp * max(flags.integer("max-prefill-tokens", 16384), least_input_budget),
            prefill_max_requests=flags.integer("prefill-max-requests", None),
            schedule_policy=flags.choice("schedule-policy", _OWN_ADMISSION, "fcfs", otherwise="--admission"),
            schedule_conservativeness=conservativeness * 0.3 if dp > 1 else conservativeness,
            radix_eviction_policy=flags.choice("radix-eviction-policy", EVICTION_ORDERS, "lru", otherwise="--eviction"),
            disable_radix_cache=flags.switch(self.no_cache_flag) or has_no_tree,
            enable_mixed_chunk=is_mixed,
            disable_overlap_schedule=flags.switch("disable-overlap-schedule") or not overlap,
            scheduler_recv_interval=max(flags.integer("scheduler-recv-interval", 1, lowest=0), 1),
            pp_size=pp,
            max_loras_per_batch=self.deployment.options.max_loras,
            num_speculative_tokens=speculation.depth if speculation else 0,
            decode_ahead=decode_ahead(speculation, flags.integer(self.block_size_flag, 1)) if speculation else 0,
            has_bigram_keys=bool(speculation and speculation.reads_next_token) and not has_states,
            role=role,
            num_reserved_decode_tokens=flags.integer("num-reserved-decode-tokens", 512, lowest=0),
            decode_extra_slots=flags.integer(
                "disaggregation-decode-extra-slots", 2 * running * (running <= 32), lowest=0
            ),
        )

    @staticmethod
    def create_scheduler(config: SglangConfig, plugins: Plugins, *, ignore_eos: bool) -> SglangScheduler:
        if config.role == "decode":
            from kvsim.engines.sglang.decode_scheduler import SglangDecodeScheduler  # most runs start sooner without it

            return SglangDecodeScheduler(config, plugins, ignore_eos=ignore_eos)
        return SglangScheduler(config, plugins, ignore_eos=ignore_eos)

    @staticmethod
    def own_eviction(version: str) -> dict[str, tuple[str, ...]]:
        names = ("lru", "lfu", "slru") if SGLANG_RULES[version].counts_hits else ("lru",)
        return {name: ("radix-eviction-policy", name) for name in names}


def _hicache_tiers(flags: Flags, gpus: int) -> dict[str, TierOption]:
    write = flags.choice("hicache-write-policy", _WRITE_POLICIES, "write_through", otherwise="--host-tier")
    rules = f"write={_WRITE_POLICIES[write]},outputs=true"
    tiers = {"host": TierOption("--hicache-ratio", rules, times_pool=flags.number("hicache-ratio", 2.0, highest=1e6))}
    if gb_per_gpu := flags.integer("hicache-size", 0, lowest=0):
        tiers["host"] = TierOption("--hicache-size", f"{gb_per_gpu * gpus}GB,{rules}")
    if backend := flags.text("hicache-storage-backend"):
        name = "nvme" if backend in _LOCAL_BACKENDS else "pool"
        tiers[name] = unsized_tier("--hicache-storage-backend", name, f"HiCache's {backend} storage", f",{rules}")
        if flags.text("hicache-storage-prefetch-policy") == "best_effort":  # a timeout is seldom reached
            flags.leave_out("hicache-storage-prefetch-policy", "a request waits for the whole of its prefetch")
    return tiers
