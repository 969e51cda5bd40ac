"""`kvsim.run`."""

import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Unpack, cast

import msgspec

from kvsim.clock import to_s
from kvsim.engines.command import public_serve
from kvsim.experiments.config import RunConfig, resolve_config
from kvsim.experiments.expected_error import expected_error
from kvsim.experiments.keywords import GivenWorkload, OneEach, takes_settings
from kvsim.experiments.loading import LoadedRun, load_run
from kvsim.experiments.resampling import leave_blocks_out
from kvsim.experiments.result import RUN_FORMAT, Result
from kvsim.experiments.settings import Settings
from kvsim.experiments.simulation import Progress, Simulation
from kvsim.experiments.statistics import fleet_figures, measured_records, source_figures, summarize
from kvsim.experiments.summary import ConfigSummary, FleetFigures, PrefillFigures, RequestFigures, RunSummary
from kvsim.experiments.table import as_row
from kvsim.experiments.user_metrics import GivenMetrics, load_metrics
from kvsim.fleet.observer import Observer
from kvsim.record import Record
from kvsim_traces.output import check_writable
from kvsim_traces.trace import Trace
from kvsim_traces.traffic import mixed_source


@takes_settings()
def run(
    workload: GivenWorkload,
    *,
    out: str | os.PathLike[str] | None = None,
    timeline: bool = False,
    progress: Progress | None = None,
    metrics: GivenMetrics = None,
    **settings: Unpack[OneEach],
) -> Result:
    """Simulate a trace file, a workload TOML or a preset.

    `settings` are the options of `kvsim run`, with underscores. A policy may also be a class or an instance.
    `metrics` are functions of the result, whose values go into its summary.
    `timeline` also records memory and queues over time, as `out` does. Bad input raises `kvsim.InputError`.
    """
    if out is not None:
        check_writable(Path(out))
    config = replace(resolve_config(workload, settings), metrics=load_metrics(metrics))
    result = simulate(load_run(config), progress, timeline=timeline or out is not None, may_rerun=True)
    if out is not None:
        result.save(out)
    return result


def simulate(
    run: LoadedRun,
    progress: Progress | None = None,
    observer: Observer | None = None,
    *,
    timeline: bool = False,
    resample: bool = False,
    may_rerun: bool = False,
) -> Result:
    """With `may_rerun`, the expected error of a run near saturation rests on a second run, and not on an estimate."""
    with redirect_stdout(sys.stderr):  # a policy's print() must not get into --json
        simulation = Simulation(run, progress, observer)
        samples = simulation.sample() if timeline else []
        simulation.run()
    records, judgement = simulation.records, simulation.judge.judgement() if simulation.judge else None
    if judgement and judgement["stopped_early"]:
        records = sorted(simulation.ended, key=attrgetter("position"))
        run = replace(run, warmup=sum(record.position < run.warmup for record in records))
    measured = measured_records(records, run.warmup)
    figures, fleet = summarize(records, run.warmup, run.targets), fleet_figures(measured, run.num_ranks)
    hierarchy = simulation.prefill_workers.hierarchy
    fleet |= cast(FleetFigures, hierarchy.figures(measured)) if hierarchy else {"tiers": []}
    if simulation.disaggregation:
        fleet["prefill"] = _prefill_figures(run.prefill_run, measured, simulation.disaggregation.moved_bytes)
    if run.deployment.speculation:
        fleet["accept_rate"] = run.accept_rate
    if counters := _policy_counters(simulation):
        fleet["policy_counters"] = counters
    if judgement:
        fleet["judgement"] = judgement
    # A user's policy may keep records of its own, which a second run would double.
    policies = filter(None, (*run.policies, *run.prefill_run.policies))
    may_rerun &= all(policy.factory.__module__.startswith("kvsim.policies.") for policy in policies)
    fleet["expected_error"] = expected_error(run, figures, measured, partial(_slowed, run) if may_rerun else None)
    if resample:
        fleet["resamples"] = leave_blocks_out(records, run.warmup, run.targets)
    cost_warnings = dict.fromkeys(warning for pool in simulation.pools for warning in pool.costs.warnings())
    if mixed_source(run.settings):
        fleet["per_source"] = source_figures(records, run.warmup)
    notices = [fleet["segment_reuse"]["notice"]] if "segment_reuse" in fleet else []
    rejections = [
        f"{count:,} of {len(records):,} requests were rejected: {why}." for why, count in figures["rejections"].items()
    ]
    summary: RunSummary = {
        **RUN_FORMAT.header(),
        "oracle": run.policies.oracle or run.prefill_run.policies.oracle,
        "kv_tokens": run.scheduler.kv_tokens,
        "gpus": run.gpus,
        "not_modelled": list(run.not_modelled),
        "steps": sum(pool.steps for pool in simulation.pools),
        "warmup": run.warmup,
        **figures,
        **fleet,  # type: ignore[typeddict-item]  # beside a `**`, mypy asks for the optional keys too
        "warnings": [*run.warnings, *cost_warnings, *_front_end_warnings(simulation, figures), *rejections, *notices],
        "config": describe_config(run),
    }
    result = Result(summary, lambda: map(as_row, records), samples)
    if run.metrics:
        summary["metrics"] = {metric.name: metric.value(result) for metric in run.metrics}
    return result


def _slowed(run: LoadedRun, slowdown: float) -> RequestFigures:
    def settings(config: RunConfig) -> Settings:
        return msgspec.structs.replace(config.settings, slowdown=slowdown)

    prefill = run.prefill and replace(run.prefill, settings=settings(run.prefill))
    simulation = Simulation(replace(run, settings=settings(run), prefill=prefill, goal=None))
    simulation.run()
    return summarize(simulation.records, run.warmup)


def _front_end_warnings(simulation: Simulation, figures: RequestFigures) -> list[str]:
    """The summary's waits do not show this one."""
    waited_s = to_s(sum(front_end.waited_ps for front_end in set(simulation.workers.front_ends)))
    if 2 * waited_s <= (figures["ttft_s"]["mean"] or math.inf) * max(figures["completed"], 1):
        return []
    return [
        "Most of the TTFT is a wait for the engine's HTTP front end, whose speed depends on the host's CPU. "
        "--api-server-count (vLLM) or --tokenizer-worker-num (SGLang) in the launch command shares its work out."
    ]


def _policy_counters(simulation: Simulation) -> dict[str, float]:
    totals: Counter[str] = Counter()
    for replica in simulation.replicas:
        totals.update(replica.scheduler.policy_counters)
    return dict(sorted(totals.items()))


def _prefill_figures(prefill: LoadedRun, measured: Sequence[Record], moved_bytes: int) -> PrefillFigures:
    figures, config = fleet_figures(measured, prefill.num_ranks, by_prefill=True), describe_config(prefill)
    return {
        "kv_tokens": prefill.scheduler.kv_tokens,
        "gpus": prefill.gpus,
        "transferred_bytes": moved_bytes,
        "imbalance": figures["imbalance"],
        "per_replica": figures["per_replica"],
        "config": {name: value for name, value in config.items() if name != "settings"},
    }


def describe_config(run: LoadedRun) -> ConfigSummary:
    settings = msgspec.structs.asdict(run.settings)
    if run.given_command:
        settings["serve"] = run.given_command.public_text()
    if run.settings.prefill_serve:
        settings["prefill_serve"] = public_serve(run.settings.prefill_serve)
    admission, eviction, router = run.policies
    return {
        "workload": run.trace.name if isinstance(run.workload, Trace) else os.fspath(run.workload),
        "engine": run.engine.name,
        "engine_version": run.engine.version,
        "model": run.command.model,
        "gpu": run.deployment.gpu.name,
        "tp": run.deployment.tp,
        "replicas": run.settings.replicas,
        "ranks": run.engine.ranks,
        "gpus_per_replica": run.engine.gpus,
        "kv_bytes_per_token": run.deployment.kv_bytes_per_token,
        "kv_bytes": run.deployment.tp * run.engine.kv_bytes(run.scheduler),
        "admission": admission.label if admission else "stock",
        "eviction": eviction.label if eviction else "stock",
        "router": router.label,
        "command": run.command.public_text(),
        "scheduler": asdict(run.scheduler),
        "settings": settings,
    }
