"""What `kvsim.plan` returns."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec

from kvsim.experiments.display import OVERLOAD, Section, duration, overload_mark, overload_note
from kvsim.experiments.result import Result
from kvsim.experiments.stored import SavableResult, StoredFormat, SummaryHeader
from kvsim.experiments.summary import RunSummary
from kvsim.experiments.table import write_csv

if TYPE_CHECKING:
    import pandas as pd

PLAN_FORMAT = StoredFormat("plan", 1)
_MOST_SHOWN = 16


class ProbeRow(TypedDict):
    """One run of the search."""

    rate_per_s: float | None
    """None in a closed loop, whose load is `concurrency`."""
    time_scale: float
    concurrency: int | None
    gpus: int
    replicas: int
    tp: int
    kv_tokens: int
    kv_gib: float
    holds: bool
    attainment: float
    goodput_per_s: float
    ttft_tail_s: float | None
    tpot_tail_s: float | None
    hit_ratio: float
    rejected: int
    session_concurrency: int | None
    """Results of the first release lack this and the keys after it."""
    overloaded: bool
    missed: str | None


class CandidateRow(TypedDict):
    """One deployment, at the least size at which it held, or else at the largest that was tried."""

    label: str
    settings: dict[str, Any]
    gpus: int
    dollars_per_hour: float | None
    holds: bool
    command: str
    prefill_command: str | None
    gpu: str
    dollars_per_million_tokens: float | None
    """Of prompts and outputs together."""
    dollars_per_million_output_tokens: float | None
    attainment: float
    ttft_tail_s: float | None
    tpot_tail_s: float | None
    hit_ratio: float
    overloaded: bool
    stopped_early: bool
    """Its figures are of the requests that had ended when the targets went out of reach."""
    why: str | None


class BadEnd(TypedDict):
    slowdown: float
    replicas: int | None
    """Of the same deployment. None if no number within `max_gpus` holds."""
    gpus: int | None


class PlanSummary(SummaryHeader):
    find: str
    targets: dict[str, Any]
    load_unit: str
    conclusion: str
    answer: ProbeRow | None
    command: str | None
    warnings: list[str]
    probes: list[ProbeRow]
    run: RunSummary | None
    launch: list[str]
    """Results of the first release lack this and the keys after it."""
    candidates: list[CandidateRow]
    """Only a search for the cost has any."""
    reused: int
    bad_end: BadEnd | None
    """None without an answer or an expected error."""


class CapacityPlan(SavableResult[PlanSummary]):
    """`summary` is what `kvsim plan --json` prints. `result` is the run at the answer, or None if nothing held.

    `save` writes `summary.json`, `probes.csv` and that run, as `run`.
    """

    _format = PLAN_FORMAT

    def __init__(self, summary: PlanSummary, result: Result | None = None) -> None:
        super().__init__(summary)
        self.result = result

    @property
    def probes(self) -> "pd.DataFrame":
        """One row per run of the search, in the order in which they were tried."""
        import pandas as pd

        return pd.DataFrame(self.summary["probes"])

    @property
    def candidates(self) -> "pd.DataFrame":
        """One row per deployment of a search for the cheapest, in that order. Other searches have none."""
        import pandas as pd

        return pd.DataFrame(self.summary.get("candidates", []), columns=list(CandidateRow.__annotations__))

    def _write_tables(self, folder: Path) -> None:
        probes = self.summary["probes"]
        write_csv(folder / "probes.csv", probes[0], (probe.values() for probe in probes))
        if rows := self.summary.get("candidates"):
            flat = ({**row, "settings": msgspec.json.encode(row["settings"]).decode()}.values() for row in rows)
            write_csv(folder / "candidates.csv", rows[0], flat)
        if self.result:
            self.result.save(folder / "run")

    def _sections(self) -> list[Section]:
        return plan_sections(self.summary)


def findings(summary: PlanSummary) -> list[str]:
    bad_end, answer = summary.get("bad_end"), summary["answer"]
    if answer is None:
        return [summary["conclusion"]]
    overload = [f"That run is overloaded. {OVERLOAD}"] * bool(answer.get("overloaded"))
    return [summary["conclusion"], *overload, *([_describe_bad_end(bad_end, answer["gpus"])] if bad_end else [])]


def _describe_bad_end(bad_end: BadEnd, gpus: int) -> str:
    case = f"At the bad end of the expected error (--slowdown {bad_end['slowdown']})"
    if bad_end["gpus"] is None:
        return f"{case}, no number of these replicas holds."
    if bad_end["gpus"] == gpus:
        return f"{case}, it still holds."
    return f"{case}, it takes {bad_end['replicas']} replicas, on {bad_end['gpus']} GPUs."


def plan_sections(summary: PlanSummary) -> list[Section]:
    launch = summary.get("launch") or list(filter(None, [summary["command"]]))
    table = candidate_table(summary) if summary.get("candidates") else probe_table(summary)
    return [Section(notes=findings(summary)), *[Section(notes=launch)] * bool(launch), table]


def candidate_table(summary: PlanSummary, *, whole: bool = False) -> Section:
    """Of a long list, the cheapest that hold and the cheapest that do not."""
    every, tail = _distinct(summary["candidates"]), f"p{summary['targets']['attainment'] * 100:g}"
    telling = every if whole else _telling(every)
    held, failed = ([row for row in telling if row["holds"] == holds] for holds in (True, False))
    kept = held[: max(_MOST_SHOWN // 2, _MOST_SHOWN - len(failed))]
    kept += sorted(failed, key=lambda row: -row["attainment"])[: _MOST_SHOWN - len(kept)]
    shown = [row for row in every if whole or row in kept]
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "gpus": ("GPUs", str),
        "dollars_per_hour": ("an hour", spell_dollars),
        "dollars_per_million_tokens": ("1M tokens", spell_dollars),
        "ttft_tail_s": (f"TTFT {tail}", duration),
        "tpot_tail_s": (f"TPOT {tail}", duration),
        "attainment": ("within", "{:.1%}".format),
    }
    columns = {key: column for key, column in columns.items() if any(row.get(key) is not None for row in shown)}
    rows = [
        [
            row["label"] + overload_mark(row),
            row["why"] or "holds",
            *("-" if row.get(key) is None else spell(row.get(key)) for key, (_, spell) in columns.items()),
        ]
        for row in shown
    ]
    notes = overload_note(shown)
    if any(row["stopped_early"] for row in shown):
        notes.append("A run that could no longer hold was stopped, and its figures are of the requests up to then.")
    notes += [f"{len(every) - len(shown):,} more are in the JSON."] * (len(every) > len(shown))
    return Section("", ["candidate", "verdict", *(title for title, _ in columns.values())], rows, notes, 2)


def _distinct(rows: list[CandidateRow]) -> list[CandidateRow]:
    """Candidates that differ only in their router are the same at one replica."""
    by_settings: dict[str, CandidateRow] = {}
    for row in rows:
        by_settings.setdefault(repr(sorted(row["settings"].items())), row)
    return list(by_settings.values())


def _telling(rows: list[CandidateRow]) -> list[CandidateRow]:
    """Without those that add a choice to an earlier one, and end with its cost and its verdict."""
    kept: list[CandidateRow] = []
    for row in rows:
        alike = (other for other in kept if all(other.get(key) == row.get(key) for key in ("gpus", "gpu", "why")))
        if not any(set(other["label"].split()) < set(row["label"].split()) for other in alike):
            kept.append(row)
    return kept


def probe_table(summary: PlanSummary) -> Section:
    tail = f"p{summary['targets']['attainment'] * 100:g}"
    first = summary["probes"][0]
    closed = "session_concurrency" if first.get("session_concurrency") else "concurrency"
    load = closed if first["rate_per_s"] is None else "rate_per_s"
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        load: (summary["load_unit"], "{:,}".format if load == closed else spell_rate),
        "replicas": ("replicas", str),
        "tp": ("TP", str),
        "kv_tokens": ("KV tokens", "{:,}".format),
        "ttft_tail_s": (f"TTFT {tail}", duration),
        "tpot_tail_s": (f"TPOT {tail}", duration),
        "hit_ratio": ("hit ratio", "{:.1%}".format),
        "attainment": ("within targets", "{:.1%}".format),
        "goodput_per_s": ("goodput/s", spell_rate),
        "holds": ("holds", {True: "yes", False: "no"}.__getitem__),
        "missed": ("mostly missed", str),
    }
    probes = sorted(
        summary["probes"], key=lambda row: (row["tp"], row["replicas"], row["kv_tokens"], row.get(load) or 0)
    )
    rows = [
        ["-" if row.get(key) is None else spell(row.get(key)) for key, (_, spell) in columns.items()] for row in probes
    ]
    for cells, row in zip(rows, probes, strict=True):
        cells[-1] += overload_mark(row)
    notes = overload_note(probes)
    return Section(header=[title for title, _ in columns.values()], rows=rows, notes=notes, text_columns=0)


def spell_dollars(dollars: float) -> str:
    return f"${dollars:,.2f}" if dollars >= 0.1 else f"${dollars:.2g}"


def spell_rate(per_s: float) -> str:
    return f"{per_s:.3g}" if per_s < 100 else f"{per_s:,.0f}"
