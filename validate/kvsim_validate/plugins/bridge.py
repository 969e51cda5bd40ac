"""What the two plug-ins share: the policy host, its clock, and the requests as policies know them."""

import json
import math
import os
import time
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple, cast

from kvsim.policies import Waiting
from kvsim.policies._evictor import Evictor
from kvsim.policies._files import UserFile
from kvsim.policies._host import PolicyHost
from kvsim.policies._live_prefix import PoolStore, PrefixStore, Release
from kvsim.policies._loading import load_policy
from kvsim.policies._queue import KVUsage
from kvsim.policies._tokens import Tokens
from kvsim_validate.plugins.launch import SETTINGS_VARIABLE, PluginSettings, request_id
from kvsim_validate.plugins.status import Status

_STATUS_INTERVAL_S = 1.0


class _Facts(NamedTuple):
    id: str
    tenant: str | None
    session: str | None
    priority: int
    max_tokens: int | None
    deadline_s: float | None
    hints: Mapping[str, Any] | None
    output_tokens: None = None


class Bridge(ABC):
    """The host's `World`. A handle is the engine's own request object."""

    def __init__(self, block_tokens: int, kv_tokens: int) -> None:
        self.block_tokens = block_tokens
        self.kv_tokens = kv_tokens
        self.settings = PluginSettings(**json.loads(os.environ[SETTINGS_VARIABLE]))
        self.status = Status(self.settings.admission, self.settings.eviction)
        started_s = time.monotonic()
        self.clock: Callable[[], float] = lambda: time.monotonic() - started_s
        self.waiting: dict[Any, Waiting] = {}
        self.running: dict[Any, Waiting] = {}
        self._admitted_s: dict[Any, float] = {}
        self._written_s = started_s
        ran: dict[Path, UserFile] = {}
        self._admission = load_policy("admission", self.settings.admission, ran) if self.settings.admission else None
        self._eviction = load_policy("eviction", self.settings.eviction, ran) if self.settings.eviction else None
        self.pool_store: PoolStore | None = None
        self._earlier_counters: Counter[str] = Counter()
        self._start_policies()

    @abstractmethod
    def cached_tokens(self, handle: Any, start: int, end: int) -> int: ...

    @abstractmethod
    def kv_usage(self) -> KVUsage: ...

    @abstractmethod
    def output_ids(self, handle: Any) -> Sequence[int]: ...

    def generated_tokens(self, handle: Any) -> int:
        return len(self.output_ids(handle))

    def now_s(self) -> float:
        return self.clock()

    def begin_cycle(self) -> None:
        self.status.cycles += 1

    @property
    def evictor(self) -> Evictor:
        assert self.host.evictor is not None
        return self.host.evictor

    def forget(self) -> None:
        """The cache was reset. If the engine is idle the policies start afresh too, so that repeats are alike."""
        if not self.waiting and not self.running:
            self._earlier_counters.update(self.host.counters)
            self._start_policies()

    def _start_policies(self) -> None:
        seed, curve = self.settings.seed, self.settings.prefill_curve
        self.host = PolicyHost(self, self._admission, self._eviction, seed=seed, prefill_curve=lambda: curve or None)

    def arrived(
        self,
        handle: Any,
        prompt: Sequence[int],
        *,
        namespace: tuple[object, ...],
        hints: Mapping[str, object] | None,
        max_tokens: int | None,
        id: str,
        priority: int,
    ) -> None:
        """Prompts share KV only within one `namespace`, such as a cache salt and a LoRA adapter."""
        keys = array("q", prompt)
        if any(namespace):
            keys[0] = int.from_bytes(blake2b(repr((namespace, keys[0])).encode(), digest_size=8).digest(), signed=True)
        hints = hints or {}
        given = (hints.get("kvsim_tenant"), hints.get("kvsim_session"))
        tenant, session = (None if value is None else str(value) for value in given)  # a client's JSON can be anything
        shown_max_tokens = None if hints.get("kvsim_hide_max_tokens") else max_tokens
        facts = _Facts(request_id(hints, id), tenant, session, priority, shown_max_tokens, *_deadline_and_hints(hints))
        self.waiting[handle] = self.host.arrived(handle, facts, _as_tokens(keys))
        self.status.arrivals += 1

    def admitted(self, handle: Any, cached_tokens: int) -> None:
        request = self.running[handle] = self.waiting.pop(handle)
        self._admitted_s[handle] = self.now_s()
        self.host.admitted(request, cached_tokens)
        self.status.admissions += 1

    def preempted(self, handle: Any) -> None:
        request = self.waiting[handle] = self.running.pop(handle)
        self.host.preempted(request)

    def finished(self, handle: Any) -> None:
        self.host.finished((self.running if handle in self.running else self.waiting).pop(handle))
        self._admitted_s.pop(handle, None)
        self.status.finished += 1
        if not (self.running or self.waiting) or time.monotonic() - self._written_s > _STATUS_INTERVAL_S:
            with suppress(OSError):  # a full disk is no reason to stop serving
                self.write_status()

    def admitted_s(self, handle: Any) -> float:
        return self._admitted_s.get(handle, self.now_s())

    def release(self, handle: Any) -> Release:
        """The record of a request letting go of its KV now."""
        request = self.running.get(handle) or self.waiting[handle]
        keys = array("q", cast(Sequence[int], request._tokens.keys))
        keys.extend(self.output_ids(handle))
        return Release(request, _as_tokens(keys), self.now_s())

    def order(self) -> list[Any]:
        """The whole answer at once, because admitting changes the cache that the policy is looking at."""
        return [request._handle for request in self.host.order()]

    def preemption_order(self, handles: Iterable[Any]) -> list[Any]:
        return self.host.preemption_order([self.running[handle] for handle in handles])

    def next_victim(self, store: PrefixStore) -> Any:
        self.status.evictions += 1
        return self.evictor.next_victim(store)

    def write_status(self) -> None:
        self._written_s = time.monotonic()
        counters = self._earlier_counters.copy()
        counters.update(self.host.counters)
        self.status.counters = dict(counters)
        self.status.write(Path(self.settings.status_file))


def _deadline_and_hints(sent: Mapping[str, Any]) -> tuple[float | None, Mapping[str, Any] | None]:
    """What a client has garbled counts as not sent. vLLM takes no nested object, so hints may be JSON text."""
    deadline_s, hints = math.nan, sent.get("kvsim_hints")
    with suppress(TypeError, ValueError, OverflowError):
        deadline_s = float(sent.get("kvsim_deadline_s", math.nan))
    with suppress(TypeError, ValueError, RecursionError):
        hints = json.loads(hints)  # type: ignore[arg-type]
    return deadline_s if math.isfinite(deadline_s) else None, hints if isinstance(hints, dict) else None


def _as_tokens(keys: Sequence[int]) -> Tokens:
    return Tokens(keys, range(1, len(keys) + 1))
