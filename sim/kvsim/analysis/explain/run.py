"""`kvsim.explain`."""

import dataclasses
import gc
import os
from collections import Counter
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any, Unpack

import msgspec

from kvsim.analysis.explain import ledger
from kvsim.analysis.explain.combinations import best_combination
from kvsim.analysis.explain.divergence import TracePrompts
from kvsim.analysis.explain.one_request import RequestWatcher
from kvsim.analysis.explain.result import EXPLANATION_FORMAT, Explanation
from kvsim.analysis.explain.suggestions import Change, candidates, for_prefill_workers, partners
from kvsim.analysis.explain.summary import ExplanationSummary
from kvsim.analysis.explain.watcher import Watcher
from kvsim.experiments.config import resolve_config
from kvsim.experiments.display import METRICS
from kvsim.experiments.keywords import GivenWorkload, OneEach, takes_settings
from kvsim.experiments.loading import LoadedRun, load_run
from kvsim.experiments.running import simulate
from kvsim.experiments.simulation import Progress, part_of
from kvsim.experiments.summary import RunSummary
from kvsim.experiments.traces import TraceCache
from kvsim.policies._objects import is_policy_object
from kvsim_traces.errors import InputError
from kvsim_traces.output import check_writable

_OUTCOME = ("hit_ratio", "ttft_mean_s", "ttft_p99_s", "e2e_mean_s", "requests_per_s", "rejected")
_LEAST_GAIN = 0.001
_RUNS_PER_CHANGE = 3
_MOST_RUNS = 30  # for the progress bar, until the first run has shown which changes are worth trying


@takes_settings()
def explain(
    workload: GivenWorkload,
    *,
    suggest: bool = True,
    request: str | int | None = None,
    out: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
    **settings: Unpack[OneEach],
) -> Explanation:
    """Simulate like `kvsim.run`, put each missed token down to one cause, and simulate the changes that might help.

    `suggest=False` saves those further simulations. So does `request`, the id of one request whose wait and
    evictions are to be shown. Bad input raises `kvsim.InputError`.
    """
    if out is not None:
        check_writable(Path(out))
    traces = TraceCache()
    run = load_run(resolve_config(workload, settings), traces)
    cached = run.prefill_run  # under disaggregation, the hits are the prefill workers'
    watcher = Watcher(cached) if request is None else RequestWatcher(cached, str(request))
    suggest = suggest and request is None
    baseline = simulate(run, part_of(progress, 0, _MOST_RUNS + 1 if suggest else 3), watcher).summary
    prompts = TracePrompts(run.trace, run.forest)
    entries = ledger.make_entries(cached, watcher, prompts.divergences)
    figures = ledger.figures(entries)
    groups = {label: ledger.groups(entries, label) for label in ledger.LABELS}
    sites = prompts.sites(entry.record.position for entry in entries)

    tokens = Counter(figures["causes"])
    for site in sites:
        tokens[site["kind"]] += site["reusable_tokens"]
    changes = list(candidates(cached, prompts, tokens, figures["prompt_tokens"])) if suggest and entries else []
    extra = [change for change in partners(cached) if change not in changes] if changes else []
    changes, extra = ([*map(for_prefill_workers, some)] if run.prefill else some for some in (changes, extra))
    variants = _Variants(run, settings, traces)
    runs = min(_RUNS_PER_CHANGE * len(changes) + 2, _MOST_RUNS)  # a guess, so the last part is kept for the end
    shares = (part_of(progress, before, runs + 1) if before < runs else None for before in count(1))
    without_cache = _outcome(variants.simulate(Change("", {"policy": "no-cache"}), next(shares)))
    alone = [(change, found) for change in changes + extra if (found := variants.outcome(change, next(shares)))]
    alone = [(variants.with_notice(change), found) for change, found in alone]
    suggestions = [
        {"change": change.words, "caveat": change.caveat, "hit_ratio_gain": gain, **found}
        for change, found in alone
        if (gain := (found["hit_ratio"] or 0) - baseline["hit_ratio"]) >= _LEAST_GAIN
    ]
    combination = best_combination(alone, _outcome(baseline), lambda change: variants.outcome(change, next(shares)))

    summary: ExplanationSummary = {
        **EXPLANATION_FORMAT.header(),
        **figures,
        "block_tokens": cached.scheduler.block_tokens,
        "with_cache": _outcome(baseline),
        "without_cache": without_cache,
        "groups": groups,
        "memory": ledger.memory(cached, watcher),
        "concurrency": ledger.concurrency(cached, watcher, entries),
        "evictions": [row for label in groups if groups[label] for row in ledger.evictions(entries, label)],
        "eviction_ages": ledger.eviction_ages(entries),
        "divergences": sites,
        "changes_tried": len(changes),
        "suggestions": sorted(suggestions, key=lambda suggestion: suggestion["hit_ratio_gain"], reverse=True),
        "combination": combination,
        "request": watcher.story() if isinstance(watcher, RequestWatcher) else None,
        "warnings": [*baseline["warnings"], *variants.warnings],
        "run": baseline,
    }
    explanation = Explanation(summary, entries)
    if progress:
        progress(1, 1)
    if out is not None:
        explanation.save(out)
    return explanation


class _Variants:
    """Simulates the run again with a change."""

    def __init__(self, run: LoadedRun, given: Mapping[str, Any], traces: TraceCache) -> None:
        self.warnings: list[str] = []
        self._workload, self._traces = run.workload, traces
        self._notice: str | None = None
        classes = {name: value for name, value in given.items() if is_policy_object(value)}
        self._settings = msgspec.structs.asdict(run.settings) | classes | {"warmup": run.warmup}

    def simulate(self, change: Change, progress: Progress | None) -> RunSummary:
        gc.collect()  # a run leaves its cycles behind, and does not collect while it runs
        config = resolve_config(self._workload, {**self._settings, **change.settings})
        if change.rewrite is not None:
            return simulate(load_run(dataclasses.replace(config, workload=change.rewrite())), progress).summary
        return simulate(load_run(config, self._traces), progress).summary

    def outcome(self, change: Change, progress: Progress | None) -> dict[str, float | None] | None:
        try:
            run = self.simulate(change, progress)
        except InputError as error:  # the user did not ask for this run, so it must not cost them the others
            self.warnings.append(f'"{change.words}" was not simulated: {error}')
            return None
        if "reuse" in change.settings:
            self._notice = run["segment_reuse"]["notice"]
        return _outcome(run)

    def with_notice(self, change: Change) -> Change:
        return change._replace(caveat=self._notice) if "reuse" in change.settings else change


def _outcome(run: Mapping[str, Any]) -> dict[str, float | None]:
    return {name: METRICS[name].value(run) for name in _OUTCOME} | {"overloaded": run["overloaded"]}
