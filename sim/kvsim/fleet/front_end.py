"""An engine's HTTP server: one event loop that takes requests in, tokenises them and streams their tokens out.

It works beside the engine's loop, so its time is added to what the client sees and leaves the schedule alone.
"""

from kvsim.hardware.costs import FrontEndCosts
from kvsim.record import Record

_MOST_IN_A_ROUND = 2048  # the connections that uvicorn accepts at a time


class _Round:
    """Requests that the loop finds ready together. It takes each a stage further in turn, so all end at once."""

    def __init__(self, start_ps: int) -> None:
        self.start_ps = self.end_ps = start_ps
        self.requests = 0


class FrontEnd:
    def __init__(self, costs: FrontEndCosts) -> None:
        self._costs = costs
        self._round = _Round(-1)
        self._free_ps = 0  # when it will have tokenised every prompt so far
        self.waited_ps = 0
        """The sum of the delays that requests have caused one another."""
        self._open: dict[int, tuple[int, _Round, int, int]] = {}

    def receive(self, record: Record, now_ps: int, streams: int) -> None:
        """`streams` are the requests to which it is sending tokens."""
        costs, current = self._costs, self._round
        if now_ps > current.start_ps or current.requests == _MOST_IN_A_ROUND:
            current = self._round = _Round(max(now_ps, current.end_ps))
        current.end_ps += costs.intake_ps
        current.requests += 1
        prompt_ps, backlog_ps = record.request.prompt_tokens * costs.token_ps, max(self._free_ps - now_ps, 0)
        self._free_ps = now_ps + backlog_ps + prompt_ps // costs.processes
        own_ps = costs.request_ps + prompt_ps + streams * costs.stream_ps
        self._open[record.position] = now_ps, current, own_ps, max(backlog_ps, current.start_ps - now_ps)

    def release(self, record: Record) -> int:
        """By how much it delayed that request. A wait behind others counts as far as the engine's queue was shorter."""
        received_ps, taken_in, own_ps, backlog_ps = self._open.pop(record.position)
        in_queue_ps = (record.admitted_ps or received_ps) - received_ps
        waited_ps = taken_in.end_ps - taken_in.start_ps - self._costs.intake_ps + max(backlog_ps - in_queue_ps, 0)
        self.waited_ps += waited_ps
        return self._costs.intake_ps + own_ps + waited_ps
