"""The cost of a decode step that repeats, each time a little dearer."""

from collections.abc import Sequence
from typing import Final

Line = tuple[int, int, int]
"""(first_ps, growth_ps, max_steps): for k < max_steps, step k costs first_ps + k * growth_ps."""
UNLIMITED_STEPS: Final = 2**40


def highest(lines: Sequence[Line]) -> Line:
    """The dearest of them, for as long as it stays the dearest."""
    first_ps, growth_ps, max_steps = max(lines)
    for other_ps, other_growth_ps, other_steps in lines:
        if other_growth_ps > growth_ps:
            other_steps = min(other_steps, (first_ps - other_ps) // (other_growth_ps - growth_ps) + 1)
        if other_steps < max_steps:
            max_steps = other_steps
    return first_ps, growth_ps, max_steps
