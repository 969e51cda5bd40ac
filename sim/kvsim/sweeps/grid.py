"""From an experiment's axes to its cells, each with its settings and its baseline."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product
from typing import Any, get_args

from kvsim.engines.command import public_serve
from kvsim.engines.flag_names import flag_names
from kvsim.experiments.config import Workload
from kvsim.experiments.policy_choice import object_label
from kvsim.experiments.settings import COMMAND_SETTINGS, Settings, make_settings
from kvsim.hardware.profile import EngineName
from kvsim.policies._objects import is_policy_object
from kvsim.sweeps.parameters import POLICY_SETTINGS, SETTINGS_WITH_PARAMETERS, PolicyParameters, with_parameter
from kvsim_traces.errors import InputError, suggest
from kvsim_traces.trace import Trace

MOST_RUNS = 100_000
DEFAULT = "default"
"""The value of an axis that leaves its setting out. TOML and flags have no None."""
_SETTINGS = ("workload", *Settings.__struct_fields__)
_LEAST_LIKENESS = 0.85  # among hundreds of flags, anything is a little like one


@dataclass(frozen=True)
class Cell:
    """One combination of the axes' values. It is run once per seed."""

    values: dict[str, Any]
    """By axis, as JSON values. None where the setting is left out, or the cell's policy has no such parameter."""
    workload: Workload
    settings: dict[str, Any]
    baseline: int
    """The position of the cell that it is compared with."""


def make_cells(
    fixed: Mapping[str, Any], axes: Mapping[str, Sequence[Any]], baseline: Mapping[str, Any], seeds: int
) -> list[Cell]:
    if (runs := math.prod(map(len, axes.values())) * seeds) > MOST_RUNS:
        sizes = " x ".join([*(f"{len(values):,} {name}" for name, values in axes.items()), f"{seeds:,} seeds"])
        raise InputError(f"The grid has {runs:,} runs ({sizes}), and the limit is {MOST_RUNS:,}. Split or thin it.")
    constants = {name: checked(name, value) for name, value in fixed.items()}
    choices = {name: _checked_axis(name, values) for name, values in axes.items()}
    pinned = _pinned(choices, baseline)

    combinations = [constants | dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    parameters = PolicyParameters(combinations)

    # A policy that lacks a parameter gives the same cell for each of its values: `stock` runs once, not once per `tau`.
    distinct = {_identity(applied): (given, applied) for given in combinations for applied in [parameters.fit(given)]}
    positions = {identity: position for position, identity in enumerate(distinct)}
    cells = []
    for given, applied in distinct.values():
        settings = _settings(applied)
        values = {name: stored(name, applied[name]) for name in choices}
        reference = positions[_identity(parameters.fit(given | pinned))]
        cells.append(Cell(values, settings.pop("workload"), settings, reference))
    return cells


def stored(name: str, value: Any) -> Any:
    """A setting as JSON holds it, with no secret in it."""
    if is_policy_object(value):
        return object_label(value)
    if isinstance(value, Trace):
        return value.name
    return public_serve(value) if name in COMMAND_SETTINGS and value is not None else value


def label(values: Mapping[str, Any]) -> str:
    words = [str(v) if name == "policy" else f"{name}={v}" for name, v in values.items() if v is not None]
    return " ".join(words) or DEFAULT


def checked(name: str, value: Any) -> Any:
    setting, dot, parameter = name.partition(".")
    if setting not in _SETTINGS:
        raise InputError(f"There is no setting {setting!r}. {_fix_for(setting)}")
    if dot and (setting not in SETTINGS_WITH_PARAMETERS or not parameter):
        raise InputError(
            f"{name}: only these have parameters, named after a dot: {', '.join(SETTINGS_WITH_PARAMETERS)}."
        )
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif getattr(value, "ndim", None) == 0:  # a NumPy scalar
        value = value.item()
    if name == "workload":
        if not isinstance(value, str | Trace) or value == "-":
            raise InputError(f"The workload cannot be {value!r}. Give a file or a preset, which can be read again.")
        return value
    if value is None or value == DEFAULT:
        return None
    return value if dot or is_policy_object(value) else getattr(make_settings({name: value}), name)


def _fix_for(setting: str) -> str:
    """It may be an engine's flag, with hyphens or with the underscores that the command line makes of them."""
    flags = {flag.replace("-", "_"): f"serve.{flag}" for engine in get_args(EngineName) for flag in flag_names(engine)}
    names = flags | {name: name for name in _SETTINGS}
    nearest = get_close_matches(setting.replace("-", "_"), names, 1, _LEAST_LIKENESS)
    return f"Did you mean {names[nearest[0]]!r}?" if nearest else suggest(setting, _SETTINGS)


def _checked_axis(name: str, values: Iterable[Any]) -> list[Any]:
    distinct = {}
    for value in (checked(name, value) for value in values):
        if (key := _identity({name: value})) in distinct:
            raise InputError(f"The axis {name} has the value {stored(name, value)!r} twice. Give each value once.")
        distinct[key] = value
    labels = [stored(name, value) for value in distinct.values() if is_policy_object(value)]
    if len(set(labels)) < len(labels):
        raise InputError(f"The axis {name} has two policies that read alike. Keep each setting as an attribute.")
    if not distinct:
        raise InputError(f"The axis {name} has no values. Give at least one.")
    return list(distinct.values())


def _pinned(axes: Mapping[str, list[Any]], baseline: Mapping[str, Any]) -> dict[str, Any]:
    """The axis values that turn a cell into its baseline. By default only policies change, so conditions are equal."""
    pinned = {}
    for name, given in baseline.items():
        if name not in axes:
            fix = suggest(name, axes) if axes else "Nothing is varied."
            raise InputError(f"The baseline names {name!r}, which is not an axis. {fix}")
        if (value := checked(name, given)) not in axes[name]:
            spelled = ", ".join(str(stored(name, value)) for value in axes[name])
            raise InputError(f"The baseline's {name} cannot be {given!r}. Choose one of the axis's values: {spelled}.")
        pinned[name] = value
    if any(name.partition(".")[0] not in POLICY_SETTINGS for name in pinned):
        return pinned
    policies = [name for name in axes if name.partition(".")[0] in POLICY_SETTINGS]
    return {name: axes[name][0] for name in policies or axes} | pinned


def _settings(applied: Mapping[str, Any]) -> dict[str, Any]:
    settings = {name: value for name, value in applied.items() if value is not None and "." not in name}
    for name, value in applied.items():
        if value is not None and "." in name:
            settings |= with_parameter(settings, name, value)
    return settings


def _identity(values: Mapping[str, Any]) -> str:
    return repr([id(v) if isinstance(v, Trace) or is_policy_object(v) else v for v in values.values()])
