import math
from collections.abc import Iterable

from kvsim.policies import Engine, Queue, Waiting, admission, require

from ._indexes import Indexed, SortedMembers

_JUDGED_TOKENS = 32_768  # more than a pass admits, so that a cycle need not look at the whole queue


@admission("deadline")
class Deadline(Indexed):
    """Serve the earliest deadline first, and reject a request whose predicted prefill can no longer meet its own.

    `default_s` is the TTFT that a request without a deadline is taken to ask for. A share `margin` of that time is
    kept in hand, since a request also waits for the step under way.
    """

    def __init__(self, default_s: float | None = None, margin: float = 0.25) -> None:
        require(default_s is None or default_s > 0, "default_s must be above 0")
        require(0 <= margin < 1, "margin must be from 0 to below 1")
        self._default_s, self._margin = default_s or math.inf, margin
        warning = "No request has a deadline, so `deadline` is arrival order. Give deadline:default_s=SECONDS."
        self.warnings_without = {} if default_s else {"deadline_s": warning}
        self._index: SortedMembers = SortedMembers(lambda request: (self._deadline_s(request), request.index))

    def on_attach(self, engine: Engine) -> None:
        self._engine = engine

    def order(self, queue: Queue) -> Iterable[Waiting]:
        """A request is judged when it comes near the head, behind the prefills that go first."""
        earliest_first, ahead_s, ahead_tokens, next_s = self._index.of(queue.tree), 0.0, 0, math.inf
        for request in earliest_first:
            allowed_s = (1 - self._margin) * (self._deadline_s(request) - request.arrival_s)
            if allowed_s == math.inf or ahead_tokens > _JUDGED_TOKENS:
                break
            cached = request.cached_tokens
            done_s = ahead_s + self._engine.prefill_s(request.prompt_tokens - cached, cached)
            if queue.now_s > (last_start_s := request.arrival_s + allowed_s - done_s):
                self._engine.reject(request, "their deadline could not be met")
            else:
                ahead_s, ahead_tokens = done_s, ahead_tokens + request.prompt_tokens - cached
                next_s = min(next_s, last_start_s)
        if next_s < math.inf:
            queue.ask_again_at(math.nextafter(next_s, math.inf))
        return iter(earliest_first)

    def _deadline_s(self, request: Waiting) -> float:
        if request.generated_tokens:  # it has had its first token, and was preempted
            return math.inf
        return request.arrival_s + self._default_s if request.deadline_s is None else request.deadline_s
