"""The deployments that a search for the cheapest one tries, before their number of replicas is known."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from kvsim.engines.flag_names import flag_names
from kvsim.experiments.config import RunConfig, Workload, resolve_config
from kvsim.experiments.settings import Settings
from kvsim.sweeps.grid import label, make_cells, stored
from kvsim_traces.errors import InputError
from kvsim_traces.options import ReadOptions, read_option

TENSOR_PARALLEL = (1, 2, 4, 8)
_HOST_GIB_PER_GPU = 128
_FP8 = {"vllm": "fp8", "sglang": "fp8_e4m3"}
_OWN_AXES: dict[str, Any] = {"dp_attention": bool, "offload_gib_per_gpu": int}
"""Each stands for several of the engine's flags."""
_OF_THE_QUESTION = (
    *ReadOptions.__struct_fields__,
    *("time_scale", "concurrency", "session_concurrency", "timeout_s", "warmup", "workload"),
    *("ttft_s", "tpot_s", "tenant_targets"),
)
_MOST_CANDIDATES = 2000


class Candidate(NamedTuple):
    label: str
    settings: dict[str, Any]
    config: RunConfig
    """With one replica, unless the settings give their number."""


class Candidates(NamedTuple):
    found: list[Candidate]
    """Those that change least come first."""
    notes: list[str]


def make_candidates(
    workload: Workload, fixed: Mapping[str, Any], given: Mapping[str, Sequence[Any]], *, defaults: bool
) -> Candidates:
    """With `defaults`, the usual choices that the user has not settled are varied too."""
    first = first_config(workload, fixed, given)
    axes, notes = {_axis_name(name, first): values for name, values in given.items()}, []
    if twice := axes.keys() & fixed.keys():
        raise InputError(f"{min(twice)} is given in two ways. Keep one.")
    asked = set(axes)
    if "tp" not in axes and (note := pinned_tp_note(first, fixed)):
        notes.append(note)
    elif "tp" not in axes:
        axes = {"tp": TENSOR_PARALLEL, **axes}
    if defaults:
        axes |= {name: values for name, values in _usual_axes(first) if name not in axes}
    own = {
        name: [read_option(name, v, kind) for v in axes.pop(name)] for name, kind in _OWN_AXES.items() if name in axes
    }
    cells = make_cells({**fixed, "workload": workload}, axes, {}, 1)
    if (count := len(cells) * len(list(product(*own.values())))) > _MOST_CANDIDATES:
        raise InputError(f"That makes {count:,} candidates, and the limit is {_MOST_CANDIDATES:,}. Vary less.")
    found, errors = [], {}
    for cell, choices in product(cells, product(*own.values())):
        values = cell.values | dict(zip(own, choices, strict=True))
        try:
            settings = _with_own_axes(workload, cell.settings, values)
            config = resolve_config(workload, settings)
        except InputError as error:
            errors[label({name: values[name] for name in asked})] = str(error)
            continue
        if not (defaults and _cannot_be_served(config)):
            found.append((values, Candidate(_label(values, asked), settings, config)))
    if not found:
        raise InputError(f"No candidate can run. {next(iter(errors.values()))}")
    ran = {label({name: values[name] for name in asked}) for values, _ in found}
    notes += [f"{name} cannot run: {error}" for name, error in errors.items() if name not in ran]
    firsts = {name: stored(name, values[0]) for name, values in (axes | own).items() if name not in ("tp", "gpu")}
    found.sort(key=lambda pair: sum(pair[0][name] not in (value, None) for name, value in firsts.items()))
    return Candidates([candidate for _, candidate in found], notes)


def first_config(workload: Workload, fixed: Mapping[str, Any], axes: Mapping[str, Sequence[Any]]) -> RunConfig:
    """With each axis's first value, at the TP that was given, or else at the least at which the model fits."""
    firsts = {name: values[0] for name, values in axes.items() if name in Settings.__struct_fields__ and values}
    settings = {**firsts, **fixed}
    try:
        return resolve_config(workload, settings)
    except InputError:
        for tp in () if "tp" in settings else TENSOR_PARALLEL:
            with suppress(InputError):
                return resolve_config(workload, {**settings, "tp": tp})
        raise


def pinned_tp_note(config: RunConfig, given: Mapping[str, Any]) -> str | None:
    """None if the TP is searched."""
    reason = _why_pinned(config, given)
    return reason and f"The TP stays {config.deployment.tp}, since {reason}. To search it, add --vary tp=1,2,4,8."


def _why_pinned(config: RunConfig, given: Mapping[str, Any]) -> str | None:
    if "tp" in given:
        return "--tp gives it"
    if config.given_command and config.engine.tp_flag in config.given_command.flags:
        return "the launch command gives it"
    if config.settings.kv_tokens:
        return "the KV pool is given, and another TP would have another"
    return "the launch command has several ranks" if config.engine.gpus > config.deployment.tp else None


def _axis_name(name: str, config: RunConfig) -> str:
    """An engine's flag may be named without `serve.`."""
    if name.partition(".")[0] in _OF_THE_QUESTION:
        raise InputError(f"{name} is of the traffic or the targets, which all candidates share. Give one value.")
    flag = {"kv_dtype": "kv-cache-dtype"}.get(name, name.replace("_", "-"))
    is_flag = name not in (*Settings.__struct_fields__, *_OWN_AXES) and flag in flag_names(config.engine.name)
    return f"serve.{flag}" if is_flag else name


def _usual_axes(config: RunConfig) -> Iterator[tuple[str, Sequence[Any]]]:
    is_plain, given = not config.features, config.given
    if "router" not in given and config.engine.ranks == 1:
        yield "router", (None, "cache-aware")
    if not given & {"policy", "admission", "eviction"}:
        yield "policy", (None, "smith")
    if "kv-cache-dtype" not in config.command.flags and not config.settings.kv_tokens:
        yield "serve.kv-cache-dtype", (None, _FP8[config.engine.name])
    if is_plain and config.tiering is None and "host_tier" not in given:
        yield "offload_gib_per_gpu", (0, _HOST_GIB_PER_GPU)
    if is_plain and config.deployment.model.moe and not config.settings.kv_tokens:
        yield "dp_attention", (False, True)


def _with_own_axes(workload: Workload, settings: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    spreads, gib = values.get("dp_attention"), values.get("offload_gib_per_gpu")
    if not spreads and not gib:
        return settings
    config = resolve_config(workload, settings, kv_bytes=2**40)
    command, gpus, is_vllm = config.command, config.engine.gpus, config.engine.name == "vllm"
    flags: dict[str, object] = {}
    if spreads and gpus == 1:
        raise InputError("DP attention needs a replica of several GPUs.")
    if spreads and is_vllm:
        flags |= {"tensor-parallel-size": 1, "data-parallel-size": gpus, "enable-expert-parallel": None}
    elif spreads:
        flags |= {"tp-size": gpus, "dp-size": gpus, "ep-size": gpus, "enable-dp-attention": None}
    if gib and is_vllm:
        flags["kv-offloading-size"] = gib * (1 if spreads else config.deployment.rank_gpus)
    elif gib:
        flags |= {"enable-hierarchical-cache": None, "hicache-size": round(gib * 2**30 / 1e9)}
    for name, value in flags.items():
        command = command.with_flag(name, *([] if value is None else [value]))
    pool = {"kv_tokens": config.settings.kv_tokens} if config.settings.kv_tokens else {}
    return {name: v for name, v in settings.items() if name != "tp"} | pool | {"serve": command.public_text()}


def _cannot_be_served(config: RunConfig) -> bool:
    """kvsim's plug-in refuses to start in SGLang beside these."""
    others = config.tiering or config.deployment.speculation or config.prefill or config.deployment.parallel.pp > 1
    is_a_default = not config.given & {"admission", "eviction"} and config.settings.policy == "smith"
    return bool(config.engine.name == "sglang" and is_a_default and others)


def _label(values: Mapping[str, Any], asked: set[str]) -> str:
    return label({name.removeprefix("serve."): value for name, value in values.items() if value or name in asked})
