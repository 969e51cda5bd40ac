"""The serving costs of every shipped GPU and engine, fitted together.

A coefficient is a first guess times factors: one that all share, one for the engine, one for the machine and one for
that pair. The narrower a factor, the harder it is pulled towards 1. So a pair with few runs borrows from the others.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.special import expit, logit

from kvsim.calibration.solver import Floats
from kvsim.hardware.profile import EngineName, LayerOverhead, OverheadKind, Profile, ServingCosts


class Guess(NamedTuple):
    value: float
    doubt: tuple[float, float, float, float]
    """The standard deviation of each factor's logarithm. 0 is no such factor."""
    most: float = 0
    """Where there is such a bound, the factors scale the odds."""


_OF_THE_HOST = (1, 0.4, 0, 0)
_OF_LAUNCHES = (0.7, 0.5, 0.3, 0.2)
_OF_THE_GPU = (1, 0.4, 0.4, 0.3)
_SHARE = (1.5, 0.5, 1, 0.5)
_KINDS: tuple[OverheadKind, ...] = ("latent", "indexer", "recurrent")
# Orders of magnitude. Starting here rather than from the last fit makes a refit repeatable.
GUESSES = {
    "sustained_flops_share": Guess(0.87, _SHARE, 1),
    "sustained_bandwidth_share": Guess(0.97, _SHARE, 1),
    "sustained_link_share": Guess(0.85, (1, 0.1, 0.1, 0.1), 1),
    "attention_speed": Guess(1, (0.3, 0.1, 0.2, 0.1), 2),
    "launch_factor": Guess(1, (0.4, 0.3, 0.2, 0.2)),
    "unfused_input_share": Guess(0.4, (1, 0.5, 0.5, 0.5), 1),
    "shared_launch_share": Guess(0.5, (1, 0.5, 0.5, 0.5), 1),
    "mxfp4_flops_share": Guess(0.8, (1, 1, 1, 2), 1),
    "experts_flops_share": Guess(0.9, (0.5, 0.3, 0.5, 0.3), 2),
    "quantised_flops_share": Guess(0.87, _SHARE, 1),
    "experts_input_factor": Guess(1.3, (0.7, 0.3, 0.5, 0.3)),
    "routing_spread": Guess(0.96, (1.5, 0.3, 0.7, 0.3), 1),
    "routing_imbalance": Guess(1, (0.5, 0.2, 0.3, 0.2)),
    "all_reduce_wait_s": Guess(1e-6, _OF_THE_GPU),
    "router_s": Guess(5e-6, _OF_THE_GPU),
    "step_s": Guess(1e-4, _OF_THE_GPU),
    "sequence_s": Guess(5e-6, _OF_THE_GPU),
    "sampling_passes": Guess(4, _OF_THE_HOST),
    "host_step_s": Guess(1e-3, _OF_THE_HOST),
    "host_sequence_s": Guess(3e-5, _OF_THE_HOST),
    "draft_sequence_s": Guess(5e-5, _OF_THE_HOST),
    "eager_layer_s": Guess(4e-4, _OF_LAUNCHES),
    "eager_experts_s": Guess(3e-4, _OF_LAUNCHES),
    "piecewise_launch_share": Guess(0.25, (0.7, 0, 0, 0), 1),
    "request_s": Guess(8e-3, (0.3, 0.05, 0, 0)),
    "intake_s": Guess(1e-3, _OF_THE_HOST),
    "stream_s": Guess(3e-5, _OF_THE_HOST),
    "tokenise_token_s": Guess(1.5e-6, (0.7, 0.2, 0, 0)),
    "hash_token_s": Guess(2e-7, (0.3, 0, 0, 0)),
    "host_per_release": Guess(0.02, _OF_THE_HOST),
    "experts_per_release": Guess(0.01, _OF_THE_HOST),
    **{f"{kind}.layer_s": Guess(1e-5, (0.7, 0.5, 0.4, 0.3)) for kind in _KINDS},
    **{f"{kind}.eager_layer_s": Guess(5e-4, _OF_LAUNCHES) for kind in _KINDS},
}
_MACHINES = {"h200": "h100"}  # the two differ only in memory
_HOSTS = {"b300": "b200"}
_OUTLIER_LOG_RATIO = 0.1
_PROBE = 0.04

Factors = dict[tuple[str, str, str], float]
"""Logarithms, by coefficient, engine and machine. An empty name stands for all."""


class Evidence(NamedTuple):
    """Measurements of one model, on one GPU and engine."""

    model: str
    gpu: str
    engine: EngineName
    weights: Floats
    log_ratios: Callable[[Profile], Floats]
    """Of predicted over measured."""


def _levels(name: str, gpu: str, engine: str) -> Iterator[tuple[tuple[str, str, str], float]]:
    machine, doubt = _MACHINES.get(gpu, gpu), GUESSES[name].doubt
    machine = _HOSTS.get(machine, machine) if doubt is _OF_LAUNCHES else machine
    keys = (
        (name, "", ""),
        (name, engine, ""),
        (name, "", machine),
        (name, engine, _HOSTS.get(gpu, gpu) if doubt is _OF_LAUNCHES else gpu),
    )
    return ((key, deviation) for key, deviation in zip(keys, doubt, strict=True) if deviation)


def with_factors(profile: Profile, factors: Factors, probed: str = "") -> Profile:
    """The `probed` coefficient is a little larger."""
    engines = {}
    for engine, part in profile.engines.items():
        values = {}
        for name, (value, _, most) in GUESSES.items():
            shift = sum(factors.get(key, 0) for key, _ in _levels(name, profile.name, engine))
            shift += _PROBE * (name == probed)
            exact = most * expit(logit(value / most) + shift) if most else value * math.exp(shift)
            values[name] = float(f"{exact:.5g}")
        overheads = {k: LayerOverhead(values.pop(f"{k}.layer_s"), values.pop(f"{k}.eager_layer_s")) for k in _KINDS}
        serving = ServingCosts(**values, layer_overheads=overheads)
        engines[engine] = replace(part, serving=serving)
    return replace(profile, engines=engines)


class ServingFit:
    """Gauss-Newton steps, on the logarithm of each squared error, so that an unexplained run has little say."""

    def __init__(self, profiles: Mapping[str, Profile], evidence: Sequence[Evidence], factors: Factors) -> None:
        """It takes its slopes at `factors`, which is nearly all of the work."""
        self._profiles, self._evidence, self._start = profiles, evidence, factors
        doubts = {key: doubt for part in evidence for n in GUESSES for key, doubt in _levels(n, part.gpu, part.engine)}
        self._keys, self._pull = list(doubts), np.array(list(doubts.values()), dtype=float) ** -2
        sizes = [len(part.weights) for part in evidence]
        self._models = np.repeat([part.model for part in evidence], sizes)
        self._weights = np.concatenate([part.weights for part in evidence])
        self._first_ratios, ends = self._log_ratios(factors), np.cumsum(sizes)
        self._slopes = np.zeros((ends[-1], len(doubts)))
        for name in GUESSES:
            slopes = (self._log_ratios(factors, name) - self._first_ratios) / _PROBE
            for part, size, end in zip(evidence, sizes, ends, strict=True):
                for key, _ in _levels(name, part.gpu, part.engine):
                    self._slopes[end - size : end, self._keys.index(key)] = slopes[end - size : end]

    def solve(self, *, without: str | None = None, steps: int = 3) -> Factors:
        """The best factors that those slopes lead to, for all measurements but those of one model."""
        weights = self._weights * (self._models != without)
        here, ratios = np.array([self._start.get(key, 0.0) for key in self._keys]), self._first_ratios
        damping = 1.0
        for _ in range(steps):
            there = here + self._move(here, ratios, weights, damping)
            found = self._log_ratios(dict(zip(self._keys, there.tolist(), strict=True)))
            if self._loss(there, found, weights) < self._loss(here, ratios, weights):
                here, ratios, damping = there, found, damping / 3
            else:
                damping *= 8
        return dict(zip(self._keys, here.tolist(), strict=True))

    def _move(self, here: Floats, ratios: Floats, weights: Floats, damping: float) -> Floats:
        move, slopes = np.zeros_like(here), self._slopes
        for _ in range(15):
            weighted = slopes.T * weights / (_OUTLIER_LOG_RATIO**2 + (ratios + slopes @ move) ** 2)
            curvature = weighted @ slopes + np.diag(self._pull * (1 + damping))
            move = -np.linalg.solve(curvature, weighted @ ratios + self._pull * here)
        return move

    def _loss(self, factors: Floats, ratios: Floats, weights: Floats) -> float:
        return float(weights @ np.log1p((ratios / _OUTLIER_LOG_RATIO) ** 2) + self._pull @ factors**2)

    def _log_ratios(self, factors: Factors, probed: str = "") -> Floats:
        trials = {gpu: with_factors(profile, factors, probed) for gpu, profile in self._profiles.items()}
        return np.concatenate([part.log_ratios(trials[part.gpu]) for part in self._evidence])
