"""The search for the cheapest deployment, from its question to its rows."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from msgspec import Meta

from kvsim.experiments.config import RunConfig, Workload, resolve_config
from kvsim.experiments.judging import Goal
from kvsim.experiments.loading import load_run
from kvsim.experiments.running import simulate
from kvsim.experiments.simulation import Progress
from kvsim.experiments.traces import TraceCache
from kvsim.planning.candidates import Candidate, make_candidates
from kvsim.planning.caution import size_for_bad_end
from kvsim.planning.cheapest import CostSearch, Sizing
from kvsim.planning.cost_summary import summarize_costs, winner
from kvsim.planning.probes import Arrivals
from kvsim.planning.result import CapacityPlan
from kvsim.planning.store import PlanStore
from kvsim.sweeps.grid import stored
from kvsim.sweeps.runner import runner
from kvsim_traces.errors import InputError, suggest
from kvsim_traces.options import read_option


class CostQuestion(NamedTuple):
    workload: Workload
    fixed: dict[str, Any]
    axes: dict[str, Sequence[Any]]
    prices: dict[str, float]
    attainment: float
    max_gpus: int
    prunes: bool

    def as_json(self) -> object:
        return {
            **self._asdict(),
            "workload": stored("workload", os.fspath(w) if isinstance(w := self.workload, os.PathLike) else w),
            "fixed": {name: str(stored(name, value)) for name, value in self.fixed.items()},
            "axes": {name: [str(stored(name, value)) for value in values] for name, values in self.axes.items()},
        }


class Execution(NamedTuple):
    out: Path | None
    update: bool
    jobs: int | None
    scheduler: str | None
    progress: Progress | None


def read_prices(given: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(given, Mapping | None):
        raise InputError('price must be a dict of dollars an hour by GPU, as in {"h100": 2.5}.')
    kind = Annotated[float, Meta(gt=0, le=10**6)]
    return {str(gpu): read_option("price", str(p).removeprefix("$"), kind) for gpu, p in (given or {}).items()}


def find_cheapest(question: CostQuestion, execution: Execution, traces: TraceCache, arrivals: Arrivals) -> CapacityPlan:
    fixed, axes = dict(question.fixed), dict(question.axes)
    extra = {name: fixed.pop(name) for name in ("lose_replica_at_s",) if name in fixed}
    if question.prices and "gpu" not in (*fixed, *axes):
        gpus = list(question.prices)
        fixed, axes = (fixed | {"gpu": gpus[0]}, axes) if len(gpus) == 1 else (fixed, {"gpu": gpus, **axes})
    candidates, notes = make_candidates(question.workload, fixed, axes, defaults=not question.axes)
    notes += ["The number of replicas stays as --replicas gives it."] * ("replicas" in fixed)
    prices = _prices_of(candidates, question.prices, notes)
    sizings = [Sizing(each, prices[place] if prices else 1.0) for place, each in enumerate(candidates)]
    store = None if execution.out is None else PlanStore(execution.out)
    if store:
        store.start(question.as_json(), update=execution.update)
    search = CostSearch(
        sizings, question.attainment, question.max_gpus, extra, prunes=question.prunes, arrivals=arrivals
    )
    with runner(execution.jobs, execution.scheduler) as run_all:
        search.run(run_all, store, execution.progress)
    if not any(sizing.trials for sizing in sizings):
        error = next((sizing.error for sizing in sizings if sizing.error), None)
        raise InputError(error or f"Every candidate needs more GPUs than --max-gpus {question.max_gpus}. Raise that.")
    best, result, bad_end = winner(sizings), None, None
    if best and best.best:
        config = resolve_config(question.workload, best.best.settings)
        result = simulate(load_run(replace(config, goal=Goal(question.attainment)), traces))
        bad_end = size_for_bad_end(config, best.best.settings, question.attainment, question.max_gpus, traces)
    summary = summarize_costs(sizings, result, arrivals, question.attainment, notes, priced=bool(prices))
    plan = CapacityPlan({**summary, "reused": search.reused, "bad_end": bad_end}, result)
    if store:
        store.finish(plan)
    return plan


def _prices_of(candidates: Sequence[Candidate], given: Mapping[str, float], notes: list[str]) -> list[float]:
    """Empty, unless every candidate's GPU has a price."""
    by_name = {gpu.lower(): price for gpu, price in given.items()}
    names = [_gpu_names(candidate.config) for candidate in candidates]
    known = {name for both in names for name in both}
    if (unused := by_name.keys() - known) and len(unused) == len(by_name):
        raise InputError(f"--price names {min(unused)!r}, which no candidate has. {suggest(min(unused), known)}")
    notes += [f"--price {gpu} has no effect, since no candidate has that GPU." for gpu in sorted(unused)]
    prices = [by_name.get(setting, by_name.get(name)) for setting, name in names]
    if given and None in prices:
        missing = names[prices.index(None)][0]
        notes.append(f"{missing} has no price, so all candidates are ranked by their GPUs. Add --price {missing}=…")
    return [] if None in prices else [price or 0.0 for price in prices]


def _gpu_names(config: RunConfig) -> tuple[str, str]:
    return config.settings.gpu.lower(), config.deployment.gpu.name.lower()
