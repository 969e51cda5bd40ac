"""The fleet that still holds at the bad end of the expected error."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kvsim.experiments.config import RunConfig, resolve_config
from kvsim.experiments.expected_error import measured_errors
from kvsim.experiments.judging import Goal
from kvsim.experiments.loading import load_run
from kvsim.experiments.running import simulate
from kvsim.experiments.traces import TraceCache
from kvsim.planning.probes import Arrivals
from kvsim.planning.result import BadEnd
from kvsim.planning.search import find_edge


def size_for_bad_end(
    config: RunConfig, settings: Mapping[str, Any], attainment: float, max_gpus: int, traces: TraceCache
) -> BadEnd | None:
    """`settings` gave `config`, which holds. Prefill workers grow in proportion."""
    if (errors := measured_errors(config)) is None:
        return None
    slowdown, own = round(math.exp(errors["e2e_s"][1]), 2), config.settings
    held: list[RunConfig] = []

    def holds(replicas: float) -> bool:
        sizes = {"replicas": int(replicas)}
        if config.prefill:
            sizes["prefill_replicas"] = math.ceil(own.prefill_replicas * replicas / own.replicas)
        slowed = resolve_config(config.workload, {**settings, **sizes, "slowdown": slowdown})
        run = load_run(replace(slowed, goal=Goal(attainment, stops_early=True)), traces)
        if verdict := Arrivals.of(run.trace).keeps_up(slowed.settings, simulate(run).summary):
            held.append(slowed)
        return verdict

    most = max(own.replicas * max_gpus // config.gpus, own.replicas)
    find_edge(holds, start=own.replicas, easiest=most, hardest=own.replicas, whole=True)
    replicas, gpus = min(((each.settings.replicas, each.gpus) for each in held), default=(None, None))
    return {"slowdown": slowdown, "replicas": replicas, "gpus": gpus}
