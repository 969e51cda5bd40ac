"""Sizing all candidates in rounds of one size each, so that no result depends on which run ends first."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kvsim.experiments.config import RunConfig, resolve_config
from kvsim.experiments.judging import Goal
from kvsim.experiments.simulation import Progress
from kvsim.experiments.summary import RunSummary
from kvsim.planning.candidates import Candidate
from kvsim.planning.probes import Arrivals
from kvsim.planning.store import PlanStore
from kvsim.sweeps.identity import RunKeys
from kvsim.sweeps.job import make_jobs
from kvsim.sweeps.runner import Runner

_GROWTH = 1.5
_MOST_SIZED_IN_FULL = 12
_TYPICAL_RUNS = 3  # of a candidate, for the progress bar


class Size(NamedTuple):
    replicas: int
    prefill_replicas: int = 0


class Trial(NamedTuple):
    settings: dict[str, Any]
    config: RunConfig
    cost: float
    run: RunSummary
    holds: bool


@dataclass
class Sizing:
    """The search of one candidate."""

    candidate: Candidate
    gpu_cost: float
    """Dollars an hour for each GPU, or 1 to rank by GPUs."""
    trials: list[Trial] = field(default_factory=list)
    error: str | None = None

    @property
    def best(self) -> Trial | None:
        """The cheapest size that held, or else the largest that was tried."""
        held = [trial for trial in self.trials if trial.holds]
        return min(held, key=lambda t: t.cost) if held else max(self.trials, key=lambda t: t.cost, default=None)

    def gpus(self, size: Size) -> int:
        config = self.candidate.config
        return size.replicas * config.engine.gpus + size.prefill_replicas * (config.prefill or config).engine.gpus


_Steps = Generator[Size, bool, None]
"""Yields the sizes to try, and is sent whether each held."""


class CostSearch:
    def __init__(
        self,
        sizings: Sequence[Sizing],
        attainment: float,
        max_gpus: int,
        extra: Mapping[str, Any],
        *,
        prunes: bool,
        arrivals: Arrivals,
    ) -> None:
        """`extra` are settings of every run."""
        self._sizings, self._max_gpus, self._extra = sizings, max_gpus, extra
        self._arrivals = arrivals
        self._goal = Goal(attainment, stops_early=prunes)
        self._prunes = prunes and len(sizings) > _MOST_SIZED_IN_FULL
        self._least_replicas = 2 if "lose_replica_at_s" in extra else 1
        self._bound = math.inf
        self._keys = RunKeys()
        self.runs: dict[str, RunSummary] = {}
        self.reused = 0

    def run(self, run_all: Runner, store: PlanStore | None, progress: Progress | None) -> None:
        searches = [(sizing, steps := self._steps(sizing), next(steps, None)) for sizing in self._sizings]
        while searches := [search for search in searches if search[2]]:
            trials = [self._prepare(sizing, size) for sizing, _, size in searches if size]
            jobs = [make_jobs(config, [config.settings.seed], self._keys)[0] for _, config in trials]
            errors = self._run_round({job.key: job for job in jobs}, run_all, store, progress)
            for (sizing, _, _), (settings, config), job in zip(searches, trials, jobs, strict=True):
                if (run := self.runs.get(job.key)) is None:
                    sizing.error = errors[job.key]
                    continue
                holds = self._arrivals.keeps_up(config.settings, run)
                sizing.trials.append(trial := Trial(settings, config, config.gpus * sizing.gpu_cost, run, holds))
                self._bound = min(self._bound, trial.cost if trial.holds else math.inf)
            searches = [(s, steps, _send(steps, s.trials[-1].holds)) for s, steps, _ in searches if not s.error]

    def _run_round(
        self, jobs: dict[str, Any], run_all: Runner, store: PlanStore | None, progress: Progress | None
    ) -> dict[str, str]:
        kept = store.read_runs(jobs.keys() - self.runs.keys()) if store else {}
        self.runs |= kept
        self.reused += len(kept)
        errors = {}
        with closing(run_all([job for key, job in jobs.items() if key not in self.runs])) as outcomes:
            for job, outcome in outcomes:
                if isinstance(outcome, str):
                    errors[job.key] = outcome
                    continue
                self.runs[job.key] = outcome
                if store:
                    store.write_run(job.key, outcome)
                if progress:
                    progress(len(self.runs), max(len(self.runs) + 1, _TYPICAL_RUNS * len(self._sizings)))
        return errors

    def _prepare(self, sizing: Sizing, size: Size) -> tuple[dict[str, Any], RunConfig]:
        candidate = sizing.candidate
        settings = {**candidate.settings, **self._extra, "replicas": size.replicas}
        if size.prefill_replicas:
            settings["prefill_replicas"] = size.prefill_replicas
        elif size.replicas * candidate.config.engine.ranks == 1:  # so candidates that differ only in these share a run
            settings = {name: value for name, value in settings.items() if name not in ("router", "router_lag_s")}
        return settings, replace(resolve_config(candidate.config.workload, settings), goal=self._goal)

    def _steps(self, sizing: Sizing) -> _Steps:
        settings, config = sizing.candidate.settings, sizing.candidate.config
        decode, prefill = settings.get("replicas"), settings.get("prefill_replicas") if config.prefill else 0
        if decode is not None and prefill is not None:
            if sizing.gpus(Size(decode, prefill)) <= self._max_gpus:
                yield Size(decode, prefill)
        elif prefill is not None:
            yield from self._least(sizing, lambda n: Size(n, prefill), self._least_replicas, prunes=self._prunes)
        elif decode is not None:
            yield from self._least(sizing, lambda n: Size(decode, n), 1, prunes=self._prunes)
        elif both := (yield from self._least(sizing, lambda n: Size(max(n, self._least_replicas), n), 1, prunes=False)):
            most = max(both, self._least_replicas)
            fewest = yield from _bisect(lambda n: Size(most, n), 0, both)
            yield from _bisect(lambda n: Size(n, fewest), self._least_replicas - 1, most)

    def _least(
        self, sizing: Sizing, size_of: Callable[[int], Size], first: int, *, prunes: bool
    ) -> Generator[Size, bool, int | None]:
        """Upwards until a size holds, and then down. A pruned search tries nothing dearer than what has held."""

        def most() -> int:
            gpus = min(self._max_gpus, self._bound / sizing.gpu_cost * (1 + 1e-9)) if prunes else self._max_gpus
            return max((n for n in range(first, self._max_gpus + 1) if sizing.gpus(size_of(n)) <= gpus), default=0)

        failed, count = first - 1, min(first, most())
        while count > failed:
            if (yield size_of(count)):
                return (yield from _bisect(size_of, failed, count, most))
            failed, count = count, min(math.ceil(count * _GROWTH), most())
        return None


def _bisect(
    size_of: Callable[[int], Size], failed: int, held: int, most: Callable[[], float] = lambda: math.inf
) -> Generator[Size, bool, int]:
    while (count := int(min((failed + held) // 2, most()))) > failed:
        failed, held = (failed, count) if (yield size_of(count)) else (count, held)
    return held


def _send(steps: _Steps, holds: bool) -> Size | None:
    try:
        return steps.send(holds)
    except StopIteration:
        return None
