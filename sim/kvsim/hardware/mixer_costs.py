"""What each kind of mixer adds to a step beside its projections, by what that grows with. Times are in seconds."""

from typing import NamedTuple, cast

from msgspec.structs import replace

from kvsim.hardware.deployment import Deployment
from kvsim.hardware.kernel_choice import KernelChoice
from kvsim.hardware.kernels import Device
from kvsim.hardware.kv_cache_spec import MambaSpec, mixer_specs
from kvsim.hardware.mixer_kernels import StateKind, module_shape
from kvsim.hardware.mixers import Attention, CompressedAttention, LatentAttention, Mixer, Recurrence
from kvsim.hardware.profile import OverheadKind

_SCAN_CHUNK_TOKENS = 64


class Span(NamedTuple):
    """Tokens of the context that a query attends to."""

    limit: int
    """The most that it sees: a window, a chunk, or as many as an indexer chooses. 0 is all."""
    key_s: float
    """A decode's cost for one of them."""
    pair_s: float
    """A prefill's cost for one of them and one query."""
    chunked: bool = False
    """The count starts again after every `limit` tokens."""


class MixerCosts(NamedTuple):
    """Of one layer on one GPU."""

    launch_s: float
    spans: tuple[Span, ...] = ()
    decode_sequence_s: float = 0
    longest_context_s: float = 0
    """Per token of the step's longest decoding context."""
    prefill_sequence_s: float = 0
    prefill_token_s: float = 0
    longest_prefill_s: float = 0
    """Per new token of the step's longest prefill."""
    cached_token_s: float = 0
    """Per cached token under a prefill."""
    mixed_sequence_s: float = 0
    """What a decode costs more in a step that has a prefill."""
    mixed_key_s: float = 0
    """Likewise for each token of its context."""
    tile_key_s: float = 0
    """In such a step, the time for which one key holds up a multiprocessor."""
    split_tokens: int = 0
    """Below a prefill of that many new tokens, contexts are cut up, and the time above shrinks in proportion."""
    elementwise_width: int = 0
    """Numbers of each token that RoPE, or a convolution and a gate, read and write."""
    overheads: tuple[OverheadKind, ...] = ()
    timed_whole: bool = False
    """Its table timed the engine's own layer with its projections, so the launches overlap as they do in serving."""


def mixer_costs(mixer: Mixer, deployment: Deployment, device: Device, choice: KernelChoice) -> MixerCosts:
    """A decode may have several queries, as drafts, and its context may be spread over several GPUs."""
    costs, cp = _plain_costs(mixer, deployment, device, choice), deployment.parallel.cp
    queries = deployment.speculation.verify_tokens if deployment.speculation else 1
    dcp = 1 if isinstance(mixer, Recurrence) else deployment.parallel.dcp
    if queries * dcp * cp == 1:
        return costs
    # The queries of a request read its KV once, as more heads would. Only an indexer lets each choose its own.
    wide = _plain_costs(replace(mixer, heads=mixer.heads * queries * dcp), deployment, device, choice)
    chooses = not isinstance(mixer, Recurrence) and mixer.indexer is not None
    spans = [
        span._replace(
            key_s=(span.key_s * queries if chooses and span.limit else other.key_s) / dcp, pair_s=span.pair_s / cp
        )
        for span, other in zip(costs.spans, wide.spans, strict=True)
    ]
    exchanges_s = 2 * choice.collectives(dcp).all_gather_s(0) if dcp > 1 else 0  # queries out, partial results back
    return costs._replace(
        launch_s=costs.launch_s + exchanges_s,
        spans=tuple(spans),
        decode_sequence_s=wide.decode_sequence_s,
        prefill_token_s=costs.prefill_token_s / cp,
    )


def _plain_costs(mixer: Mixer, deployment: Deployment, device: Device, choice: KernelChoice) -> MixerCosts:
    if isinstance(mixer, Recurrence):
        return _recurrence(mixer, deployment, device, choice)
    if isinstance(mixer, Attention) and not mixer.indexer:
        return _attention(mixer, deployment, device, choice)
    return _module(mixer, deployment, device, choice)


def _attention(mixer: Attention, deployment: Deployment, device: Device, choice: KernelChoice) -> MixerCosts:
    prefill, decode = choice.attention(mixer.head_dim)
    head_dim = (mixer.head_dim + mixer.value_dim) / 2
    key_s = decode.key_s(device, deployment.kv_dtype, mixer.kv_heads, head_dim)
    pair_s = prefill.pair_s(device, deployment.kv_dtype, mixer.heads, head_dim)
    pair_s /= deployment.fitted.serving.attention_speed
    launch_s, rotated = decode.launch_s, (mixer.heads + mixer.kv_heads) * mixer.head_dim
    if mixer.norms_all_heads:  # small kernels before and after an all-reduce of two numbers a token
        launch_s += deployment.fitted.kernels.elementwise.launch_s
        launch_s += choice.all_reduce(deployment.tp).launch_s if deployment.tp > 1 else 0
    costs = MixerCosts(
        launch_s,
        (Span(mixer.chunk or mixer.sliding_window, key_s, pair_s, chunked=mixer.chunk > 0),),
        decode_sequence_s=mixer.kv_heads * decode.sequence_s,
        prefill_sequence_s=mixer.kv_heads * prefill.sequence_s,
        prefill_token_s=prefill.padding_keys * pair_s,
        elementwise_width=(1 + 2 * mixer.norms_all_heads) * rotated,
    )
    tiles = choice.attention_tiles()
    if tiles is None or mixer.chunk or mixer.sliding_window:  # those contexts are short
        return costs
    filling_tokens = tiles.rows * tiles.multiprocessors / mixer.heads
    if tiles.splits:
        return costs._replace(tile_key_s=filling_tokens * pair_s, split_tokens=round(filling_tokens))
    return costs._replace(tile_key_s=filling_tokens * pair_s, mixed_key_s=max(tiles.rows * pair_s - key_s, 0))


def _module(
    mixer: Attention | LatentAttention | CompressedAttention,
    deployment: Deployment,
    device: Device,
    choice: KernelChoice,
) -> MixerCosts:
    shape = module_shape(mixer, deployment.cache_types)
    prefill, decode = choice.module(shape.kind)
    entry_s, pair_s = decode.entry_s(device, deployment.kv_dtype, shape), prefill.pair_s(device, shape)
    costs = MixerCosts(
        decode.fixed_s(shape),
        tuple(Span(tokens, entry_s / stride, pair_s / stride) for tokens, stride in shape.reaches),
        decode_sequence_s=decode.query_s(device, shape),
        prefill_token_s=prefill.query_s(device, shape),
        overheads=() if isinstance(mixer, Attention) else ("latent",),
        timed_whole=True,
    )
    if stride := shape.index_stride:
        scored = Span(0, decode.index_key_s(device, shape) / stride, prefill.index_pair_s(device, shape) / stride)
        return costs._replace(
            spans=(*costs.spans, scored),
            longest_context_s=decode.longest_key_s / stride,
            overheads=(*costs.overheads, "indexer"),
        )
    if isinstance(mixer, LatentAttention) and not mixer.indexer:
        return costs._replace(cached_token_s=_expansion_s(mixer, deployment, device, choice))
    return costs


def _expansion_s(mixer: LatentAttention, deployment: Deployment, device: Device, choice: KernelChoice) -> float:
    """A prefill expands each cached latent to keys and values again, writes them, and copies them once."""
    weights, outputs = deployment.format_of("attention"), mixer.heads * (mixer.qk_nope_head_dim + mixer.v_head_dim)
    product_s = choice.matmul(weights).work_s(device, weights, 0, outputs * mixer.kv_lora_rank, mixer.kv_lora_rank)
    return product_s + 3 * 2 * outputs / device.memory_bytes_per_s


def _recurrence(mixer: Recurrence, deployment: Deployment, device: Device, choice: KernelChoice) -> MixerCosts:
    spec = cast(MambaSpec, mixer_specs(mixer, deployment.cache_types)[0])
    prefill, decode = choice.recurrence(cast(StateKind, spec.mamba_type))
    decode_s, prefill_s = decode.sequence_s(device, spec.state_bytes), prefill.sequence_s(device, spec.state_bytes)
    token_s, mixed_s = prefill.token_s(device, mixer.width * mixer.state_dim), 0.0
    if deployment.rules.scans_decodes_with_prefills and spec.mamba_type != "mamba2" and not deployment.speculation:
        # Its state is gathered, masked and put back, and its one token fills a chunk.
        copies_s = 3 * 2 * spec.state_bytes / device.memory_bytes_per_s
        mixed_s = max(prefill_s + _SCAN_CHUNK_TOKENS * token_s + copies_s - decode_s, 0)
    return MixerCosts(
        decode.launch_s,
        decode_sequence_s=decode_s,
        prefill_sequence_s=prefill_s,
        prefill_token_s=token_s,
        mixed_sequence_s=mixed_s,
        longest_prefill_s=prefill.serial_token_s,
        elementwise_width=mixer.conv_width + 2 * mixer.width,
        overheads=("recurrent",),
    )
