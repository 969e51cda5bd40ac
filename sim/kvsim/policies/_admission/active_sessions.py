from collections.abc import Iterator

from kvsim.policies import Queue, Waiting, admission, pair, require

from ._indexes import ByLength, num_tokens

pair("active-sessions", admission="active-sessions", eviction="ttl:ttl_s=15")


@admission("active-sessions")
class ActiveSessions:
    """Serve active sessions first, cheapest first, and admit another only while all active contexts fit in the pool.

    A session is active while it runs, and for `active_s` after. A request without a session is one of a single turn.
    """

    def __init__(self, active_s: float = 15.0, share: float = 0.9, tokens_per_s: float = 500.0) -> None:
        require(min(active_s, share, tokens_per_s) >= 0, "the settings must not be negative")
        self._active_s, self._share = active_s, share
        self._cheapest = ByLength(tokens_per_s)
        self._waiting: dict[str | None, set[Waiting]] = {}  # by session
        self._paused: dict[str | None, tuple[float, int]] = {}  # until when each is active, and its context

    def on_arrive(self, request: Waiting, now_s: float) -> None:
        self._cheapest.add(request)
        if request.session is not None:
            self._waiting.setdefault(request.session, set()).add(request)

    def on_preempt(self, request: Waiting, now_s: float) -> None:
        self.on_arrive(request, now_s)

    def on_admit(self, request: Waiting, cached_tokens: int, now_s: float) -> None:
        self._remove(request)
        self._paused.pop(request.session, None)

    def on_finish(self, request: Waiting, now_s: float) -> None:
        self._remove(request)
        if request.session is not None:
            self._paused[request.session] = now_s + self._active_s, num_tokens(request)

    def order(self, queue: Queue) -> Iterator[Waiting]:
        paused = self._paused = {session: pause for session, pause in self._paused.items() if pause[0] > queue.now_s}
        if paused:
            queue.ask_again_at(min(until_s for until_s, _ in paused.values()))
        room = self._share * queue.kv_tokens - sum(tokens for _, tokens in paused.values())
        room -= sum(request.prompt_tokens for request in queue.running)
        active = [request for session in paused.keys() & self._waiting.keys() for request in self._waiting[session]]
        yield from sorted(active, key=lambda request: (num_tokens(request) - request.cached_tokens, request.index))
        for request in self._cheapest.least_uncached_first(queue.tree) if len(active) < len(queue) else ():
            if request.session not in paused:
                if (room := room - request.prompt_tokens) < 0:
                    return
                yield request

    def _remove(self, request: Waiting) -> None:
        self._cheapest.remove(request)
        if (fellows := self._waiting.get(request.session)) is not None:
            fellows.discard(request)
            if not fellows:
                del self._waiting[request.session]
