"""Logged steps beside their price in the cost model, and the profile that brings the two together."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from kvsim.calibration.run_fit import PEAKS, Field, attention_fields, serving_fields, unknowns_at, with_values
from kvsim.calibration.runs import unshared_trace
from kvsim.calibration.solver import Floats, solve
from kvsim.clock import to_s
from kvsim.experiments.config import RunConfig, resolve_config
from kvsim.experiments.step_log import STEP_KINDS, Header, LoggedStep, StepLog, read_step_log
from kvsim.hardware.costs import StepCosts
from kvsim.hardware.profile import Profile
from kvsim_traces.errors import InputError

StepSource = str | os.PathLike[str] | StepLog
STEP_LOG_FILES = "steps*.jsonl.gz"

_STEPS_PER_SIZE = 24
_FRONT_END = ("request_s", "tokenise_token_s", "hash_token_s", "intake_s", "stream_s")  # no step holds these
_SLOW = 1e-5


class KindTime(NamedTuple):
    """All the steps of one kind."""

    steps: int
    simulated_s: float
    measured_s: float


class LoggedEngine(NamedTuple):
    config: RunConfig
    steps: list[LoggedStep]


def times_by_kind(config: RunConfig, steps: Iterable[LoggedStep]) -> dict[str, KindTime]:
    steps = list(steps)
    pairs = defaultdict(list)
    for step, price_s in zip(steps, _prices_s(config, config.deployment.gpu, steps), strict=True):
        pairs[step.kind].append((price_s, step.seconds))
    return {
        kind: KindTime(len(pairs[kind]), *map(sum, zip(*pairs[kind], strict=True)))
        for kind in STEP_KINDS
        if kind in pairs
    }


def _prices_s(config: RunConfig, profile: Profile, steps: Iterable[LoggedStep]) -> list[float]:
    deployment, scheduler = replace(config.deployment, gpu=profile), config.scheduler
    costs = StepCosts(deployment, overlap=scheduler.overlap, prefix_caching=scheduler.prefix_caching)
    return [to_s(costs.step_ps(step.prefills, step.decodes)) for step in steps]


def read_engines(sources: Sequence[StepSource], gpu: str) -> list[LoggedEngine]:
    """A source is a log, its file, or a folder such as a validation's. Logs of one engine are joined."""
    engines: dict[Header, LoggedEngine] = {}
    for name, log in _logs(sources):
        if (header := log.header) not in engines:
            given = {"serve": header.serve, "engine_version": header.engine_version, "kv_tokens": header.kv_tokens}
            try:
                engines[header] = LoggedEngine(resolve_config(unshared_trace(name, []), given | {"gpu": gpu}), [])
            except InputError as error:
                raise InputError(f"{name}: {error}") from error
        if not (steps := [step for step in log.steps() if step.seconds > 0]):
            raise InputError(f"{name} has no finished step. Send the engine some requests, or leave that log out.")
        engines[header].steps.extend(steps)
    return list(engines.values())


def _logs(sources: Sequence[StepSource]) -> Iterator[tuple[str, StepLog]]:
    for source in sources:
        if isinstance(source, StepLog):
            yield "The step log", source
            continue
        files = sorted(Path(source).rglob(STEP_LOG_FILES)) if os.path.isdir(source) else [Path(source)]  # noqa: PTH112
        if not files:
            raise InputError(f"--steps {source} holds no step log. Give a log, or the folder of a launched validation.")
        yield from ((str(file), read_step_log(file)) for file in files)


def fit_steps(
    profile: Profile, engines: Sequence[LoggedEngine], *, unknown_device: bool
) -> tuple[Profile, dict[str, list[float]]]:
    """The fitted profile, and by kind the logarithm of each step's price over its time."""
    samples = [LoggedEngine(engine.config, _spread_sample(engine.steps)) for engine in engines]
    names = [name for name in profile.engines if any(engine.config.engine.name == name for engine in engines)]
    fields = [field for name in names for field in serving_fields(profile, name) if field[-1] not in _FRONT_END]
    fields += [field for name in names for field in attention_fields(profile, name)]
    if unknown_device:
        # On a quick device the host's time hides the device's, so the peaks are first scaled from a very slow one.
        ratio = math.exp(np.median(_log_ratios(with_scaled_peaks(profile, _SLOW), samples)))
        profile = with_scaled_peaks(profile, float(np.clip(_SLOW * ratio, _SLOW / 10, 1)))
        profile = _fit(profile, samples, PEAKS, prior=1e-4)
        fields = [field for field in fields if not field[-1].startswith("sustained")] + PEAKS
    profile = _fit(profile, samples, fields, prior=0.02)
    by_kind: dict[str, list[float]] = {kind: [] for kind in STEP_KINDS}
    every_step = (step for engine in engines for step in engine.steps)
    for step, ratio in zip(every_step, _log_ratios(profile, engines), strict=True):
        by_kind[step.kind].append(ratio)
    source = f"Serving: {sum(map(len, by_kind.values())):,} logged steps"
    profile = msgspec.structs.replace(profile, sources=[*profile.sources, source])
    return profile, {f"steps: {kind}": ratios for kind, ratios in by_kind.items() if ratios}


def with_scaled_peaks(profile: Profile, factor: float) -> Profile:
    return with_values(profile, {".".join(peak): getattr(profile.device, peak[-1]) * factor for peak in PEAKS})


def _fit(profile: Profile, engines: Sequence[LoggedEngine], fields: Sequence[Field], *, prior: float) -> Profile:
    def log_ratios(values: dict[str, float]) -> Floats:
        return _log_ratios(with_values(profile, values), engines)

    found = solve(unknowns_at(profile, fields), log_ratios, prior=prior, probe_step=0.01, max_evaluations=40)
    return with_values(profile, found)


def _log_ratios(profile: Profile, engines: Sequence[LoggedEngine]) -> Floats:
    prices_s = [price_s for config, steps in engines for price_s in _prices_s(config, profile, steps)]
    ratios: Floats = np.array(prices_s) / [step.seconds for engine in engines for step in engine.steps]
    return np.log(ratios)


def _spread_sample(steps: Sequence[LoggedStep]) -> list[LoggedStep]:
    """A few of each kind and size. Or else thousands of like decode steps would outvote the long prefills."""
    by_size = defaultdict(list)
    for step in steps:
        tokens = len(step.decodes) + sum(new for new, _ in step.prefills)
        context = sum(step.decodes) + sum(past for _, past in step.prefills)
        by_size[step.kind, tokens.bit_length(), context.bit_length()].append(step)
    return [step for alike in by_size.values() for step in alike[:: math.ceil(len(alike) / _STEPS_PER_SIZE)]]
