"""Runs one scheduler pass by pass with no cost model: to compare it with a real one, or to count its hits."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kvsim.cache.forest import Forest
from kvsim.clock import to_ps
from kvsim.engines.output import SchedulerOutput, StepOutput
from kvsim.engines.scheduler import AnyScheduler
from kvsim.experiments.config import resolve_config
from kvsim.experiments.loading import load_run
from kvsim.record import Record
from kvsim.tiers.hierarchy import Hierarchy
from kvsim_traces.trace import Trace

_TICK_PS = 10**6  # requests of one instant still follow one another

Step = dict[str, tuple[int, int]]
"""By request id: the tokens that were in KV already, and those that the step computes."""


class SteppedRun(NamedTuple):
    steps: list[Step]
    records: list[Record]


def as_batch(scheduled: SchedulerOutput[Any]) -> Step:
    prefills = {request.record.request.id: (past, new) for request, new, past in scheduled.prefills}
    widths = {request: 1 + (scheduled.drafts or {}).get(request, 0) for request in scheduled.decodes}
    return prefills | {r.record.request.id: (r.num_computed_tokens - width, width) for r, width in widths.items()}


def replay_steps(
    trace: Trace, settings: Mapping[str, object], arrival_passes: Sequence[int], *, pass_s: float = 1.0
) -> SteppedRun:
    """Pass p, counted from 0, takes the arrivals that are due by p, schedules, and processes one step's output.

    The policies' clock reads `p * pass_s` throughout. Passes go on while the engine is idle.
    """
    run = load_run(resolve_config(trace, settings))
    tiers = Hierarchy(run.tiering, run.step_costs(), replicas=1, seed=run.settings.seed) if run.tiering else None
    scheduler = run.create_scheduler(connector=tiers.connectors[0] if tiers else None)
    records = [Record(request, position) for position, request in enumerate(run.trace.requests)]
    pending = deque(sorted(records, key=lambda record: arrival_passes[record.position]))
    steps: list[Step] = []
    in_flight: StepOutput[Any] | None = None
    passes = 0
    while pending or scheduler.num_unfinished or in_flight:
        scheduler.now_ps = to_ps(passes * pass_s)
        while pending and arrival_passes[pending[0].position] <= passes:
            record = pending.popleft()
            record.rejection = scheduler.rejection(record)
            if record.rejection is None:
                scheduler.add_request(record, run.forest.path(record.position))
        output = None
        if scheduled := scheduler.schedule():
            steps.append(as_batch(scheduled))
            output = StepOutput(scheduled, len(steps))
        if scheduler.overlap:
            output, in_flight = in_flight, output
        if output is not None:
            scheduler.update_from_output(output)
        passes += 1
    return SteppedRun(steps, records)


def serve_one_at_a_time(scheduler: AnyScheduler, records: Sequence[Record], forest: Forest) -> None:
    """Each request arrives, and is served to its end, at one instant."""
    for record in records:
        scheduler.now_ps = max(to_ps(record.request.arrival_s), scheduler.now_ps + _TICK_PS)
        record.rejection = scheduler.rejection(record) if record.request.output_tokens else "they have no output"
        if record.rejection is None:
            scheduler.add_request(record, forest.path(record.position))
        in_flight: StepOutput[Any] | None = None
        while scheduler.num_unfinished or in_flight:
            output = None
            if scheduled := scheduler.schedule():
                output = StepOutput(scheduled, 0)
                previous = in_flight.scheduled if in_flight else None
                if not scheduled.prefills and (repeats := scheduler.num_repeats(scheduled, previous)):
                    scheduler.leap(scheduled.decodes, repeats)
            if scheduler.overlap:
                output, in_flight = in_flight, output
            if output is not None:
                scheduler.update_from_output(output)
        scheduler.finished.clear()
