"""Which tiers a run has, from its settings and from the engine's own offloading flags."""

import math
from dataclasses import replace
from typing import Any

from kvsim.engines.args import EngineArgs, SchedulerConfig
from kvsim.engines.command import Command
from kvsim.engines.vllm.config import VllmConfig
from kvsim.engines.vllm.layout import has_states
from kvsim.experiments.settings import Settings
from kvsim.hardware.deployment import Deployment
from kvsim.hardware.kv_cache_spec import ChunkedLocalAttentionSpec, SlidingWindowSpec
from kvsim.tiers.hierarchy import Tiering
from kvsim.tiers.layout import TierLayout, hybrid_layout
from kvsim.tiers.offloading_connector import OffloadingRules
from kvsim.tiers.segment_connector import SegmentRules
from kvsim.tiers.spec import TierOption, parse_tier
from kvsim_traces.errors import InputError, suggest
from kvsim_traces.options import flag

_REUSES = ("prefix", "segment")
_SEGMENT_STORE = TierOption(
    "--host-tier",
    "",
    times_pool=2,
    warning="Segments are kept in host memory of twice the GPU's pool. Give a tier option to change that.",
)


def needs_whole_windows(settings: Settings, engine: EngineArgs[Any], command: Command) -> bool:
    """Whether the command lacks the flag without which a segment's KV would be of its last window alone."""
    specs = engine.deployment.kv_cache_specs
    has_windows = any(isinstance(spec, SlidingWindowSpec | ChunkedLocalAttentionSpec) for spec in specs)
    is_missing = engine.no_windows_flag not in command.flags
    return settings.reuse == "segment" and has_windows and is_missing and not has_states(engine.deployment)


def check_reuse(settings: Settings, deployment: Deployment, scheduler: SchedulerConfig) -> None:
    if settings.reuse not in _REUSES:
        raise InputError(f"--reuse cannot be {settings.reuse!r}. {suggest(settings.reuse, _REUSES)}")
    if settings.reuse == "segment" and has_states(deployment):
        raise InputError(
            f"--reuse segment cannot work on {deployment.model.name}: its recurrent layers keep one state for a whole "
            "prompt, and none for a segment. Use --reuse prefix."
        )
    if settings.reuse == "segment" and scheduler.is_hybrid:
        raise InputError(
            f"--reuse segment needs every token's KV, and this engine keeps only windows for {deployment.model.name}. "
            "Use --reuse prefix."
        )


def choose_tiers(
    settings: Settings, engine: EngineArgs[Any], scheduler: SchedulerConfig
) -> tuple[Tiering | None, list[str]]:
    """The tiers, and any warnings. `--policy no-cache` has no tiers."""
    given = {"host": settings.host_tier, "nvme": settings.nvme_tier, "pool": settings.pool_tier}
    options = dict(engine.tiers) | {
        name: TierOption(flag(f"{name}_tier"), text) for name, text in given.items() if text is not None
    }
    options = {name: option for name in given if (option := options.get(name)) and option.text != "none"}
    if settings.reuse == "segment" and not options:
        options["host"] = _SEGMENT_STORE
    deployment = engine.deployment
    layout, block_tokens = tier_layout(engine, scheduler), math.lcm(scheduler.block_tokens, engine.tier_chunk_tokens)
    specs = tuple(
        parse_tier(name, option, deployment, layout, kv_tokens=scheduler.kv_tokens, block_tokens=block_tokens)
        for name, option in options.items()
    )
    if not specs or settings.policy == "no-cache":
        return None, []
    rules = None
    if settings.reuse == "segment":
        if specs[0].write == "back":
            raise InputError(
                f"--{specs[0].name}-tier cannot be write-back or exclusive with --reuse segment: the GPU evicts KV "
                "that was computed in context, which no segment store may keep. Use write=through or write=selective."
            )
        # Keys are half of the KV, and rotating them reads and writes each once.
        rotation_s = deployment.kv_bytes_per_token / deployment.tp / deployment.gpu.device.memory_bytes_per_s
        rules = SegmentRules(settings.segment_recompute_share, settings.segment_recompute_tokens, rotation_s)
    host = specs[0]
    is_plain = [host.name, host.write, host.outputs, host.eviction, len(specs)] == ["host", "through", False, None, 1]
    tiering = Tiering(specs, rules, settings.recompute_if_faster, block_tokens)
    if (
        isinstance(scheduler, VllmConfig)
        and engine.has_native_offloading
        and is_plain
        and not (rules or scheduler.is_hybrid)
    ):
        offloading = OffloadingRules(scheduler.drafting.num_hash_lookahead_tokens, scheduler.rules.offloads_in_part)
        tiering = replace(tiering, offloading=offloading)
    return tiering, [option.warning for option in options.values() if option.warning]


def tier_layout(engine: EngineArgs[Any], scheduler: SchedulerConfig) -> TierLayout:
    deployment = engine.deployment
    if scheduler.hits_anywhere:
        return TierLayout(deployment.kv_bytes_per_token)
    has_two_pools = not isinstance(scheduler, VllmConfig)
    pool_bytes_per_token = deployment.tp * engine.kv_bytes(scheduler) / scheduler.kv_tokens
    return hybrid_layout(deployment, pool_bytes_per_token if has_two_pools else None)
