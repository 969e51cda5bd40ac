"""Which of a profile's kernels price a deployment, and what stands in for those that it lacks."""

from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from kvsim.hardware.collectives import Collectives
from kvsim.hardware.deployment import Deployment
from kvsim.hardware.formats import WeightFormat
from kvsim.hardware.kernels import AllReduce, AttentionTiles, DecodeAttention, Device, Experts, Matmul, PrefillAttention
from kvsim.hardware.mixer_kernels import ModuleDecode, ModuleKind, ModulePrefill, StateDecode, StateKind, StatePrefill
from kvsim.hardware.parallelism import GPUS_IN_A_NODE, NETWORK_BYTES_PER_S

Kernel = TypeVar("Kernel")

USUAL_HEAD_DIM = 128
_LIKE: dict[WeightFormat, tuple[WeightFormat, ...]] = {
    "fp8": ("fp8_block",),
    "fp8_block": ("fp8",),
    "mxfp8": ("fp8_block", "fp8"),
    "int8": ("fp8",),
}
_NAMES = {
    "mla": "MLA",
    "dsa": "DeepSeek's sparse attention",
    "dsv4": "compressed attention",
    "msa": "MiniMax's sparse attention",
    "gdn": "Gated DeltaNet",
    "kda": "Kimi Delta Attention",
    "mamba2": "Mamba2's scan",
}


class KernelChoice:
    def __init__(self, deployment: Deployment) -> None:
        self.approximations: list[str] = []
        self._deployment = deployment
        self._kernels, self._serving = deployment.fitted.kernels, deployment.fitted.serving

    def matmul(self, weights: WeightFormat) -> Matmul:
        matmul = self._kernels.matmul[self._weights_format("matmul", self._kernels.matmul, weights)]
        if weights in ("fp32", "bf16"):
            return matmul
        return replace(matmul, flops_share=matmul.flops_share * self._serving.quantised_flops_share)

    def experts(self, weights: WeightFormat) -> Experts:
        fitted, deployment = self._kernels.experts, self._deployment
        # Without FP4 arithmetic, the mxfp4 timings are of a kernel for experts with no MLP beside them, as in GPT-OSS.
        if deployment.model.mlps and not deployment.gpu.device.has_fp4 and "int4" in fitted:
            fitted = {key: kernel for key, kernel in fitted.items() if key != "mxfp4"}
        timed = self._weights_format("experts", fitted, weights)
        experts = fitted[timed]
        flops_share = experts.flops_share * (self._serving.mxfp4_flops_share if timed == "mxfp4" else 1)
        flops_share = min(flops_share * self._serving.experts_flops_share, 1)
        spread = experts.spread * self._serving.routing_spread
        imbalance = experts.imbalance * self._serving.routing_imbalance
        passes = experts.input_passes * self._serving.experts_input_factor
        return replace(experts, spread=spread, imbalance=imbalance, flops_share=flops_share, input_passes=passes)

    def all_reduce(self, gpus: int) -> AllReduce:
        fitted, in_node = self._kernels.all_reduce, min(gpus, GPUS_IN_A_NODE)
        nearest = min(fitted, key=lambda size: abs(size - in_node))
        if nearest != in_node:
            self._note(f"all_reduce over {in_node} GPUs", f"those for {nearest} stand in")
        if gpus > in_node:
            self._note("the links between nodes", f"each GPU is taken to have {8 * NETWORK_BYTES_PER_S / 1e9:g} Gb/s")
        return replace(fitted[nearest], link_share=fitted[nearest].link_share * self._serving.sustained_link_share)

    def collectives(self, gpus: int) -> Collectives:
        return Collectives(self.all_reduce(gpus), self._deployment.gpu.device, gpus)

    def attention(self, head_dim: int) -> tuple[PrefillAttention, DecodeAttention]:
        kernels = self._kernels
        prefill = kernels.prefill_attention_by_head_dim.get(head_dim)
        decode = kernels.decode_attention_by_head_dim.get(head_dim)
        if head_dim > USUAL_HEAD_DIM and not (prefill and decode):
            self._note(f"attention with heads of size {head_dim}", "the shares of other head sizes stand in")
        return (
            self._for_kv("prefill_attention", prefill or kernels.prefill_attention),
            self._for_kv("decode_attention", decode or kernels.decode_attention),
        )

    def attention_tiles(self) -> AttentionTiles | None:
        """They are FlashAttention's. The other backends run decodes apart, or share out the keys evenly."""
        backend = self._deployment.options.attention_backend.lower()
        return self._kernels.attention_tiles if backend in ("", "auto", "flash_attn", "fa3") else None

    def module(self, kind: ModuleKind) -> tuple[ModulePrefill, ModuleDecode]:
        name, prefill, decode = (
            _NAMES[kind],
            self._kernels.module_prefill.get(kind),
            self._kernels.module_decode.get(kind),
        )
        flops, bandwidth, launch_s = self._physics(name, prefill, decode)
        return (
            self._for_kv(f"{name} in prefill, with KV", prefill)
            if prefill
            else ModulePrefill(flops, tile_heads=0, query_passes=2, token_s=0, index_flops_share=flops),
            self._for_kv(f"{name} in decode, with KV", decode)
            if decode
            else ModuleDecode(launch_s, bandwidth, flops, 2, 0, launch_s, index_bandwidth_share=bandwidth),
        )

    def recurrence(self, kind: StateKind) -> tuple[StatePrefill, StateDecode]:
        kernels = self._kernels
        prefill, decode = kernels.state_prefill.get(kind), kernels.state_decode.get(kind)
        flops, bandwidth, launch_s = self._physics(_NAMES[kind], prefill, decode)
        # A scan's products are too small to reach the share that attention does, so another scan's is the better guess.
        other = next(iter(kernels.state_prefill.values()), StatePrefill(launch_s, bandwidth, flops, 0))
        return prefill or other, decode or StateDecode(launch_s, bandwidth)

    def note_estimate(self, missing: str) -> None:
        self._note(missing, "the cost is estimated from the arithmetic and the bytes moved")

    def _physics(self, name: str, prefill: object, decode: object) -> tuple[float, float, float]:
        """The shares of FLOP/s and of bandwidth that ordinary attention reaches, and its launch time."""
        if not (prefill and decode):
            phase = " in prefill" if decode else " in decode" if prefill else ""
            self.note_estimate(name + phase)
        ordinary_prefill, ordinary_decode = self._kernels.prefill_attention, self._kernels.decode_attention
        flops_share = ordinary_prefill[_first_of(ordinary_prefill, "bf16")].flops_share
        ordinary = ordinary_decode[_first_of(ordinary_decode, "bf16")]
        return flops_share, ordinary.bandwidth_share, ordinary.launch_s

    def _for_kv(self, name: str, fitted: Mapping[WeightFormat, Kernel]) -> Kernel:
        wanted = self._deployment.kv_dtype
        timed = _first_of(fitted, wanted, "bf16")
        if timed != wanted:
            self._note(f"{name} in {wanted}", f"those for {timed} stand in")
        return fitted[timed]

    def _weights_format(self, name: str, fitted: Mapping[WeightFormat, object], wanted: WeightFormat) -> WeightFormat:
        device = self._deployment.gpu.device
        timed = nearest_format(fitted, wanted, device)
        if timed != wanted:
            unpacked = "" if device.computes_in(wanted) else "engines unpack such weights to 16 bits on this GPU, so "
            self._note(f"{name} in {wanted}", f"{unpacked}those for {timed} stand in")
        return timed

    def _note(self, missing: str, instead: str) -> None:
        note = f"Profile {self._deployment.gpu.name} has no timings of {missing}; {instead}."
        if note not in self.approximations:
            self.approximations.append(note)


def nearest_format(fitted: Mapping[WeightFormat, object], wanted: WeightFormat, device: Device) -> WeightFormat:
    """The format whose shares of the peaks stand in for `wanted`'s. The bytes and the peak FLOP/s remain its own."""
    if device.computes_in(wanted):
        return _first_of(fitted, wanted, *_LIKE.get(wanted, ()), "bf16")
    return _first_of(fitted, wanted, "int4", "bf16")  # int4 is timed with Marlin, which unpacks the other formats too


def _first_of(fitted: Mapping[WeightFormat, object], *preferred: WeightFormat) -> WeightFormat:
    return next(key for key in (*preferred, *fitted) if key in fitted)
