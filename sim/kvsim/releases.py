"""What differs between the engines' releases. Each row says what changed since the row above it."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace


class VllmRules(Struct, frozen=True, kw_only=True):
    default_block_size: int
    has_extensible_kv_cache: bool
    """It sizes the pool from the memory that is free after its warm-up."""
    has_larger_budget_on_large_gpus: bool
    has_cache_aware_window: bool
    has_watermark: bool
    frees_unhashed_to_back: bool
    """Freed blocks that hold nothing reusable join the back of the free queue, so cached ones are evicted first."""
    lone_request_ignores_threshold: bool
    """`--long-prefill-token-threshold` does not apply while the engine has only one request."""
    continues_after_self_preemption: bool
    """When a running request has to preempt itself, those behind it are still scheduled."""
    threshold_needs_chunked_prefill: bool
    releases_after_step: bool
    """Windows and states are released once a step's output is in, and admission counts only what a window keeps."""
    has_checkpoints: bool
    """Windows and states are hashed only at checkpoints. Before, all were, and Mamba's prefix cache was off."""
    checkpoints_whole_prompt: bool
    """A prompt that ends with a block has a checkpoint there, besides the one before its last token."""
    keeps_resume_state: bool
    """A request saves the last Mamba state of its output, and a conversation's old states are evicted first."""
    lends_checkpoint_blocks: bool
    """A state that is saved in mid-chunk gets a block for that step alone. Every kernel can save one."""
    hashes_lookahead: bool
    """Under EAGLE and MTP, a block's key covers the next token. Otherwise every hit loses its last block."""
    can_drop_last_block: bool
    """A KV connector or `disable_lookahead_block_hashes` brings that older way back."""
    offloads_in_part: bool
    """When host memory has no room for all of a chunk, its first blocks are stored. Otherwise none are."""


class SglangRules(Struct, frozen=True, kw_only=True):
    counts_hits: bool
    """Without that, LFU and SLRU evict as LRU does."""
    evicts_only_shortfall: bool
    """Otherwise it evicts as much as the batch needs, however much is free already."""
    splits_at_prompt_end: bool
    refreshes_waiting_prefixes: bool
    """Under LRU, it now and then marks the prefixes of waiting requests as used."""
    lpm_ignores_last_token: bool
    reserves_spare_page: bool
    """Admission counts one more page for each request."""
    reserves_whole_output_under_ignore_eos: bool
    clips_output_to_pool: bool
    checks_input_budget_before_lock: bool
    checks_budgets_before_first_request: bool
    checks_request_slots_before_sorting: bool
    counts_slots_of_all_holders: bool
    """`--max-running-requests` also counts requests that hold KV and have left the running batch."""
    filters_finished_before_prefill: bool
    skips_decode_past_max_tokens: bool
    """With overlap, a request that the step in flight will end by length is left out of the next."""
    resets_ratio_only_when_idle: bool
    unusable_context_tokens: int
    """A prompt and its output must stay this far below the context and the pool."""
    projects_peak_under_ignore_eos: bool
    """With the cache on too, it admits a request if memory suffices at each moment when one will end."""
    parks_chunks: bool
    """A request that is mid-prompt waits, and holds up the queue, while the running ones may need all the room."""
    bounds_lpm: bool
    """With more than 128 waiting, LPM may sort the first 64 and admit them before any other."""
    raises_input_budget_to_chunk: bool
    """`--max-prefill-tokens` is at least `--chunked-prefill-size`."""
    sizes_graphs_by_request_limit: bool
    """It keeps memory for decode graphs up to `--max-running-requests`, however high that is."""
    has_unified_tree: bool
    """Hybrid models share the dense ones' tree. In their own, classic trees, a prompt keeps all of its window KV."""
    window_pool_families: tuple[str, ...] | None
    """The models whose window layers get a pool of their own, by the start of their `model_type`. None is all."""
    inserts_past_window_branch: bool
    """A request whose last insertion stopped at a branch point inserts the rest as well."""
    prefers_extra_buffer: bool
    """With overlap or pages, the default Mamba strategy is `extra_buffer`. Otherwise it turns overlap off."""
    default_checkpoints_level: int
    """3 saves a Mamba state after every chunk. 2 does so at branch points and ends only, and keeps one on a path."""
    cuts_chunk_at_state_branch: bool
    """A last chunk is cut at a branch point, so that the state at the prompt's end is saved as well."""
    refreshes_state_at_finish: bool
    """A request that ends with no new state to save marks the one that it has locked as used."""
    speculates_with_overlap: bool
    """Otherwise that takes `SGLANG_ENABLE_SPEC_V2`."""


_VLLM_0_19 = VllmRules(
    default_block_size=16,
    has_extensible_kv_cache=False,
    has_larger_budget_on_large_gpus=False,
    has_cache_aware_window=False,
    has_watermark=False,
    frees_unhashed_to_back=True,
    lone_request_ignores_threshold=False,
    continues_after_self_preemption=False,
    threshold_needs_chunked_prefill=False,
    releases_after_step=False,
    has_checkpoints=False,
    checkpoints_whole_prompt=False,
    keeps_resume_state=False,
    lends_checkpoint_blocks=False,
    hashes_lookahead=False,
    can_drop_last_block=True,
    offloads_in_part=False,
)
_VLLM_0_33 = replace(
    _VLLM_0_19,
    has_larger_budget_on_large_gpus=True,
    has_watermark=True,
    frees_unhashed_to_back=False,
    lone_request_ignores_threshold=True,
    continues_after_self_preemption=True,
    releases_after_step=True,
    has_checkpoints=True,
    hashes_lookahead=True,
)
_VLLM_0_34 = replace(
    _VLLM_0_33,
    default_block_size=64,
    has_extensible_kv_cache=True,
    has_cache_aware_window=True,
    threshold_needs_chunked_prefill=True,
)
_VLLM_0_35 = replace(_VLLM_0_34, checkpoints_whole_prompt=True, keeps_resume_state=True, offloads_in_part=True)
_VLLM_0_36 = replace(_VLLM_0_35, lends_checkpoint_blocks=True, can_drop_last_block=False)
VLLM_RULES = {
    "0.36.0": _VLLM_0_36,
    "0.35.0": _VLLM_0_35,
    "0.34.0": _VLLM_0_34,
    "0.33.0": _VLLM_0_33,
    "0.19.1": _VLLM_0_19,
}
"""The releases whose schedulers are modelled, newest first."""

_SGLANG_0_5_9 = SglangRules(
    counts_hits=False,
    evicts_only_shortfall=False,
    splits_at_prompt_end=False,
    refreshes_waiting_prefixes=False,
    lpm_ignores_last_token=False,
    reserves_spare_page=False,
    reserves_whole_output_under_ignore_eos=False,
    clips_output_to_pool=False,
    checks_input_budget_before_lock=True,
    checks_budgets_before_first_request=False,
    checks_request_slots_before_sorting=False,
    counts_slots_of_all_holders=False,
    filters_finished_before_prefill=False,
    skips_decode_past_max_tokens=False,
    resets_ratio_only_when_idle=False,
    unusable_context_tokens=2,
    projects_peak_under_ignore_eos=False,
    parks_chunks=False,
    bounds_lpm=False,
    raises_input_budget_to_chunk=False,
    sizes_graphs_by_request_limit=False,
    has_unified_tree=False,
    window_pool_families=("gpt_oss", "llama4", "mimo_v2", "step3p"),
    inserts_past_window_branch=False,
    prefers_extra_buffer=False,
    default_checkpoints_level=3,
    cuts_chunk_at_state_branch=False,
    refreshes_state_at_finish=False,
    speculates_with_overlap=False,
)
_SGLANG_0_5_23 = replace(
    _SGLANG_0_5_9,
    counts_hits=True,
    evicts_only_shortfall=True,
    splits_at_prompt_end=True,
    refreshes_waiting_prefixes=True,
    lpm_ignores_last_token=True,
    reserves_spare_page=True,
    reserves_whole_output_under_ignore_eos=True,
    clips_output_to_pool=True,
    checks_input_budget_before_lock=False,
    checks_budgets_before_first_request=True,
    checks_request_slots_before_sorting=True,
    counts_slots_of_all_holders=True,
    filters_finished_before_prefill=True,
    skips_decode_past_max_tokens=True,
    resets_ratio_only_when_idle=True,
    has_unified_tree=True,
    window_pool_families=("gpt_oss", "llama4", "mimo_v2", "step3p", "deepseek_v4", "gemma4", "laguna", "mellum"),
    prefers_extra_buffer=True,
    speculates_with_overlap=True,
)
_SGLANG_1_0 = replace(
    _SGLANG_0_5_23,
    unusable_context_tokens=0,
    projects_peak_under_ignore_eos=True,
    parks_chunks=True,
    bounds_lpm=True,
    raises_input_budget_to_chunk=True,
    sizes_graphs_by_request_limit=True,
    window_pool_families=None,
    inserts_past_window_branch=True,
    default_checkpoints_level=2,
    cuts_chunk_at_state_branch=True,
    refreshes_state_at_finish=True,
)
SGLANG_RULES = {"1.0.1": _SGLANG_1_0, "0.5.23": _SGLANG_0_5_23, "0.5.9": _SGLANG_0_5_9}


class WorkerRules(Struct, frozen=True):
    """How a release uses the GPU. These are known for more releases than the schedulers' rules are."""

    piecewise_graph_tokens: int
    """The largest step with a prefill that it replays from CUDA graphs, by default."""
    full_graph_requests: int | None = None
    """The largest step of decodes that it replays as one graph, where a flag limits that."""
    has_full_graphs: bool = True
    """By default, a step of decodes is one graph. Otherwise it is replayed in pieces too."""
    has_larger_graphs_on_blackwell: bool = False
    releases_behind: int = 0
    """By how many releases it precedes those that the profiles describe. Each has been a little faster."""
    scans_decodes_with_prefills: bool = False
    """In a step that has a prefill, a delta rule's decodes go through the prefills' kernel too."""
    front_ends: int = 1
    """The processes that serve HTTP."""
    sampler_bytes_per_logit: float = 0
    """At the peak of vLLM's trial step, from what it logged on H100s (the llm-d planner's accuracy report)."""
    profiles_graph_memory: bool = False
    """vLLM takes the memory of its CUDA graphs out of the KV pool."""
    default_gpu_memory_utilization: float = 0.9
    """vLLM's, without the extensible KV cache, under which it is 1."""
    prints_whole_contexts: bool = False
    """vLLM's KV cache size is the contexts that fit, times their length. Before, it was the tokens of one group."""
    reads_checkpoint_kv_dtype: bool = True
    """`--kv-cache-dtype auto` is the type that the checkpoint has scales for."""
    has_fp8_glm_cache: bool = False
    """On Blackwell, vLLM's `auto` is fp8 for GLM-5."""
    rope_stretches: Literal["all", "linear", "without_original"] = "without_original"
    """Which RoPE scalings lengthen the default context. `linear` leaves out YaRN; the last is SGLang's rule."""


# The sampler sorts the logits, except in 0.10 to 0.11.0, whose images sample with FlashInfer.
_VLLM_WORKER = WorkerRules(512, sampler_bytes_per_logit=37.8, rope_stretches="all", scans_decodes_with_prefills=True)
_VLLM_WORKER_0_9 = replace(_VLLM_WORKER, reads_checkpoint_kv_dtype=False)
_VLLM_WORKER_0_17 = replace(_VLLM_WORKER, sampler_bytes_per_logit=14.2)
_VLLM_WORKER_0_20 = replace(_VLLM_WORKER_0_17, default_gpu_memory_utilization=0.92)
_VLLM_WORKER_0_21 = replace(_VLLM_WORKER_0_20, profiles_graph_memory=True, prints_whole_contexts=True)
_WORKER_RULES_SINCE: dict[str, dict[tuple[int, ...], WorkerRules]] = {
    "vllm": {
        (): _VLLM_WORKER_0_9,
        (0, 8): replace(_VLLM_WORKER_0_9, has_full_graphs=False),
        (0, 10): replace(_VLLM_WORKER_0_9, sampler_bytes_per_logit=2, has_full_graphs=False),
        (0, 11): replace(_VLLM_WORKER_0_9, sampler_bytes_per_logit=2),
        (0, 11, 1): _VLLM_WORKER_0_9,
        (0, 14): _VLLM_WORKER,
        (0, 17): _VLLM_WORKER_0_17,
        (0, 20): _VLLM_WORKER_0_20,
        (0, 21): _VLLM_WORKER_0_21,
        (0, 33): replace(
            _VLLM_WORKER_0_21,
            has_fp8_glm_cache=True,
            rope_stretches="linear",
            scans_decodes_with_prefills=False,
            has_larger_graphs_on_blackwell=True,
        ),
    },
    "sglang": {(): WorkerRules(0), (0, 5, 10): WorkerRules(8192)},
}
_MOST_RELEASES_BEHIND = 10  # as far back as the fitted runs go


def worker_rules(engine: str, release: tuple[int, ...] | None) -> WorkerRules:
    """None is the newest release."""
    rows = _WORKER_RULES_SINCE[engine]
    rules = rows[max(since for since in rows if release is None or since <= release)]
    return replace(rules, releases_behind=_releases_behind(engine, release)) if release else rules


def _releases_behind(engine: str, release: tuple[int, ...]) -> int:
    """vLLM counts its releases in the second number, and SGLang in the third. None is taken to be faster than these."""
    major, minor, patch = (*release, 0, 0)[:3]
    behind = 19 - minor if engine == "vllm" else 10 * (5 - minor) + 10 - patch
    return 0 if major else min(max(behind, 0), _MOST_RELEASES_BEHIND)
