"""The figures that depend on how the requests lie in time: sessions, the loaded span, and overload."""

from collections.abc import Sequence
from itertools import pairwise, starmap
from operator import attrgetter, le

from kvsim.clock import PS_PER_S
from kvsim.record import Record

TIMED_OUT = "the client timed out"
_BACKLOG_SHARE = 0.05
_BACKLOG_GROWTH = 1.5
_FEWEST_WAITING = 10


def openers(records: Sequence[Record]) -> list[Record]:
    """The requests that follow no earlier turn."""
    first: dict[str, Record] = {}
    return [r for r in records if r.request.session is None or first.setdefault(r.request.session, r) is r]


def is_paced(starts: Sequence[Record]) -> bool:
    """False for a closed loop, in which everything is ready at once."""
    return any(record.arrival_ps != starts[0].arrival_ps for record in starts)


def session_times_s(records: Sequence[Record], warmup: int) -> list[float]:
    """A session that begins in the warm-up is left out, and so is one that was never served."""
    totals_ps: dict[str | None, int] = {}
    served, left_out = set(), {None, *(record.request.session for record in records[:warmup])}
    for record in records:
        if (session := record.request.session) not in left_out:
            start_ps = record.arrival_ps if session in totals_ps else record.sent_ps
            totals_ps[session] = totals_ps.get(session, 0) + (record.finish_ps or start_ps) - start_ps
            if not record.rejection:
                served.add(session)
    return [total_ps / PS_PER_S for session, total_ps in totals_ps.items() if session in served]


def loaded_s(records: Sequence[Record]) -> float:
    """The time in which at least one request was in flight."""
    total_ps = reach_ps = 0
    for record in _in_order(records, "sent_ps"):
        if (end_ps := record.finish_ps or 0) > reach_ps:
            total_ps += end_ps - max(record.sent_ps, reach_ps)
            reach_ps = end_ps
    return total_ps / PS_PER_S


def is_overloaded(records: Sequence[Record], starts: Sequence[Record]) -> bool:
    """Whether work piled up for as long as it kept coming, so that a longer trace would give longer latencies.

    A request counts as waiting from its arrival to its first token.
    """

    def waiting_at(time_ps: int) -> int:
        return sum([r.arrival_ps <= time_ps < (r.first_token_ps or r.finish_ps or 0) - PS_PER_S for r in records])

    least = max(_FEWEST_WAITING, _BACKLOG_SHARE * len(starts))
    if sum([record.rejection == TIMED_OUT for record in records]) >= least:
        return True
    ordered = _in_order(starts, "arrival_ps")
    first_ps, middle_ps, last_ps = (ordered[place].arrival_ps for place in (0, len(ordered) // 2, -1))
    if not is_paced(starts):
        return all(record.sent_ps == first_ps for record in starts) and 2 * waiting_at(first_ps) > len(starts)
    at_end = waiting_at(last_ps)
    return at_end >= least and at_end >= _BACKLOG_GROWTH * waiting_at(middle_ps)


def _in_order(records: Sequence[Record], field: str) -> Sequence[Record]:
    """Mostly they are already, and sorting millions takes much memory."""
    key = attrgetter(field)
    return records if all(starmap(le, pairwise(map(key, records)))) else sorted(records, key=key)
