"""Whether the order of some runs outlasts their expected errors."""

from collections.abc import Mapping
from typing import Any

_SHARED = ("gpu", "engine", "model", "gpus_per_replica", "ranks")


def survives_error(better: Mapping[str, Any], worse: Mapping[str, Any], latency: str = "ttft_s") -> bool | None:
    """Runs on the same deployment err together, so each end is set against its like. Others must not overlap."""
    one, other = (run.get("expected_error", {}).get(latency) for run in (better, worse))
    if not (one and other):
        return None
    if _deployment(better) == _deployment(worse):
        return bool(one[0] < other[0] and one[1] < other[1])
    return bool(one[1] < other[0])


def ranking_note(runs: Mapping[str, Mapping[str, Any]]) -> list[str]:
    """Of the run with the lowest mean TTFT, among those that serve as many requests as the first."""
    most_rejected = next(iter(runs.values()))["rejected"]
    served = {name: run for name, run in runs.items() if run["ttft_s"]["mean"] and run["rejected"] <= most_rejected}
    if len(served) < 2:
        return []
    best = min(served, key=lambda name: served[name]["ttft_s"]["mean"])
    verdicts = {name: survives_error(served[best], run) for name, run in served.items() if name != best}
    if None in verdicts.values():
        return []
    if doubted := [name for name, survives in verdicts.items() if not survives]:
        return [f"{best} has the lowest mean TTFT, but within the expected error, {', '.join(doubted)} may match it."]
    return [f"{best} has the lowest mean TTFT, and that survives the expected error."]


def _deployment(run: Mapping[str, Any]) -> list[object]:
    return [*(run["config"].get(key) for key in _SHARED), "accept_rate" in run, "prefill" in run]
