"""How many draft tokens each step of each request has accepted.

All requests read one seeded table of steps, each from a place of its own. So what a request gains in any number of
steps is a difference of two sums, and a leap is as cheap as without speculation.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from random import Random

from kvsim.engines.request import EngineRequest
from kvsim.hardware.costs import CONTEXT_GRID
from kvsim.hardware.draft import Speculation

_STEPS = 4099  # a prime, so that the requests' places spread over the table
_STRIDE = 1567
# Tokens a step, by the number of drafts from 1, as InferenceX measured them on SPEED-Bench's coding prompts with
# thinking on. An MTP layer is trained with its model, so it goes by the family. GLM's is the middle one of the three.
_PUBLISHED = {
    ("mtp", "deepseek"): (1.79, 2.27, 2.49, 2.54, 2.55, 2.55, 2.54, 2.58),
    ("mtp", "qwen"): (1.93, 2.73, 3.39, 3.97, 4.41, 4.80, 5.04, 5.21),
    ("mtp", ""): (1.84, 2.50, 2.99, 3.33, 3.61, 3.78, 3.91, 4.06),
    ("eagle3", ""): (1.81, 2.41, 2.84, 3.15, 3.37, 3.50, 3.62, 3.70),
    ("dspark", ""): (1.85, 2.50, 2.98, 3.33, 3.57, 3.71, 3.77, 3.71),
}
_ASSUMED_RATES = {"eagle": 0.7, "dflash": 0.75, "draft_model": 0.7, "ngram": 0.3}


def default_rate(speculation: Speculation, model: str) -> tuple[float, str]:
    """The rate, and where it comes from."""
    name = model.rstrip("/").rpartition("/")[2].lower()
    published = [lengths for key, lengths in _PUBLISHED.items() if key[0] == speculation.method and key[1] in name]
    if not published:
        return _ASSUMED_RATES[speculation.method], "an assumption"
    depth = min(speculation.depth, len(published[0]))
    return rate_for(published[0][depth - 1], depth), "what InferenceX measured on coding prompts"


def rate_for(tokens_per_step: float, depth: int) -> float:
    """In whole percent."""
    return bisect_left(range(100), tokens_per_step, key=lambda percent: mean_gain(percent / 100, depth)) / 100


def mean_gain(rate: float, depth: int) -> float:
    return sum([rate**level for level in range(depth + 1)])


@lru_cache(maxsize=8)
def _sums(rate: float, depth: int, seed: int) -> list[int]:
    """Each length comes as often as it should, so only the order is random."""
    shares = [rate**level for level in range(1, depth + 1)]
    gains = [1 + sum(share > (step + 0.5) / _STEPS for share in shares) for step in range(_STEPS)]
    Random(f"acceptance {seed}").shuffle(gains)
    return list(accumulate(gains, initial=0))


class Acceptance:
    def __init__(self, rate: float, depth: int, seed: int) -> None:
        self._sums = _sums(rate, depth, seed)
        self.tokens_per_step = round(mean_gain(rate, depth) * CONTEXT_GRID) / CONTEXT_GRID

    def draw(self, request: EngineRequest, num_drafts: int) -> int:
        """The drafts that are accepted in its next step, if it has only that many."""
        return min(self.advance(request, 1) - 1, num_drafts)

    def advance(self, request: EngineRequest, steps: int) -> int:
        """Use up its next `steps`, and return the tokens that they give."""
        gained = self.gain(request, steps)
        request.num_verify_steps += steps
        return gained

    def gain(self, request: EngineRequest, steps: int) -> int:
        sums, first = self._sums, self._place(request)
        rounds, last = divmod(first + steps, _STEPS)
        return rounds * sums[-1] + sums[last] - sums[first]

    def steps_within(self, request: EngineRequest, num_tokens: int) -> int:
        """The most steps in which it gains no more than that."""
        sums, first = self._sums, self._place(request)
        rounds, rest = divmod(sums[first] + max(num_tokens, 0), sums[-1])
        return rounds * _STEPS + bisect_right(sums, rest) - 1 - first

    def accepted(self, position: int, steps: int) -> list[int]:
        """In each of the first steps of the request at that position in the trace."""
        places = [(position * _STRIDE + step) % _STEPS for step in range(steps)]
        return [self._sums[place + 1] - self._sums[place] - 1 for place in places]

    def contexts(self, requests: Sequence[EngineRequest]) -> list[float]:
        """As they are priced: at the expected length, which grows evenly."""
        return [r.num_prompt_tokens + 1 + r.num_verify_steps * self.tokens_per_step for r in requests]

    def _place(self, request: EngineRequest) -> int:
        return (request.record.position * _STRIDE + request.num_verify_steps) % _STEPS
