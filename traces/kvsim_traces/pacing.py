"""When requests are due once a trace is sped up or slowed down."""

from collections.abc import Iterable, Sequence

from kvsim_traces.trace import TraceRequest


def scaled_arrivals_s(requests: Iterable[TraceRequest], time_scale: float) -> list[float]:
    """A session moves as a whole, because users do not read or type faster when more of them arrive."""
    if time_scale == 1:
        return [request.arrival_s for request in requests]
    shifts_s: dict[str, float] = {}
    arrivals_s = []
    for request in requests:
        if request.session in shifts_s:
            arrivals_s.append(request.arrival_s + shifts_s[request.session])
        else:
            arrivals_s.append(request.arrival_s * time_scale)
            if request.session is not None:
                shifts_s[request.session] = arrivals_s[-1] - request.arrival_s
    return arrivals_s


def share_after_last_start(requests: Sequence[TraceRequest], time_scale: float) -> float:
    """The share of requests that are due when no new session or lone request is left to start."""
    arrivals_s = scaled_arrivals_s(requests, time_scale)
    starts_s: dict[object, float] = {}
    for position, request in enumerate(requests):
        starts_s.setdefault(position if request.session is None else request.session, arrivals_s[position])
    last_start_s = max(starts_s.values())
    return sum(arrival_s > last_start_s for arrival_s in arrivals_s) / len(requests)
