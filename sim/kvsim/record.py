"""What became of one request."""

from typing import Final

from kvsim.clock import PS_PER_S
from kvsim_traces.trace import TraceRequest

_NOT_YET: Final = -(2**60)


class Record:
    """Filled in as the request goes. A replay on a real engine fills the same fields, as far as it can see them.

    Once compiled, it holds each `int` in place, but an `int | None` as an object of its own. The properties spare it
    those, which would nearly double its size.
    """

    __slots__ = (
        *("_admitted_ps", "_finish_ps", "_finish_step", "_first_token_ps", "_first_token_step", "arrival_ps"),
        *("cached_tokens", "loaded_tokens", "max_token_gap_ps", "position", "preemptions", "prefill_replica"),
        *("rehit_tokens", "rejection", "replica", "request", "reused_segments", "sent_ps", "waited_for"),
    )

    def __init__(self, request: TraceRequest, position: int, arrival_ps: int = 0, sent_ps: int = 0) -> None:
        self.request = request
        self.position = position
        """Its place in the trace."""
        self.replica: int | None = None
        """Under data parallelism, its rank, counted over all replicas. Under disaggregation, its decode worker."""
        self.prefill_replica: int | None = None
        self.arrival_ps = arrival_ps
        """When the client wanted to send it. For a later turn, that is after the pause."""
        self.sent_ps = sent_ps
        self._admitted_ps = _NOT_YET
        self._first_token_ps = _NOT_YET
        self._finish_ps = _NOT_YET
        self.cached_tokens = 0
        """The hit at its first admission."""
        self.loaded_tokens: tuple[int, ...] = ()
        """The part of that hit which came from each tier, if any did."""
        self.reused_segments: tuple[tuple[int, int], ...] = ()
        """Each segment that a tier gave it: its place in the prompt's list, and the tokens that it saved."""
        self.rehit_tokens = 0
        """The hits when it resumed after preemptions, mostly on its own blocks."""
        self.preemptions = 0
        self.max_token_gap_ps = 0
        """Its longest wait between two tokens."""
        self.waited_for: str | None = None
        """What last kept its engine's queue waiting before it was first admitted: see `Scheduler.blocked_by`."""
        self._first_token_step = _NOT_YET
        self._finish_step = _NOT_YET
        self.rejection: str | None = None
        """Why the engine would not serve it, in words that many requests can share."""

    @property
    def admitted_ps(self) -> int | None:
        return None if self._admitted_ps == _NOT_YET else self._admitted_ps

    @admitted_ps.setter
    def admitted_ps(self, value: int | None) -> None:
        self._admitted_ps = _NOT_YET if value is None else value

    @property
    def first_token_ps(self) -> int | None:
        return None if self._first_token_ps == _NOT_YET else self._first_token_ps

    @first_token_ps.setter
    def first_token_ps(self, value: int | None) -> None:
        self._first_token_ps = _NOT_YET if value is None else value

    @property
    def finish_ps(self) -> int | None:
        return None if self._finish_ps == _NOT_YET else self._finish_ps

    @finish_ps.setter
    def finish_ps(self, value: int | None) -> None:
        self._finish_ps = _NOT_YET if value is None else value

    @property
    def first_token_step(self) -> int | None:
        return None if self._first_token_step == _NOT_YET else self._first_token_step

    @first_token_step.setter
    def first_token_step(self, value: int | None) -> None:
        self._first_token_step = _NOT_YET if value is None else value

    @property
    def finish_step(self) -> int | None:
        return None if self._finish_step == _NOT_YET else self._finish_step

    @finish_step.setter
    def finish_step(self, value: int | None) -> None:
        self._finish_step = _NOT_YET if value is None else value

    @property
    def session_key(self) -> object:
        """What the turns of a session share. A request outside any session is a session of its own."""
        return self if self.request.session is None else self.request.session

    @property
    def tpot_s(self) -> float:
        """For a request that was served, with more than one token."""
        return ((self.finish_ps or 0) - (self.first_token_ps or 0)) / (self.request.output_tokens - 1) / PS_PER_S

    @property
    def moved_segments(self) -> int:
        """How many segments it reused elsewhere than at the start of its prompt."""
        return sum(place > 0 for place, _ in self.reused_segments)
