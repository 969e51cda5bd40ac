"""A prompt's hash ids in about two bytes each, where a tuple of them takes forty. For traces of millions of rows."""

from collections.abc import Hashable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import sub
from typing import Any, overload

from msgspec import msgpack


class PackedIds(Sequence[Hashable]):
    """It reads, compares and slices as the tuple of keys does."""

    __slots__ = ("_steps",)

    def __init__(self, steps: bytes) -> None:
        self._steps = steps

    def __len__(self) -> int:
        return len(_unpack(self._steps))

    def __iter__(self) -> Iterator[Hashable]:
        return iter(_unpack(self._steps))

    @overload
    def __getitem__(self, index: int) -> Hashable: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Hashable, ...]: ...
    def __getitem__(self, index: int | slice) -> Hashable:
        return _unpack(self._steps)[index]

    def __eq__(self, other: object) -> bool:
        return _unpack(self._steps) == other

    def __hash__(self) -> int:
        return hash(_unpack(self._steps))

    def __repr__(self) -> str:
        return repr(_unpack(self._steps))


def pack(ids: Sequence[Any], rest: int) -> PackedIds | None:
    """If `rest` is not 0, the last key is the pair of the last id and that. None unless the ids are whole numbers."""
    try:
        # Ids are mostly given out in order, so the steps between them are small.
        return PackedIds(msgpack.encode([rest, ids[0], *map(sub, ids[1:], ids)])) if type(ids[0]) is int else None
    except (TypeError, OverflowError):
        return None


@lru_cache(maxsize=16)  # A prompt is mostly read several times in a row.
def _unpack(steps: bytes) -> tuple[Hashable, ...]:
    numbers = msgpack.decode(steps)
    rest = numbers.pop(0)
    keys = list(accumulate(numbers))
    if rest:
        keys[-1] = keys[-1], rest
    return tuple(keys)
