"""A measured run's simulation, kept so that other coefficients can be tried on its steps without scheduling again."""

import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kvsim.calibration.runs import MeasuredRun
from kvsim.calibration.solver import Floats
from kvsim.experiments.config import resolve_config
from kvsim.experiments.loading import load_run
from kvsim.experiments.simulation import Simulation
from kvsim.experiments.statistics import summarize
from kvsim.hardware.costs import StepCosts
from kvsim.hardware.deployment import Deployment
from kvsim.hardware.profile import Profile
from kvsim.record import Record
from kvsim_traces.errors import InputError

Batch = tuple[Sequence[tuple[int, int]], Sequence[float], int]
"""Prefills, decodes, and for how many steps it ran."""


class RecordedSchedule:
    """The batches that an engine ran. Step costs hardly change them, so pricing them again stands in for a new run.

    Batches of about the same sizes change alike, so one of each kind is kept, with that kind's part in each figure.
    """

    def __init__(self, measured: MeasuredRun, profile: Profile) -> None:
        with tempfile.TemporaryDirectory() as folder, measured.named_errors():
            path = Path(folder, "profile.json")
            path.write_bytes(profile.to_json())
            run = load_run(resolve_config(measured.trace, measured.settings(str(path))))
            if others := [feature for feature in run.features if feature != "speculation"]:
                raise InputError(f"A profile cannot be fitted to a server with {others[0]}. Measure one without.")
        simulation = Simulation(run)
        replica, costs = simulation.replicas[0], simulation.workers.costs
        self.measured_s = measured.measured_s
        self.deployment = run.deployment
        self._overlap, self._prefix_caching = run.scheduler.overlap, run.scheduler.prefix_caching
        self._tokens_per_step = run.acceptance.tokens_per_step if run.acceptance else 1
        launched, steps_before, launched_ps = [], [], []

        def note(prefills: Sequence[tuple[int, int]], decodes: Sequence[float]) -> None:
            launched.append((prefills, decodes))
            steps_before.append(replica.steps - 1)
            launched_ps.append(float(replica.scheduler.now_ps))

        costs.on_step = note
        simulation.run()
        costs.on_step = None
        self.simulated_s = measured.figures(summarize(simulation.records, run.warmup))
        bounds = np.array([*steps_before, replica.steps])
        batches = [(*batch, steps) for batch, steps in zip(launched, np.diff(bounds).tolist(), strict=True)]
        durations_ps, records = _price(costs, batches), simulation.records[run.warmup :]

        seen_by = bounds[np.searchsorted(launched_ps, [float(record.sent_ps) for record in records])]
        # With overlap, one more step is already queued when the scheduler first sees a request.
        sent = np.maximum(seen_by - self._overlap, 0)
        first, last = np.array([(record.first_token_step, record.finish_step) for record in records]).T
        each = np.full(len(records), 1 / len(records))
        per_token = each / [max(record.request.output_tokens - 1, 1) for record in records]
        shares = {
            "ttft": _covered(bounds, sent, first, each),
            "tpot": _covered(bounds, first, last, per_token),
            "e2e": _covered(bounds, sent, last, each),
            "duration": np.ones(len(batches)),
        }
        _, samples, kinds = np.unique(list(map(_kind, batches)), axis=0, return_index=True, return_inverse=True)
        self._samples = [batches[sample] for sample in samples]
        self._weights = {
            metric: np.bincount(kinds.ravel(), shares[metric] * durations_ps) / durations_ps[samples]
            for metric in self.simulated_s
        }
        self._front_end_load = _front_end_load(records)
        self._recorded_ps = self._busy_ps(self.deployment)

    def estimate_s(self, deployment: Deployment) -> dict[str, float]:
        """The simulated figures, scaled by how much the steps behind each would change on `deployment`."""
        busy_ps = self._busy_ps(deployment)
        return {metric: s * busy_ps[metric] / self._recorded_ps[metric] for metric, s in self.simulated_s.items()}

    def _busy_ps(self, deployment: Deployment) -> dict[str, float]:
        costs = StepCosts(
            deployment,
            overlap=self._overlap,
            prefix_caching=self._prefix_caching,
            tokens_per_step=self._tokens_per_step,
        )
        prices_ps, (prompt_tokens, others, streams) = _price(costs, self._samples), self._front_end_load
        front_end = costs.front_end
        front_end_ps = costs.request_ps(prompt_tokens) + others * front_end.intake_ps + streams * front_end.stream_ps
        return {
            metric: float(weights @ prices_ps) + (metric != "tpot") * front_end_ps
            for metric, weights in self._weights.items()
        }


def _price(costs: StepCosts, batches: Iterable[Batch]) -> Floats:
    durations_ps: list[float] = []
    for prefills, decodes, steps in batches:
        if steps == 1:
            durations_ps.append(costs.step_ps(prefills, decodes))
        else:
            first_ps, growth_ps, _ = costs.decode(decodes)
            durations_ps.append(steps * (first_ps + (steps - 1) / 2 * growth_ps))
    return np.array(durations_ps, dtype=float)


def _covered(bounds: Any, starts: Any, ends: Any, weights: Floats) -> Floats:
    """For each batch, the summed weights of the spans of steps that it lies in. A part of a leap counts in part."""
    size = bounds[-1] + 1
    by_step = np.cumsum(np.bincount(starts, weights, size) - np.bincount(ends, weights, size))
    shares: Floats = np.diff(np.concatenate([[0], np.cumsum(by_step)])[bounds]) / np.diff(bounds)
    return shares


def _front_end_load(records: Sequence[Record]) -> tuple[int, float, float]:
    """A request's prompt tokens, the others that are sent with it, and those that are streaming then, at the mean."""
    times_ps = [(record.sent_ps, record.first_token_ps, record.finish_ps) for record in records]
    sent, first, last = np.sort(np.array(times_ps, dtype=float), axis=0).T
    together = np.unique(sent, return_counts=True)[1]
    streams = np.searchsorted(first, sent, "right") - np.searchsorted(last, sent, "right")
    prompt_tokens = sum(record.request.prompt_tokens for record in records) // len(records)
    return prompt_tokens, float(together @ (together - 1) / len(records)), float(streams.mean())


def _kind(batch: Batch) -> list[int]:
    """The powers of two that a batch's sizes lie between."""
    prefills, decodes, _ = batch
    new_tokens, cached_tokens = (sum(column) for column in zip((0, 0), *prefills, strict=True))
    sizes = (new_tokens, cached_tokens // 1024, len(decodes), int(sum(decodes)) // 16384)
    return [int(size).bit_length() for size in sizes]
