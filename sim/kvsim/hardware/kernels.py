"""The time of one GPU operation: each class is a formula and its fitted coefficients.

Every rate is a share of the device's peak, at most 1, so no formula can beat the hardware. The arithmetic also works
on NumPy arrays, which is how the same code is fitted.
"""

from collections.abc import Callable
from functools import cache
from typing import Annotated, NamedTuple

import msgspec

from kvsim.hardware.formats import WEIGHT_BYTES, WeightFormat

MAX_FLOPS = 1e17

Share = Annotated[float, msgspec.Meta(ge=1e-4, le=1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=10)]
Flops = Annotated[float, msgspec.Meta(ge=1e7, le=MAX_FLOPS)]
Bandwidth = Annotated[float, msgspec.Meta(ge=1e6, le=1e14)]
MemoryBytes = Annotated[int, msgspec.Meta(ge=2**20, le=2**44)]
Factor = Annotated[float, msgspec.Meta(ge=0, le=1000)]
Sharpness = Annotated[float, msgspec.Meta(ge=1, le=8)]


class Coefficients(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A part of a profile."""


class Device(Coefficients, frozen=True):
    """Peaks, from the data sheet. Links are per GPU and direction."""

    memory_bytes: MemoryBytes
    """As CUDA reports it, which is less than the nominal size."""
    memory_bytes_per_s: Bandwidth
    bf16_flops: Flops
    fp8_flops: Flops
    """The same as `bf16_flops` on a device that has no FP8 arithmetic."""
    link_bytes_per_s: Bandwidth
    host_bytes_per_s: Bandwidth
    has_fp4: bool = False
    """It computes in the formats that have a scale for every few numbers, as Blackwell does."""

    def computes_in(self, weights: WeightFormat) -> bool:
        """If not, an engine keeps the weights as they are stored, and unpacks them to 16 bits in every product."""
        if weights in ("mxfp8", "mxfp4", "nvfp4"):
            return self.has_fp4
        return self.fp8_flops > 1.01 * self.bf16_flops if weights in ("fp8", "fp8_block") else weights != "int4"

    def flops(self, weights: WeightFormat) -> float:
        if weights in ("fp8", "fp8_block"):
            return self.fp8_flops
        if weights in ("fp32", "bf16") or not self.computes_in(weights):
            return self.bf16_flops
        if weights == "int8":
            return 2 * self.bf16_flops
        return 2 * self.fp8_flops if weights == "nvfp4" else self.fp8_flops  # mxfp4 meets 8-bit activations


class ExpertShape(NamedTuple):
    hidden: float
    intermediate: float
    experts: float
    top_k: float
    tp: float
    ep: float


class Roofline(Coefficients, frozen=True):
    """Matrix products: the longer of reading and computing, with a rounded corner."""

    launch_s: Seconds
    bandwidth_share: Share
    flops_share: Share
    corner: Sharpness
    """1 adds memory time to compute time; a large value takes the longer of the two."""
    input_passes: Factor
    """Trips of the inputs through memory that nothing hides, such as quantising or permuting them."""

    def work_s(self, device: Device, weights: WeightFormat, read: float, products: float, inputs: float) -> float:
        """Read `read` weights, do `products` multiply-adds, and prepare `inputs` activations."""
        memory_s = read * WEIGHT_BYTES[weights] / (device.memory_bytes_per_s * self.bandwidth_share)
        compute_s = 2 * products / (device.flops(weights) * self.flops_share)
        roofline_s: float = (memory_s**self.corner + compute_s**self.corner) ** (1 / self.corner)
        return roofline_s + 2 * inputs * self.input_passes / device.memory_bytes_per_s


class Matmul(Roofline, frozen=True):
    def time_s(self, device: Device, weights: WeightFormat, m: float, n: float, k: float) -> float:
        """`m` tokens through a projection from width `k` to width `n`."""
        return self.launch_s + self.work_s(device, weights, n * k, _tiled(m) * n * k, m * k)

    def timer(self, device: Device, weights: WeightFormat, n: int, k: int) -> Callable[[int], float]:
        """`time_s` by the tokens alone. A run asks for thousands of those, and this works out each tile's once."""
        tiles_s = cache(lambda tiled: self.work_s(device, weights, n * k, tiled * n * k, 0))
        launch_s, passes, bytes_per_s = self.launch_s, self.input_passes, device.memory_bytes_per_s
        return lambda m: launch_s + (tiles_s(_tiled(m)) + 2 * m * k * passes / bytes_per_s)


def _tiled(rows: float) -> float:
    return rows + (rows > 64) * (-rows % 128)  # past 64 rows, kernels compute whole tiles of 128


class Experts(Roofline, frozen=True):
    """One layer's experts, on one GPU."""

    spread: Share
    """1 where tokens choose their experts independently, and less where they tend to agree."""
    imbalance: Factor
    """With expert parallelism over `ep` GPUs, the busiest has `ep ** imbalance` times the mean work."""
    skew: Factor = 0
    """The variance of the experts' popularity, over its mean squared. The rare ones take many tokens to reach."""

    def time_s(self, device: Device, weights: WeightFormat, shape: ExpertShape, tokens: float) -> float:
        hidden, intermediate, experts, top_k, tp, ep = shape
        draws = tokens**self.spread
        if self.skew:
            hit = experts * (1 - (1 + self.skew * draws * top_k / experts) ** (-1 / self.skew))
        else:
            hit = experts * (1 - (1 - top_k / experts) ** draws)
        size, routed = 3 * hidden * intermediate / (tp * ep), tokens * top_k
        busiest: float = ep**self.imbalance
        return self.launch_s + busiest * self.work_s(device, weights, hit * size, routed * size, routed * hidden / ep)


class PrefillAttention(Coefficients, frozen=True):
    launch_s: Seconds
    flops_share: Share
    padding_keys: Factor
    """Keys that each query pays for beyond those it sees: tiles cross the causal diagonal."""
    sequence_s: Seconds
    """Per sequence and KV head."""

    def pair_s(self, device: Device, kv_dtype: WeightFormat, heads: float, head_dim: float) -> float:
        """One query attending to one key, in every head."""
        return 4 * heads * head_dim / (device.flops(kv_dtype) * self.flops_share)


class AttentionTiles(Coefficients, frozen=True):
    """How a kernel that serves prefills and decodes in one call deals its work out over the GPU.

    A tile of queries goes through its whole context on one multiprocessor, so the longest context sets a least time.
    """

    rows: Annotated[int, msgspec.Meta(ge=1, le=1024)]
    """The queries of a tile. A decode has fewer, and takes as long."""
    multiprocessors: Annotated[int, msgspec.Meta(ge=1, le=10_000)]
    splits: bool
    """It cuts contexts up while the longest prefill leaves multiprocessors idle, and heads that share KV share a tile.

    FlashAttention 3 does both, and FlashAttention 2 neither.
    """


class DecodeAttention(Coefficients, frozen=True):
    launch_s: Seconds
    bandwidth_share: Share
    sequence_s: Seconds
    """Per sequence and KV head."""

    def key_s(self, device: Device, kv_dtype: WeightFormat, kv_heads: float, head_dim: float) -> float:
        """Reading one token's key and value."""
        return 2 * kv_heads * head_dim * WEIGHT_BYTES[kv_dtype] / (device.memory_bytes_per_s * self.bandwidth_share)


class AllReduce(Coefficients, frozen=True):
    launch_s: Seconds
    link_share: Share
    protocol_s: Seconds
    """The further latency of the multi-stage algorithms, which take over at about `protocol_elements`."""
    protocol_elements: Annotated[float, msgspec.Meta(ge=1, le=1e10)]

    def time_s(self, device: Device, elements: float) -> float:
        latency_s = self.launch_s + self.protocol_s * elements / (elements + self.protocol_elements)
        return latency_s + 2 * elements / (device.link_bytes_per_s * self.link_share)


class Elementwise(Coefficients, frozen=True):
    """One layer's norms, rotary embedding, activation and residual sums."""

    launch_s: Seconds
    bandwidth_share: Share

    def time_s(self, device: Device, tokens: float, hidden: float, rotated: float, intermediate: float) -> float:
        # Two fused add-and-norms touch four vectors each; RoPE two; the gated activation three.
        elements = tokens * (8 * hidden + 2 * rotated + 3 * intermediate)
        return self.launch_s + 2 * elements / (device.memory_bytes_per_s * self.bandwidth_share)
