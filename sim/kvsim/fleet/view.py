"""The replicas as a router sees them."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import overload

from kvsim.cache.forest import Path
from kvsim.fleet.holders import Holders
from kvsim.fleet.replica import SimulatedReplica
from kvsim.fleet.stale import Lag, StaleReplica
from kvsim.policies import Fleet, Replica, Request
from kvsim.record import Record


class FleetView(Fleet):
    def __init__(self, replicas: Sequence[SimulatedReplica], lag: Lag | None) -> None:
        self._replicas, self._lag = replicas, lag
        self._stale = [StaleReplica(replica, lag) for replica in replicas] if lag else []
        self._views: tuple[Replica, ...] = tuple(self._stale or replicas)
        self._as_of_ps = 0
        self._changed = set(range(len(replicas)))  # the replicas add to it
        for replica in replicas:
            replica.changed = self._changed
        self._unreported: set[int] = set()
        self._holders: Holders | None = None
        self._used = 0  # the set of those that were sent a request before there were `_holders`

    def __len__(self) -> int:
        return len(self._views)

    def __iter__(self) -> Iterator[Replica]:
        return iter(self._views)

    @overload
    def __getitem__(self, index: int) -> Replica: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Replica]: ...
    def __getitem__(self, index: int | slice) -> Replica | Sequence[Replica]:
        return self._views[index]

    def __add__(self, other: Sequence[Replica]) -> tuple[Replica, ...]:
        """Routers that were written for a tuple of replicas may join and repeat it."""
        return self._views + tuple(other)

    def __radd__(self, other: Sequence[Replica]) -> tuple[Replica, ...]:
        return tuple(other) + self._views

    def __mul__(self, times: int) -> tuple[Replica, ...]:
        return self._views * times

    def __contains__(self, item: object) -> bool:
        if not isinstance(item, (SimulatedReplica, StaleReplica)):
            return False
        return item.index < len(self._views) and self._views[item.index] is item

    def changed(self, *, kv: bool = False) -> list[Replica]:
        self._take_changes()
        views, unreported = self._views, self._unreported
        if kv and not self._stale and self._replicas[0].scheduler.is_hybrid:  # a window that slides frees blocks
            unreported.update([view.index for view in views if view.in_flight])
        found = [views[index] for index in sorted(unreported) if index < len(views)]
        unreported.clear()
        return found

    def by_hit(self, request: Request) -> dict[int, int]:
        holders = self._holders or self._start_holders()
        self._take_changes()
        return holders.by_hit(request, (1 << len(self._views)) - 1, self._as_of_ps)

    def lose(self, count: int) -> None:
        self._views = self._views[:-count]

    def advance(self, now_ps: int) -> None:
        """A request is about to be routed."""
        if self._lag is None:
            self._as_of_ps = now_ps
        elif now_ps >= self._as_of_ps + self._lag.period_ps:
            self._as_of_ps = now_ps - now_ps % self._lag.period_ps
            for view in self._stale:
                view.refresh(self._as_of_ps)

    def note_sent(self, index: int, record: Record, path: Path) -> None:
        self._changed.add(index)
        if self._stale:
            self._stale[index].note_sent(record, path)
        if self._holders:
            self._holders.note_sent(index, record, path, self._as_of_ps)
        else:
            self._used |= 1 << index

    def _take_changes(self) -> None:
        if self._holders and not self._stale and self._replicas[0].is_plain:
            for index in self._changed:
                self._holders.note_victims(index, self._replicas[index].next_victims())
        self._unreported |= self._changed
        self._changed.clear()

    def _start_holders(self) -> Holders:
        holders = self._holders = Holders(self._views, are_plain=self._replicas[0].is_plain, unknown=self._used)
        for index in range(len(self._views)):
            if self._stale:
                self._stale[index].on_loss = partial(holders.note_loss, index)
            else:
                manager = self._replicas[index].scheduler.kv_cache_manager
                manager.eviction_listeners.append(partial(holders.note_loss, index))
        return holders
