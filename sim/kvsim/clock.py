"""Simulated time is a whole number of picoseconds, so that a leap's closed sum equals its steps added one by one.

In compiled code a time must never pass through a variable of type `float`, which rounds it after two and a half hours.
"""

from operator import truediv
from typing import Final

PS_PER_S: Final = 10**12
NEVER_PS: Final = 10**40


def to_ps(seconds: float) -> int:
    return round(seconds * 1e12)


def to_s(picoseconds: int) -> float:
    seconds: float = truediv(picoseconds, PS_PER_S)  # compiled, `/` would round its operands first
    return seconds
