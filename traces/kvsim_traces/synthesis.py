"""What generators are made of: distributions, arrival processes and the base class."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, islice
from random import Random
from typing import Annotated, Any

from msgspec import Meta, Struct

from kvsim_traces.errors import InputError
from kvsim_traces.limits import MAX_GENERATED, MAX_REPEATS, MAX_REQUESTS, MAX_TOKENS
from kvsim_traces.options import ReadOptions
from kvsim_traces.shared import extended
from kvsim_traces.trace import TraceRequest

Count = Annotated[int, Meta(ge=1, le=MAX_GENERATED)]
Amount = Annotated[float, Meta(ge=0, le=MAX_TOKENS)]
Skew = Annotated[float, Meta(ge=0, le=10)]
Share = Annotated[float, Meta(ge=0, le=1)]
Segment = tuple[Hashable, int]


class Distribution(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A choice among `values`; or else lognormal around `median`; or else uniform. Always within `min` and `max`."""

    min: Amount = 0
    max: Amount = MAX_TOKENS
    median: Amount | None = None
    sigma: Annotated[float, Meta(ge=0, le=10)] = 1.0
    values: tuple[Amount, ...] = ()
    weights: tuple[Amount, ...] | None = None

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError("`min` is above `max`")
        if not self.values and self.median is None and self.max == MAX_TOKENS:
            raise ValueError("Give `values`, `median`, or `min` and `max`")
        if self.weights is not None and (len(self.weights) != len(self.values) or not sum(self.weights)):
            raise ValueError("Give one weight for each of `values`, not all of them 0")

    def draw(self, random: Random) -> float:
        if self.values:
            value = random.choices(self.values, self.weights)[0]
        elif self.median is not None:
            value = self.median * math.exp(random.gauss(0, self.sigma))
        else:
            value = random.uniform(self.min, self.max)
        return min(max(value, self.min), self.max)


Quantity = Amount | Distribution
"""A constant, or what to draw it from."""


class RandomStreams:
    """Random streams by name. Each has its own seed, so that changing one parameter leaves the other draws alone."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def stream(self, name: str) -> Random:
        return Random(f"{self._seed}:{name}")

    def amounts(self, name: str, quantity: Quantity) -> Callable[[], float]:
        if not isinstance(quantity, Distribution):
            return lambda: quantity
        random = self.stream(name)
        return lambda: quantity.draw(random)

    def counts(self, name: str, quantity: Quantity, at_least: int = 1) -> Callable[[], int]:
        amount = self.amounts(name, quantity)
        return lambda: max(at_least, round(amount()))

    def repeats(self, name: str, quantity: Quantity) -> Callable[[], range]:
        """Draws a number of turns, tools or documents. It is bounded, because prompts grow with it."""
        count = self.counts(name, quantity)

        def draw() -> range:
            times = count()
            if times > MAX_REPEATS:
                raise InputError(f"The generator's {name} came to {times:,}. Keep it to {MAX_REPEATS:,} or less.")
            return range(times)

        return draw

    def chance(self, name: str, share: float) -> Callable[[], bool]:
        random = self.stream(name)
        return lambda: random.random() < share

    def zipf(self, name: str, choices: int, skew: float) -> Callable[[], int]:
        """Choice k, from 0, has weight (k + 1) ** -skew."""
        random = self.stream(name)
        cumulative = list(accumulate(rank**-skew for rank in range(1, choices + 1)))
        return lambda: random.choices(range(choices), cum_weights=cumulative)[0]


class Generator(Struct, frozen=True, kw_only=True):
    """The parameters that every kind has."""

    requests: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] = 1000
    rate_per_s: Annotated[float, Meta(ge=0, le=1e9)] = 0.0
    """Requests per second, or sessions where the kind has them. 0 makes all ready at once: a closed loop."""
    gap_cv: Annotated[float, Meta(ge=0, le=30)] = 1.0
    """Gaps between arrivals are gamma with this coefficient of variation: 0 is even, 1 Poisson, more is bursty."""

    def __post_init__(self) -> None:
        if 0 < self.rate_per_s < 1e-3:
            raise ValueError("`rate_per_s` must be at least 0.001, or 0 for a closed loop")

    def generate(self, options: ReadOptions) -> Iterator[TraceRequest]:
        return islice(self.stream(RandomStreams(options.seed), options), self.requests)

    def stream(self, streams: RandomStreams, options: ReadOptions) -> Iterator[TraceRequest]:
        """Requests without ids, for as long as they are asked for."""
        raise NotImplementedError

    def arrivals(self, streams: RandomStreams) -> Iterator[float]:
        random = streams.stream("arrivals")
        variance = self.gap_cv**2
        now_s = 0.0
        while True:
            yield round(now_s, 6)
            if self.rate_per_s:
                now_s += (random.gammavariate(1 / variance, variance) if variance > 1e-9 else 1) / self.rate_per_s


def request_of(segments: Iterable[Segment], after: TraceRequest | None = None, **fields: Any) -> TraceRequest:
    """A request whose prompt is that of `after`, if any, and then `segments`, less those of length 0."""
    kept = [segment for segment in segments if segment[1]]
    tokens: Sequence[int] = tuple([length for _, length in kept])
    keys: Sequence[Hashable] = tuple([key for key, _ in kept])
    total = sum(tokens)
    if after is not None:
        keys, tokens = extended(after.segment_keys, keys), extended(after.segment_tokens, tokens)
        total += after.prompt_tokens
    return TraceRequest(id="", segment_keys=keys, segment_tokens=tokens, prompt_tokens=total, **fields)
