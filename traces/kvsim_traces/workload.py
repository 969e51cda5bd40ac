"""A workload: a trace, and the defaults for a run that come with it."""

import os
from itertools import islice

import msgspec
from msgspec.structs import force_setattr, replace

from kvsim_traces.assignments import parse_assignments
from kvsim_traces.errors import InputError
from kvsim_traces.frontend import Frontend
from kvsim_traces.generators import build_generator
from kvsim_traces.limits import MAX_SEGMENTS, MAX_TOKENS
from kvsim_traces.logged_counts import disagreements
from kvsim_traces.memory import MemoryGuard
from kvsim_traces.options import ReadOptions, check_options
from kvsim_traces.read_trace import read_trace
from kvsim_traces.shared import Head
from kvsim_traces.trace import Trace
from kvsim_traces.workload_file import Recipe, find_recipe, toml_value

Source = str | os.PathLike[str]


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    trace: Trace
    settings: dict[str, object]
    """Defaults for `kvsim run`, keyed by its options' names."""


def load_workload(
    source: Source,
    options: ReadOptions = ReadOptions(),  # noqa: B008  it is frozen
    *,
    frontend: Frontend | None = None,
) -> Workload:
    """`source` is a trace file or folder, "-", a workload TOML or a preset."""
    frontend = frontend or Frontend()
    recipe = find_recipe(os.fspath(source), frontend.engine)
    if recipe is not None and recipe.trace is None:
        return Workload(trace=_generate(recipe, recipe.read_options(options)), settings=recipe.run)
    if options.generator:
        raise InputError(f"--generator changes a generated workload, but {source} is a recorded one. Leave it out.")
    if recipe is None:
        return Workload(trace=_read(os.fspath(source), options, frontend), settings={})
    return Workload(trace=_read(str(recipe.trace), recipe.read_options(options), frontend), settings=recipe.run)


def workload_settings(source: Source, *, engine: str | None = None) -> dict[str, object]:
    """The `settings` of `load_workload`, without reading or generating a trace."""
    recipe = find_recipe(os.fspath(source), engine)
    return {} if recipe is None else recipe.run


def _read(source: str, options: ReadOptions, frontend: Frontend) -> Trace:
    trace = read_trace(source, options, frontend)
    return replace(trace, warnings=(*trace.warnings, *disagreements(trace)))


def _generate(recipe: Recipe, options: ReadOptions) -> Trace:
    check_options(options)
    overrides = {k: toml_value(v) for k, v in parse_assignments(options.generator or "", "--generator").items()}
    where = f"{recipe.source} with --generator" if overrides else recipe.source
    requests, segments = [], 0
    generator, guard = build_generator(recipe.generator | overrides, where), MemoryGuard("Ask for {:,} or fewer.")
    for request in islice(generator.generate(options), options.limit):
        requests.append(request)
        segments += 0 if isinstance(request.segment_keys, Head) else len(request.segment_keys)
        if guard.is_due(len(request.segment_keys)):
            guard.check(
                f"{where} makes about", len(requests), min(generator.requests, options.limit or generator.requests)
            )
        if request.prompt_tokens > MAX_TOKENS:
            raise InputError(f"{where} makes a prompt of over {MAX_TOKENS:,} tokens. Ask for shorter parts.")
        if segments > MAX_SEGMENTS:
            raise InputError(f"{where} makes over {MAX_SEGMENTS:,} segments. Ask for fewer requests.")
    requests.sort(key=lambda request: request.arrival_s)
    for index, request in enumerate(requests):
        force_setattr(request, "id", str(index))
    return Trace(name=recipe.name, requests=requests)
