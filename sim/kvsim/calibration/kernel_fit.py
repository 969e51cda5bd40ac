"""Fitting each kernel's formula to its table of timings."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from kvsim.calibration.mixer_fit import MIXER_TABLES
from kvsim.calibration.table_fit import Columns, Kernel, TableFit, by_format, columns, with_formats
from kvsim.calibration.tables import read_table
from kvsim.hardware.formats import WeightFormat
from kvsim.hardware.kernel_choice import USUAL_HEAD_DIM
from kvsim.hardware.kernels import (
    AllReduce,
    DecodeAttention,
    Device,
    Elementwise,
    Experts,
    ExpertShape,
    Matmul,
    PrefillAttention,
)
from kvsim.hardware.pairs import attended_pairs
from kvsim.hardware.profile import Kernels
from kvsim_traces.errors import InputError

_ATTENTION = ("head_dim", "heads", "kv_heads", "batch")
_VIDUR_OPS = ("input_layernorm_us", "attn_rope_us", "post_attention_layernorm_us", "mlp_act_us")


def fit_kernels(folder: Path, device: Device, kernels: Kernels, *, plain_experts: bool = False) -> TableFit:
    """Refits the kernels that have a table in `folder`. The others keep their shares of the device's peaks.

    `plain_experts` takes all experts to be equally popular, and pools the kernels that a format was timed with.
    """
    fit = TableFit(folder, device, kernels)
    fitters: dict[str, Callable[[TableFit], None]] = {
        "gemm": _matmul,
        "moe": partial(_experts, plain=plain_experts),
        "attention_prefill": _prefill_attention,
        "attention_decode": _decode_attention,
        "all_reduce": _all_reduce,
        "elementwise": _elementwise,
        "mixed": _check_mixed,
        **MIXER_TABLES,
    }
    if not any(map(fit.paths, fitters)):
        raise InputError(f"--tables {folder} holds none of {', '.join(f'{name}.csv' for name in fitters)}.")
    for name, fitter in fitters.items():
        if fit.paths(name):
            fitter(fit)
    return fit


def fit_vidur_layer_ops(fit: TableFit, path: Path, timed_on: Device) -> None:
    """Vidur times each elementwise operation apart, and gives shapes before sharding."""
    ops = read_table(path, positive=("hidden", "intermediate", "heads", "kv_heads", "tp", "tokens", *_VIDUR_OPS))
    table = ops.assign(
        rotated=(ops.heads + ops.kv_heads) * ops.hidden / ops.heads / ops.tp,
        intermediate=ops.intermediate / ops.tp,
        latency_us=ops[list(_VIDUR_OPS)].sum(axis=1),
    )
    _fit_elementwise(fit, table, timed_on)


def _matmul(fit: TableFit) -> None:
    table = fit.read("gemm", text=["dtype"], positive=("n", "k", "m"))
    table = with_formats(table[table.dtype != "int8_weights"], "dtype")  # kvsim's int8 has 8-bit activations too
    impossible = 2 * table.m * table.n * table.k / table.dtype.map(fit.device.flops) > 1.05 * table.latency_us / 1e6
    if impossible.any():
        raise InputError(
            f"{impossible.idxmax()}: latency_us is beyond the device's peak FLOP/s. Give times in "
            f"microseconds, and the peaks of another device in {fit.folder / 'device.json'}."
        )
    if table.empty:
        raise InputError(f"{fit.paths('gemm')[0]} has only int8_weights, which is not modelled. Remove the file.")
    # A generic grid's corners are far from any layer, and must not steer the fit.
    like_a_layer = (table.n * table.k).between(4e6, 6e8)
    table = table[like_a_layer] if like_a_layer.mean() > 0.75 else table

    def predict(kernel: Matmul, dtype: WeightFormat, rows: Columns) -> float:
        return kernel.time_s(fit.device, dtype, rows["m"], rows["n"], rows["k"])

    fit.store("gemm", "matmul", fit.fit_formats("gemm", table, "dtype", Matmul(5e-6, 0.8, 0.7, 2, 1), predict))
    fit.kernels = replace(fit.kernels, max_step_tokens=int(table.m.max()))


def _experts(fit: TableFit, *, plain: bool) -> None:
    optional = {"routing": "", "kernel": ""}
    table = fit.read("moe", text=["dtype"], positive=(*ExpertShape._fields, "tokens"), optional=optional)
    if (excess := table.top_k > table.experts).any():
        raise InputError(f"{excess.idxmax()}: top_k exceeds experts.")
    if (table.dtype == "mxfp4_mxfp8").any():  # where a GPU can give mxfp4 8-bit activations, it is served so
        table = table[table.dtype != "mxfp4"].replace({"dtype": {"mxfp4_mxfp8": "mxfp4"}})
    if not plain:  # an engine falls back on another kernel for a few shapes
        table = table[table.kernel == table.groupby("dtype").kernel.transform(lambda names: names.mode()[0])]
    # Of the synthetic routings, the mild power law is the one that NVIDIA's own estimates use.
    mild = table.routing.str.endswith("1.01") & (table.tp * table.ep <= 8)

    def predict(kernel: Experts, dtype: WeightFormat, rows: Columns) -> float:
        shape = ExpertShape(*(rows[name] for name in ExpertShape._fields))
        return kernel.time_s(fit.device, dtype, shape, rows["tokens"])

    start = Experts(3e-5, 0.8, 0.4, 1.5, 3, 0.95, 0.1, skew=0 if plain else 0.5)
    fit.store("moe", "experts", fit.fit_formats("moe", table[mild] if mild.any() else table, "dtype", start, predict))


def _prefill_attention(fit: TableFit) -> None:
    name, optional = "attention_prefill", {"window": 0, "cached_tokens": 0}
    table = _with_pairs(fit.read(name, text=["kv_dtype"], positive=(*_ATTENTION, "prompt_tokens"), optional=optional))
    start = PrefillAttention(1e-5, 0.5, 100, 3e-8)
    _fit_head_dims(fit, name, "prefill_attention", table, start, partial(_prefill_attention_s, fit.device))
    longest = int((table.prompt_tokens + table.cached_tokens).max())
    fit.kernels = replace(fit.kernels, max_prefill_context_tokens=longest)


def _prefill_attention_s(device: Device, kernel: PrefillAttention, dtype: WeightFormat, rows: Columns) -> Any:
    pair_s = kernel.pair_s(device, dtype, rows["heads"], rows["head_dim"])
    pairs = rows["pairs"] + rows["prompt_tokens"] * kernel.padding_keys
    return kernel.launch_s + rows["batch"] * (pairs * pair_s + rows["kv_heads"] * kernel.sequence_s)


def _decode_attention(fit: TableFit) -> None:
    name = "attention_decode"
    table = fit.read(name, text=["kv_dtype"], positive=(*_ATTENTION, "context_tokens"), optional={"window": 0})
    fit.kernels = replace(fit.kernels, max_decode_context_tokens=int(table.context_tokens.max()))
    table["context_tokens"] = table.context_tokens.clip(upper=table.window.where(table.window > 0))
    start = DecodeAttention(1e-5, 0.8, 2e-8)
    _fit_head_dims(fit, name, "decode_attention", table, start, partial(_decode_attention_s, fit.device))


def _decode_attention_s(device: Device, kernel: DecodeAttention, dtype: WeightFormat, rows: Columns) -> Any:
    key_s = kernel.key_s(device, dtype, rows["kv_heads"], rows["head_dim"])
    return kernel.launch_s + rows["batch"] * (rows["context_tokens"] * key_s + rows["kv_heads"] * kernel.sequence_s)


def _fit_head_dims(
    fit: TableFit,
    name: str,
    field: str,
    table: pd.DataFrame,
    start: Kernel,
    predict: Callable[[Kernel, WeightFormat, Columns], Any],
) -> None:
    """Heads up to the usual size share one fit, which prices any size that was not timed. Others get their own too."""
    usual = table[table.head_dim <= USUAL_HEAD_DIM]
    fit.store(name, field, fit.fit_formats(name, table if usual.empty else usual, "kv_dtype", start, predict))
    sizes = sorted(set(map(int, table.head_dim)))
    own = {
        size: fit.fit_formats(f"{name} {size}", table[table.head_dim.astype(int) == size], "kv_dtype", start, predict)
        for size in sizes
        if size > USUAL_HEAD_DIM or 0 < size < USUAL_HEAD_DIM <= sizes[-1]
    }
    fit.store(name, f"{field}_by_head_dim", own)


def _all_reduce(fit: TableFit) -> None:
    table = fit.read("all_reduce", positive=("tp", "elements"), optional={"mode": "graph"})
    # Eager rows add the launch from Python, which a step pays once per layer, beside the GPU's work.
    table = table[(table["mode"] == "graph") & (table.tp >= 2)]
    if table.empty:
        path = fit.paths("all_reduce")[0]
        raise InputError(f"{path} has no row with mode graph and tp of at least 2. Add some, or remove the file.")

    def predict(kernel: AllReduce, rows: Columns) -> float:
        return kernel.time_s(fit.device, rows["elements"])

    start = AllReduce(4e-6, 0.5, 1e-5, 5e5)
    fitted = {
        tp: fit.fit(f"all_reduce tp {tp}", table[table.tp.astype(int) == tp], start, predict)
        for tp in sorted(set(map(int, table.tp)))
    }
    fit.store("all_reduce", "all_reduce", fitted)


def _elementwise(fit: TableFit) -> None:
    _fit_elementwise(fit, fit.read("elementwise", positive=("hidden", "rotated", "intermediate", "tokens")), fit.device)


def _fit_elementwise(fit: TableFit, table: pd.DataFrame, device: Device) -> None:
    def predict(kernel: Elementwise, rows: Columns) -> float:
        return kernel.time_s(device, rows["tokens"], rows["hidden"], rows["rotated"], rows["intermediate"])

    fit.kernels = replace(fit.kernels, elementwise=fit.fit("elementwise", table, Elementwise(1e-5, 0.7), predict))


def _check_mixed(fit: TableFit) -> None:
    """Whole layers of one prefill and `batch` decodes. They only test that the fitted parts add up."""
    shape = ("hidden", "intermediate", "prompt_tokens", "context_tokens")
    table = fit.read("mixed", text=["dtype"], positive=(*_ATTENTION, *shape), optional={"cached_tokens": 0})
    kernels, device = fit.kernels, fit.device
    for dtype, group in by_format(_with_pairs(table.assign(window=0)), "dtype").items():
        if not all(dtype in part for part in (kernels.matmul, kernels.prefill_attention, kernels.decode_attention)):
            raise InputError(
                f"{fit.paths('mixed')[0]} has dtype {dtype}, which the other tables lack. Remove those lines."
            )
        rows = columns(group)
        tokens, hidden, width = rows["prompt_tokens"] + rows["batch"], rows["hidden"], rows["intermediate"]
        queries, keys = rows["heads"] * rows["head_dim"], rows["kv_heads"] * rows["head_dim"]
        layer_s = kernels.elementwise.time_s(device, tokens, hidden, queries + keys, width)
        for n, k in ((queries + 2 * keys, hidden), (hidden, queries), (2 * width, hidden), (hidden, width)):
            layer_s += kernels.matmul[dtype].time_s(device, dtype, tokens, n, k)
        layer_s += _prefill_attention_s(device, kernels.prefill_attention[dtype], dtype, rows | {"batch": 1})
        layer_s += _decode_attention_s(device, kernels.decode_attention[dtype], dtype, rows)
        fit.log_ratios[f"mixed {dtype} (not fitted)"] = np.log(layer_s * 1e6 / rows["latency_us"])


def _with_pairs(table: pd.DataFrame) -> pd.DataFrame:
    lengths = (table[name].map(int) for name in ("prompt_tokens", "cached_tokens", "window"))
    return table.assign(pairs=list(map(attended_pairs, *lengths)))
