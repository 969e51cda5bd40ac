"""A run's trace: reading it, and reading it only once for runs that share it."""

import os

from msgspec.structs import replace

from kvsim.cache.forest import Forest
from kvsim.experiments.config import RunConfig, Workload
from kvsim.experiments.settings import read_options
from kvsim_traces.collector import collector_paused
from kvsim_traces.errors import InputError
from kvsim_traces.frontend import Frontend
from kvsim_traces.options import ReadOptions
from kvsim_traces.trace import Trace
from kvsim_traces.traffic import ReshapedTrace, load_traffic, reshape, reshapes
from kvsim_traces.workload_file import find_recipe


def load_trace(workload: Workload, options: ReadOptions, frontend: Frontend) -> Trace:
    if isinstance(workload, ReshapedTrace):
        return workload
    if isinstance(workload, Trace):
        trace = reshape(replace(workload, requests=workload.requests[: options.limit]), options, frontend)
    else:
        trace = load_traffic(workload, options, frontend)
    if not trace.requests:
        raise InputError(f"{trace.name} has no requests. Give a trace with at least one.")
    return trace


class TraceCache:
    """The last trace that was read, so that runs which differ only in other settings read it once."""

    def __init__(self) -> None:
        self._key: object = None
        self._options = ReadOptions()
        self._loaded: tuple[Trace, Forest] | None = None

    def load(self, config: RunConfig) -> tuple[Trace, Forest]:
        options, key = read_options(config.settings), trace_key(config)
        if self._loaded is None or key != self._key:
            self._loaded = None  # so that two traces are never in memory at once
            with collector_paused():
                trace = load_trace(config.workload, options, config.engine.frontend)
                self._key, self._options, self._loaded = key, options, (trace, Forest(trace.requests))
        elif config.workload == "-" and _as_recorded(options) != _as_recorded(self._options):
            raise InputError("Standard input is read once, so the options for reading it cannot vary. Name a file.")
        return self._loaded


def trace_key(config: RunConfig) -> object:
    """Equal for runs that have the same trace."""
    source, options = config.workload, read_options(config.settings)
    if isinstance(source, Trace):
        return (id(source), options, config.engine.frontend) if reshapes(options) else (id(source), options.limit)
    if source == "-":  # standard input can be read only once
        return source
    recipe = find_recipe(os.fspath(source), config.engine.name)
    if recipe is None or recipe.trace or reshapes(options):
        return source, _as_recorded(options), config.engine.frontend
    return source, options, config.engine.name


def _as_recorded(options: ReadOptions) -> ReadOptions:
    """The seed does not change a recorded trace, unless that is scaled or mixed."""
    return options if reshapes(options) else replace(options, seed=0)
