"""Profiles: a device's peaks and the coefficients fitted for it, per engine. A stored format."""

import os
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kvsim.hardware.files import read_versioned
from kvsim.hardware.formats import WeightFormat
from kvsim.hardware.kernels import (
    AllReduce,
    AttentionTiles,
    Coefficients,
    DecodeAttention,
    Device,
    Elementwise,
    Experts,
    Factor,
    Matmul,
    PrefillAttention,
    Seconds,
    Share,
)
from kvsim.hardware.mixer_kernels import ModuleDecode, ModuleKind, ModulePrefill, StateDecode, StateKind, StatePrefill
from kvsim_traces.errors import InputError

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("profiles")

EngineName = Literal["vllm", "sglang"]
OverheadKind = Literal["latent", "indexer", "recurrent"]
Tokens = Annotated[int, msgspec.Meta(ge=1)]
Speed = Annotated[float, msgspec.Meta(ge=0.1, le=2)]


class Kernels(Coefficients, frozen=True):
    """Operations timed alone. Matmuls are keyed by weight format, attention by KV format, all-reduce by TP."""

    matmul: dict[WeightFormat, Matmul]
    experts: dict[WeightFormat, Experts]
    prefill_attention: dict[WeightFormat, PrefillAttention]
    decode_attention: dict[WeightFormat, DecodeAttention]
    all_reduce: dict[Annotated[int, msgspec.Meta(ge=2)], AllReduce]
    elementwise: Elementwise
    max_step_tokens: Tokens
    max_prefill_context_tokens: Tokens
    max_decode_context_tokens: Tokens
    prefill_attention_by_head_dim: dict[Tokens, dict[WeightFormat, PrefillAttention]] = msgspec.field(
        default_factory=dict
    )
    decode_attention_by_head_dim: dict[Tokens, dict[WeightFormat, DecodeAttention]] = msgspec.field(
        default_factory=dict
    )
    """The head sizes that were fitted apart from the usual one."""
    module_prefill: dict[ModuleKind, dict[WeightFormat, ModulePrefill]] = msgspec.field(default_factory=dict)
    module_decode: dict[ModuleKind, dict[WeightFormat, ModuleDecode]] = msgspec.field(default_factory=dict)
    state_prefill: dict[StateKind, StatePrefill] = msgspec.field(default_factory=dict)
    state_decode: dict[StateKind, StateDecode] = msgspec.field(default_factory=dict)
    attention_tiles: AttentionTiles | None = None
    """None where a step's attention takes the sum of its prefills' and its decodes' times."""

    def __post_init__(self) -> None:
        for name in ("matmul", "experts", "prefill_attention", "decode_attention", "all_reduce"):
            if not getattr(self, name):
                raise ValueError(f"`{name}` is empty")

    def without_newer_layers(self) -> "Kernels":
        """Those layers then follow from the shares that ordinary attention reaches, and a result says so.

        The tiles, which are this device's, go too.
        """
        return Kernels(
            **{field.name: getattr(self, field.name) for field in msgspec.structs.fields(self) if field.required}
        )


class LayerOverhead(Coefficients, frozen=True):
    """What an engine adds to one kind of layer, beyond what it adds to every layer."""

    layer_s: Seconds
    """Small operations that no table has."""
    eager_layer_s: Seconds


class ServingCosts(Coefficients, frozen=True):
    """What a whole engine adds to its kernels."""

    sustained_flops_share: Share
    """The share of a short burst's FLOP/s that the power limit leaves."""
    sustained_bandwidth_share: Share
    launch_factor: Factor
    """Scales the kernels' launch times, which overlap inside a graph."""
    unfused_input_share: Share
    """How much of the matmuls' `input_passes` is left once they are fused into the operation before."""
    mxfp4_flops_share: Share
    """The speed of the mxfp4 expert kernel that is served with, against the one that was timed."""
    all_reduce_wait_s: Seconds
    """Waiting for the slowest GPU, per all-reduce."""
    routing_spread: Share
    """Scales the experts' `spread`: the tables were timed with synthetic routing."""
    router_s: Seconds
    """Choosing experts, per layer."""
    sampling_passes: Factor
    """Trips of the fp32 logits through memory."""
    step_s: Seconds
    sequence_s: Seconds
    """Per step and sequence. Like `step_s`, it is never hidden."""
    host_step_s: Seconds
    host_sequence_s: Seconds
    """Per step and sequence. Like `host_step_s`, it is hidden behind the GPU when scheduling overlaps."""
    eager_layer_s: Seconds
    """Launching one layer's kernels from Python, where no graph holds them."""
    request_s: Seconds
    """The front end's latency, which does not occupy it."""
    tokenise_token_s: Seconds
    hash_token_s: Seconds
    experts_flops_share: Annotated[float, msgspec.Meta(ge=1e-4, le=2)] = 1
    """The speed of the experts' arithmetic in serving, against the tables'."""
    shared_launch_share: Share = 1
    """How much of the shared experts' launch time is left when they run beside the routed ones."""
    eager_experts_s: Seconds = 0
    """What routed experts add to `eager_layer_s`."""
    layer_overheads: dict[OverheadKind, LayerOverhead] = msgspec.field(default_factory=dict)
    sustained_link_share: Share = 1
    """The speed of exchanges between GPUs in serving, against the tables'."""
    attention_speed: Speed = 1
    """Of prefill attention, against what `sustained_flops_share` leaves of the tables'."""
    quantised_flops_share: Share = 1
    """Of projections in 8 or 4 bits, against what `sustained_flops_share` leaves of the tables'."""
    experts_input_factor: Factor = 1
    """Scales the experts' `input_passes`: sorting tokens to their experts and back, which TP does not share out."""
    routing_imbalance: Factor = 1
    """Scales the experts' `imbalance`."""
    piecewise_launch_share: Share = 0.3
    """What is left of the launches from Python between piecewise graphs."""
    draft_sequence_s: Seconds = 0
    """What speculation adds to `host_sequence_s`."""
    intake_s: Seconds = 0
    """For how long a request occupies the front end, beside tokenising."""
    stream_s: Seconds = 0
    """A new request's wait in the front end for each other one to which that is streaming."""
    host_per_release: Factor = 0
    """The share by which the host's times are longer for each release that the engine is behind."""
    experts_per_release: Factor = 0
    """Likewise for the experts' kernels."""


class EngineProfile(Coefficients, frozen=True):
    kernels: Kernels
    serving: ServingCosts


class Profile(Coefficients, frozen=True):
    format_version: int
    name: str
    sources: list[str]
    device: Device
    engines: dict[EngineName, EngineProfile]

    def checked(self) -> "Profile":
        """Refuse a fitted value that a profile file could not hold."""
        try:
            return msgspec.convert(msgspec.to_builtins(self), Profile)
        except msgspec.ValidationError as error:
            raise InputError(f"The measurements give an absurd profile: {error}. Check their units.") from error

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


@cache
def shipped_gpus() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in SHIPPED.glob("*.json")))


def load_profile(gpu: str) -> Profile:
    """A shipped profile by name, or a file."""
    shipped = shipped_gpus()
    if gpu.lower() in shipped:
        return _shipped(gpu.lower())
    if not os.path.exists(gpu):  # noqa: PTH110  unlike Path.exists, it never raises
        raise InputError(
            f"Unknown GPU {gpu!r}. Choose {', '.join(shipped)}, or a file that `kvsim calibrate` wrote. To get one, "
            "run `kvsim profile --out timings` on that GPU and then `kvsim calibrate --tables timings --out gpu.json`, "
            "or time a server that runs on it with `kvsim calibrate --url URL --serve COMMAND --out gpu.json`."
        )
    return _read(Path(gpu))


@cache
def _shipped(name: str) -> Profile:
    return _read(SHIPPED / f"{name}.json")


def _read(path: Path) -> Profile:
    return read_versioned(path, "profile", Profile, FORMAT_VERSION)
