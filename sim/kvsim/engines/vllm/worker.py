"""The flags that set how vLLM runs the model: its CUDA graphs, and its attention backend."""

from dataclasses import replace

from msgspec import structs

from kvsim.engines.flags import Flags
from kvsim.hardware.deployment import Deployment
from kvsim.hardware.mixers import Attention, CompressedAttention, LatentAttention, Mixer

_GRAPH_MODES = ("NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE")
_BACKEND_BLOCK_SIZES = {
    **dict.fromkeys(("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "FLASH_ATTN_MLA", "TRITON_MLA"), 16),
    **dict.fromkeys(("FLASHINFER_MLA", "FLASHINFER_MLA_SPARSE", "TOKENSPEED_MLA"), 32),
    **dict.fromkeys(("FLASHMLA", "FLASHMLA_SPARSE", "FLASH_ATTN_MLA_SPARSE", "HPC_ATTN"), 64),
    "CUTLASS_MLA": 128,
}


def with_cuda_graphs(deployment: Deployment, flags: Flags) -> Deployment:
    """A full graph replays a whole step of decodes. A piecewise one replays all of any step but its attention."""
    compilation = flags.json_object("compilation-config") if not _is_level(flags) else {}
    compilation = {key.replace("-", "_"): value for key, value in compilation.items()}
    usual = "FULL_AND_PIECEWISE" if deployment.rules.has_full_graphs else "PIECEWISE"
    by_level = {"0": "NONE", "1": "PIECEWISE"}.get(flags.text("optimization-level") or "", usual)
    mode = str(compilation.get("cudagraph_mode") or by_level).upper()
    if mode not in _GRAPH_MODES:
        flags.refuse(f"cudagraph_mode in --compilation-config cannot be {mode}. Give {', '.join(_GRAPH_MODES)}.")
    largest = _largest_graph(flags, compilation)
    if flags.switch("enforce-eager") or mode == "NONE":
        return replace(deployment, cuda_graphs=False)
    rules = structs.replace(
        deployment.rules,
        piecewise_graph_tokens=0 if mode == "FULL_DECODE_ONLY" else largest or deployment.default_graph_size,
        full_graph_requests=0 if mode == "PIECEWISE" else largest,
    )
    return replace(deployment, rules=rules)


def _is_level(flags: Flags) -> bool:
    """Older releases took a bare number there."""
    return (flags.text("compilation-config") or "").isdigit()


def _largest_graph(flags: Flags, compilation: dict[str, object]) -> int | None:
    sizes = [flags.integer("max-cudagraph-capture-size", None), compilation.get("max_cudagraph_capture_size")]
    sizes += [*flags.values("cudagraph-capture-sizes"), *flags.values("cuda-graph-sizes")]
    if isinstance(listed := compilation.get("cudagraph_capture_sizes"), list):
        sizes += listed
    given = [str(size) for size in sizes if size is not None]
    if wrong := [size for size in given if not (size.isdecimal() and len(size) < 10)]:
        flags.refuse(f"the size of a CUDA graph cannot be {wrong[0]!r}. Give a whole number.")
        return None
    return max(map(int, given), default=None)


def backend_block_size(flags: Flags, deployment: Deployment) -> int:
    """The smallest block that the attention kernels take: those of the named backend, or of vLLM's own choice."""
    named = flags.text("attention-backend")
    backend = str(named or flags.json_object("attention-config").get("backend") or "auto").upper()
    if backend not in (*_BACKEND_BLOCK_SIZES, "AUTO"):
        flags.leave_out("attention-backend" if named else "attention-config", "the usual block size and kernels apply")
    return max(_smallest_block(mixer, _BACKEND_BLOCK_SIZES.get(backend), deployment) for mixer in deployment.mixers)


def _smallest_block(mixer: Mixer, of_backend: int | None, deployment: Deployment) -> int:
    if isinstance(mixer, CompressedAttention):
        return 256
    if isinstance(mixer, Attention) and mixer.indexer:
        return 128
    if isinstance(mixer, LatentAttention) and mixer.indexer:
        return max(of_backend or 0, 64)
    if isinstance(mixer, LatentAttention) and not of_backend and not is_ampere(deployment):
        # Blackwell has FlashInfer's kernels. On Hopper, FlashAttention's cannot read fp8, and FlashMLA's step in.
        return 32 if deployment.gpu.device.has_fp4 else 64 if deployment.kv_dtype == "fp8" else 16
    return of_backend or 16


def is_ampere(deployment: Deployment) -> bool:
    return "a100" in deployment.gpu.name.lower()
