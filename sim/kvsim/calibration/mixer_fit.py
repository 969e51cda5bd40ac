"""Fitting the kernels of MLA, sparse attention and recurrences to their tables."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
from msgspec.structs import replace

from kvsim.calibration.table_fit import Columns, TableFit, checked_choice, columns, with_formats
from kvsim.hardware.formats import WeightFormat
from kvsim.hardware.kernel_choice import nearest_format
from kvsim.hardware.kv_cache_spec import CacheTypes
from kvsim.hardware.mixer_kernels import (
    ModuleDecode,
    ModuleKind,
    ModulePrefill,
    ModuleShape,
    StateDecode,
    StateKind,
    StatePrefill,
    module_shape,
)
from kvsim.hardware.mixers import Attention, CompressedAttention, Indexer, LatentAttention
from kvsim.hardware.pairs import attended_pairs


class _Timed(NamedTuple):
    """The layer that a table's `shape` names, before sharding."""

    hidden: int
    mixer: Attention | LatentAttention | CompressedAttention


_DSV3 = LatentAttention(
    layers=1, heads=128, q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128
)
_GLM5 = replace(_DSV3, heads=64, q_lora_rank=2048, qk_nope_head_dim=192, v_head_dim=256)
_FLASH = CompressedAttention(
    layers=1,
    heads=64,
    head_dim=512,
    qk_rope_head_dim=64,
    q_lora_rank=1024,
    o_groups=8,
    o_lora_rank=1024,
    sliding_window=128,
)
_PRO = replace(_FLASH, heads=128, q_lora_rank=1536, o_groups=16)
_M3 = Attention(layers=1, heads=64, kv_heads=4, head_dim=128, indexer=Indexer(heads=4, head_dim=128, top_k=2048))
_SHAPES: dict[ModuleKind, dict[str, _Timed]] = {
    "mla": {"dsv3": _Timed(7168, _DSV3)},
    "dsa": {
        "dsv3.2": _Timed(7168, replace(_DSV3, indexer=Indexer(heads=64, head_dim=128, top_k=2048))),
        "glm5": _Timed(6144, replace(_GLM5, indexer=Indexer(heads=32, head_dim=128, top_k=2048))),
    },
    "dsv4": {
        "flash": _Timed(4096, replace(_FLASH, indexer=Indexer(heads=64, head_dim=128, top_k=512))),
        "pro": _Timed(7168, replace(_PRO, indexer=Indexer(heads=64, head_dim=128, top_k=1024))),
    },
    "msa": {"m3": _Timed(6144, _M3)},
}
_STATE_NUMBERS = 128 * 128  # of one head, in both tables
_STATE_BYTES = 4 * _STATE_NUMBERS


def _read_modules(fit: TableFit, kind: ModuleKind, name: str, lengths: list[str]) -> pd.DataFrame:
    optional = {
        "shape": next(iter(_SHAPES[kind])),
        "weight_dtype": "fp8_block" if kind == "dsv4" else "bf16",
        "kv_dtype": "fp8" if kind == "dsv4" else "bf16",
        "indexer": 1,
        "compress_ratio": 0,
    }
    cached = {} if "context_tokens" in lengths else {"cached_tokens": 0}
    table = fit.read(name, positive=("heads", "batch", *lengths), optional=optional | cached)
    checked_choice(table, "shape", _SHAPES[kind])
    checked_choice(table, "compress_ratio", (0, 4, 128))
    return with_formats(with_formats(table, "weight_dtype"), "kv_dtype")


def _with_layers(
    fit: TableFit, kind: ModuleKind, table: pd.DataFrame, tokens: str, count: Callable[[pd.DataFrame, int], Any]
) -> pd.DataFrame:
    """Adds each row's `ModuleShape`, the time of its projections, and its `count` of entries and of indexer's keys."""
    parts = []
    for _, rows in table.groupby(["shape", "heads", "indexer", "compress_ratio", "weight_dtype", "kv_dtype"]):
        row = rows.iloc[0]
        hidden, mixer = _SHAPES[kind][row["shape"]]
        mixer = replace(mixer.shard(max(int(mixer.heads // row.heads), 1)), heads=math.ceil(row.heads))
        if isinstance(mixer, CompressedAttention):
            ratio = int(row.compress_ratio)
            mixer = replace(mixer, compress_ratio=ratio, indexer=mixer.indexer if ratio == 4 else None)
        elif mixer.indexer:
            mixer = replace(mixer, indexer=replace(mixer.indexer, reused=not row.indexer))
        packed = kind in ("dsa", "dsv4") and row.kv_dtype == "fp8" and (kind == "dsv4" or not fit.device.has_fp4)
        shape = module_shape(mixer, CacheTypes(row.kv_dtype, packed, "bf16", "fp32"))
        projections_s, counts = 0.0, columns(rows)[tokens]
        for matrix in mixer.matrices(hidden):
            weights: WeightFormat = "bf16" if matrix.part == "gate" else row.weight_dtype
            matmul = fit.kernels.matmul[nearest_format(fit.kernels.matmul, weights, fit.device)]
            projections_s += matmul.time_s(fit.device, weights, counts, matrix.outputs, matrix.inputs)
        entries = sum(count(rows, limit) / stride for limit, stride in shape.reaches)
        index_keys = count(rows, 0) / shape.index_stride if shape.index_stride else 0
        numbers = dict(zip(shape._fields[2:], shape[2:], strict=True))
        parts.append(rows.assign(**numbers, projections_s=projections_s, entries=entries, index_keys=index_keys))
    return pd.concat(parts)


def _shape(kind: ModuleKind, rows: Columns) -> ModuleShape:
    return ModuleShape(kind, (), *(rows[name] for name in ModuleShape._fields[2:]))


def _module_decode(fit: TableFit, *, kind: ModuleKind, name: str) -> None:
    def keys(rows: pd.DataFrame, limit: int) -> Any:
        return rows.context_tokens.clip(upper=limit or None)

    def predict(kernel: ModuleDecode, dtype: WeightFormat, rows: Columns) -> Any:
        device, shape = fit.device, _shape(kind, rows)
        sequence_s = kernel.query_s(device, shape) + rows["entries"] * kernel.entry_s(device, dtype, shape)
        index_s = rows["index_keys"] * (rows["batch"] * kernel.index_key_s(device, shape) + kernel.longest_key_s)
        return rows["projections_s"] + kernel.fixed_s(shape) + rows["batch"] * sequence_s + index_s

    table = _with_layers(fit, kind, _read_modules(fit, kind, name, ["context_tokens"]), "batch", keys)
    if "module" not in name:
        table["projections_s"] = 0.0
    start = ModuleDecode(1e-5, 0.8, 0.5, 2, 2e-8)
    if kind != "mla":
        start = replace(start, index_launch_s=2e-5, index_bandwidth_share=0.6, top_k_s=1e-7)
    fitted = {**fit.kernels.module_decode.get(kind, {}), **fit.fit_formats(name, table, "kv_dtype", start, predict)}
    fit.kernels = replace(fit.kernels, module_decode={**fit.kernels.module_decode, kind: fitted})


def _module_prefill(fit: TableFit, *, kind: ModuleKind, name: str) -> None:
    new = "prompt_tokens" if kind == "mla" else "new_tokens"

    def pairs(rows: pd.DataFrame, limit: int) -> Any:
        lengths = rows[new].map(int), rows.cached_tokens.map(int)
        return pd.Series(map(partial(attended_pairs, window=int(limit)), *lengths), rows.index)

    def predict(kernel: ModulePrefill, _: WeightFormat, rows: Columns) -> Any:
        device, shape = fit.device, _shape(kind, rows)
        sequence_s = rows[new] * kernel.query_s(device, shape) + rows["entries"] * kernel.pair_s(device, shape)
        sequence_s += rows["index_keys"] * kernel.index_pair_s(device, shape)
        return rows["projections_s"] + rows["batch"] * sequence_s

    table = _read_modules(fit, kind, name, [new])
    table["tokens"] = table.batch * table[new]
    # Some tables were timed without CUDA graphs, so launching from Python hides the GPU's time in their small calls.
    clear = table.latency_us > 3 * table.latency_us[table.tokens == table.tokens.min()].median()
    clear &= table[new] >= 512
    table = _with_layers(fit, kind, table[clear] if clear.any() else table, "tokens", pairs)
    start = ModulePrefill(0.5, 0, 2, 3e-8)
    if kind != "mla":
        start = replace(start, tile_heads=32, index_flops_share=0.5, index_token_s=3e-8, score_passes=1)
    fitted = {**fit.kernels.module_prefill.get(kind, {}), **fit.fit_formats(name, table, "kv_dtype", start, predict)}
    fit.kernels = replace(fit.kernels, module_prefill={**fit.kernels.module_prefill, kind: fitted})


def _recurrence(fit: TableFit, *, kind: StateKind, heads: str, op: str) -> None:
    table = fit.read(kind, text=("phase", op), positive=(heads, "batch", "new_tokens"))
    checked_choice(table, "phase", ("prefill", "decode", "verify"))
    table = table[~table[op].str.contains("conv")]  # a convolution is priced with the elementwise operations

    def decode_s(kernel: StateDecode, rows: Columns) -> Any:
        return kernel.launch_s + rows["batch"] * kernel.sequence_s(fit.device, rows[heads] * _STATE_BYTES)

    def prefill_s(kernel: StatePrefill, rows: Columns) -> Any:
        sequence_s = kernel.sequence_s(fit.device, rows[heads] * _STATE_BYTES)
        sequence_s += rows["new_tokens"] * kernel.token_s(fit.device, rows[heads] * _STATE_NUMBERS)
        return kernel.launch_s + rows["new_tokens"] * kernel.serial_token_s + rows["batch"] * sequence_s

    if not (rows := table[table.phase == "decode"]).empty:
        decode = fit.fit(f"{kind} decode", rows, StateDecode(4e-6, 0.8), decode_s)
        fit.kernels = replace(fit.kernels, state_decode={**fit.kernels.state_decode, kind: decode})
    if not (rows := table[table.phase == "prefill"]).empty:
        prefill = fit.fit(f"{kind} prefill", rows, StatePrefill(2e-5, 0.5, 0.05, 3e-8), prefill_s)
        fit.kernels = replace(fit.kernels, state_prefill={**fit.kernels.state_prefill, kind: prefill})


MIXER_TABLES: dict[str, Callable[[TableFit], None]] = {
    "mla_decode": partial(_module_decode, kind="mla", name="mla_decode"),
    **{
        (name := f"{kind}_module_{phase}"): partial(fitter, kind=kind, name=name)
        for kind in _SHAPES
        for phase, fitter in (("prefill", _module_prefill), ("decode", _module_decode))
    },
    "gdn": partial(_recurrence, kind="gdn", heads="v_heads", op="op"),
    "kda": partial(_recurrence, kind="kda", heads="heads", op="kernel"),
}
"""In order: a whole module's timings replace those of its kernel alone."""
