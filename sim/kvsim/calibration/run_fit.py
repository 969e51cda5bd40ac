"""Fitting a profile's coefficients so that simulated runs match measured ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kvsim.calibration.runs import MeasuredRun
from kvsim.calibration.schedule import RecordedSchedule
from kvsim.calibration.solver import Floats, Unknown, solve, unknowns
from kvsim.hardware.deployment import Deployment
from kvsim.hardware.kernels import MAX_FLOPS
from kvsim.hardware.profile import EngineName, Profile

Field = tuple[str, ...]
"""A coefficient's place in a profile, such as ("device", "bf16_flops")."""

Group = tuple[Profile, Sequence[MeasuredRun]]

PEAKS: list[Field] = [("device", "bf16_flops"), ("device", "memory_bytes_per_s")]
_ALSO_FITTED = ("intake_s", "stream_s", "draft_sequence_s")


class RunFit(NamedTuple):
    profiles: list[Profile]
    log_ratios: dict[str, list[float]]
    """The logarithms of simulated over measured time, by figure."""


def serving_fields(profile: Profile, engine: EngineName) -> list[Field]:
    """Without most of the optional ones, which only runs of several models and releases can tell from the others."""
    serving = profile.engines[engine].serving
    names = [field.name for field in msgspec.structs.fields(serving) if field.required]
    names += [name for name in _ALSO_FITTED if getattr(serving, name)]
    own: list[Field] = [("engines", engine, "serving", name) for name in names]
    return own + overhead_fields(profile, engine)


def overhead_fields(profile: Profile, engine: EngineName) -> list[Field]:
    return [
        ("engines", engine, "serving", "layer_overheads", kind, name)
        for kind, overhead in profile.engines[engine].serving.layer_overheads.items()
        for name in unknowns(overhead)
    ]


def attention_fields(profile: Profile, engine: EngineName) -> list[Field]:
    """On another kind of device, attention reaches other shares of the peaks than matrix products do."""
    kernels = profile.engines[engine].kernels
    return [
        ("engines", engine, "kernels", kind, dtype, share)
        for kind, share in (("prefill_attention", "flops_share"), ("decode_attention", "bandwidth_share"))
        for dtype in getattr(kernels, kind)
    ]


def unknowns_at(profile: Profile, fields: Sequence[Field]) -> dict[str, Unknown]:
    """By the dotted names that `with_values` takes."""
    return {".".join(field): unknowns(reduce(_child, field[:-1], profile))[field[-1]] for field in fields}


def fit_runs(
    groups: Sequence[Group],
    fields: Sequence[Field],
    *,
    prior: float,
    rounds: int,
    progress: Callable[[int, int], None] | None = None,
) -> RunFit:
    """The one set of values for `fields` that best explains every group's runs.

    Each round simulates the runs once and fits to the steps that they took. The best simulated round wins.
    """
    wanted = unknowns_at(groups[0][0], fields)
    values = {name: unknown.start for name, unknown in wanted.items()}
    tried = []
    for done in range(rounds + 1):
        if progress:
            progress(done, rounds + 1)
        profiles = [with_values(profile, values) for profile, _ in groups]
        schedules = [
            [RecordedSchedule(run, profile) for run in runs]
            for profile, (_, runs) in zip(profiles, groups, strict=True)
        ]
        log_ratios: dict[str, list[float]] = {}
        for schedule in chain(*schedules):
            for metric, ratio in _log_ratios(schedule, schedule.simulated_s).items():
                log_ratios.setdefault(metric, []).append(ratio)
        tried.append(RunFit(profiles, log_ratios))
        if done < rounds:
            estimate = partial(_log_ratios_with, profiles, schedules)
            values = solve(wanted, estimate, prior=prior, guess=values, probe_step=0.01, max_evaluations=15)
    return min(tried, key=lambda fit: sum(map(abs, chain(*fit.log_ratios.values()))))


def _log_ratios_with(
    profiles: list[Profile], schedules: list[list[RecordedSchedule]], values: dict[str, float]
) -> Floats:
    trials = [with_values(profile, values) for profile in profiles]
    return np.concatenate(list(map(estimated_log_ratios, trials, schedules)))


def estimated_log_ratios(profile: Profile, schedules: Sequence[RecordedSchedule]) -> Floats:
    """Of each measured figure in turn, if the runs' steps were priced by `profile`."""
    ratios: list[float] = []
    deployments: dict[str, Deployment] = {}  # runs on one deployment share its memoised costs
    for schedule in schedules:
        recorded = schedule.deployment
        if recorded.fingerprint not in deployments:
            deployments[recorded.fingerprint] = replace(recorded, gpu=profile)
        ratios += _log_ratios(schedule, schedule.estimate_s(deployments[recorded.fingerprint])).values()
    return np.array(ratios)


def _log_ratios(schedule: RecordedSchedule, predicted_s: dict[str, float]) -> dict[str, float]:
    return {metric: math.log(value / schedule.measured_s[metric]) for metric, value in predicted_s.items()}


def _child(part: Any, name: str) -> Any:
    return part[name] if isinstance(part, dict) else getattr(part, name)


def with_values(profile: Profile, values: dict[str, float]) -> Profile:
    tree = msgspec.to_builtins(profile)
    for field, value in values.items():
        *parents, name = field.split(".")
        reduce(_child, parents, tree)[name] = value
    device = tree["device"]
    device["fp8_flops"] = min(device["bf16_flops"] / profile.device.bf16_flops * device["fp8_flops"], MAX_FLOPS)
    return msgspec.convert(tree, Profile)
