"""Whether a run keeps its latency targets, and if not, why."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from kvsim.clock import PS_PER_S
from kvsim.experiments.load_figures import openers
from kvsim.experiments.percentile import percentile
from kvsim.experiments.targets import Targets
from kvsim.record import Record

_STALL_TPOTS = 3  # a gap of that many of its own TPOTs is a prefill's doing


class Goal(NamedTuple):
    attainment: float
    """The share that must meet the targets: of each tenant with its own, of the others, and after a loss."""
    stops_early: bool = False
    """The run ends once that share is out of reach."""


class Judgement(TypedDict):
    holds: bool
    attainment: float
    """Of the group of requests that did worst."""
    group: str
    ttft_tail_s: float | None
    tpot_tail_s: float | None
    misses: dict[str, int]
    """By target and cause, as in `TTFT: queueing`, the commonest first."""
    stopped_early: bool


class Judge:
    """It hears of each request as it ends."""

    def __init__(
        self,
        records: Sequence[Record],
        arrivals_s: Sequence[float],
        warmup: int,
        targets: Targets,
        goal: Goal,
        lost_s: float | None,
        least_tpot_s: float,
    ) -> None:
        """`lost_s` is when a replica fails, if one does. `least_tpot_s` is that of a request on an idle engine."""
        self._least_tpot_s = least_tpot_s
        self._targets, self._goal, self._warmup, self._arrivals_s = targets, goal, warmup, arrivals_s
        self._lost_s = math.inf if lost_s is None else lost_s
        self._sizes = Counter(group for record in records[warmup:] for group in self._groups(record))
        self._ended: Counter[str] = Counter()
        self._missed: Counter[str] = Counter()
        self._causes: Counter[str] = Counter()
        self._ttft_s: list[float] = []
        self._tpot_s: list[float] = []
        self._paced = len({arrivals_s[record.position] for record in openers(records)}) > 1

    def is_hopeless_after(self, record: Record, front_end_ps: int) -> bool:
        """`front_end_ps` is the part of its TTFT that the front end took."""
        if record.position < self._warmup:
            return False
        groups, causes = self._groups(record), self._causes_of(record, front_end_ps)
        self._ended.update(groups)
        if not causes:
            return False
        self._causes.update(causes)
        self._missed.update(groups)
        return self._goal.stops_early and any(self._share(g, self._sizes) < self._goal.attainment for g in groups)

    def judgement(self) -> Judgement:
        group = min(self._ended, key=lambda name: self._share(name, self._ended))
        attainment = self._share(group, self._ended)
        return {
            "holds": attainment >= self._goal.attainment,
            "attainment": attainment,
            "group": group,
            "ttft_tail_s": _quantile(self._ttft_s, self._goal.attainment),
            "tpot_tail_s": _quantile(self._tpot_s, self._goal.attainment),
            "misses": dict(self._causes.most_common()),
            "stopped_early": self._ended != self._sizes,
        }

    def _share(self, group: str, sizes: Counter[str]) -> float:
        return (sizes[group] - self._missed[group]) / sizes[group]

    def _groups(self, record: Record) -> list[str]:
        tenant, own = record.request.tenant, self._targets.by_tenant
        group = f"tenant {tenant}" if tenant in own else "the other tenants" if own else "all requests"
        return [group, f"{group} after the loss"] if self._arrivals_s[record.position] >= self._lost_s else [group]

    def _causes_of(self, record: Record, front_end_ps: int) -> list[str]:
        if record.rejection:
            return [f"not served: {record.rejection}"]
        since_ps, first_ps = record.arrival_ps if self._paced else record.sent_ps, record.first_token_ps or 0
        self._ttft_s.append((first_ps - since_ps) / PS_PER_S)
        if record.request.output_tokens > 1:
            self._tpot_s.append(record.tpot_s)
        ttft, tpot = self._targets.misses(record, paced=self._paced)
        causes = []
        if ttft and 2 * front_end_ps > first_ps - since_ps:
            causes.append("TTFT: front end")
        elif ttft:
            waited = 2 * ((record.admitted_ps or since_ps) - since_ps) > first_ps - since_ps
            by_memory = record.waited_for == "KV memory" if waited else record.preemptions
            causes.append(f"TTFT: {'KV memory' if by_memory else 'queueing' if waited else 'prefill'}")
        if tpot:
            stalled = record.max_token_gap_ps > _STALL_TPOTS * record.tpot_s * PS_PER_S
            cause = "KV memory" if record.preemptions else "prefill" if stalled else "decode"
            causes.append(f"TPOT: {'decode' if self._targets.of(record).tpot_s < self._least_tpot_s else cause}")
        return causes


def _quantile(values: list[float], share: float) -> float | None:
    return percentile(sorted(values), 100 * share) if values else None
