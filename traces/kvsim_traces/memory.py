"""Refusing a trace that cannot fit in memory, long before it has been read."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from kvsim_traces.errors import InputError

_GIB = 2**30
_REQUEST_BYTES = 300  # the least that a request takes
_RUN_BYTES = 350  # the least that a run adds to that: a record, a node of the forest, and the summary's figures
_EARLY_DOUBT = 4  # by how much an early forecast can be too high, while requests still fill the reader's caches
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
CHECK_EVERY = 2**21
"""In segments, of which a request counts as `REQUEST_WEIGHT` more than it has."""
REQUEST_WEIGHT = 32


def memory_limit() -> float:
    """In bytes: the machine's memory, or the limit of the container or of the process if that is lower."""
    if sys.platform == "win32":
        return float("inf")
    import resource

    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def _used_bytes() -> int:
    """Where the system does not tell that, the most that this process has used."""
    if sys.platform == "win32":
        return 0
    with suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class MemoryGuard:
    """Foresees what all requests will take from what the latest did. The first are left out: they fill caches."""

    def __init__(self, fix: str) -> None:
        self._fix = fix
        self._first: tuple[int, int] | None = None  # the requests and the bytes at the first check
        self._weight = 0

    def is_due(self, segments: int, requests: int = 1) -> bool:
        """Call this for all that is added. Whenever it is true, call `check`."""
        self._weight += segments + REQUEST_WEIGHT * requests
        return self._weight >= CHECK_EVERY

    def check(self, what: str, done: int, expected: int) -> None:
        """`done` requests are in memory, of those `expected`. `what` is the words before that number."""
        self._weight, used, limit = 0, _used_bytes(), memory_limit()
        first_done, first_used = self._first = self._first or (done, used)
        # A few huge requests say little about the rest.
        is_steady = done >= 2 * first_done and 1000 * done >= expected
        each = max((used - first_used) / (done - first_done) if is_steady else 0, _REQUEST_BYTES)
        needed = used + (expected - done) * each + expected * _RUN_BYTES
        least = used + (expected - done) * _REQUEST_BYTES + expected * _RUN_BYTES
        if least > limit or needed > limit * (1 if 2 * used > limit else _EARLY_DOUBT):
            fitting = max(min(done + (limit - used) / each, limit / (2 * (each + _RUN_BYTES))), 1)
            raise InputError(
                f"{what} {_rounded(expected):,} requests, which need about {needed / _GIB:,.1f} GiB of "
                f"memory, and there are {limit / _GIB:,.1f}. {self._fix.format(_rounded(fitting))}"
            )


def _rounded(number: float) -> int:
    return int(float(f"{number:.2g}"))
