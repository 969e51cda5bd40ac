"""Long prompts that continue one another keep their segments in one list."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice
from typing import Generic, TypeVar, overload

T = TypeVar("T")
_FEWEST_SHARED = 48  # a shorter tuple is quicker to read, and its copies cost little


class Head(Sequence[T]):
    """The first `length` items of a list that only ever grows. It reads, compares and slices as a tuple of them does.

    Whatever has gone through one head of a list can start on a longer one from where it stopped.
    """

    __slots__ = ("items", "length")

    def __init__(self, items: list[T], length: int) -> None:
        self.items = items
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[T]:
        return islice(self.items, self.length)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[T, ...]: ...
    def __getitem__(self, index: int | slice) -> T | tuple[T, ...]:
        if not isinstance(index, slice):
            return self.items[range(self.length)[index]]
        start, stop, step = index.indices(self.length)
        return tuple(self.items[start:stop]) if step == 1 else tuple(self)[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Head | tuple) and len(other) == self.length and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


def extended(earlier: Sequence[T], more: Sequence[T]) -> Sequence[T]:
    """Both in a row. Once that is long, extending it again costs only what is added."""
    length = len(earlier) + len(more)
    if isinstance(earlier, Head):
        items = earlier.items
        if len(items) == earlier.length:
            items += more
            return Head(items, length)
        if items[earlier.length : length] == list(more):
            return Head(items, length)
    return Head([*earlier, *more], length) if len(earlier) >= _FEWEST_SHARED else (*earlier, *more)


def head(sequence: Sequence[T], length: int) -> Sequence[T]:
    """`sequence[:length]`, without a copy where it is shared."""
    return Head(sequence.items, min(length, sequence.length)) if isinstance(sequence, Head) else sequence[:length]


def family(sequence: Sequence[object]) -> int | None:
    """Equal for the heads of one list, for as long as one of them lives. None for any other sequence."""
    return id(sequence.items) if isinstance(sequence, Head) else None


def starts_with(sequence: Sequence[object], start: Sequence[object]) -> bool:
    if isinstance(sequence, Head) and isinstance(start, Head) and sequence.items is start.items:
        return start.length <= sequence.length
    return len(start) <= len(sequence) and sequence[: len(start)] == start


class Mapper(Generic[T]):
    """Applies a function to each item. The results for heads of one list are again heads of one list."""

    def __init__(self, function: Callable[[T], T]) -> None:
        self._function = function
        self._lists: dict[int, tuple[list[T], list[T]]] = {}

    def map(self, sequence: Sequence[T]) -> Sequence[T]:
        if not isinstance(sequence, Head):
            return tuple(map(self._function, sequence))
        items, results = self._lists.setdefault(id(sequence.items), (sequence.items, []))
        results += map(self._function, items[len(results) : sequence.length])
        return Head(results, sequence.length)


class Sums:
    """Adds up the items of a shared list only once."""

    def __init__(self) -> None:
        self._lists: dict[int, tuple[list[int], list[int]]] = {}

    def running(self, numbers: Sequence[int]) -> list[int]:
        """Item n is the sum of the first n numbers. The list may go on beyond them."""
        if not isinstance(numbers, Head):
            return list(accumulate(numbers, initial=0))
        items, sums = self._lists.setdefault(id(numbers.items), (numbers.items, [0]))
        sums[-1:] = accumulate(items[len(sums) - 1 : numbers.length], initial=sums[-1])
        return sums

    def total(self, numbers: Sequence[int]) -> int:
        return self.running(numbers)[numbers.length] if isinstance(numbers, Head) else sum(numbers)
