"""One replica: a model, sharded over GPUs of one kind, under one engine."""

import hashlib
import math
import re
from collections import Counter
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple

import msgspec
from msgspec import structs

from kvsim.hardware.checkpoints import load_model
from kvsim.hardware.draft import Speculation, draft_model
from kvsim.hardware.formats import WEIGHT_BYTES, Part, WeightFormat
from kvsim.hardware.kv_cache_spec import (
    AttentionSpec,
    CacheTypes,
    FullAttentionSpec,
    KVCacheSpec,
    SlidingWindowMLASpec,
    merged,
    mixer_specs,
)
from kvsim.hardware.mixers import Attention, Matrix, Mixer
from kvsim.hardware.models import Model, MoE
from kvsim.hardware.options import (
    DTYPES,
    KV_DTYPES,
    QUANTIZATIONS,
    ModelOptions,
    as_loaded,
    cache_types,
    chosen,
)
from kvsim.hardware.parallelism import GPUS_IN_A_NODE, Parallelism
from kvsim.hardware.profile import EngineName, EngineProfile, Profile, load_profile
from kvsim.releases import WorkerRules, worker_rules
from kvsim_traces.errors import InputError, Problems, suggest

_ENGINES: dict[str, EngineName] = {"vllm": "vllm", "sglang": "sglang"}
_MAX_TP = 64
_MLP_PARTS = ("mlp", "shared")


class Projection(NamedTuple):
    """One GPU's shard of a weight matrix that `layers` layers have."""

    layers: int
    outputs: int
    inputs: int
    format: WeightFormat
    absorbed: bool
    is_shared: bool
    """It is cut over all ranks, and so sees all their tokens."""


@dataclass(frozen=True, eq=False)
class Deployment:
    engine: EngineName
    rules: WorkerRules
    model: Model
    gpu: Profile
    tp: int
    """Of attention, in one rank and one stage."""
    dtype: WeightFormat
    """Of activations, embeddings and whatever else is not quantised."""
    cache_types: CacheTypes
    cuda_graphs: bool
    expert_parallel: bool
    options: ModelOptions
    not_modelled: tuple[str, ...] = ()
    """Features of the model that could change the result, and are left out."""
    parallel: Parallelism = Parallelism()  # noqa: RUF009  it is frozen
    speculation: Speculation | None = None
    draft_model: Model | None = None
    assumptions: tuple[str, ...] = ()
    """Warnings about what had to be assumed."""

    @property
    def expert_gpus(self) -> int:
        """The GPUs of one stage."""
        return self.tp * self.parallel.groups

    @property
    def gpus(self) -> int:
        """Of all the ranks that step together."""
        return self.expert_gpus * self.parallel.pp

    @property
    def rank_gpus(self) -> int:
        return self.gpus // self.parallel.dp

    @property
    def stage_share(self) -> float:
        """Of the layers, in the pipeline stage that has the most."""
        return math.ceil(self.model.layers / self.parallel.pp) / self.model.layers

    @cached_property
    def draft(self) -> "Deployment | None":
        if self.draft_model is None:
            return None
        parallel = msgspec.structs.replace(self.parallel, pp=1)
        experts = self.expert_parallel and self.draft_model.moe is not None
        alone = replace(self, speculation=None, draft_model=None, parallel=parallel)
        return replace(alone, model=self.draft_model, expert_parallel=experts)

    @property
    def fitted(self) -> EngineProfile:
        return self.gpu.engines[self.engine]

    @property
    def piecewise_graph_tokens(self) -> int:
        return self.rules.piecewise_graph_tokens if self.cuda_graphs else 0

    @property
    def default_graph_size(self) -> int:
        """The largest step of decodes that is one graph, unless a flag says: in vLLM tokens, and in SGLang requests."""
        device = self.gpu.device
        if self.engine == "vllm":
            return 1024 if device.has_fp4 and self.rules.has_larger_graphs_on_blackwell else 512
        return 512 if self.expert_gpus >= 4 or device.memory_bytes >= 160 * 2**30 else 256

    def aged(self, per_release: float) -> float:
        """How many times as long something takes in this release, if each release has shortened it by that share."""
        return 1 + per_release * self.rules.releases_behind

    def with_front_ends(self, processes: int) -> "Deployment":
        return replace(self, rules=structs.replace(self.rules, front_ends=processes))

    @cached_property
    def mixers(self) -> tuple[Mixer, ...]:
        """One GPU's shard of each."""
        return tuple(mixer.shard(self.tp) for mixer in self.model.mixers)

    @property
    def kv_dtype(self) -> WeightFormat:
        return self.cache_types.kv

    @cached_property
    def kv_cache_specs(self) -> tuple[KVCacheSpec, ...]:
        """Over all stages, with the draft's. SGLang keeps room for the layers that share another's KV too."""
        mixers = [m for m in self.mixers if not (self.engine == "vllm" and isinstance(m, Attention) and m.shares_kv)]
        specs = [
            msgspec.structs.replace(spec, tokens_per_entry=spec.tokens_per_entry * self.parallel.dcp)
            if isinstance(spec, FullAttentionSpec)
            else spec
            for mixer in mixers
            for spec in mixer_specs(mixer, self.cache_types)
        ]
        return merged([*specs, *(self.draft.kv_cache_specs if self.draft else ())])

    @property
    def kv_bytes_per_token(self) -> int:
        """Over all attention layers and GPUs. What a compressor holds lasts only a few tokens, so it is left out."""
        specs = [
            spec
            for spec in self.kv_cache_specs
            if isinstance(spec, AttentionSpec) and not (isinstance(spec, SlidingWindowMLASpec) and spec.compressor)
        ]
        return int(sum(spec.bytes_per_token for spec in specs) * self.tp)

    @property
    def formats(self) -> dict[Part, WeightFormat]:
        """Of the parts that are quantised."""
        return self.model.quantization.formats

    def format_of(self, part: Part) -> WeightFormat:
        return self.formats.get(part, self.dtype)

    @cached_property
    def projections(self) -> list[Projection]:
        """The matrices that every token goes through: all but the routed experts, their router and the output head."""
        shared = _MLP_PARTS if self.parallel.shares_dense_mlp else ()
        return [
            Projection(count, n, k, self.format_of(part), folds, part in shared)
            for (part, n, k, folds), count in self._matrices
        ]

    @property
    def mlp_gpus(self) -> int:
        return self.expert_gpus if self.parallel.shares_dense_mlp else self.tp

    @property
    def head_gpus(self) -> int:
        return self.expert_gpus if self.parallel.shares_head else self.tp

    @cached_property
    def _matrices(self) -> list[tuple[Matrix, int]]:
        """Each with the number of layers that have it."""
        model, hidden = self.model, self.model.hidden
        kinds = [(mixer.layers, mixer.matrices(hidden)) for mixer in self.mixers]
        for mlp in model.mlps:
            part: Part = "shared" if mlp.shared else "mlp"
            up = Matrix(part, (1 + model.gated_mlp) * mlp.width // self.mlp_gpus, hidden)
            kinds.append((mlp.layers, [up, Matrix(part, hidden, mlp.width // self.mlp_gpus)]))
        if model.moe and (latent := model.moe.latent):
            kinds.append((model.moe.layers, [Matrix("latent", latent, hidden), Matrix("latent", hidden, latent)]))
        layers: Counter[Matrix] = Counter()
        for count, matrices in kinds:
            for matrix in matrices:
                layers[matrix] += count
        return list(layers.items())

    @property
    def weight_bytes(self) -> float:
        """Per GPU. Of a pipeline it is the first stage's, with the most layers that any has."""
        model = self.model
        embedding = model.vocab * model.hidden / self.tp
        has_head = not model.tied_embeddings and self.parallel.pp == 1
        total = has_head * model.vocab * model.hidden / self.head_gpus * self._bytes_per_weight("head")
        unquantized = embedding + model.layers * model.layer_embedding * (model.vocab + 3 * model.hidden) / self.tp
        unquantized += sum(tower.weights for tower in model.towers) / (1 if self.options.replicated_towers else self.tp)
        return total + unquantized * WEIGHT_BYTES[self.dtype] + self._layer_bytes * self.stage_share + self._draft_bytes

    @property
    def _layer_bytes(self) -> float:
        model = self.model
        total = sum(layers * n * k * self._bytes_per_weight(part) for (part, n, k, _), layers in self._matrices)
        if moe := model.moe:
            total += moe.layers * (2 + model.gated_mlp) * self._expert_area(moe) * self._bytes_per_weight("experts")
            total += moe.layers * moe.experts * model.hidden * WEIGHT_BYTES[self.dtype]
        if rank := self.options.lora_rank:
            pairs = sum(layers * (n + k) for (_, n, k, _), layers in self._matrices)
            total += self.options.max_loras * rank * pairs * WEIGHT_BYTES[self.dtype]
        return total

    @property
    def _draft_bytes(self) -> float:
        """A draft that reads the model's hidden states has a projection for them, and uses its embedding and head."""
        if self.draft is None or self.speculation is None:
            return 0
        if self.speculation.method == "draft_model":
            return self.draft.weight_bytes
        hidden, vocab = self.model.hidden, self.draft.model.vocab
        own_head = vocab * hidden / self.tp * (vocab != self.model.vocab)
        return self.draft._layer_bytes + (2 * hidden * hidden + own_head) * WEIGHT_BYTES[self.dtype]

    def _bytes_per_weight(self, part: Part) -> float:
        return self.model.quantization.bytes_per_weight.get(part) or WEIGHT_BYTES[self.format_of(part)]

    def _expert_area(self, moe: MoE) -> int:
        """The weights in one matrix of all of a GPU's experts. The kernels for mxfp4 pad each to whole tiles."""
        experts, width = moe.experts, moe.width // self.expert_gpus
        if self.expert_parallel:
            experts, width = -(-(moe.experts + self.parallel.redundant_experts) // self.expert_gpus), moe.width
        hidden = moe.latent or self.model.hidden
        if self.format_of("experts") == "mxfp4":
            if self.engine == "vllm" or self.gpu.device.has_fp4:
                hidden, width = hidden + -hidden % 256, width + -width % 128
            else:
                width += -width % 64
        return experts * hidden * width

    @cached_property
    def fingerprint(self) -> str:
        """Changes with anything that costs or sizes depend on."""
        return hashlib.sha256(msgspec.json.encode([getattr(self, field.name) for field in fields(self)])).hexdigest()


def deploy(
    *,
    engine: str,
    model: str,
    gpu: str = "h100",
    tp: int = 1,
    dtype: str = "auto",
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    cuda_graphs: bool = True,
    expert_parallel: bool = False,
    engine_version: str | None = None,
    options: ModelOptions | None = None,
    parallel: Parallelism | None = None,
    speculation: Speculation | None = None,
) -> Deployment:
    """Resolve an engine's flags, spelled as the engine spells them."""
    if engine not in _ENGINES:
        raise InputError(f"Unknown engine {engine!r}. {suggest(engine, _ENGINES)}")
    options, problems = options or ModelOptions(), Problems()
    rules = worker_rules(engine, tuple(map(int, re.findall(r"\d{1,9}", engine_version or "")[:3])) or None)
    with problems.collecting():
        shape = load_model(model, options.overrides)
        _check_sharding(shape, tp)
    with problems.collecting():
        profile = load_profile(gpu)
        if engine not in profile.engines:
            raise InputError(f"Profile {gpu} has no engines.{engine}. Run `kvsim calibrate --engine {engine}`.")
    with problems.collecting():
        unquantized = chosen("--dtype", dtype, DTYPES)
    with problems.collecting():
        chosen("--kv-cache-dtype", kv_cache_dtype, KV_DTYPES)
    if quantization is not None:
        with problems.collecting():
            chosen("--quantization", quantization, QUANTIZATIONS)
    problems.raise_any()
    shape = as_loaded(shape, rules, quantization, options)
    draft, assumed_draft = draft_model(speculation, shape) if speculation else (None, None)
    parallel = parallel or Parallelism()
    if shape.moe is None and engine == "vllm":  # its ranks then have nothing in common
        parallel = msgspec.structs.replace(parallel, dp=1)
    _check_parallelism(shape, tp, parallel)
    return Deployment(
        engine=_ENGINES[engine],
        rules=rules,
        model=shape,
        gpu=profile,
        tp=tp,
        dtype=unquantized,
        cache_types=cache_types(
            shape,
            engine=engine,
            rules=rules,
            device=profile.device,
            dtype=unquantized,
            kv_cache_dtype=kv_cache_dtype,
            options=options,
        ),
        cuda_graphs=cuda_graphs,
        expert_parallel=expert_parallel and shape.moe is not None,
        options=options,
        not_modelled=shape.not_modelled,
        parallel=parallel,
        speculation=speculation,
        draft_model=draft,
        assumptions=(assumed_draft,) if assumed_draft else (),
    )


def _check_parallelism(model: Model, tp: int, parallel: Parallelism) -> None:
    problems = Problems()
    if parallel.pp > model.layers:
        problems.add(f"--serve: {model.name} has only {model.layers} layers for {parallel.pp} stages. Use fewer.")
    kv_heads = max((mixer.kv_heads for mixer in model.mixers if isinstance(mixer, Attention)), default=1)
    if parallel.dcp > 1 and (tp % parallel.dcp or parallel.dcp * kv_heads > tp):
        problems.add(
            f"--serve: decode context parallelism of {parallel.dcp} must divide the GPUs that share one KV head, "
            f"and TP {tp} over {kv_heads} gives {max(tp // kv_heads, 1)}. Lower it, or raise TP."
        )
    problems.raise_any()


def _check_sharding(model: Model, tp: int) -> None:
    heads = [mixer.heads for mixer in model.mixers]
    kv_heads = [mixer.kv_heads for mixer in model.mixers if isinstance(mixer, Attention)]
    sizes = [
        n
        for n in (*range(1, GPUS_IN_A_NODE), *range(GPUS_IN_A_NODE, _MAX_TP + 1, GPUS_IN_A_NODE))
        if not any(h % n for h in heads) and not any(h % n and n % h for h in kv_heads)
    ]
    if tp not in sizes:
        raise InputError(
            f"Tensor parallelism {tp} is not possible for {model.name}, because of its numbers of heads. "
            f"Set --tp to one of {', '.join(map(str, sizes))}."
        )
