"""The shipped profiles' kernels, fitted to NVIDIA's tables."""

from pathlib import Path

from msgspec.structs import replace

from kvsim.calibration.calibrate import error_table
from kvsim.calibration.kernel_fit import fit_kernels, fit_vidur_layer_ops
from kvsim.hardware.kernels import AttentionTiles
from kvsim.hardware.profile import EngineName, EngineProfile, Kernels, Profile, load_profile

HOPPER = ("h100", "h200")
# The engines' default backends. On the B200, and in SGLang on the A100, that is not FlashAttention.
_FLASH_ATTENTION_3 = AttentionTiles(rows=128, multiprocessors=132, splits=True)
_TILES: dict[str, dict[EngineName, AttentionTiles]] = {
    "h100": {"vllm": _FLASH_ATTENTION_3, "sglang": _FLASH_ATTENTION_3},
    "h200": {"vllm": _FLASH_ATTENTION_3, "sglang": _FLASH_ATTENTION_3},
    "a100": {"vllm": AttentionTiles(rows=64, multiprocessors=108, splits=False)},
}


def with_fitted_kernels(profile: Profile, h100_tables: Path, modern_tables: Path) -> Profile:
    kernels: dict[EngineName, Kernels] = {}
    for engine, part in profile.engines.items():
        folder = (h100_tables if profile.name in HOPPER else modern_tables) / profile.name / engine
        # On Hopper the formula with a skew, fitted to the newer tables too, predicts serving runs no better.
        start = part.kernels.without_newer_layers()
        fit = fit_kernels(folder, profile.device, start, plain_experts=profile.name in HOPPER)
        # Only the H100 has such timings; the others reach the same shares of their own bandwidth.
        fit_vidur_layer_ops(fit, h100_tables / "h100" / "vidur_layer_ops.csv", load_profile("h100").device)
        kernels[engine], log_ratios = fit.kernels, fit.log_ratios
        if profile.name in HOPPER:
            newer = fit_kernels(modern_tables / profile.name / engine, profile.device, fit.kernels)
            kernels[engine], log_ratios = _extended(fit.kernels, newer.kernels), newer.log_ratios | log_ratios
        print(f"{profile.name} {engine}", error_table(log_ratios).round(3).to_string(), sep="\n", flush=True)
    # Both engines run int4 experts with Marlin, and on the A100 only SGLang's was timed.
    marlin = {"int4": kernels["sglang"].experts["int4"]}
    kernels["vllm"] = replace(kernels["vllm"], experts={**marlin, **kernels["vllm"].experts})
    for engine, tiles in _TILES.get(profile.name, {}).items():
        kernels[engine] = replace(kernels[engine], attention_tiles=tiles)
    engines = {engine: EngineProfile(kernels[engine], part.serving) for engine, part in profile.engines.items()}
    return replace(profile, engines=engines)


def _extended(first: Kernels, newer: Kernels) -> Kernels:
    """The newer tables add what the first ones cannot price."""
    # vLLM's per-tensor fp8 experts were timed at twice its bf16 ones, and no published run is that slow.
    experts = {dtype: kernel for dtype, kernel in first.experts.items() if dtype != "fp8"}
    return replace(
        first,
        experts={**experts, "int4": newer.experts["int4"]},
        prefill_attention_by_head_dim={size: newer.prefill_attention_by_head_dim[size] for size in (256, 512)},
        decode_attention_by_head_dim={size: newer.decode_attention_by_head_dim[size] for size in (256, 512)},
        module_prefill=newer.module_prefill,
        module_decode=newer.module_decode,
        state_prefill=newer.state_prefill,
        state_decode=newer.state_decode,
    )
