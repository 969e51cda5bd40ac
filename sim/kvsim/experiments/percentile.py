"""The one way in which results take a percentile."""

from collections.abc import Sequence


def percentile(ordered: Sequence[float], percent: float) -> float:
    """It interpolates linearly, as NumPy's does."""
    place, hundredths = divmod((len(ordered) - 1) * percent, 100)
    below = int(place)
    return ordered[below] + (ordered[min(below + 1, len(ordered) - 1)] - ordered[below]) * hundredths / 100
