"""The load generator: arrivals, sessions, and the cap on requests in flight."""

from collections import deque
from collections.abc import Callable
from functools import partial

import simpy

from kvsim.clock import NEVER_PS, to_ps
from kvsim.fleet.alarm import CLIENT, Alarm
from kvsim.record import Record
from kvsim_traces.pacing import scaled_arrivals_s


class Client:
    def __init__(
        self,
        env: simpy.Environment,
        records: list[Record],
        send: Callable[[Record], None],
        *,
        concurrency: int | None,
        time_scale: float,
        session_concurrency: int | None = None,
    ) -> None:
        self._env = env
        self._send = send
        self.arrivals_s = scaled_arrivals_s([record.request for record in records], time_scale)
        """The earliest time at which each request may be sent."""
        self._free_slots = len(records) if concurrency is None else concurrency
        self._is_capped = concurrency is not None
        self._ready: deque[Record] = deque()
        self._next_turn: dict[int, Record] = {}
        self._thinks_ps: dict[int, int] = {}  # by position, of the turns that follow a request in flight
        self._resumes_ps: dict[int, int] = {}  # by position, of the turns whose time is set
        self._openers: deque[Record] = deque()  # the requests that wait for no earlier turn
        last_turn: dict[str, int] = {}
        for record in records:
            session = record.request.session
            if session in last_turn:
                self._next_turn[last_turn[session]] = record
            else:
                self._openers.append(record)
            if session is not None:
                last_turn[session] = record.position
        self._unstarted: deque[Record] = deque()  # in a closed loop of sessions, those that wait for one to end
        if session_concurrency is not None:
            self.arrivals_s = [0.0] * len(records)
            while len(self._openers) > session_concurrency:
                self._unstarted.appendleft(self._openers.pop())
        self.open_loop = concurrency is None and not self._next_turn and not self._unstarted
        """Whether requests are sent at fixed times, whatever the answers to earlier ones."""
        self._waits_for_slots = self._is_capped or bool(self._unstarted)
        self._next_arrival_ps = self._due_ps(self._openers[0])
        Alarm(env, self._next_arrival_ps, CLIENT, self._arrive)

    def next_arrival_ps(self) -> int:
        return self._next_arrival_ps

    def earliest_send_ps(self) -> int:
        """It sends nothing before then, however soon the requests in flight end."""
        if self._waits_for_slots:
            return 0
        after_answer_ps = int(self._env.now) + min(self._thinks_ps.values()) if self._thinks_ps else NEVER_PS
        return min([self._next_arrival_ps, after_answer_ps, *self._resumes_ps.values()])

    def answered(self, record: Record) -> None:
        """The request will end for the client at its `finish_ps`, completed or rejected."""
        assert record.finish_ps is not None
        if turn := self._next_turn.pop(record.position, None):
            at_ps = max(record.finish_ps + self._thinks_ps.pop(turn.position), self._due_ps(turn))
            self._resumes_ps[turn.position] = at_ps
            Alarm(self._env, at_ps, CLIENT + 2, partial(self._resume, turn))
        elif self._unstarted:
            Alarm(self._env, record.finish_ps, CLIENT + 2, partial(self._resume, self._unstarted.popleft()))
        if self._is_capped:
            Alarm(self._env, record.finish_ps, CLIENT + 1, self._release)

    def _due_ps(self, record: Record) -> int:
        return to_ps(self.arrivals_s[record.position])

    def _arrive(self, alarm: Alarm) -> None:
        now_ps, openers = int(self._env.now), self._openers
        while openers and (due_ps := self._due_ps(openers[0])) <= now_ps:
            openers[0].arrival_ps = now_ps
            self._ready.append(openers.popleft())
        self._next_arrival_ps = due_ps if openers else NEVER_PS
        if openers:
            Alarm(self._env, due_ps, CLIENT, self._arrive)
        self._send_ready()

    def _resume(self, record: Record, alarm: Alarm) -> None:
        record.arrival_ps = int(self._env.now)
        self._resumes_ps.pop(record.position, None)
        self._ready.append(record)
        self._send_ready()

    def _release(self, alarm: Alarm) -> None:
        self._free_slots += 1
        self._send_ready()

    def _send_ready(self) -> None:
        while self._ready and self._free_slots > 0:
            self._free_slots -= 1
            record = self._ready.popleft()
            record.sent_ps = int(self._env.now)
            if turn := self._next_turn.get(record.position):
                self._thinks_ps[turn.position] = to_ps(turn.request.think_s)
            self._send(record)
